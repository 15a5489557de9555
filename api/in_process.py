"""The worker in this process, over the in-memory transport."""

import threading
from collections.abc import Generator, Iterable

from normalworld.api.parts import Part
from normalworld.messages import Decision, Image
from normalworld.transport.memory import MemoryTransport
from normalworld.workers.worker import Worker

_POLL_SECONDS = 0.05


def decide(worker: Worker, images: Iterable[Image]) -> Generator[list[Decision]]:
    """Yield the decisions on the images in their order, a batch at a time, as they are made.

    If the images or the worker fail, the decisions made until then come first, and then the error.
    """
    transport, stop = MemoryTransport(max_images=256, max_bytes=64 * 2**20), threading.Event()
    sent = received = 0

    def work() -> None:
        with transport.channel() as channel:
            worker.run(channel, stop)

    def send() -> None:
        nonlocal sent
        with transport.sender() as sender:
            for image in images:
                sender.send(image)
                sent += 1
                if stop.is_set():
                    return

    tasks: list[Part] = []
    try:
        with transport.reader(from_start=True) as reader:
            working, sending = tasks = [Part("worker", work), Part("sender", send)]
            while sending.is_alive() or received < sent:
                stopped = not working.is_alive()
                if decisions := reader.poll(_POLL_SECONDS):
                    received += len(decisions)
                    yield decisions
                elif stopped:
                    break
    finally:
        stop.set()
        # Not the sender, which may be waiting for a camera.
        for task in tasks[:1]:
            task.join()
    for task in tasks:
        task.check()
