"""The paper's six energies (equations 7 to 12): each is the mean squared z-score of a picture's state."""

from dataclasses import dataclass
from functools import reduce
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from normalworld.model.features import Encoded, Features, pooling
from normalworld.model.hypergraph import incidence
from normalworld.model.kernels import products
from normalworld.model.lanes import even_pieces, side_by_side
from normalworld.model.term import Evidence, Judge, Term, outside_folds

EPSILON = 1e-6
# Outer bins are empty in all good pictures, and one stray pair in them must not swamp the score.
HISTOGRAM_EPSILON = 1e-3
BINS = 32
# Pairs grow with the square of the patches, so a grid of more patches than the paper's is averaged down.
_PAPER_PATCHES = 256
_COARSE_PATCHES = 144
_BATCH = 8


def _pair_cosines(vectors: Tensor) -> Tensor:
    """The cosine of each pair (u, v) with u < v."""
    unit, count = functional.normalize(vectors, dim=-1), vectors.shape[1]
    first, second = torch.triu_indices(count, count, 1, device=vectors.device)
    pairs = torch.stack([products(each, each) for each in unit]) if unit.is_cpu else unit @ unit.mT
    return pairs.flatten(1).index_select(1, first * count + second)


def _histogram(cosines: Tensor) -> Tensor:
    """The share of the pairs in each of `BINS` equal bins from -1 to 1."""
    bins = ((cosines + 1) * (BINS / 2)).long().clamp(0, BINS - 1)
    counts = cosines.new_zeros(len(cosines), BINS).scatter_add(1, bins, torch.ones_like(cosines))
    return counts / cosines.shape[1]


def _cells(grid: tuple[int, int]) -> tuple[int, int]:
    rows, columns = grid
    if rows * columns <= _PAPER_PATCHES:
        return grid
    shrink = (_COARSE_PATCHES / (rows * columns)) ** 0.5
    return max(round(rows * shrink), 4), max(round(columns * shrink), 4)


def _states(features: Features, hyperedges: Tensor) -> dict[str, Tensor]:
    tokens = features.coarse(_cells(features.grid))
    relations = _pair_cosines(tokens)  # equation 4
    pooled = hyperedges @ tokens  # equation 3
    return {
        "cls": features.class_token.float(),  # equation 7
        "patch": tokens,  # equation 8
        "rel": relations,  # equation 9
        "hist": _histogram(relations),  # equation 10
        "hyper": pooled,  # equation 11
        "hrel": _pair_cosines(pooled),  # equations 5 and 12
    }


def _end_to_end(states: dict[str, Tensor]) -> Tensor:
    return torch.cat([state.flatten(1) for state in states.values()], dim=1)


@dataclass(frozen=True)
class PaperEnergies(Term):
    coarsen: Tensor  # cell, patch
    hyperedges: Tensor  # hyperedge, cell; each row adds up to 1
    # All six states, end to end.
    mean: Tensor
    spread: Tensor  # the standard deviation plus epsilon

    @classmethod
    def fit(cls, good: Encoded, groups: Tensor) -> Self:
        return cls.cross_fit(good, groups, groups)[0]

    @classmethod
    def cross_fit(
        cls, good: Encoded, groups: Tensor, eras: Tensor, hypergraph: Tensor | None = None
    ) -> tuple[Self, list[Judge]]:
        """`hypergraph` (hyperedge, cell) takes the place of the fixed one, for the paper's control."""
        like = good[:1]
        grid = _cells(like.grid)
        coarsen = pooling(like.grid, grid, like.tokens.device)
        members = (incidence(grid) if hypergraph is None else hypergraph).to(coarsen)
        hyperedges = members / members.sum(1, keepdim=True)

        # Sums are taken about the first picture, so that small variances survive float32.
        first = _states(like, hyperedges)
        origin = _end_to_end(first)[0]
        epsilon = _end_to_end(
            {n: torch.full_like(s, HISTOGRAM_EPSILON if n == "hist" else EPSILON) for n, s in first.items()}
        )[0]
        shares = torch.stack([torch.ones(len(good), dtype=torch.bool), *outside_folds(groups)]).to(origin)
        shares /= shares.sum(1, keepdim=True)

        def add_up(lane: slice) -> Tensor:
            sums = origin.new_zeros(2, len(shares), len(origin))
            for batch in torch.arange(len(good))[lane].split(_BATCH):
                offsets = _end_to_end(_states(good[batch], hyperedges)).sub_(origin)
                sums[0].addmm_(shares[:, batch], offsets)
                sums[1].addmm_(shares[:, batch], offsets.square_())
            return sums

        lanes = even_pieces(len(good), len(good), origin.device)
        means, squares = reduce(Tensor.add_, side_by_side(add_up, lanes, origin.device))
        whole, *folds = (
            cls(coarsen, hyperedges, origin + mean, (square - mean.square()).clamp(min=0).sqrt() + epsilon)
            for mean, square in zip(means, squares, strict=True)
        )
        return whole, [fold.judge for fold in folds]

    def squared_scores(self, features: Features) -> dict[str, Tensor]:
        """The squared z-score of each element of each state."""
        states = _states(features, self.hyperedges)
        sizes = [state[0].numel() for state in states.values()]
        return {
            name: ((state - mean.view_as(state[0])) / spread.view_as(state[0])).square()
            for (name, state), mean, spread in zip(
                states.items(), self.mean.split(sizes), self.spread.split(sizes), strict=True
            )
        }

    def __call__(self, features: Features) -> dict[str, Evidence]:
        scores = self.squared_scores(features)
        # Only the patch energy has a place in the picture, so it gives the heat of all six.
        heat = scores["patch"].mean(2) @ (self.coarsen / self.coarsen.sum(0))
        return {name: Evidence(score.flatten(1).mean(1), heat) for name, score in scores.items()}
