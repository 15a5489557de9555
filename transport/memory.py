"""The transport for the threads of one process: bounded queues, with no log and no network."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

from normalworld.errors import TransportError
from normalworld.messages import Decision, Image
from normalworld.transport.base import Backlog, Channel, Delivery, Reader, Sender
from normalworld.transport.turns import Turns, lane_of


class MemoryTransport:
    """A full queue holds up whoever fills it. An image is delivered once, whether or not it is committed."""

    def __init__(
        self,
        *,
        max_images: int = 1024,
        max_bytes: int = 256 * 2**20,
        max_decisions: int = 16_384,
        in_turns: bool = False,
    ) -> None:
        """Images are delivered in the order sent, or with the lines taking turns."""
        self._images = _ImageQueue(max_images, max_bytes, in_turns)
        self._max_decisions = max_decisions
        self._readers: set[_DecisionQueue] = set()

    @contextmanager
    def sender(self) -> Iterator[Sender]:
        yield self._images

    @contextmanager
    def channel(self) -> Iterator[Channel]:
        with self._images.attended():
            yield _Channel(self._images, self._readers)

    @contextmanager
    def reader(self, *, from_start: bool) -> Iterator[Reader]:
        """No decision is held for readers to come, so `from_start` changes nothing."""
        queue = _DecisionQueue(self._max_decisions)
        self._readers.add(queue)
        try:
            yield queue
        finally:
            self._readers.remove(queue)
            queue.close()


class _ImageQueue:
    def __init__(self, max_images: int, max_bytes: int, in_turns: bool) -> None:
        self._max_images = max_images
        self._max_bytes = max_bytes
        self._in_turns = in_turns
        self._waiting = Turns()
        self.count = 0
        self._bytes = 0
        self._offsets = itertools.count()
        self._channels = 0
        self._abandoned = False
        self._changed = threading.Condition(threading.Lock())

    def send(self, image: Image) -> None:
        size = len(image.data)
        delivery = Delivery(image, datetime.now(UTC), 0, next(self._offsets))
        lane = lane_of(delivery) if self._in_turns else 0
        with self._changed:
            while self._is_full(lane, size):
                if self._abandoned:
                    raise TransportError("the queue of images is full, and its worker has stopped")
                self._changed.wait()
            self._waiting.put(lane, delivery)
            self.count += 1
            self._bytes += size
            self._changed.notify_all()

    def flush(self) -> None:
        """The queue holds an image as soon as `send` returns."""

    def take(self, limit: int, timeout: float) -> list[Delivery]:
        with self._changed:
            if not self._changed.wait_for(lambda: limit and self.count, timeout):
                return []
            taken = self._waiting.take(limit)
            self.count -= len(taken)
            self._bytes -= sum(len(delivery.image.data) for delivery in taken)
            self._changed.notify_all()
            return taken

    @contextmanager
    def attended(self) -> Iterator[None]:
        """Count open channels, so that no sender waits for ever after the last one closes."""
        self._count_channels(+1)
        try:
            yield
        finally:
            self._count_channels(-1)

    def _is_full(self, lane: int, size: int) -> bool:
        """An empty queue takes an image of any size, and a line with none waiting may pass the limits."""
        room = 1 if lane in self._waiting.lanes else 2
        return self.count > 0 and (
            self.count >= room * self._max_images or self._bytes + size > room * self._max_bytes
        )

    def _count_channels(self, change: int) -> None:
        with self._changed:
            self._channels += change
            self._abandoned = not self._channels
            self._changed.notify_all()


class _DecisionQueue:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._waiting: list[Decision] = []
        self._closed = False
        self._changed = threading.Condition(threading.Lock())

    def put(self, decisions: Sequence[Decision]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or len(self._waiting) < self._capacity)
            self._waiting.extend(decisions)
            self._changed.notify_all()

    def poll(self, timeout: float) -> list[Decision]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting, timeout)
            taken, self._waiting = self._waiting, []
            self._changed.notify_all()
            return taken

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


class _Channel:
    def __init__(self, images: _ImageQueue, readers: set[_DecisionQueue]) -> None:
        self._images = images
        self._readers = readers

    def poll(self, limit: int, timeout: float) -> list[Delivery]:
        return self._images.take(limit, timeout)

    def publish(self, decisions: Sequence[Decision]) -> None:
        for reader in self._readers.copy():
            reader.put(decisions)

    def commit(self, deliveries: Sequence[Delivery]) -> None:
        """An image leaves the queue when it is polled, so there is nothing to mark."""

    def backlog(self) -> Backlog:
        return Backlog(self._images.count)
