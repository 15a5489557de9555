"""Two energies for parts that lie anywhere, which no statistic of places can count.

`area` measures all loose parts together, by colour and thickness, and holds when they touch. `inventory`
makes each part a hyperedge of its own, measures it, and compares the sorted measures with the usual ones.
It tells a short screw from a long one, and stands aside when two parts have run together.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from normalworld.model.features import Encoded, Features, evenly
from normalworld.model.foreground import Segments, fit_scene, segment
from normalworld.model.kernels import PATCH
from normalworld.model.term import Evidence, Judge, Term, outside_folds

MAX_PARTS = 96
_SCENE_PICTURES = 32
_FITTED_PICTURES = 128
_COLOURS = 4
_LOOKS = 2
_BLUR_LEVELS = 3
# Parts are loose if what differs from the fixed scene is this large and this steady in good pictures, and
# lies this much in whole parts, not in the specks that noise and texture make.
_LEAST_AREA = 0.002
_MOST_AREA_SPREAD = 0.08
_LEAST_SOLID = 0.8
_LEAST_PICTURES = 4
# With fewer pictures in a mode, one of them could set it.
_LEAST_TAUGHT = 3
# In halved pixels.
_LEAST_PART = 6.0
# A sorted area this many spreads above its usual value, among too few parts, is two parts together.
_MERGED = 4.0
# As a share of a measure. Compression alone moves a small part's colour by about a hundredth.
_LEAST_SPREAD = 0.02
_MAD_TO_DEVIATION = 1.4826


def _fit_segments(good: Encoded) -> tuple[Tensor, Tensor, Segments]:
    scene, level = fit_scene(good)
    pieces = good.in_lanes(lambda few: segment(few.pixels, scene, level))
    return scene, level, Segments(*map(torch.cat, zip(*pieces, strict=True)))


def _median(values: Tensor) -> Tensor:
    return values.quantile(0.5, dim=0)


def _spread(values: Tensor) -> Tensor:
    return _MAD_TO_DEVIATION * _median((values - _median(values)).abs())


def _members(eras: Tensor) -> list[Tensor]:
    return [(eras == era).nonzero()[:, 0] for era in eras.unique()]


def _modes(eras: Tensor) -> Tensor:
    """The eras numbered from 0 without gaps. The pictures of one that is too small join the largest."""
    sizes = eras.bincount()
    modes: Tensor = eras.where(sizes[eras] >= _LEAST_TAUGHT, sizes.argmax()).unique(return_inverse=True)[1]
    return modes


def _fit_palette(segments: Segments) -> Tensor:
    """The colours of the parts by k-means, as a linear map (colour, RGB + 1) to the logits of each."""
    colours = segments.relit.permute(0, 2, 3, 1)[segments.cover >= segments.cover.max() * 0.9]
    colours = colours[evenly(len(colours), 20_000)]
    axis = torch.linalg.eigh(colours.T.cov(correction=0))[1][:, -1]
    centres = torch.stack(
        [part.mean(0) for part in colours[(colours @ axis).argsort()].tensor_split(_COLOURS)]
    )
    for _ in range(8):
        members = functional.one_hot(torch.cdist(colours, centres).argmin(1), _COLOURS).float()
        centres = (members.T @ colours + centres) / (members.sum(0)[:, None] + 1)
    softness = colours.var(0, correction=0).sum() / 2 + 1e-6
    return torch.cat([2 * centres, -centres.square().sum(1, keepdim=True)], dim=1) / softness


def _blur_and_halve(fields: Tensor) -> Tensor:
    fields = functional.pad(fields, (2, 2, 2, 2))
    for _ in range(2):
        taps = fields.unfold(2, 5, 2)
        fields = (
            (taps[..., 0] + taps[..., 4] + 4 * (taps[..., 1] + taps[..., 3]) + 6 * taps[..., 2]) / 16
        ).mT
    return fields


def _totals(segments: Segments, palette: Tensor) -> Tensor:
    """The area of the parts and of each colour, and how much of it each coarser blur takes away."""
    logits = palette[:, :3] @ segments.relit.flatten(2) + palette[:, 3:]
    colours = logits.softmax(1).unflatten(2, segments.cover.shape[1:])
    fields = functional.pad(colours, (0, 0, 0, 0, 1, 0), value=1.0) * segments.cover[:, None]
    sums = [fields.sum((2, 3)), fields.square().sum((2, 3))]
    for level in range(1, _BLUR_LEVELS + 1):
        fields = _blur_and_halve(fields)
        sums.append(fields.square().sum((2, 3)) * 4**level)
    return torch.cat([sums[0], -torch.stack(sums, dim=1).diff(dim=1).flatten(1)], dim=1)


def _largest(segments: Segments, count: int) -> tuple[Tensor, Tensor]:
    """The areas and the roots of the largest parts."""
    weight = segments.cover.flatten(1)
    return torch.zeros_like(weight).scatter_add(1, segments.roots, weight).topk(count)


def _measure_parts(segments: Segments, looks: Tensor, slots: int, least: Tensor) -> Tensor:
    """Measures (batch, part, measure) of the largest parts, area first. All are 0 where there is no part.

    `looks` (batch, look, row, column) are tokens along a few axes. A part's mean is its hyperedge token.
    """
    relit, cover, places = segments
    (_, height, width), weight = cover.shape, cover.flatten(1)
    area, roots = _largest(segments, slots)

    def means(fields: Tensor) -> Tensor:
        sums = torch.zeros_like(fields).scatter_add(
            2, places[:, None].expand_as(fields), fields * weight[:, None]
        )
        return sums.gather(2, roots[:, None].expand(-1, fields.shape[1], -1)) / area[:, None].clamp(min=1e-3)

    # Moments are about each part's root, which keeps their sums small enough for float32.
    here = torch.arange(height * width, device=cover.device)
    y, x = (axis - axis[places] for axis in ((here // width).float(), (here % width).float()))
    looks = functional.interpolate(looks, (height, width), mode="bilinear")
    fields = torch.cat(
        [torch.stack([y, x, y * y, x * x, x * y], dim=1), relit.flatten(2), looks.flatten(2)], dim=1
    )
    moments, colour, look = means(fields).split([5, 3, looks.shape[1]], dim=1)
    mean_y, mean_x, yy, xx, xy = moments.unbind(1)
    yy, xx, xy = yy - mean_y.square(), xx - mean_x.square(), xy - mean_x * mean_y
    inertia = (xx + yy).clamp(min=0)
    elongation = ((xx - yy).square() + 4 * xy.square()).sqrt()
    shape = [
        area,
        (inertia + elongation).sqrt(),
        (inertia - elongation).clamp(min=0).sqrt(),
        inertia / area.clamp(min=1),
    ]
    brightness = colour.sum(1, keepdim=True).clamp(min=1e-3)
    measures = torch.cat([torch.stack(shape, dim=1), colour[:, ::2] / brightness, brightness, look], dim=1)
    return (measures * (area >= least)[:, None]).mT


def _part_areas(segments: Segments) -> Tensor:
    areas = _largest(segments, MAX_PARTS)[0]
    return areas * (areas >= _LEAST_PART)


@dataclass(frozen=True)
class LooseParts(Term):
    scene: Tensor
    level: Tensor
    least: Tensor  # half the smallest usual part: anything less is a speck
    palette: Tensor
    look_centre: Tensor  # channel
    look_axes: Tensor  # channel, look
    # The kit has one usual state, its mode, at the fit. A refit adds one for each era.
    totals_mean: Tensor  # mode, total
    totals_whitening: Tensor
    usual: Tensor  # mode, rank, measure
    usual_spread: Tensor  # rank, measure

    @classmethod
    def applies(cls, good: Encoded, groups: Tensor) -> bool:
        segments = _fit_segments(good.some(evenly(len(good), _SCENE_PICTURES)))[2]
        areas = _part_areas(segments).sum(1)
        area = areas.median()
        return (
            len(groups.unique()) >= _LEAST_PICTURES
            and bool(area > _LEAST_AREA * segments.cover[0].numel())
            and bool(_spread(areas) < _MOST_AREA_SPREAD * area)
            and bool(area > _LEAST_SOLID * segments.cover.sum((1, 2)).median())
        )

    @classmethod
    def fit(cls, good: Encoded, groups: Tensor) -> Self:
        measuring = cls._fit_measuring(good)
        return measuring._with_usual(*measuring._measure_all(good), torch.zeros_like(groups))

    @classmethod
    def cross_fit(cls, good: Encoded, groups: Tensor, eras: Tensor) -> tuple[Self, list[Judge]]:
        if len(groups.unique()) < _SCENE_PICTURES and not eras.any():
            return super().cross_fit(good, groups, eras)
        # No one picture moves the median of so many, so the folds share the scene and the measures.
        measuring = cls._fit_measuring(good)
        some = torch.cat([era[evenly(len(era), _FITTED_PICTURES)] for era in _members(eras)])
        totals, ranked, eras = *measuring._measure_all(good.some(some)), eras[some]
        folds = [
            measuring._with_usual(totals[seen], ranked[seen], eras[seen])
            for seen in outside_folds(groups[some])
        ]
        return measuring._with_usual(totals, ranked, eras), [fold.judge for fold in folds]

    @classmethod
    def _fit_measuring(cls, good: Encoded) -> Self:
        some = good.spread(_SCENE_PICTURES)
        scene, level, segments = _fit_segments(some)
        on_parts = _by_patch(segments.cover)
        tokens = some.tokens[on_parts >= on_parts.max() / 4].float()
        variances, axes = torch.linalg.eigh(tokens.T.cov(correction=0))
        areas = _part_areas(segments).quantile(0.25, dim=0)
        parts = max(int((areas > 0).sum()), 1)
        unfitted = torch.empty(0)
        return cls(
            scene=scene,
            level=level,
            least=(areas[parts - 1] / 2).clamp(min=_LEAST_PART),
            palette=_fit_palette(segments),
            look_centre=tokens.mean(0),
            look_axes=axes[:, -_LOOKS:] / (variances[-_LOOKS:] + 1e-6).sqrt(),
            totals_mean=unfitted,
            totals_whitening=unfitted,
            usual=torch.empty(1, min(parts + 4, MAX_PARTS)),
            usual_spread=unfitted,
        )

    def _measure_all(self, good: Encoded) -> tuple[Tensor, Tensor]:
        totals, ranked = zip(*good.in_lanes(lambda few: self._measure(few)[1:]), strict=True)
        return torch.cat(totals), torch.cat(ranked)

    def _with_usual(self, totals: Tensor, ranked: Tensor, eras: Tensor) -> Self:
        """Each era gives a mode, and then each picture goes to the mode that suits it best."""
        modes = _modes(eras.to(totals.device))
        fitted = self._with_modes(totals, ranked, modes)
        if modes.any():
            area, inventory = fitted._energies(totals, ranked)
            fitted = self._with_modes(totals, ranked, _modes((area * inventory.clamp(min=1)).argmin(1)))
        return fitted

    def _with_modes(self, totals: Tensor, ranked: Tensor, modes: Tensor) -> Self:
        centres, usual = (
            torch.stack([_median(measures[modes == mode]) for mode in modes.unique()])
            for measures in (totals, ranked)
        )
        # Few pictures make some spreads small by chance, and those of empty ranks are 0.
        spread, most = _spread(ranked - usual[modes]), usual.amax(0)
        filled = max(int((most[:, 0] > 0).sum()), 1)
        relative = _median((spread / (most + 1e-6))[:filled]).clamp(min=_LEAST_SPREAD)
        spread = spread.maximum(0.7 * relative * most.maximum(most[filled - 1])) + 1e-6
        offset, whitening = _fit_gaussian(totals - centres[modes])
        return replace(
            self, totals_mean=centres + offset, totals_whitening=whitening, usual=usual, usual_spread=spread
        )

    def taught(self, good: Encoded) -> Self:
        if len(good) < _LEAST_TAUGHT:
            return self
        totals, ranked = self._measure_all(good)
        return replace(
            self,
            totals_mean=torch.cat([self.totals_mean, _median(totals)[None]]),
            usual=torch.cat([self.usual, _median(ranked)[None]]),
        )

    def __call__(self, features: Features) -> dict[str, Evidence]:
        cover, totals, ranked = self._measure(features)
        area, inventory = self._energies(totals, ranked)
        heat = _by_patch(cover)
        return {
            "area": Evidence(area.amin(1), heat, pinpoints=False),
            "inventory": Evidence(inventory.amin(1), heat, pinpoints=False),
        }

    def _energies(self, totals: Tensor, ranked: Tensor) -> tuple[Tensor, Tensor]:
        """Each is (batch, mode)."""
        area = ((totals[:, None] - self.totals_mean) @ self.totals_whitening).square().mean(2)
        scores = (ranked[:, None] - self.usual) / self.usual_spread
        too_few = (ranked[:, None, :, 0] > 0).sum(2) < (self.usual[..., 0] > 0).sum(1)
        merged = too_few & (scores[..., 0].amax(2) > _MERGED)
        return area, scores.square().flatten(2).topk(3).values.mean(2) * ~merged

    def _measure(self, features: Features) -> tuple[Tensor, Tensor, Tensor]:
        segments = segment(features.pixels, self.scene, self.level)
        # The sigmoid keeps looks positive, so that they sort ahead of the empty ranks.
        looks = ((features.tokens.float() - self.look_centre) @ self.look_axes).sigmoid()
        parts = _measure_parts(
            segments, looks.mT.unflatten(2, features.grid), self.usual.shape[1], self.least
        )
        return segments.cover, _totals(segments, self.palette), parts.sort(dim=1, descending=True).values


def _by_patch(cover: Tensor) -> Tensor:
    return functional.avg_pool2d(cover[:, None], PATCH // 2).flatten(1)


def _fit_gaussian(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and whitening of all but the oddest twentieth, shrunk the more the fewer rows there are."""
    oddness = ((rows - _median(rows)) / (_spread(rows) + 1e-3)).square().mean(1)
    rows = rows[oddness.argsort()[: len(rows) - len(rows) // 20]].double()
    deviation = rows.std(0, correction=0)
    deviation = deviation + deviation.mean() / 100 + 1e-3
    variances, axes = torch.linalg.eigh((rows / deviation).T.cov(correction=0))
    whitening = axes / (variances.clamp(min=0) + 40 / len(rows) ** 2).sqrt() / deviation[:, None]
    return rows.mean(0).float(), whitening.float()
