"""What producers, workers and readers of decisions need from a transport."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple, Protocol

from normalworld.messages import Decision, Image

# A topic and a partition.
Place = tuple[str | None, int]


@dataclass(frozen=True, slots=True)
class Delivery:
    """An image in a worker's hands, until it is committed."""

    image: Image
    # When the transport took the image from its producer.
    sent_at: datetime
    partition: int
    offset: int
    topic: str | None = None
    # When this process got it, by the clock that never jumps.
    fetched: float = field(default_factory=time.monotonic, compare=False)

    @property
    def place(self) -> Place:
        return self.topic, self.partition


class Backlog(NamedTuple):
    # Images that are this channel's to deliver, and not yet done.
    waiting: int
    # Images that the transport has deleted undelivered since the channel opened.
    lost: int = 0


class Sender(Protocol):
    def send(self, image: Image) -> None:
        """Queue an image. Waits while too many bytes are on their way."""

    def flush(self) -> None:
        """Return once the transport holds every image sent, or raise `TransportError`."""


class Channel(Protocol):
    """A worker's end. One thread polls; another may publish and commit meanwhile."""

    def poll(self, limit: int, timeout: float) -> list[Delivery]:
        """Up to `limit` images, as soon as there are any; none after `timeout` seconds."""

    def publish(self, decisions: Sequence[Decision]) -> None:
        """Return once the transport holds every decision, or raise `TransportError`."""

    def commit(self, deliveries: Sequence[Delivery]) -> None:
        """Mark deliveries as done. One that is not may be delivered again."""

    def backlog(self) -> Backlog:
        """Any thread may ask."""


class Reader(Protocol):
    def poll(self, timeout: float) -> list[Decision]:
        """The next decisions, as soon as there are any; none after `timeout` seconds."""


class Transport(Protocol):
    def sender(self) -> AbstractContextManager[Sender]:
        """Leaving the context without an error flushes."""

    def channel(self) -> AbstractContextManager[Channel]:
        """Open channels share the images between them."""

    def reader(self, *, from_start: bool) -> AbstractContextManager[Reader]:
        """Decisions published once the context is entered, or all that the transport still holds."""


def oversize_fault(size: int, max_bytes: int) -> str:
    return f"the picture has {size:,} bytes, and max_image_bytes allows {max_bytes:,}"
