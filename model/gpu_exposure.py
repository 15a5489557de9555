"""`exposure.mean_levels` in one pass over the pixels. torch takes twelve."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from normalworld.model.gpu_steps import launch

_TILE = 16, 64


@triton.jit(do_not_specialize=["height", "width"])
def _add_up(
    pixels: tl.tensor,
    sums: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    tall: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    """The two sums of a strip of rows."""
    picture, rows = tl.program_id(1), tl.program_id(0) * tall + tl.arange(0, tall)[:, None]
    even = tl.program_id(0) * tall + 2 * tl.arange(0, tall // 2)[:, None]
    pixels += picture.to(tl.int64) * height * width * 3
    grey, steps = tl.zeros((tall // 2, wide // 2), tl.int32), tl.zeros((tall, wide), tl.int32)
    for start in range(0, width, wide):
        columns = start + 2 * tl.arange(0, wide // 2)[None, :]
        for colour in tl.static_range(3):
            grey += tl.load(
                pixels + (even * width + columns) * 3 + colour, (even < height) & (columns < width), 0
            )
        columns = start + tl.arange(0, wide)[None, :]
        green, inside = pixels + (rows * width + columns) * 3 + 1, (rows < height - 1) & (columns < width - 1)
        own = tl.load(green, inside, 0).to(tl.int32)
        steps += tl.abs(tl.load(green + 3, inside, 0) - own) + tl.abs(
            tl.load(green + 3 * width, inside, 0) - own
        )
    sums += 2 * (picture * tl.num_programs(0) + tl.program_id(0))
    tl.store(sums, tl.sum(grey) / (3 * tl.cdiv(height, 2) * tl.cdiv(width, 2)))
    tl.store(sums + 1, tl.sum(steps) / (height * width))


def mean_levels(pixels: Tensor) -> tuple[Tensor, Tensor]:
    batch, height, width, _ = pixels.shape
    shares = pixels.new_empty(batch, cdiv(height, _TILE[0]), 2, dtype=torch.float32)
    launch(_add_up, (shares.shape[1], batch), pixels, pixels.contiguous(), shares, height, width, *_TILE)
    grey, steps = shares.sum(1).unbind(1)
    return grey, steps
