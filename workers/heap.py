"""Gives freed memory back to the system. glibc keeps the holes that pictures leave in each thread's heap."""

import ctypes

# A trim takes milliseconds, and the pages that are needed again must be cleared.
_PICTURES = 1000
# Only glibc has it.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


class Heap:
    def __init__(self) -> None:
        self._pictures = 0

    def freed(self, pictures: int) -> None:
        self._pictures += pictures
        if _trim and self._pictures >= _PICTURES:
            self._pictures = 0
            _trim(ctypes.c_size_t(0))
