"""The parts of one process, each on a thread of its own."""

import threading
from collections.abc import Callable


class Part(threading.Thread):
    """A daemon, so that one that waits for a camera does not keep the process alive."""

    def __init__(
        self, name: str, work: Callable[[], None], on_failure: threading.Event | None = None
    ) -> None:
        super().__init__(name=name, daemon=True)
        self._work = work
        self._on_failure = on_failure
        self._failure: BaseException | None = None
        self.start()

    def run(self) -> None:
        try:
            self._work()
        except BaseException as error:
            self._failure = error
            if self._on_failure:
                self._on_failure.set()

    def check(self) -> None:
        """Raise what ended the part, if anything did."""
        if self._failure:
            raise self._failure

    def finish(self) -> None:
        self.join()
        self.check()
