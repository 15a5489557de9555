"""The one routine that owns the order: make rows durable, publish and confirm decisions, commit offsets."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from normalworld.messages import Decision
from normalworld.transport.base import Channel, Delivery
from normalworld.workers import metrics
from normalworld.workers.heap import Heap
from normalworld.workers.patience import Patience

_MOST_BATCHES = 8
_WAKE_SECONDS = 0.1

# Makes decisions durable, and returns the ones that count: for an image seen before, its first.
Record = Callable[[Sequence[Decision]], Sequence[Decision]]


class Batch(NamedTuple):
    deliveries: Sequence[Delivery]
    decisions: Sequence[Decision]
    # By the monotonic clock, until when it may wait for later batches to share its commit.
    due: float


class Committer:
    """Works on its own thread, so that the encoder does not wait for the disk or the broker."""

    def __init__(self, record: Record, channel: Channel, patience: Patience) -> None:
        self._record = record
        self._channel = channel
        self._patience = patience
        self._heap = Heap()
        self._batches: queue.Queue[Batch | None] = queue.Queue(_MOST_BATCHES)
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="committer", daemon=True)
        self._thread.start()

    def submit(self, batch: Batch | None) -> None:
        """Waits while earlier batches are stuck, which in turn stops the intake."""
        while True:
            self.check()
            with suppress(queue.Full):
                return self._batches.put(batch, timeout=_WAKE_SECONDS)

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Finish all that was submitted."""
        self.submit(None)
        self._thread.join()
        self.check()

    def _run(self) -> None:
        try:
            while True:
                batches = self._gather()
                deliveries = [delivery for batch in batches if batch for delivery in batch.deliveries]
                if deliveries:
                    self._commit(
                        deliveries, [decision for batch in batches if batch for decision in batch.decisions]
                    )
                if None in batches:
                    return
        except BaseException as error:
            self._failure = error

    def _gather(self) -> list[Batch | None]:
        """Batches to share one sync of the disk: those that piled up, and that come before any is due."""
        batches = [self._batches.get()]
        with suppress(queue.Empty):
            while (left := min(batch.due if batch else 0 for batch in batches) - time.monotonic()) > 0:
                batches.append(self._batches.get(timeout=left))
        return batches + [self._batches.get() for _ in range(self._batches.qsize())]

    def _commit(self, deliveries: Sequence[Delivery], decisions: Sequence[Decision]) -> None:
        with metrics.STORE.time():
            stored = self._patience(partial(self._record, decisions))
        with metrics.PUBLISH.time():
            self._patience(partial(self._channel.publish, stored))
        metrics.count(stored)
        self._channel.commit(deliveries)
        self._heap.freed(len(deliveries))
