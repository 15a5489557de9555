"""The good pictures most like a given one, and what they leave unexplained of its patches."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

_NEIGHBOURS = 8
# In squared whitened distance, where a typical leftover is about 200.
_TEMPERATURE = 140.0


def nearest(distances: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest pictures and their weights, which fade to 0 at the next one, so that no score jumps."""
    if distances.shape[1] == 1:
        return torch.zeros_like(distances, dtype=torch.long), torch.ones_like(distances)
    near, index = distances.topk(min(_NEIGHBOURS + 1, distances.shape[1]), largest=False)
    margin = near[:, -1:] - near[:, :-1] + 1e-6
    return index[:, :-1], functional.normalize(margin, p=1)


@dataclass(frozen=True)
class Neighbours(ABC):
    """Queries and leftovers are (batch, patch, channel). Queries are as precise as `step`."""

    step: Tensor  # channel: the unit of the bank's levels
    norms: Tensor  # batch, neighbour, patch; squared
    weights: Tensor  # batch, neighbour

    @abstractmethod
    def left_in_place(self, query: Tensor) -> Tensor:
        """Each patch less the mean of those in its place."""

    def left_anywhere(self, query: Tensor) -> Tensor:
        """Any patches, each less the mean of those most like it."""
        # A softmax over minus the squared distances: the query's own norm cancels, the bank's is a bias.
        bias = self.weights.log()[..., None] - self.norms / _TEMPERATURE
        bias = (bias - bias.mean((1, 2), keepdim=True)).flatten(1)
        expected = self._weigh(query * (self.step * (2 / _TEMPERATURE)), bias)
        return query.addcmul(expected, self.step, value=-1)

    @abstractmethod
    def _weigh(self, query: Tensor, bias: Tensor) -> Tensor:
        """The mean levels of all the neighbours' patches, under a softmax of their products plus the bias."""


@dataclass(frozen=True)
class FloatNeighbours(Neighbours):
    levels: Tensor  # batch, neighbour, patch, channel

    def left_in_place(self, query: Tensor) -> Tensor:
        means = self.weights[:, None].to(self.step.dtype) @ self.levels.flatten(2)
        return query.addcmul(means.view_as(query), self.step, value=-1)

    def _weigh(self, query: Tensor, bias: Tensor) -> Tensor:
        pool = self.levels.flatten(1, 2)
        return torch.baddbmm(bias[:, None].to(query.dtype), query, pool.mT).softmax(2) @ pool
