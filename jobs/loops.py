"""Work that goes on, whatever fails, until a process stops."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from normalworld.errors import NormalworldError

log = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 60.0
# A thread that waits for a broker which is gone must not keep the process from ending.
_PARTING_SECONDS = 15.0


def repeat(
    what: str, step: Callable[[], object], seconds: float, stop: threading.Event, share: float = 1.0
) -> None:
    """Pause `seconds` between steps: longer after a failure, or to use only this share of a core."""
    failures = 0
    while not stop.is_set():
        started = time.thread_time()
        failures = 0 if attempt(what, step) else min(failures + 1, 16)
        pause = max(seconds * 2**failures, (time.thread_time() - started) / share)
        stop.wait(min(pause, _LONGEST_PAUSE_SECONDS))


def attempt(what: str, step: Callable[[], object]) -> bool:
    try:
        step()
    except Exception as error:
        expected = isinstance(error, NormalworldError)
        log.error("%s failed, and will be tried again: %s", what, error, exc_info=not expected)
        return False
    return True


@contextmanager
def beside(stop: threading.Event, *loops: Callable[[], None]) -> Iterator[None]:
    """Run each loop on a thread meanwhile. Leaving the context sets `stop`, which must end them."""
    threads = [threading.Thread(target=loop, daemon=True) for loop in loops]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        deadline = time.monotonic() + _PARTING_SECONDS
        for thread in threads:
            thread.join(deadline - time.monotonic())
