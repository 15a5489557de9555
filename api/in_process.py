"""The worker in this process, over the in-memory transport."""

import threading
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

from normalworld.messages import Decision, Image
from normalworld.transport.memory import MemoryTransport
from normalworld.workers.worker import Worker

_POLL_SECONDS = 0.1


def decide(worker: Worker, images: Iterable[Image]) -> Generator[list[Decision], None, None]:
    """Yield the decisions on the images in their order, a batch at a time, as they are made."""
    transport, stop = MemoryTransport(max_images=256, max_bytes=64 * 2**20), threading.Event()

    def work() -> None:
        with transport.channel() as channel:
            worker.run(channel, stop)

    def send() -> int:
        sent = 0
        with transport.sender() as sender:
            for image in images:
                if stop.is_set():
                    break
                sender.send(image)
                sent += 1
        return sent

    with ThreadPoolExecutor(2, "inspect") as threads, transport.reader(from_start=True) as reader:
        working, sending, received = threads.submit(work), threads.submit(send), 0
        try:
            while not working.done() and not (sending.done() and received == sending.result()):
                if decisions := reader.poll(_POLL_SECONDS):
                    received += len(decisions)
                    yield decisions
        finally:
            stop.set()
    working.result()
