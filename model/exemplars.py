"""Two energies that compare a picture with the good pictures most like it.

`exemplar` expects each patch to be like the same patch of those pictures. It sees misplaced parts, and a
label that belongs to another variant. `memory` expects each patch to be like some patch anywhere in them. It
sees small local defects, wherever the part lies. Both whiten what is left over and average the worst patches.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from normalworld.model.exposure import contrast
from normalworld.model.features import Encoded, Features, evenly, most_varied, pairwise
from normalworld.model.gpu import runs_programs
from normalworld.model.kernels import PATCH, Linear, Product, products
from normalworld.model.lanes import even_pieces, piece_size, side_by_side
from normalworld.model.neighbours import FloatNeighbours, Neighbours, nearest
from normalworld.model.term import FOLDS, Evidence, Judge, Term, outside_folds
from normalworld.model.whitening import root_whitening, second_moments, whitening
lazy from normalworld.model.byte_kernels import product
lazy from normalworld.model.byte_neighbours import ByteNeighbours
lazy from normalworld.model.gpu_neighbours import GpuNeighbours

_BANK_BYTES = 36 * 2**20
_LEAST_BANK = 48
_KEYS_IN_CACHE = 12
# About a hundred for each channel. Fewer cost accuracy, more only time.
_COVARIANCE_TOKENS, _COVARIANCE_PICTURES = 36_000, 160
# Shrinkage, as a share of the mean variance. Matching needs much, or it follows noise; scoring needs little.
_MATCH_SHRINKAGE = 0.3
_SCORE_SHRINKAGE = 0.01
# Added, over the square of the number of distinct pictures: a few do not show all the ways that parts vary.
_FEW_PICTURES_SHRINKAGE = 24.0
# Even the plainest background counts for half as much as the busiest part: 0.03 ** 0.2.
_LEAST_DETAIL = 0.03
_DETAIL_POWER = 0.2
_SMOOTHING = 0.4
# The shares of the patches that the two energies average.
_EXEMPLAR_SHARE = 0.01
_MEMORY_SHARE = 0.005
# `memory` looks only at this share of the patches.
_SUSPECT_SHARE, _LEAST_SUSPECTS = 0.1, 32


def _detail(good: Encoded) -> Tensor:
    """How busy each patch is in good pictures, up to 1. Dust and noise make plain background misleading."""
    each = good.some(evenly(len(good), 32)).one_by_one()
    busy = torch.stack([functional.avg_pool2d(contrast(one.pixels), PATCH) for one in each]).mean(0)
    busy = functional.avg_pool2d(busy, 3, stride=1, padding=1, count_include_pad=False).flatten()
    return (busy / (busy.quantile(0.95) + 1e-6)).clamp(_LEAST_DETAIL, 1)


def _apart(distances: Tensor, kinship: Tensor) -> Tensor:
    """Distances by which kin come last, and weigh nothing while there are other pictures."""
    return distances + 30 * distances.max() * kinship.to(distances)


def _fit_scoring(
    leftovers: Tensor, sizes: Tensor, detail: Tensor, groups: Tensor, count: int
) -> list[Tensor]:
    """Whiten the leftovers of the busy patches, and as much again those that would raise false alarms.

    The first matrix is of all the pictures, which stand for `count` groups, and the others of those outside
    each fold. Shrinkage is towards equal variance in the tokens' own units, in which the bank's channels have
    `sizes`. The whitening keeps the mean square, so that energies are alike in each fold and in the model.
    """

    def fit(moments: Tensor, share: float) -> Tensor:
        moments = sizes[:, None] * moments * sizes
        matrix = root_whitening(moments, _SCORE_SHRINKAGE + _FEW_PICTURES_SHRINKAGE / (share * count) ** 2)
        kept = (moments.trace() + 1e-6) / ((moments @ matrix * matrix).sum() + 1e-6)
        return sizes[:, None] * matrix * kept.sqrt()

    busy = (detail.square() / detail.square().mean()).expand(len(leftovers), -1)
    first = fit(second_moments(leftovers, busy), 1).to(leftovers.dtype)
    lengths = torch.stack([torch.linalg.vector_norm(picture @ first, dim=1) for picture in leftovers])
    alarming = (lengths.float().square() * detail**_DETAIL_POWER) ** 2
    # Each picture counts alike, so that a stray defect among them teaches little.
    weights = busy + alarming / (alarming.mean(1, keepdim=True) + 1e-12)
    folds = groups % FOLDS
    members = [folds == fold for fold in folds.unique()]
    by_fold = torch.stack([second_moments(leftovers[inside], weights[inside]) for inside in members])

    def fit_to(seen: Tensor) -> Tensor:
        shares = torch.stack([seen[inside].sum() / seen.sum() for inside in members]).to(by_fold)
        return fit(torch.tensordot(shares, by_fold, 1), len(groups[seen].unique()) / len(groups.unique()))

    return [*map(fit_to, (torch.ones_like(groups, dtype=torch.bool), *outside_folds(groups)))]


def _project(tokens: Tensor, centre: Tensor, matching: Tensor) -> Tensor:
    if tokens.is_cuda and tokens.dtype == torch.float16:
        # One pass over the tokens, not two. bfloat16 is too coarse to hold the centre's projection.
        return functional.linear(tokens, matching.T.half(), -(centre @ matching.half().float()).half())
    return (tokens - centre.to(tokens.dtype)) @ matching.to(tokens.dtype)


def _deposits(good: Encoded, centre: Tensor, matching: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """The pictures as the bank holds them, and the squared norms of their patches."""
    bank = step.new_empty((len(good), *good[:1].tokens.shape[1:]), dtype=torch.int8)

    def deposit(numbers: Tensor) -> Tensor:
        levels = _project(good[numbers].tokens, centre, matching).float().div_(step)
        bank[numbers[0] : numbers[-1] + 1] = levels.round_().clamp_(-127, 127)
        return levels.square_() @ step.square()

    return bank, torch.cat(side_by_side(deposit, torch.arange(len(good)).split(4), bank.device))


def _smoothed(heat: Tensor, grid: tuple[int, int]) -> Tensor:
    """DINOv2 keeps notes in a few lone patches of plain background. A misplaced part covers several."""
    field = functional.pad(heat.unflatten(1, grid), (1, 1, 1, 1), mode="replicate")
    for _ in range(2):
        field = ((field[:, 1:-1] + _SMOOTHING * (field[:, :-2] + field[:, 2:])) / (1 + 2 * _SMOOTHING)).mT
    return field.flatten(1)


def _count(heat: Tensor, share: float, least: int = 1) -> int:
    return min(max(round(share * heat.shape[1]), least), heat.shape[1])


def _worst(heat: Tensor, count: int) -> Tensor:
    return heat.topk(count).values.mean(1)


@dataclass(frozen=True)
class Exemplars(Term):
    centre: Tensor  # channel
    keys: Tensor  # picture, cell x channel
    matching: Tensor  # channel, channel: from tokens to the space of the bank
    bank: Tensor  # picture, patch, channel; int8, in units of `step`
    step: Tensor  # channel
    bank_norms: Tensor  # picture, patch; squared
    whitenings: Tensor  # 2, channel, channel: for the leftovers of the two energies
    importance: Tensor  # patch

    @classmethod
    def fit(cls, good: Encoded, groups: Tensor) -> Self:
        return cls.cross_fit(good, groups, groups)[0]

    @classmethod
    def cross_fit(cls, good: Encoded, groups: Tensor, eras: Tensor) -> tuple[Self, list[Judge]]:
        """The folds share one bank, in which a judge passes over a picture's own group."""
        like = good[:1]
        (_, patches, channels), device, dtype = like.tokens.shape, like.tokens.device, like.tokens.dtype
        probed = evenly(len(good), min(-(-_COVARIANCE_TOKENS // patches), _COVARIANCE_PICTURES))
        probes = good[probed].tokens
        centre = torch.stack([each.mean(0, dtype=torch.float32) for each in probes]).mean(0)
        variance = torch.stack([(each - centre).square_().mean() for each in probes]).mean()
        keys = good.keys(centre)
        distances = pairwise(keys)
        kept = most_varied(distances, max(_BANK_BYTES // (patches * channels), _LEAST_BANK))

        # The probes stand in for new pictures: they meet their near copies last, and never themselves.
        kinship = (groups[probed, None] == groups[kept]).float() + (probed[:, None] == kept)
        index, weights = nearest(_apart(distances[probed][:, kept], kinship))
        banked = good.some(kept)

        def unexpected(probe: int) -> Tensor:
            near = torch.cat([one.tokens for one in banked.some(index[probe]).one_by_one()])
            return second_moments(probes[probe] - torch.tensordot(weights[probe, None].to(dtype), near, 1))

        moments = torch.stack(side_by_side(unexpected, range(len(probes)), device)).mean(0)
        matching = whitening(moments, _MATCH_SHRINKAGE)

        def into_bank_space(part: Tensor) -> Tensor:
            return part.copy_(_project(part, centre, matching)).abs().amax((0, 1))

        # Fresh memory is slow, so the probes give theirs to their projections, and those to their leftovers.
        peaks = torch.stack(side_by_side(into_bank_space, probes.split(4), device))
        step = peaks.amax(0).float().clamp(min=1e-3) * (1.25 / 127)
        bank, norms = _deposits(banked, centre, matching, step)
        detail = _detail(good)
        unwhitened = cls(
            centre=centre,
            keys=keys[kept],
            matching=matching,
            bank=bank,
            step=step,
            bank_norms=norms,
            whitenings=torch.empty(0),
            importance=detail**_DETAIL_POWER,
        )
        in_place, anywhere = probes, torch.empty_like(probes)

        def leave(piece: slice) -> None:
            query, near = probes[piece], unwhitened._neighbours(index[piece], weights[piece], like)
            in_place[piece], anywhere[piece] = near.left_in_place(query), near.left_anywhere(query)

        side_by_side(leave, even_pieces(len(probes), piece_size(device, patches), device), device)
        sizes = 1 / matching.norm(dim=0)
        fit = partial(
            _fit_scoring, sizes=sizes, detail=detail, groups=groups[probed], count=len(groups.unique())
        )
        whitenings = zip(*side_by_side(fit, [in_place, anywhere], device), strict=True)
        # Energies are in per cent of the variance of the tokens.
        unit = 10 / (variance + 1e-6).sqrt()
        whole, *folds = (replace(unwhitened, whitenings=torch.stack(pair) * unit) for pair in whitenings)
        return whole, [partial(whole._without_kin, fold, groups[kept]) for fold in folds]

    def taught(self, good: Encoded) -> Self:
        bank, norms = _deposits(good, self.centre, self.matching, self.step)
        return replace(
            self,
            keys=torch.cat([self.keys, good.keys(self.centre)]),
            bank=torch.cat([self.bank, bank]),
            bank_norms=torch.cat([self.bank_norms, norms]),
        )

    def lean(self, dtype: torch.dtype) -> Self:
        return replace(
            self,
            keys=self.keys.half(),
            matching=self.matching.to(dtype),
            whitenings=self.whitenings.to(dtype),
        )

    def __call__(self, features: Features) -> dict[str, Evidence]:
        return self._evidence(features, self._distances(features))

    def _without_kin(
        self, fold: Self, banked: Tensor, features: Features, groups: Tensor
    ) -> dict[str, Evidence]:
        return fold._evidence(features, _apart(self._distances(features), groups[:, None] == banked))

    @cached_property
    def _key_norms(self) -> Tensor:
        return torch.cat([part.float().square().sum(1) for part in self.keys.split(_KEYS_IN_CACHE)])

    def _distances(self, features: Features) -> Tensor:
        keys = features.key(self.centre)
        widened = keys.is_cpu and self.keys.dtype != keys.dtype
        parts = self.keys.split(_KEYS_IN_CACHE if widened else len(self.keys))
        pairs = torch.cat([products(part.float(), keys) for part in parts]).T
        squares = torch.add(self._key_norms, pairs, alpha=-2) + keys.square().sum(1, keepdim=True)
        return squares.clamp(min=0).sqrt()

    def _evidence(self, features: Features, distances: Tensor) -> dict[str, Evidence]:
        query = _project(features.tokens, self.centre, self.matching)
        near = self._neighbours(*nearest(distances), features)
        in_place = self._heat(near.left_in_place(query), 0, features) * self.importance
        # `memory` rests on a few patches. One that is like no other is also unlike those in its place.
        out_of_place, suspects = in_place.topk(_count(in_place, _SUSPECT_SHARE, _LEAST_SUSPECTS))
        leftovers = near.left_anywhere(query.gather(1, suspects[..., None].expand(-1, -1, query.shape[2])))
        exact = self._heat(leftovers, 1, features) * self.importance[suspects]
        # The others' heat only shades the picture, and falls as that of the suspects did.
        fall = exact.sum(1, keepdim=True) / (out_of_place.sum(1, keepdim=True) + 1e-12)
        smooth = _smoothed(in_place, features.grid)
        return {
            "exemplar": Evidence(_worst(smooth, _count(smooth, _EXEMPLAR_SHARE)), smooth),
            "memory": Evidence(
                _worst(exact, _count(in_place, _MEMORY_SHARE)), (in_place * fall).scatter(1, suspects, exact)
            ),
        }

    @cached_property
    def _byte_whitenings(self) -> list[Product]:
        return [product(Linear(matrix.T, torch.zeros(len(matrix)))) for matrix in self.whitenings.float()]

    def _heat(self, leftovers: Tensor, energy: int, like: Features) -> Tensor:
        if like.in_bytes:
            whitened = self._byte_whitenings[energy](leftovers)
        else:
            whitened = leftovers @ self.whitenings[energy].to(leftovers.dtype)
        lengths: Tensor = torch.linalg.vector_norm(whitened, dim=2, dtype=torch.float32)
        return lengths.square() / whitened.shape[2]

    def _neighbours(self, index: Tensor, weights: Tensor, like: Features) -> Neighbours:
        step, norms = self.step.to(like.tokens.dtype), self.bank_norms[index]
        if like.in_bytes:
            return ByteNeighbours(step, norms, weights, self.bank, index)
        if runs_programs(like.tokens):
            return GpuNeighbours(step, norms, weights, self.bank, index)
        levels = self.bank.index_select(0, index.flatten()).unflatten(0, index.shape)
        return FloatNeighbours(step, norms, weights, levels.to(step.dtype))
