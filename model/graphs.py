"""Running a function of a batch of pictures as CUDA graphs, fed from pinned memory."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normalworld.images import Pixels

# Other threads go on working during a capture.
_CAPTURE = "thread_local"


# Does pieces of work that need nothing of each other, and gives their results in order.
Together = Callable[[Sequence[Callable[[], Any]]], list[Any]]


def in_turn(works: Sequence[Callable[[], Any]]) -> list[Any]:
    return [work() for work in works]


@cache
def _branch(device: torch.device, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _in_branches(works: Sequence[Callable[[], Any]]) -> list[Any]:
    """Most kernels of the energies are too small to fill the card, and a graph's branches run at once."""
    trunk, results = torch.cuda.current_stream(), []
    branches = [_branch(trunk.device, number) for number in range(len(works))]
    try:
        for branch, work in zip(branches, works, strict=True):
            branch.wait_stream(trunk)
            with torch.cuda.stream(branch):
                results.append(work())
    finally:
        for branch in branches[: len(results) + 1]:
            trunk.wait_stream(branch)
    return results


@cache
def _shared(device: torch.device) -> tuple[torch.cuda.CUDAGraph, torch.cuda.Stream]:
    """Graphs replay one at a time, so those of all lines share the working memory of this one.

    It does nothing but keep the pool, which torch cannot use again once its last graph has gone.
    """
    keeper, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    with (
        torch.cuda.stream(stream),
        torch.cuda.graph(keeper, stream=stream, capture_error_mode=_CAPTURE),
    ):
        torch.zeros(1, device=device)
    return keeper, stream


class Graphed:
    """One graph for each power of two up to the batch size. A batch is padded to the next one."""

    def __init__(
        self,
        forward: Callable[[Tensor, Together], tuple[Tensor, ...]],
        shape: tuple[int, ...],
        most: int,
        device: torch.device,
    ) -> None:
        self._staged = torch.zeros(most, *shape, dtype=torch.uint8).pin_memory()
        self.pixels = self._staged.to(device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]] = {}
        keeper, stream = _shared(device)
        sizes = {most} | {2**power for power in range(most.bit_length())}
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream), torch.no_grad():
            # The largest goes first, and the others fit into the memory that it leaves.
            for size in sorted(sizes, reverse=True):
                # Libraries choose kernels and allocate on their first call.
                forward(self.pixels[:size], _in_branches)
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, keeper.pool(), stream, capture_error_mode=_CAPTURE):
                    self._graphs[size] = graph, forward(self.pixels[:size], _in_branches)
        stream.synchronize()

    def __call__(self, pictures: Sequence[Pixels]) -> tuple[Tensor, ...]:
        """The outputs, which the next replay of any graph overwrites."""
        count = len(pictures)
        np.stack(pictures, out=self._staged.numpy()[:count])
        self.pixels[:count].copy_(self._staged[:count], non_blocking=True)
        outputs = self.replay(count)
        # Any other way of waiting spins, on a core that the decoders need.
        done = torch.cuda.Event(blocking=True)
        done.record(torch.cuda.current_stream(self.pixels.device))
        done.synchronize()
        return outputs

    def replay(self, count: int) -> tuple[Tensor, ...]:
        """The outputs for the first `count` of `pixels`."""
        graph, outputs = self._graphs[min(size for size in self._graphs if size >= count)]
        graph.replay()
        return tuple(output[:count] for output in outputs)
