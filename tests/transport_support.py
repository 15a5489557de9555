"""Messages and waits for the transport tests."""

import time
from datetime import UTC, datetime

from normalworld.messages import Decision, Image

NOON = datetime(2026, 5, 4, 12, tzinfo=UTC)


def images(count, prefix="part"):
    return [Image("bottles", f"{prefix}-{number}", f"picture {number}".encode()) for number in range(count)]


def decision(image_id):
    return Decision(
        image_id=image_id,
        line="bottles",
        content_hash="0" * 64,
        verdict="reject",
        score=3.5,
        energies={"cls": 0.25},
        received_at=NOON,
        decided_at=NOON,
    )


def send(transport, batch):
    with transport.sender() as sender:
        for image in batch:
            sender.send(image)


def gather(poll, count, seconds=120):
    """Call `poll` until it has returned `count` items in all."""
    found, deadline = [], time.monotonic() + seconds
    while len(found) < count:
        assert time.monotonic() < deadline, f"{len(found)} of {count} arrived"
        found += poll()
    return found


def take(channel, count):
    return gather(lambda: channel.poll(1, 0.1), count)


def read(reader, count):
    return gather(lambda: reader.poll(0.1), count)


def ids(deliveries):
    return sorted(delivery.image.image_id for delivery in deliveries)
