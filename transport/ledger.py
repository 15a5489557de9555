"""Where each fetched image stands: waiting for the worker, in its hands, or done."""

import threading
from collections import OrderedDict, deque
from collections.abc import Sequence

from normalworld.transport.base import Delivery

# The fetching thread gets this far ahead of the worker, and then at most one fetch further.
_AHEAD_IMAGES = 1024
_AHEAD_BYTES = 32 * 2**20


class Ledger:
    """Shared by the thread that fetches, the one that polls and the one that commits."""

    def __init__(self) -> None:
        self._waiting: deque[Delivery] = deque()
        self._waiting_bytes = 0
        # By partition, the offsets from the oldest unfinished one on, and whether each is done.
        self._taken: dict[int, OrderedDict[int, bool]] = {}
        self._resume_at: dict[int, int] = {}
        self._closed = False
        self._changed = threading.Condition(threading.Lock())

    def wait_for_room(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(
                lambda: len(self._waiting) < _AHEAD_IMAGES and self._waiting_bytes < _AHEAD_BYTES, timeout
            )

    def add(self, deliveries: Sequence[Delivery]) -> None:
        with self._changed:
            self._waiting.extend(deliveries)
            self._waiting_bytes += sum(len(delivery.image.data) for delivery in deliveries)
            self._changed.notify_all()

    def take(self, limit: int, timeout: float) -> list[Delivery]:
        with self._changed:
            if not self._changed.wait_for(lambda: limit and self._waiting, timeout):
                return []
            deliveries = [self._waiting.popleft() for _ in range(min(limit, len(self._waiting)))]
            for delivery in deliveries:
                self._waiting_bytes -= len(delivery.image.data)
                self._taken.setdefault(delivery.partition, OrderedDict())[delivery.offset] = False
            self._changed.notify_all()
            return deliveries

    def finish(self, deliveries: Sequence[Delivery]) -> None:
        """Mark deliveries as done. One from before the last `release` counts only if it was taken again."""
        with self._changed:
            for delivery in deliveries:
                taken = self._taken.get(delivery.partition)
                if taken and delivery.offset in taken:
                    taken[delivery.offset] = True
                    while taken and taken[next(iter(taken))]:
                        self._resume_at[delivery.partition] = taken.popitem(last=False)[0] + 1
            self._changed.notify_all()

    def offsets(self) -> dict[int, int]:
        """By partition, the offset before which everything is done."""
        with self._changed:
            return dict(self._resume_at)

    def release(self, timeout: float) -> dict[int, int]:
        """Give up every partition, after waiting for the images in the worker's hands. Returns `offsets`."""
        with self._changed:
            self._waiting.clear()
            self._waiting_bytes = 0
            self._changed.wait_for(lambda: self._closed or not any(self._taken.values()), timeout)
            self._taken.clear()
            offsets, self._resume_at = self._resume_at, {}
            return offsets

    def close(self) -> None:
        """The worker will finish nothing more, so no `release` waits for it."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
