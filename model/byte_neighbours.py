"""Comparing patches with the bank in the bytes that it is held in, on a CPU."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy import float32
from numpy.typing import NDArray
from torch import Tensor

from normalworld.model.byte_loops import TINY
from normalworld.model.byte_numbers import Floats
from normalworld.model.byte_products import MIDDLE, MOST, Level
from normalworld.model.byte_softmax import weigh
from normalworld.model.compiling import compiled
from normalworld.model.neighbours import Neighbours


@dataclass(frozen=True)
class ByteNeighbours(Neighbours):
    bank: Tensor  # picture, patch, channel; int8
    index: Tensor  # batch, neighbour: places in the bank

    def left_in_place(self, query: Tensor) -> Tensor:
        """In float32."""
        left = query.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        parts = left, self.bank, self.step.float(), self.index, self.weights
        _subtract_means(*(part.contiguous().numpy() for part in parts))
        return left

    def _weigh(self, query: Tensor, bias: Tensor) -> Tensor:
        means, floats = torch.empty(query.shape), query.float()
        units = floats.abs().amax((1, 2), keepdim=True) / MOST + TINY
        levels = (floats / units).add_(MIDDLE + 0.5).numpy().astype(Level)
        parts = (part.numpy() for part in (self.index, units, bias, means))
        for queries, near, unit, offsets, mean in zip(levels, *parts, strict=True):
            pool = self.bank.numpy().take(near, 0).reshape(len(offsets), -1)
            weigh(queries, pool, unit.item(), offsets, pool, mean)
        return means.to(query.dtype)


@compiled
def _subtract_means(
    rows: Floats, bank: NDArray[np.int8], step: Floats, index: NDArray[np.int64], weights: Floats
) -> None:
    if rows.shape[1:] != bank.shape[1:] or len(step) != bank.shape[2] or index.max() >= len(bank):
        raise ValueError("the bank does not hold such pictures")
    batch, patches, channels = rows.shape
    sums = np.empty(channels, float32)
    for picture in range(batch):
        for patch in range(patches):
            sums[:] = 0
            for neighbour in range(index.shape[1]):
                near, weight = np.uintp(index[picture, neighbour]), weights[picture, neighbour]
                for c in range(channels):
                    sums[c] += weight * float32(bank[near, patch, c])
            for c in range(channels):
                rows[picture, patch, c] -= sums[c] * step[c]


def warm_up() -> None:
    """Compile the loops, or read them from their cache, before a picture is waiting."""
    query, index = torch.zeros(1, 2, 16), torch.zeros(1, 1, dtype=torch.long)
    near = ByteNeighbours(torch.ones(16), torch.zeros(1, 1, 2), torch.ones(1, 1), query.to(torch.int8), index)
    near.left_in_place(query)
    near.left_anywhere(query)
