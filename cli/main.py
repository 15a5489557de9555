"""The `normalworld` command. Commands import lazily, so that `--help` and `sql` start at once."""

import atexit
import gc
import io
import os
import sys
from typing import cast

import typer

from normalworld.cli import data, jobs, lines, serving, stream, upkeep, versions
from normalworld.cli.output import complain, start_log
from normalworld.errors import NormalworldError

app = typer.Typer(
    help="Visual inspection that learns from good parts only. Start with `normalworld demo`.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for module in (serving, lines, versions, jobs, stream, data, upkeep):
    for command in module.COMMANDS:
        app.command()(command)


def _leave_garbage() -> None:
    """Collecting it at the exit takes a seventh of a short command's time. Triton would list it as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    # torch's threads spin 30 times as long by default, which starves workers that share their cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # Searching all of torch's objects for garbage, five times while it loads, takes 0.4 s.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(_leave_garbage)
    # Names come in any script, and JSON is UTF-8 whatever the locale.
    cast("io.TextIOWrapper", sys.stdout).reconfigure(encoding="utf-8")
    start_log()
    try:
        app(prog_name="normalworld")
    except NormalworldError as error:
        complain(f"Error: {error}")
        sys.exit(1)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python must not try to flush to it once more.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
