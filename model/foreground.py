"""Telling loose parts from what stays in place, and from each other."""

from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from normalworld.model.features import Encoded
from normalworld.model.lanes import side_by_side

# This share of a picture's mean is added to all its levels, so that ratios of dark pixels stay calm.
_PEDESTAL = 0.09
# How far, in halved pixels, the fixed scene may move without showing as a part.
_SLACK = 2
# What moves further shows a rim. A part, unlike a rim, has this share that no move this far explains.
_WIDE_SLACK, _LEAST_CORE = 6, 0.1
_LIGHT_STRIDE = 4
# A pixel whose light is off by more than this share pulls no harder on the estimate: it is on a part.
_LIGHT_CLIP = 0.05
_LABELLING_ROUNDS = 6


class Segments(NamedTuple):
    """Pictures at half their size, cut into loose parts."""

    relit: Tensor  # batch, RGB, y, x
    cover: Tensor  # batch, y, x: how much of each pixel is on a part
    # batch, y x: for a pixel on a part, the one pixel that stands for that part; for any other, itself.
    roots: Tensor


def fit_scene(good: Encoded) -> tuple[Tensor, Tensor]:
    """The `scene` and `level` that `segment` needs."""
    halved = good.in_lanes(lambda few: _halved(few.pixels))
    scene = _fit_bounds(torch.cat(halved))
    departures = side_by_side(lambda few: _departure(_relight(few, scene), scene[1:3]), halved, scene.device)
    return scene, _fit_level(torch.cat(departures))


def segment(pixels: Tensor, scene: Tensor, level: Tensor) -> Segments:
    relit = _relight(_halved(pixels), scene)
    cover = _coverage(_departure(relit, scene[1:3]), level)
    labels = label_parts(cover)
    roots = torch.where(labels > 0, labels - 1, torch.arange(labels.shape[1], device=labels.device))
    weight = cover.flatten(1) * (labels > 0)
    core = (_departure(relit, scene[3:]) > level).flatten(1)
    surplus = torch.zeros_like(weight).scatter_add(1, roots, weight * (core.float() - _LEAST_CORE))
    return Segments(relit, (weight * (surplus.gather(1, roots) > 0)).view_as(cover), roots)


def _halved(pixels: Tensor) -> Tensor:
    """Bytes (batch, height, width, RGB) to levels (batch, RGB, height / 2, width / 2)."""
    levels = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    levels = levels[:, :, ::2] + levels[:, :, 1::2]
    levels = (levels[..., ::2] + levels[..., 1::2]) / 4
    return levels + (_PEDESTAL * levels.mean((2, 3), keepdim=True) + 1e-3)


def dilate(field: Tensor, reach: int) -> Tensor:
    """The greatest value within `reach` pixels, of a field that is never negative."""
    for _ in range(reach):
        padded = functional.pad(field, (1, 1, 1, 1))
        field = padded[..., :-2].maximum(padded[..., 1:-1]).maximum(padded[..., 2:])
        field = field[..., :-2, :].maximum(field[..., 1:-1, :]).maximum(field[..., 2:, :])
    return field


def _fit_bounds(levels: Tensor) -> Tensor:
    """The scene without its loose parts, and its darkest and lightest within each slack: (5, RGB, y, x)."""
    scene = (levels / levels.mean((1, 2, 3), keepdim=True)).median(0).values
    peak = scene.max()
    bounds = ((peak - dilate(peak - scene, slack), dilate(scene, slack)) for slack in (_SLACK, _WIDE_SLACK))
    return torch.stack([scene, *chain.from_iterable(bounds)])


def _relight(levels: Tensor, scene: Tensor) -> Tensor:
    """Take out each picture's own light, as a gain for each colour that slopes across and down."""
    y, x = (torch.linspace(-1, 1, size, device=levels.device) for size in levels.shape[2:])
    planes = torch.stack(torch.broadcast_tensors(y.new_ones(1), 3**0.5 * y[:, None], 3**0.5 * x))
    some = (..., slice(None, None, _LIGHT_STRIDE), slice(None, None, _LIGHT_STRIDE))
    gains = (levels[some] / scene[0][some]).log().flatten(2).flatten(0, 1)
    basis = planes[some].flatten(1)  # nearly orthonormal, so each projection is a step of least squares
    light = functional.pad(gains.sort(1).values[:, gains.shape[1] // 2, None], (0, 2))
    for _ in range(5):
        light = light + (gains - light @ basis).clamp(-_LIGHT_CLIP, _LIGHT_CLIP) @ basis.T / basis.shape[1]
    return levels * (-light @ planes.flatten(1)).exp().view_as(levels)


def _departure(relit: Tensor, bounds: Tensor) -> Tensor:
    """How far each pixel's colour lies outside the bounds: (batch, y, x)."""
    return (relit - relit.clamp(bounds[0], bounds[1])).square().sum(1).sqrt()


def _fit_level(departures: Tensor) -> Tensor:
    """The departure midway between that of the scene and that of the parts, by two-means."""
    values = departures.flatten()[::7]
    level = values.mean()
    for _ in range(20):
        on_part = (values > level).float()
        on_scene = 1 - on_part
        level = ((values @ on_part / on_part.sum()).nan_to_num(1.0) + values @ on_scene / on_scene.sum()) / 2
    return level


def _coverage(departures: Tensor, level: Tensor) -> Tensor:
    """How much of each pixel is on a part. Edges lie at half the part's own contrast, whatever that is."""
    return (4 * departures / dilate(departures, 2).maximum(1.2 * level) - 1.5).clamp(0, 1)


def label_parts(cover: Tensor) -> Tensor:
    """For each pixel (batch, y x), a number that it shares with those of its part; 0 away from all parts.

    Each part is a tree of pixels. A round hangs each tree on the highest root that it touches, then
    shortens the paths, so a fixed few rounds join parts far larger than those worth counting.
    """
    batch, height, width = cover.shape
    solid = cover > 0.75
    numbers = torch.arange(height * width + 1, device=cover.device)
    parent = numbers * functional.pad(solid.flatten(1), (1, 0))

    def around(parent: Tensor) -> Tensor:
        return dilate(parent[:, 1:].view(batch, height, width).int(), 1)

    for _ in range(_LABELLING_ROUNDS):
        highest = functional.pad((around(parent) * solid).flatten(1), (1, 0)).long()
        # Pixels off the parts write to themselves: were all to write to place 0, a GPU would queue them.
        roots = torch.where(parent > 0, parent, numbers)
        parent = highest.scatter_reduce(1, roots, highest, "amax")
        for _ in range(2):
            parent = parent.gather(1, parent)
    return around(parent).flatten(1).long()
