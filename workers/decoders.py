"""The threads that hash and decode pictures while the encoder works."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import datetime
from functools import partial

import PIL.Image

from normalworld.errors import PictureError
from normalworld.images import Framing, Pixels, decode
from normalworld.messages import content_hash, image_key
from normalworld.model.lanes import one_core_each
from normalworld.settings import Settings
from normalworld.transport.base import Delivery, oversize_fault
from normalworld.transport.references import open_picture, read_picture
from normalworld.workers.allowance import Allowance, bytes_to_decode
from normalworld.workers.lines import Live
from normalworld.workers.patience import Patience
from normalworld.workers.quarantine import Quarantine
from normalworld.workers.routes import Route

_MOST_THREADS = 32
_MOST_SHARING, _SHARED_BYTES = 8, 2**20
_DECODING_BYTES = 512 * 2**20
_READING_BYTES = 256 * 2**20
# Pillow's usual blocks of 16 MiB stay with the thread that freed them. Larger ones go back to the system.
_PILLOW_BLOCK_BYTES = 256 * 2**20


@dataclass(slots=True)
class Arrival:
    """An image on its way to the encoder. It ends with its pixels, or with the reason why it has none."""

    delivery: Delivery
    received_at: datetime
    route: Route
    mark: int
    live: Live | None = None
    fault: str | None = None
    content_hash: str = ""
    key: str = ""
    pixels: Pixels | None = None
    seconds: float = 0.0


class Decoders:
    def __init__(self, settings: Settings, quarantine: Quarantine, patience: Patience) -> None:
        self._settings = settings
        self._quarantine = quarantine
        self._patience = patience
        self._reading, self._decoding = Allowance(_READING_BYTES), Allowance(_DECODING_BYTES)
        PIL.Image.core.set_block_size(_PILLOW_BLOCK_BYTES)  # type: ignore[attr-defined]
        self._threads = min(os.cpu_count() or 1, _MOST_THREADS)
        self._pool = one_core_each(self._threads, "decoder")

    def submit(self, arrivals: Sequence[Arrival]) -> list[Future[None]]:
        """What to wait for, for each. In a backlog, small pictures share the cost of handing them over."""
        largest = max((len(each.delivery.image.data) or _SHARED_BYTES for each in arrivals), default=1)
        size = max(min(len(arrivals) // (2 * self._threads), _SHARED_BYTES // largest, _MOST_SHARING), 1)
        futures: list[Future[None]] = []
        for start in range(0, len(arrivals), size):
            some = arrivals[start : start + size]
            futures += [self._pool.submit(self._prepare_all, some)] * len(some)
        return futures

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _prepare_all(self, arrivals: Sequence[Arrival]) -> None:
        for arrival in arrivals:
            self._patience(partial(self._prepare, arrival))

    def _prepare(self, arrival: Arrival) -> None:
        started, image, limit = time.perf_counter(), arrival.delivery.image, self._settings.max_image_bytes
        # A reference keeps the hash that was sent, so that a replay finds its verdict after the file is gone.
        arrival.content_hash = image.reference.content_hash if image.reference else content_hash(image.data)
        arrival.key = image_key(arrival.route.line, image.image_id, arrival.content_hash)
        if len(image.data) > limit:
            arrival.fault = oversize_fault(len(image.data), limit)
        if arrival.live and not arrival.fault:
            try:
                arrival.pixels = self._pixels(arrival, arrival.live.scorer.card.framing)
            except PictureError as error:
                arrival.fault = str(error)
        self._quarantine.acquit(arrival.mark)
        arrival.seconds = time.perf_counter() - started

    def _pixels(self, arrival: Arrival, framing: Framing) -> Pixels:
        image = arrival.delivery.image
        if not image.reference:
            return self._decode(image.data, framing, arrival)
        file, size = open_picture(image.reference, self._settings)
        with file, self._reading.taking(size):
            return self._decode(read_picture(image.reference, file, size), framing, arrival)

    def _decode(self, data: bytes, framing: Framing, arrival: Arrival) -> Pixels:
        if self._quarantine.suspects(arrival.mark, arrival.route.line):
            return self._quarantine.decode(data, framing, arrival.route.line)
        with self._decoding.taking(bytes_to_decode(data)):
            return decode(data, framing)
