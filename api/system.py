"""A worker and the scheduler in this process, with whatever feeds them."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

from normalworld.api.exchange import Exchange
from normalworld.api.inspector import Inspector
from normalworld.api.parts import Part
from normalworld.jobs.scheduler import run_scheduler
from normalworld.messages import Image
from normalworld.transport.base import Transport
from normalworld.transport.kafka import KafkaTransport
from normalworld.transport.memory import MemoryTransport
from normalworld.workers import metrics

log = logging.getLogger(__name__)

# When the system stops, it gives up on the pictures in hand once none has moved for this long.
_STANDSTILL_SECONDS = 20


class System:
    """If one part fails, it sets `stop`, and leaving the context raises its error."""

    def __init__(
        self, inspector: Inspector, transport: Transport, exchange: Exchange, stop: threading.Event
    ) -> None:
        self.inspector = inspector
        self.transport = transport
        self.exchange = exchange
        self.stop = stop
        self._feeds: list[Part] = []
        self._fed: list[int] = []

    @classmethod
    @contextmanager
    def running(cls, inspector: Inspector, stop: threading.Event) -> Iterator[Self]:
        settings, rest = inspector.settings, threading.Event()
        # A short queue, so that a picture sent by HTTP does not wait behind all of a folder's backlog.
        transport: Transport = (
            KafkaTransport(settings)
            if settings.broker
            else MemoryTransport(max_images=2 * inspector.engine.batch_size, in_turns=True)
        )
        with ExitStack() as ending:
            system = cls(inspector, transport, ending.enter_context(Exchange.over(transport, stop)), stop)
            scheduler = Part(
                "scheduler", lambda: run_scheduler(settings, inspector.store, stop, inspector.engine), stop
            )
            ending.callback(scheduler.finish)
            worker = Part("worker", lambda: inspector.serve(transport, rest), stop)
            ending.callback(worker.finish)
            ending.callback(rest.set)
            ending.callback(system._wind_down, worker)
            yield system

    def feed(self, images: Iterable[Image], *, heeds_stop: bool = False) -> None:
        """Send images from a thread of their own. `stop` cuts them off, unless they heed it themselves."""
        number = len(self._fed)
        self._fed.append(0)

        def send() -> None:
            with self.transport.sender() as sender:
                for image in images:
                    sender.send(image)
                    self._fed[number] += 1
                    if self.stop.is_set() and not heeds_stop:
                        return

        self._feeds.append(Part("feed", send, self.stop))

    def ready(self) -> bool:
        return metrics.ready() and not self.stop.is_set()

    def _wind_down(self, worker: Part) -> None:
        """Kafka keeps what is not yet judged. The queue in memory would lose it."""
        self.stop.set()
        moved, moved_at = 0, time.monotonic()
        while any(feed.is_alive() for feed in self._feeds) or self._unjudged() > 0:
            if (now := sum(self._fed) - self._unjudged()) != moved:
                moved, moved_at = now, time.monotonic()
            if time.monotonic() - moved_at > _STANDSTILL_SECONDS or not worker.is_alive():
                log.error("Stopping before all pictures in hand have a verdict")
                break
            worker.join(0.02)
        for feed in self._feeds:
            feed.check()

    def _unjudged(self) -> int:
        """The pictures that would be lost with the queue in memory."""
        in_memory = not self.inspector.settings.broker
        return sum(self._fed) + self.exchange.sent - self.exchange.heard if in_memory else 0
