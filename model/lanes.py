"""Pictures side by side on a CPU, a few on each core. Cores that have none help the others.

Spreading each small operation over all cores makes them wait for each other hundreds of times a picture, and
for far longer whenever a decoder or another process takes one of them.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import torch

GPU_BATCH, CPU_PIECE = 64, 4
_USUAL_PATCHES = 640
# With so many cores for each piece, all cores together are done sooner. Two gain a seventh, and lose more
# whenever another thread takes one of them.
_CORES_TO_SHARE = 4

# The threads of the lanes that are at work, and how many cores they share.
_at_work: dict[int, int] = {}


def one_core_each(count: int, name: str) -> ThreadPoolExecutor:
    """A pool of threads in which torch starts no further threads."""
    usual, all_started = torch.get_num_threads(), threading.Barrier(count)

    def narrow(_: int) -> None:
        torch.get_num_threads()  # a thread's first call takes over the process's number
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)  # a softmax gives many, and they are slow
        all_started.wait()

    pool = ThreadPoolExecutor(count, name)
    list(pool.map(narrow, range(count)))
    # Each thread has its own number, but the one set last is also that of threads to come.
    torch.set_num_threads(usual)
    return pool


_lanes = cache(one_core_each)
# They call no torch.
_helpers = cache(partial(ThreadPoolExecutor, thread_name_prefix="helper"))


def side_by_side[Piece, Result](
    work: Callable[[Piece], Result], pieces: Sequence[Piece], device: torch.device
) -> list[Result]:
    return list(begin(work, pieces, device))


def begin[Piece, Result](
    work: Callable[[Piece], Result],
    pieces: Sequence[Piece],
    device: torch.device,
    ahead: int = 0,
    queue: str = "lane",
) -> Iterator[Result]:
    """The results in order. It returns at once if the lanes take the work, behind `ahead` other pieces.

    Each `queue` has lanes of its own, so that a worker's picture does not wait for a job's hundreds.
    """
    if device.type == "cpu" and 1 < torch.get_num_threads() < _CORES_TO_SHARE * (ahead + len(pieces)):
        cores = torch.get_num_threads()
        return _lanes(cores, queue).map(partial(_in_lane, work, cores), pieces)
    return iter([work(piece) for piece in pieces])


def _in_lane[Piece, Result](work: Callable[[Piece], Result], cores: int, piece: Piece) -> Result:
    _at_work[threading.get_ident()] = cores
    try:
        return work(piece)
    finally:
        del _at_work[threading.get_ident()]


def with_idle_cores(work: Callable[[slice], object], count: int, least: int = 1) -> None:
    """Work on parts of `count` things, of `least` or more each, with this thread's share of the idle cores.

    The result must not depend on the parts.
    """
    lanes = {threading.get_ident(): torch.get_num_threads()} | _at_work
    cores = lanes[threading.get_ident()]
    shares = min(cores // len(lanes), count // least)
    if shares < 2:
        work(slice(0, count))
        return
    # Another process may take a core at any time, so each part goes to whoever is free.
    parts = iter(_even_slices(count, count // least // shares * shares))

    def take_parts() -> None:
        for part in parts:
            work(part)

    helping = [_helpers(cores).submit(take_parts) for _ in range(shares - 1)]
    take_parts()
    for future in helping:
        if not future.cancel():
            future.result()


def lane_count(device: torch.device) -> int:
    return torch.get_num_threads() if device.type == "cpu" else 1


def even_pieces(count: int, most: int, device: torch.device) -> list[slice]:
    """Of at most `most` pictures, and as many for each lane, so that all lanes end together."""
    lanes = lane_count(device)
    return _even_slices(count, min(math.ceil(count / (most * lanes)) * lanes, count))


def _even_slices(count: int, pieces: int) -> list[slice]:
    return [slice(count * each // pieces, count * (each + 1) // pieces) for each in range(pieces)]


def piece_size(device: torch.device, patches: int) -> int:
    """How many pictures to take at a time. On a CPU they share the cost of calling torch; more gain little.

    On a GPU, working memory grows with the square of the patches; this keeps it near a gigabyte.
    """
    most = CPU_PIECE if device.type == "cpu" else GPU_BATCH
    return min(max(most * _USUAL_PATCHES**2 // patches**2, 1), most)
