"""Two energies that compare a picture with the good pictures most like it.

`exemplar` expects each patch to be like the same patch of those pictures. It sees misplaced parts, and a
label that belongs to another variant. `memory` expects each patch to be like some patch anywhere in them. It
sees small local defects, wherever the part lies. Both whiten what is left over and average the worst patches.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from normalworld.model.encoder import PATCH
from normalworld.model.features import Features, contrast, evenly
from normalworld.model.lanes import piece_size, side_by_side
from normalworld.model.term import Evidence, Term
from normalworld.model.whitening import second_moments, whitening

NEIGHBOURS = 8
_BANK_BYTES = 36 * 2**20
_LEAST_BANK = 48
# About a hundred for each channel. Fewer cost accuracy, more only time.
_COVARIANCE_TOKENS = 36_000
# Shrinkage, as a share of the mean variance. Matching needs much, or it follows noise; scoring needs little.
_MATCH_SHRINKAGE = 0.3
_SCORE_SHRINKAGE = 0.01
# Added, over the square of the number of distinct pictures: a few do not show all the ways that parts vary.
_FEW_PICTURES_SHRINKAGE = 24.0
# In squared whitened distance, where a typical leftover is about 200.
_TEMPERATURE = 140.0
# Even the plainest background counts for half as much as the busiest part: 0.03 ** 0.2.
_LEAST_DETAIL = 0.03
_DETAIL_POWER = 0.2
_SMOOTHING = 0.4
# The shares of the patches that the two energies average.
_EXEMPLAR_SHARE = 0.01
_MEMORY_SHARE = 0.005


def _detail(good: Features) -> Tensor:
    """How busy each patch is in good pictures, up to 1. Dust and noise make plain background misleading."""
    busy = functional.avg_pool2d(contrast(good.spread(32).pixels).mean(0, keepdim=True), PATCH)
    busy = functional.avg_pool2d(busy, 3, stride=1, padding=1, count_include_pad=False).flatten()
    return (busy / (busy.quantile(0.95) + 1e-6)).clamp(_LEAST_DETAIL, 1)


def _most_varied(keys: Tensor, count: int) -> Tensor:
    """Pick pictures one by one, each the farthest from those picked, so that rare variants stay."""
    distances = torch.cdist(keys, keys).fill_diagonal_(-1).cpu()
    picked, to_picked = [0], distances[0]
    while len(picked) < min(count, len(keys)):
        picked.append(int(to_picked.argmax()))
        to_picked = torch.minimum(to_picked, distances[picked[-1]])
    return torch.tensor(sorted(picked))


def _nearest(distances: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest pictures and their weights, which fade to 0 at the next one, so that no score jumps."""
    near, index = distances.topk(min(NEIGHBOURS + 1, distances.shape[1]), largest=False)
    margin = near[:, -1:] - near[:, :-1] + 1e-6
    return index[:, :-1], functional.normalize(margin, p=1)


def _fit_scoring(leftovers: Tensor, back: Tensor, detail: Tensor, shrinkage: float) -> Tensor:
    """Whiten the leftovers of the busy patches, and as much again those that would raise false alarms.

    Shrinkage is towards equal variance of the tokens' own channels, to which `back` leads from the bank's.
    The whitening keeps the mean square, so that energies mean the same in each fold and in the final model.
    """

    def fit(weights: Tensor) -> Tensor:
        moments = back.T @ second_moments(leftovers * weights.sqrt()[..., None].to(leftovers.dtype)) @ back
        matrix = whitening(moments, shrinkage)
        return (
            back @ matrix * ((moments.trace() + 1e-6) / ((matrix.T @ moments @ matrix).trace() + 1e-6)).sqrt()
        )

    busy = detail.square() / detail.square().mean()
    heat = torch.linalg.vector_norm(leftovers @ fit(busy).to(leftovers.dtype), dim=2).float().square()
    alarming = (heat * detail**_DETAIL_POWER).square()
    # Each picture counts alike, so that a stray defect among them teaches little.
    return fit(busy + alarming / (alarming.mean(1, keepdim=True) + 1e-12))


def _smoothed(heat: Tensor, grid: tuple[int, int]) -> Tensor:
    """DINOv2 keeps notes in a few lone patches of plain background. A misplaced part covers several."""
    field = functional.pad(heat.unflatten(1, grid), (1, 1, 1, 1), mode="replicate")
    for _ in range(2):
        field = ((field[:, 1:-1] + _SMOOTHING * (field[:, :-2] + field[:, 2:])) / (1 + 2 * _SMOOTHING)).mT
    return field.flatten(1)


def _worst(heat: Tensor, share: float) -> Evidence:
    return Evidence(heat.topk(max(1, round(share * heat.shape[1]))).values.mean(1), heat)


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
    def fit(cls, good: Features, groups: Tensor) -> Self:
        device, dtype = good.tokens.device, good.tokens.dtype
        _, patches, channels = good.tokens.shape
        probed = evenly(len(good), -(-_COVARIANCE_TOKENS // patches))
        probes = good.tokens[probed]
        centre = probes.mean((0, 1), dtype=torch.float32)
        keys = good.keys(centre)
        kept = _most_varied(keys, max(_BANK_BYTES // (patches * channels), _LEAST_BANK))

        # The probes stand in for new pictures: they meet their near copies last, and never themselves.
        distances = torch.cdist(keys[probed], keys[kept])
        kinship = (groups[probed, None] == groups[kept]).float() + (probed[:, None] == kept)
        index, weights = _nearest(distances + 30 * distances.max() * kinship.to(device))
        mixing = torch.zeros_like(distances).scatter(1, index, weights).to(dtype)
        expected = mixing @ good.tokens[kept].flatten(1)
        matching = whitening(second_moments(probes - expected.view_as(probes)), _MATCH_SHRINKAGE)

        def project(tokens: Tensor) -> Tensor:
            return (tokens - centre.to(dtype)) @ matching.to(dtype)

        step = project(probes).abs().amax((0, 1)).float().clamp(min=1e-3) * (1.25 / 127)
        bank, norms = [], []
        for pictures in kept.split(8):
            levels = (project(good.tokens[pictures]).float() / step).round_().clamp_(-127, 127)
            bank.append(levels.to(torch.int8))
            norms.append(levels.square_() @ step.square())
        detail = _detail(good)
        unwhitened = cls(
            centre=centre,
            keys=keys[kept],
            matching=matching,
            bank=torch.cat(bank),
            step=step,
            bank_norms=torch.cat(norms),
            whitenings=torch.empty(0),
            importance=detail**_DETAIL_POWER,
        )
        pieces = torch.arange(len(probes)).split(piece_size(device, patches))
        leftovers = torch.cat(
            side_by_side(lambda i: unwhitened._leftovers(probes[i], index[i], weights[i]), pieces, device),
            dim=1,
        )
        back = torch.linalg.inv(matching)
        shrinkage = _SCORE_SHRINKAGE + _FEW_PICTURES_SHRINKAGE / len(groups.unique()) ** 2
        whitenings = [_fit_scoring(left, back, detail, shrinkage) for left in leftovers]
        # Energies are in per cent of the variance of the tokens.
        unit = 10 / (second_moments(probes - centre.to(dtype)).trace() / channels + 1e-6).sqrt()
        return replace(unwhitened, whitenings=torch.stack(whitenings) * unit)

    def __call__(self, features: Features) -> dict[str, Evidence]:
        keys = features.keys(self.centre)
        distances = torch.cdist(keys, self.keys, compute_mode="use_mm_for_euclid_dist")
        leftovers = self._leftovers(features.tokens, *_nearest(distances))
        whitened = leftovers.flatten(1, 2) @ self.whitenings.to(leftovers.dtype)
        in_place, anywhere = whitened.float().square().mean(2).view(2, len(features), -1) * self.importance
        return {
            "exemplar": _worst(_smoothed(in_place, features.grid), _EXEMPLAR_SHARE),
            "memory": _worst(anywhere, _MEMORY_SHARE),
        }

    def _leftovers(self, tokens: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """What each of the two expectations leaves unexplained: (2, batch, patch, channel)."""
        dtype = tokens.dtype
        step = self.step.to(dtype)
        query = (tokens - self.centre.to(dtype)) @ self.matching.to(dtype)
        near = self.bank.index_select(0, index.flatten()).to(dtype).view(*index.shape, *tokens.shape[1:])
        in_place = (weights[:, None].to(dtype) @ near.flatten(2)).view_as(query)
        # A softmax over minus the squared distances: the query's own norm cancels, the bank's is a bias.
        bias = weights.log()[..., None] - self.bank_norms[index] / _TEMPERATURE
        bias = (bias - bias.mean((1, 2), keepdim=True)).flatten(1)[:, None].to(dtype)
        pool = near.flatten(1, 2)
        anywhere = torch.baddbmm(bias, query * (step * (2 / _TEMPERATURE)), pool.mT).softmax(2) @ pool
        return query - torch.stack([in_place, anywhere]) * step
