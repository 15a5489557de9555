"""The Triton programs against torch's kernels in float32. Each host compiles them for itself."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from normalworld.model import exposure, gpu_exposure
from normalworld.model.gpu_kernels import GpuKernels
from normalworld.model.gpu_neighbours import GpuNeighbours
from normalworld.model.kernels import PATCH, Kernels, Linear, Steps
from normalworld.model.neighbours import FloatNeighbours

# Those of DINOv2-small, whose programs are then compiled already.
_CHANNELS, _HEADS = 384, 6
# Rounding to float16 gives a tenth of this.
_TOLERANCE = 0.01


def try_programs(device: torch.device, grid: tuple[int, int] = (7, 10)) -> None:
    """Raises `ArithmeticError` unless each row agrees."""
    half, single = (torch.empty(0, device=device, dtype=dtype) for dtype in (torch.float16, torch.float32))
    shape = 2, grid[0] * PATCH, grid[1] * PATCH, 3
    pixels = torch.randint(256, shape, generator=torch.Generator().manual_seed(1)).to(device, torch.uint8)
    found = *_encode(GpuKernels(half), pixels), *_compare(half, grid), *gpu_exposure.mean_levels(pixels)
    exact = *_encode(Kernels(single), pixels), *_compare(single, grid), *exposure.mean_levels(pixels)
    names = "patches", "class tokens", "means", "matches", "grey levels", "contrasts"
    for name, ours, theirs in zip(names, found, exact, strict=True):
        error = float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max())
        if not error <= _TOLERANCE:
            raise ArithmeticError(f"its {name} are off by {error:.1%}")


def _encode(steps: Steps[Any], pixels: Tensor) -> tuple[Tensor, Tensor]:
    random, size = torch.Generator().manual_seed(0), _CHANNELS

    def layer(outputs: int, inputs: int, gain: float = 1.0) -> Linear:
        """Its outputs have a mean of 0, as tokens must."""
        drawn = torch.randn(outputs, inputs + 1, generator=random)
        drawn -= drawn.mean(0)
        return Linear(drawn[:, 1:] * gain / inputs**0.5, drawn[:, 0] / 4)

    def layers() -> Iterator[object]:
        positions = (
            layer(size, pixels[0, ::PATCH, ::PATCH, 0].numel() + 1).weight.T.contiguous().to(steps.like)
        )
        tokens = steps.embedding(layer(size, 3 * PATCH**2, 0.01))(pixels, positions)
        yield tokens
        steps.attention(layer(3 * size, size, 0.6), layer(size, size, 3), _HEADS)(tokens)
        yield tokens
        steps.perceptron(layer(4 * size, size), layer(size, 4 * size), first=False)(tokens)
        yield tokens

    return steps.ending(layer(size, size))(layers(), 3)


def _compare(like: Tensor, grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
    random, patches = torch.Generator().manual_seed(0), grid[0] * grid[1]
    bank = torch.randint(-128, 128, (9, patches, _CHANNELS), generator=random).to(like.device, torch.int8)
    index = torch.rand(2, 9, generator=random).argsort()[:, :8].to(like.device)
    step = (torch.rand(_CHANNELS, generator=random) / 40).to(like)
    query = bank[index[:, 0]].flip(1) * step + torch.randn(2, patches, _CHANNELS, generator=random).to(like)
    weights = torch.rand(2, 8, generator=random).softmax(1).to(like.device)
    shared = step, (bank[index] * step.float()).square().sum(3), weights
    near = (
        GpuNeighbours(*shared, bank, index)
        if like.dtype == torch.float16
        else FloatNeighbours(*shared, bank[index].float())
    )
    # The matches themselves, so that the query cannot hide an error.
    return near.left_in_place(query), query - near.left_anywhere(query)
