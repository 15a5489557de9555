"""Runs a limited query in a process of its own, since DuckDB can be neither stopped nor capped everywhere."""

import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Literal

lazy import pyarrow as pa

from normalworld import errors
from normalworld.errors import NormalworldError, QueryError
from normalworld.store import export
from normalworld.store.disk import GRACE_SECONDS, Disk
from normalworld.store.limits import MAX_QUERY_CHARACTERS, Limits
from normalworld.store.sql import Answer, run
from normalworld.store.views import all_views

# Beyond DuckDB's own limit: Python and the libraries, and the stack of each thread that they start.
_OTHER_BYTES = 768 * 2**20 + (os.cpu_count() or 1) * 16 * 2**20
# These would otherwise reserve memory that they never use.
_FRUGAL = {"OPENBLAS_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
_ANSWER = "answer"

Shape = export.Form | Literal["arrow"]


@contextmanager
def answered(root: Path, sql: str, shape: Shape, limits: Limits) -> Iterator[Path]:
    """A temporary file that holds the answer."""
    if len(sql) > MAX_QUERY_CHARACTERS:
        raise QueryError(f"the query has {len(sql):,} characters, and {MAX_QUERY_CHARACTERS:,} are allowed")
    with tempfile.TemporaryDirectory(prefix="normalworld-") as folder:
        answer = Path(folder, _ANSWER)
        environment = {
            name: value for name, value in os.environ.items() if not name.upper().startswith("NORMALWORLD_")
        }
        try:
            ended = subprocess.run(
                [sys.executable, "-P", "-m", __name__],
                input=json.dumps([str(root), sql, shape, asdict(limits), str(answer)]).encode(),
                # With this temporary folder, a query that is killed leaves nothing behind.
                env=environment | _FRUGAL | {"TMPDIR": folder},
                capture_output=True,
                timeout=limits.seconds,
            )
        except subprocess.TimeoutExpired:
            raise QueryError(
                f"the query was stopped after {limits.seconds:g} s: narrow it by time or by line"
            ) from None
        if ended.returncode:
            cause = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2] or ended.returncode
            raise QueryError(f"the query ended abruptly, most likely for want of memory ({cause})")
        if ended.stdout:
            kind, message = json.loads(ended.stdout)
            raise getattr(errors, kind)(message)
        yield answer


def _answer(root: Path, sql: str, shape: Shape, limits: Limits, target: Path) -> None:
    views = all_views(Disk(root, GRACE_SECONDS))
    if shape == "arrow":
        table = run(sql, views, Answer.table, limits)
        with pa.ipc.new_file(str(target), table.schema) as file:
            file.write_table(table)
    else:
        with target.open("w", encoding="utf-8", newline="") as out:
            export.write(sql, views, shape, out, limits)


def _main() -> None:
    root, sql, shape, bounds, target = json.load(sys.stdin)
    limits = Limits(**bounds)
    # Should the parent die, nobody else would stop this process.
    signal.setitimer(signal.ITIMER_REAL, limits.seconds + 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The process has a lower limit already.
        resource.setrlimit(resource.RLIMIT_DATA, (limits.memory_bytes + _OTHER_BYTES,) * 2)
    try:
        _answer(Path(root), sql, shape, limits, Path(target))
    except NormalworldError as error:
        json.dump([type(error).__name__, str(error)], sys.stdout)


if __name__ == "__main__":
    _main()
