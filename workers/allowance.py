"""Sharing memory between the threads that decode, so that many large pictures do not all unfold at once."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import simplejpeg

from normalworld.errors import PictureError
from normalworld.formats import opened

_PROGRESSIVE = b"\xff\xc2"
_SMALL_JPEG_PIXELS = 2_500_000
# About the peak of decoding. A baseline JPEG is decoded straight into its pixels.
_BYTES_A_PIXEL, _BYTES_A_BASELINE_PIXEL = 10, 4


def bytes_to_decode(data: bytes) -> int:
    """From the picture's header. One that cannot be read takes none, since decoding will refuse it."""
    with suppress(ValueError):
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        pixels: int = height * width
        lean = pixels < _SMALL_JPEG_PIXELS or (colours in ("YCbCr", "Gray") and _PROGRESSIVE not in data)
        return pixels * (_BYTES_A_BASELINE_PIXEL if lean else _BYTES_A_PIXEL)
    with suppress(PictureError), opened(data) as (picture, _):
        return picture.width * picture.height * _BYTES_A_PIXEL
    return 0


class Allowance:
    """Threads get their bytes in the order they ask. One that asks for more than there is gets it all."""

    def __init__(self, total: int) -> None:
        self._total = self._free = total
        self._queue: deque[object] = deque()
        self._changed = threading.Condition(threading.Lock())

    @contextmanager
    def taking(self, size: int) -> Iterator[None]:
        size = min(size, self._total)
        with self._changed:
            if self._queue or size > self._free:
                self._queue.append(ticket := object())
                self._changed.wait_for(lambda: self._queue[0] is ticket and size <= self._free)
                self._queue.popleft()
                self._changed.notify_all()
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                if self._queue:
                    self._changed.notify_all()
