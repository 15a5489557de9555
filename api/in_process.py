"""The worker in this process, over the in-memory transport."""

import threading
from collections.abc import Callable, Generator, Iterable

from normalworld.messages import Decision, Image
from normalworld.transport.memory import MemoryTransport
from normalworld.workers.worker import Worker

_POLL_SECONDS = 0.05


class _Task(threading.Thread):
    """A daemon, so that a script can end without having read all its decisions."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self._work = work
        self.failure: BaseException | None = None
        self.start()

    def run(self) -> None:
        try:
            self._work()
        except BaseException as error:
            self.failure = error


def decide(worker: Worker, images: Iterable[Image]) -> Generator[list[Decision], None, None]:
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

    tasks: list[_Task] = []
    try:
        with transport.reader(from_start=True) as reader:
            working, sending = tasks = [_Task(work), _Task(send)]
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
        if task.failure:
            raise task.failure
