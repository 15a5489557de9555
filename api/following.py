"""Following the decisions that workers publish."""

import threading
import time
from collections.abc import Iterator

from normalworld.messages import Decision
from normalworld.transport.base import Reader

_POLL_SECONDS = 0.2


def follow(
    reader: Reader, idle: float, *, line: str | None = None, stop: threading.Event | None = None
) -> Iterator[list[Decision]]:
    """Batches of one line's decisions, or of all, until `stop` is set or `idle` seconds bring none."""
    heard = time.monotonic()
    while not (stop and stop.is_set()):
        if batch := [found for found in reader.poll(_POLL_SECONDS) if line in (None, found.line)]:
            yield batch
            heard = time.monotonic()
        elif time.monotonic() - heard > idle:
            return
