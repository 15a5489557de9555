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

_FEED_SECONDS = 5
_DRAIN_SECONDS = 20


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
            scheduler = Part("scheduler", lambda: run_scheduler(settings, inspector.store, stop), stop)
            ending.callback(scheduler.finish)
            worker = Part("worker", lambda: inspector.serve(transport, rest), stop)
            ending.callback(worker.finish)
            ending.callback(rest.set)
            ending.callback(system._wind_down, worker)
            yield system

    def feed(self, images: Iterable[Image]) -> None:
        """Send images from a thread of their own, until they end or `stop` is set."""
        number = len(self._fed)
        self._fed.append(0)

        def send() -> None:
            with self.transport.sender() as sender:
                for image in images:
                    sender.send(image)
                    self._fed[number] += 1
                    if self.stop.is_set():
                        return

        self._feeds.append(Part("feed", send, self.stop))

    def ready(self) -> bool:
        return metrics.ready() and not self.stop.is_set()

    def _wind_down(self, worker: Part) -> None:
        """Kafka keeps what is not yet judged. The queue in memory would lose it."""
        self.stop.set()
        deadline = time.monotonic() + _FEED_SECONDS
        for feed in self._feeds:
            feed.join(max(deadline - time.monotonic(), 0))
        deadline = time.monotonic() + _DRAIN_SECONDS
        while not self.inspector.settings.broker and (left := self._unjudged()) > 0:
            if not worker.is_alive() or time.monotonic() > deadline:
                log.error("Stopping with %d pictures that have no verdict", left)
                break
            worker.join(0.02)
        for feed in self._feeds:
            feed.check()

    def _unjudged(self) -> int:
        return sum(self._fed) + self.exchange.sent - self.exchange.heard
