import os
import platform

import pytest
from reporting import megabytes

from normalworld.workers.heap import Heap


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is asked to trim")
def test_the_holes_between_pictures_that_stay_go_back_to_the_system():
    heap, pictures = Heap(), [bytes([number % 256]) * 100_000 for number in range(1000)]
    del pictures[::2]
    heap.freed(999)
    before = megabytes(os.getpid())
    heap.freed(1)
    assert megabytes(os.getpid()) < before - 30
