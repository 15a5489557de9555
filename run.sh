#!/bin/sh
# Runs a command in the project's environment, which it first sets up or brings up to date.
#   ./run.sh normalworld demo
#   ./run.sh pytest
# It needs Python 3.15 or later, as `python3` or in the variable PYTHON.
set -eu

root=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
python=${PYTHON:-python3}

set_up() (
    cd "$root"
    # A strict editable install is a tree of links under build/, one for each file, so a new file needs another.
    files=$(echo */*.py */*.html */*.sql */*.xml console/static/* console/templates/*)
    state=$({ pwd; cat pyproject.toml constraints.txt; echo "$files"; } | cksum)
    if [ -d build ] && [ -f .venv/state ] && [ "$(cat .venv/state)" = "$state" ]; then
        return
    fi
    if [ ! -x .venv/bin/uv ]; then
        "$python" -c 'import sys; sys.version_info >= (3, 15) or sys.exit("Set PYTHON to Python 3.15 or later.")'
        echo "Setting up $root/.venv. The first time, this downloads a few gigabytes, most of it PyTorch."
        "$python" -m venv .venv
        .venv/bin/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv
    fi
    .venv/bin/uv pip install --python .venv --constraints constraints.txt --build-constraints constraints.txt \
        --config-settings-package normalworld:editable_mode=strict --reinstall-package normalworld \
        --compile-bytecode --editable '.[dev]'
    echo "$state" >.venv/state
)

if [ $# -eq 0 ]; then
    echo "Usage: $0 COMMAND..., such as '$0 normalworld demo' or '$0 pytest'" >&2
    exit 2
fi
set_up >&2 </dev/null
export VIRTUAL_ENV="$root/.venv" PATH="$root/.venv/bin:$PATH"
exec "$@"
