"""Images on their way to the encoder. They are hashed and decoded on other threads while it works."""

import os
import time
from collections import deque
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from normalworld.errors import ModelError, PictureError
from normalworld.images import Pixels, decode
from normalworld.messages import content_hash, image_key
from normalworld.model.lanes import one_core_each
from normalworld.settings import Settings
from normalworld.transport.base import Channel, Delivery, oversize_fault
from normalworld.workers.lines import Lines, Live
from normalworld.workers.patience import Patience

_IDLE_SECONDS = 0.1
_BATCHES_AHEAD = 3
_MOST_BYTES = 256 * 2**20


@dataclass(frozen=True, slots=True)
class Arrival:
    """An image with its model and pixels, or with the reason why it cannot be scored."""

    delivery: Delivery
    received_at: datetime
    content_hash: str
    key: str
    live: Live | None
    pixels: Pixels | None
    fault: str | None


class Intake:
    def __init__(self, channel: Channel, lines: Lines, settings: Settings, patience: Patience) -> None:
        self._channel = channel
        self._lines = lines
        self._patience = patience
        self._batch_size = lines.engine.batch_size
        self._batch_wait = settings.batch_wait_ms / 1000
        self._max_image_bytes = settings.max_image_bytes
        self._waiting: deque[tuple[Delivery, Future[Arrival]]] = deque()
        self._bytes = 0
        self._decoders = one_core_each(os.cpu_count() or 1, "decoder")

    def __len__(self) -> int:
        return len(self._waiting)

    def next_batch(self, *, take_more: bool) -> list[Arrival]:
        """The oldest images, once they fill a batch or the first has waited long enough. None when idle."""
        if take_more:
            self._poll(0 if self._waiting else _IDLE_SECONDS)
        if not self._waiting:
            return []
        deadline = time.monotonic() + self._batch_wait
        while (
            take_more and len(self._waiting) < self._batch_size and (left := deadline - time.monotonic()) > 0
        ):
            self._poll(left)
        batch: list[Arrival] = []
        while self._waiting and len(batch) < self._batch_size:
            delivery, future = self._waiting[0]
            if batch and not future.done() and wait([future], deadline - time.monotonic()).not_done:
                break
            batch.append(future.result())
            self._waiting.popleft()
            self._bytes -= len(delivery.image.data)
        return batch

    def close(self) -> None:
        self._decoders.shutdown(cancel_futures=True)

    def _poll(self, timeout: float) -> None:
        room = _BATCHES_AHEAD * self._batch_size - len(self._waiting) if self._bytes < _MOST_BYTES else 0
        deliveries = self._channel.poll(room, timeout)
        now = datetime.now(UTC)
        models = {line: self._model(line) for line in {delivery.image.line for delivery in deliveries}}
        for delivery in deliveries:
            future = self._decoders.submit(
                self._patience, partial(self._prepare, delivery, now, models[delivery.image.line])
            )
            self._waiting.append((delivery, future))
            self._bytes += len(delivery.image.data)

    def _model(self, line: str | None) -> Live | str:
        try:
            return self._patience(partial(self._lines.live, line))
        except ModelError as error:
            return str(error)

    def _prepare(self, delivery: Delivery, received_at: datetime, model: Live | str) -> Arrival:
        image, pixels = delivery.image, None
        live, fault = (None, image.fault or model) if isinstance(model, str) else (model, image.fault)
        if len(image.data) > self._max_image_bytes:
            fault = oversize_fault(len(image.data), self._max_image_bytes)
        if live and not fault:
            try:
                pixels = decode(image.data, live.scorer.card.framing)
            except PictureError as error:
                fault = str(error)
        digest = content_hash(image.data)
        return Arrival(
            delivery, received_at, digest, image_key(image.line, image.image_id, digest), live, pixels, fault
        )
