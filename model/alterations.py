"""Altered copies of good pictures: harmless ones to fit on, and artificial defects to test with."""

import itertools
import math
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn import functional

from normalworld.model.exposure import contrast
from normalworld.model.features import Encoded, Features, evenly
from normalworld.model.kernels import PATCH

Kind = Literal["pasted", "erased", "moved"]
# A defect's diameter, as a share of the side of a square with the picture's area.
GRADES = {"small": 0.04, "medium": 0.08, "large": 0.16}
_REPEATS = 4


def jittered(pixels: Tensor) -> Tensor:
    """Each picture as a camera might take it again: a little shifted, turned, and lighter or darker."""
    count, height, width, _ = pixels.shape
    turn, right, down, light = torch.rand(4, count, generator=torch.Generator().manual_seed(0)) * 2 - 1
    turn, one = turn * math.radians(2), torch.ones(count)
    # Up to half a patch each way: the grid runs from -1 to 1.
    rows = [
        one,
        -turn * height / width,
        right * PATCH / width,
        turn * width / height,
        one,
        down * PATCH / height,
    ]
    grid = functional.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), [count, 3, height, width], False)
    levels = pixels.cpu().permute(0, 3, 1, 2).float()
    moved = functional.grid_sample(levels, grid, "bicubic", "border", align_corners=False).permute(0, 2, 3, 1)
    return moved.mul(1 + 0.08 * light.view(-1, 1, 1, 1)).round().clamp(0, 255).byte().contiguous()


class Defects(NamedTuple):
    pixels: Tensor
    sources: Tensor  # the picture that each was made from
    grades: list[str]


def artificial_defects(good: Encoded) -> Defects:
    """Regions of each grade pasted from elsewhere, erased, or moved aside, where the pictures have detail."""
    plan = list(itertools.product(range(_REPEATS), get_args(Kind), GRADES))
    sources = evenly(len(good), len(plan)).repeat(len(plan))[: len(plan)]
    generator = torch.Generator().manual_seed(0)
    spoilt = [
        _spoil(one.pixels[0].cpu(), kind, GRADES[grade], generator)
        for one, (_, kind, grade) in zip(good.some(sources).one_by_one(), plan, strict=True)
    ]
    return Defects(torch.stack(spoilt), sources, [grade for *_, grade in plan])


def faded(spoilt: Features, originals: Features, strengths: Tensor) -> Features:
    """Defects that show only in part, each with its strength from 0 to 1.

    The tokens are blended, not made anew: the encoder sees a pale defect almost as well as a plain one.
    """

    def blend(start: Tensor, end: Tensor) -> Tensor:
        shares = strengths.to(start.device)
        mixed = (
            one.float().lerp(other.float(), share)
            for one, other, share in zip(start, end, shares, strict=True)
        )
        return torch.stack(
            [(each if start.is_floating_point() else each.round_()).to(start.dtype) for each in mixed]
        )

    return Features(
        blend(originals.pixels, spoilt.pixels),
        blend(originals.tokens, spoilt.tokens),
        blend(originals.class_token, spoilt.class_token),
        spoilt.in_bytes,
    )


def _spoil(picture: Tensor, kind: Kind, size: float, generator: torch.Generator) -> Tensor:
    height, width, _ = picture.shape
    radius = size * math.sqrt(height * width) / 2
    busy = contrast(picture[None]).flatten().square() + 1e-6
    here, there = (
        divmod(int(place), width) for place in torch.multinomial(busy, 2, True, generator=generator)
    )
    reach = math.ceil(radius) + 3
    window = tuple(slice(max(middle - reach, 0), middle + reach + 1) for middle in here)
    down = torch.arange(height)[window[0], None] - float(here[0])
    across = torch.arange(width)[window[1]] - float(here[1])
    distance, levels = torch.hypot(down, across), picture[window].float()
    if kind == "pasted":
        other = picture.roll((here[0] - there[0], here[1] - there[1]), (0, 1))[window].float()
    elif kind == "erased":
        other = levels[(radius <= distance) & (distance < radius + 3)].median(0).values
    else:
        angle = float(torch.rand(1, generator=generator)) * 2 * math.pi
        shifts = round(radius * math.sin(angle)), round(radius * math.cos(angle))
        other = picture.roll(shifts, (0, 1))[window].float()
    spoilt = picture.clone()
    # A soft rim, so that the defect is found by what it holds and not by a seam.
    spoilt[window] = levels.lerp(other, ((radius - distance) / 3 + 0.5).clamp(0, 1)[..., None]).round().byte()
    return spoilt
