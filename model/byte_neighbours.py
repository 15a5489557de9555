"""Comparing patches with the bank in the bytes that it is held in, on a CPU."""

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from normalworld.model.byte_loops import TINY, Floats
from normalworld.model.byte_products import MIDDLE, SignedBytes
from normalworld.model.byte_softmax import weigh
from normalworld.model.compiling import compiled
from normalworld.model.neighbours import Neighbours

# So many sums stay in a core's first cache.
_SPAN = 2048


class ByteNeighbours(Neighbours):
    """Its `levels` are int8."""

    def _mean(self) -> Tensor:
        return torch.from_numpy(_means(self.levels.flatten(2).numpy(), self.weights.numpy())).to(
            self.step.dtype
        )

    def _weigh(self, query: Tensor, bias: Tensor) -> Tensor:
        means, floats = torch.empty(query.shape), query.float()
        units = floats.abs().amax((1, 2), keepdim=True) / 127 + TINY
        levels = (floats / units).add_(MIDDLE + 0.5).byte()
        parts = levels, self.levels.flatten(1, 2), units, bias, means
        for queries, pool, unit, offsets, mean in zip(*(part.numpy() for part in parts), strict=True):
            weigh(queries, pool, unit.item(), offsets, pool, mean)
        return means.to(query.dtype)


@compiled
def _means(levels: SignedBytes, weights: Floats) -> Floats:
    """(batch, neighbour, value) to (batch, value)"""
    batch, neighbours, values = levels.shape
    means = np.empty((batch, values), float32)
    for picture in range(batch):
        for first in range(0, values, _SPAN):
            sums = means[picture, first : first + _SPAN]
            sums[:] = 0
            for neighbour in range(neighbours):
                span, weight = levels[picture, neighbour, first : first + _SPAN], weights[picture, neighbour]
                for place in range(len(sums)):
                    sums[place] += weight * float32(span[place])
    return means


def warm_up() -> None:
    """Compile the loops, or read them from their cache, before a picture is waiting."""
    query, levels = torch.zeros(1, 2, 16), torch.zeros(1, 1, 2, 16, dtype=torch.int8)
    near = ByteNeighbours(levels, torch.ones(16), torch.zeros(1, 1, 2), torch.ones(1, 1))
    near.left_in_place(query)
    near.left_anywhere(query)
