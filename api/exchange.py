"""An image in, its decision out, over a transport that only carries each of them one way."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress

from normalworld.api.parts import Part
from normalworld.errors import NormalworldError
from normalworld.messages import Decision, Image, content_hash
from normalworld.transport.base import Reader, Sender, Transport

_POLL_SECONDS = 0.1

Answer = Future[Decision]


class Exchange:
    """Safe to share between threads. Whoever submits images bounds how many wait at once."""

    def __init__(self) -> None:
        # How many images have been sent, and how many decisions on anybody's images have come.
        self.sent = self.heard = 0
        self._unsent: dict[Answer, Image] = {}
        # By id and content, with the line that was named: a route may supply the decision's.
        self._awaited: dict[tuple[str, str], dict[Answer, str | None]] = {}
        self._changed = threading.Condition()
        self._closed = False

    def submit(self, image: Image) -> Answer:
        """Never waits. Cancelling the answer withdraws the image, unless it has been sent."""
        answer, place = Answer(), (image.image_id, content_hash(image.data))

        def forget(_: Answer) -> None:
            with self._changed:
                self._unsent.pop(answer, None)
                del self._awaited[place][answer]
                if not self._awaited[place]:
                    del self._awaited[place]

        with self._changed:
            self._awaited.setdefault(place, {})[answer] = image.line
            self._unsent[answer] = image
            self._changed.notify()
        answer.add_done_callback(forget)
        return answer

    def _send(self, sender: Sender) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unsent or self._closed)
                if self._closed:
                    return
                answer = next(iter(self._unsent))
                image = self._unsent.pop(answer)
            # One at a time, so that an image which the broker refuses fails no other.
            try:
                sender.send(image)
                sender.flush()
                self.sent += 1
            except NormalworldError as error:
                with suppress(InvalidStateError):
                    answer.set_exception(error)

    def _listen(self, reader: Reader) -> None:
        while not self._closed:
            for decision in reader.poll(_POLL_SECONDS):
                with self._changed:
                    awaited = dict(self._awaited.get((decision.image_id, decision.content_hash), {}))
                for answer, line in awaited.items():
                    if line in (None, decision.line):
                        with suppress(InvalidStateError):
                            answer.set_result(decision)
                self.heard += 1

    @classmethod
    @contextmanager
    def over(cls, transport: Transport, on_failure: threading.Event) -> Iterator[Exchange]:
        exchange = cls()

        def send() -> None:
            with transport.sender() as sender:
                exchange._send(sender)

        with transport.reader(from_start=False) as reader:
            listening = Part("listener", lambda: exchange._listen(reader), on_failure)
            sending = Part("sender", send, on_failure)
            try:
                yield exchange
            finally:
                with exchange._changed:
                    exchange._closed = True
                    exchange._changed.notify()
                listening.join()
                # Not for long: it may be waiting for a broker that has gone.
                sending.join(1)
        listening.check()
        sending.check()
