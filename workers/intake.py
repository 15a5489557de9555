"""Images on their way to the encoder: each is given its line and model, and is decoded ahead of its batch."""

import logging
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from datetime import UTC, datetime
from functools import partial
from itertools import accumulate

from normalworld.errors import ModelError
from normalworld.settings import Settings
from normalworld.store.decoding import DecodingNotes
from normalworld.store.store import Store
from normalworld.transport.base import Channel
from normalworld.workers import metrics
from normalworld.workers.decoders import Arrival, Decoders
from normalworld.workers.lines import Lines, Live
from normalworld.workers.patience import Patience
from normalworld.workers.quarantine import Quarantine, mark
from normalworld.workers.routes import Route, Routes

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.1
_LOADING_SECONDS = 0.01
_BATCHES_AHEAD = 3
_MOST_BYTES = 256 * 2**20
_MOST_PARKED = 4096
# The part of either limit that is for lines which a fault keeps from loading.
_HINDERED_SHARE = 0.5


class Intake:
    """A worker that serves parks the images of a line whose model is loading. Any other keeps the order."""

    def __init__(
        self, channel: Channel, lines: Lines, store: Store | None, settings: Settings, patience: Patience
    ) -> None:
        self._channel = channel
        self._lines = lines
        self._patience = patience
        self._batch_size = lines.engine.batch_size
        self._batch_wait = settings.batch_wait_ms / 1000
        self._routes = Routes(store, settings)
        patience(self._routes.record_settings)
        self._waiting: deque[tuple[Arrival, Future[None]]] = deque()
        self._parked: dict[str | None, list[Arrival]] = {}
        self._count = self._bytes = 0
        self._find_model = lines.ready if patience.stop else lines.live
        self._quarantine = Quarantine(DecodingNotes(store.root) if store else None)
        self._decoders = Decoders(settings, self._quarantine, patience)

    def __len__(self) -> int:
        return self._count

    @property
    def behind(self) -> bool:
        """Whether images are waiting for their batch."""
        return bool(self._waiting)

    def next_batch(self, *, take_more: bool) -> list[Arrival]:
        """The oldest images, once they fill a batch or the first has waited long enough. None when idle."""
        if take_more:
            self._poll(0 if self._waiting else _LOADING_SECONDS if self._parked else _IDLE_SECONDS)
        else:
            self._wind_down()
        if not self._waiting:
            return []
        deadline = time.monotonic() + self._batch_wait
        while (
            take_more and len(self._waiting) < self._batch_size and (left := deadline - time.monotonic()) > 0
        ):
            self._poll(left)
        batch: list[Arrival] = []
        while self._waiting and len(batch) < self._batch_size:
            arrival, future = self._waiting[0]
            if batch and not future.done() and wait([future], deadline - time.monotonic()).not_done:
                break
            future.result()
            batch.append(arrival)
            self._waiting.popleft()
        batch = self._without_superseded(batch)
        self._forget(batch)
        metrics.DECODE.observe(sum(arrival.seconds for arrival in batch))
        return batch

    def close(self) -> None:
        self._decoders.close()
        self._quarantine.close()

    def _forget(self, arrivals: Sequence[Arrival]) -> None:
        self._count -= len(arrivals)
        self._bytes -= sum(len(arrival.delivery.image.data) for arrival in arrivals)

    def _wind_down(self) -> None:
        """Wait for the models that load. The images of the others stay uncommitted, for the next worker."""
        if self._patience.stop:
            self._find_model = self._lines.attempt
        self._start([])
        while self._parked:
            line, left = self._parked.popitem()
            log.error("Leaving %d pictures of line %r without a verdict", len(left), line)
            self._forget(left)

    def _poll(self, timeout: float) -> None:
        full = self._bytes >= _MOST_BYTES or self._count - len(self._waiting) >= _MOST_PARKED
        room = 0 if full else max(_BATCHES_AHEAD * self._batch_size - len(self._waiting), 0)
        deliveries = self._channel.poll(room, timeout)
        if not all(delivery.image.line for delivery in deliveries):
            self._patience(self._routes.refresh)
        now, arrivals = datetime.now(UTC), []
        for delivery in deliveries:
            image = delivery.image
            if image.line:
                route = Route(image.line)
            else:
                route = self._routes.resolve(image.tags.get("camera"), delivery.topic, delivery.sent_at)
            arrivals.append(Arrival(delivery, now, route, mark(image)))
            self._bytes += len(image.data)
        self._count += len(arrivals)
        self._start(arrivals)
        self._make_room()

    def _make_room(self) -> None:
        """Rather than stop the other lines, a line that cannot load gives its oldest images an error."""
        most, most_bytes = _HINDERED_SHARE * _MOST_PARKED, _HINDERED_SHARE * _MOST_BYTES
        if self._count <= most and self._bytes <= most_bytes:
            return
        causes = {line: cause for line, cause in self._lines.hindered().items() if line in self._parked}
        for line, cause in causes.items():
            parked = self._parked[line]
            sizes = accumulate(len(arrival.delivery.image.data) for arrival in reversed(parked))
            kept = min(sum(size <= most_bytes / len(causes) for size in sizes), int(most / len(causes)))
            if (excess := len(parked) - kept) and self._lines.any_unhindered():
                self._parked[line] = parked[excess:]
                self._submit(parked[:excess], {line: f"{cause}, and no more of the line's pictures can wait"})

    def _start(self, arrivals: Sequence[Arrival]) -> None:
        """Of these and the parked images, start decoding those whose model is ready, and park the rest."""
        lines = dict.fromkeys([*self._parked, *(arrival.route.line for arrival in arrivals)])
        models, ready = {line: self._model(line) for line in lines}, []
        for line in [line for line in self._parked if models[line]]:
            ready += self._parked.pop(line)
        for arrival in arrivals:
            (ready if models[arrival.route.line] else self._parked.setdefault(arrival.route.line, [])).append(
                arrival
            )
        self._submit(ready, models)

    def _submit(self, ready: Sequence[Arrival], models: Mapping[str | None, Live | str | None]) -> None:
        self._quarantine.note([arrival.mark for arrival in ready])
        for arrival in ready:
            model, fault = models[arrival.route.line], arrival.delivery.image.fault
            arrival.live, arrival.fault = (None, fault or model) if isinstance(model, str) else (model, fault)
        self._waiting += zip(ready, self._decoders.submit(ready), strict=True)

    def _without_superseded(self, batch: list[Arrival]) -> list[Arrival]:
        """If a person has replaced a version since pictures were decoded for it, all in hand start again."""
        used = {(each.route.line or "", each.live.version) for each in batch if each.live}
        if all(self._lines.stands(*each) for each in used):
            return batch
        for _, future in self._waiting:
            future.result()
        again, self._waiting = [*batch, *(arrival for arrival, _ in self._waiting)], deque()
        self._start(again)
        return []

    def _model(self, line: str | None) -> Live | str | None:
        try:
            return self._patience(partial(self._find_model, line))
        except ModelError as error:
            return str(error)
