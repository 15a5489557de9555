"""Printing. Results go to standard output; logs, progress and errors go to standard error."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

lazy from pythonjsonlogger.json import JsonFormatter
lazy from rich import progress
lazy from rich.console import Console

from normalworld.progress import Progress
lazy from normalworld.messages import Decision


def _inert(text: str) -> str:
    """Ids and names come from outside, and a terminal would obey control characters in them."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def pictures(count: int) -> str:
    return f"{count} picture{'s' * (count != 1)}"


def say(*lines: str) -> None:
    print(*map(_inert, lines), sep="\n", flush=True)


def complain(text: str) -> None:
    print(_inert(text), file=sys.stderr, flush=True)


class _LogHandler(logging.Handler):
    """Looks standard error up each time, since a progress bar takes it over to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        complain(self.format(record))


_LOG_HANDLER = _LogHandler()


def start_log() -> None:
    """Our own news, and the warnings of the libraries that run a part of a process."""
    _LOG_HANDLER.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    levels = {
        "normalworld": logging.INFO,
        "uvicorn": logging.WARNING,
        "apscheduler": logging.ERROR,
        "asyncio": logging.ERROR,
    }
    for name, level in levels.items():
        log = logging.getLogger(name)
        log.setLevel(level)
        log.addHandler(_LOG_HANDLER)


def log_as_json() -> None:
    """One object a line, with whatever a record was given as `extra`."""
    names = {"levelname": "level", "name": "logger"}
    _LOG_HANDLER.setFormatter(JsonFormatter([*names, "message"], rename_fields=names, timestamp="time"))


@contextmanager
def progress_bars(*, shown: bool = True) -> Iterator[Progress]:
    console = Console(stderr=True)
    columns = (progress.TextColumn("{task.description}", markup=False), progress.BarColumn())
    with progress.Progress(
        *columns,
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=4,
        disable=not (shown and console.is_terminal),
    ) as bars:

        def begin(what: str, steps: int) -> Callable[[int], None]:
            for earlier in bars.tasks:
                bars.update(earlier.id, visible=False)
            task = bars.add_task(what, total=steps)
            return lambda done: bars.advance(task, done)

        yield begin


def describe(decision: Decision) -> str:
    if decision.verdict == "error":
        why = decision.reason
    else:
        why = f"score {decision.score:.2f}, threshold {decision.threshold:.2f}"
        if decision.verdict == "reject":
            why += f"; {decision.branch} at {decision.regions[0].name}"
    notes = " (stored verdict)" * decision.replayed + " (late)" * decision.late
    return f"{decision.verdict:6}  {decision.image_id}  {why}{notes}".replace("\n", "\\n")


def print_decisions(decisions: Iterable[Decision], as_json: bool) -> None:
    for decision in decisions:
        print(decision.model_dump_json() if as_json else _inert(describe(decision)))
    sys.stdout.flush()
