"""The hardware's limit: the encoder's products, each at the rate of a large one in its precision."""

from collections import Counter
from functools import partial

import torch
from bench import seconds

from normalworld.model.encoder import COARSE_BLOCKS
from normalworld.model.engine import Engine, Extractor
from normalworld.model.kernels import PATCH, Linear
from normalworld.model.lanes import with_idle_cores
lazy from normalworld.model.byte_products import aligned, level_room, multiply
lazy from normalworld.model.byte_tiles import ROWS, VNNI
lazy from normalworld.model.byte_weights import COARSE, FINE, in_levels


def operations(engine: Engine, extractor: Extractor) -> Counter[torch.dtype]:
    """For one picture, in each precision."""
    (tokens, channels), depth = extractor.positions.shape, max(extractor.layers)
    square = 2 * tokens * channels**2
    whole = depth * (12 * square + 4 * tokens**2 * channels) + 2 * tokens * channels * 3 * PATCH**2 + square
    if not engine.in_bytes:
        return Counter({engine.dtype: whole})
    if VNNI:
        # The first block's last layer is in floating point.
        return Counter({engine.dtype: 4 * square, torch.int8: whole - 4 * square})
    coarse = COARSE_BLOCKS * 12 * square
    return Counter({torch.int16: whole - coarse, torch.int8: coarse})


def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second in a large matrix product."""
    if not dtype.is_floating_point and not VNNI:
        return _own_rate(dtype)
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side).to(device, dtype)
    product = torch._int_mm if dtype == torch.int8 else torch.mm
    return 2 * side**3 / seconds(partial(product, matrix, matrix), repeats=5)


def _own_rate(dtype: torch.dtype) -> float:
    """torch has no quick, exact product of integers for these CPUs. Ours, with its weights in the cache."""
    rows, inputs, outputs, middle = 8 * ROWS, 1024, 256, COARSE if dtype == torch.int8 else FINE
    layer = in_levels(Linear(torch.randn(outputs, inputs), torch.zeros(outputs)), middle)
    count, cores = 200, torch.get_num_threads()

    def on_a_core(_: slice) -> None:
        levels, sums = level_room(rows, inputs, middle.dtype), aligned(rows * outputs).reshape(rows, outputs)
        for _turn in range(count):
            multiply(levels, layer.weight, layer.start, sums)

    spent = seconds(partial(with_idle_cores, on_a_core, cores), repeats=5)
    return 2 * rows * inputs * outputs * count * cores / spent
