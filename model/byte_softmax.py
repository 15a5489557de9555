"""Means under softmax weights, with both products in integers. A few queries at a time stay in the cache."""

import math

import numpy as np
from numpy import float32, int32

from normalworld.model.byte_numbers import Floats, as_float, greater
from normalworld.model.byte_products import (
    MIDDLE,
    Level,
    Levels,
    SignedLevels,
    Sums,
    aligned,
    level_room,
    multiply,
    packed,
    packed_transpose,
)
from normalworld.model.byte_tiles import LANES, ROWS
from normalworld.model.compiling import compiled

# The more bytes of keys each reading takes from the outer caches, the more queries share it.
_KEY_BYTES_PER_TILE, _MOST_TILES = 30_000, 10
# Read as a float, the integer `_ONE` + x * `_OCTAVE` is 2 ** x, or up to 6% more. The mean of two such
# readings, half an octave apart, is even to within 0.8%.
_OCTAVE, _ONE = 2**23, 127 * 2**23
_NAT = _OCTAVE * math.log2(math.e)
# The largest weight stays this far below the last level, and the least is as good as none.
_SPARE_OCTAVES, _SPAN_OCTAVES = 1.07, 35
# Products are within 2 ** 27 of 0, and a bias is held to this far below it.
_LOWEST = -(2**29)
# The golden ratio in 16 bits. Its multiples are even over any run of keys.
_GOLDEN = 40503


@compiled
def weigh(
    queries: Levels, keys: SignedLevels, unit: float, bias: Floats, values: SignedLevels, means: Floats
) -> None:
    """`means` becomes softmax((queries - MIDDLE) @ keys.T * unit + bias) @ values."""
    if not len(keys) or keys.shape[1] % 16:
        raise ValueError("int8 needs one key or more, whose channels are a multiple of 16")
    columns, pool = packed_transpose(keys), packed(values)
    size, width = keys.shape[1], len(columns) * LANES
    step = ROWS * min(1 + keys.size // _KEY_BYTES_PER_TILE, _MOST_TILES)
    products, sums = aligned(step * width).reshape(step, width), aligned(step * size).reshape(step, size)
    weights = level_room(step, width, Level)
    start, dither = aligned(width), aligned(width).view(float32)
    zeros, shares = np.zeros(max(width, size), int32), np.empty(step, float32)

    multiply(np.full((1, size), MIDDLE, Level), columns, zeros, products)
    rate, most = int32(min(max(unit * _NAT + 0.5, 1), _SPAN_OCTAVES * _OCTAVE)), bias[0]
    for key in range(len(keys)):
        most = greater(most, bias[key])
    start[len(keys) :], gain = 2 * _LOWEST, float32(_NAT / rate)
    for key in range(len(keys)):
        start[key] = int32(greater((bias[key] - most) * gain, float32(_LOWEST))) - products[0, key]
    for key in range(width):
        dither[key] = float32(int32(key * _GOLDEN & 0xFFFF)) * float32(2**-16)
    # Thousands of keys get fewer levels, so that no weighted sum overflows.
    top = int32((math.log2(min(2 * MIDDLE, 2**31 / MIDDLE / len(keys))) - _SPARE_OCTAVES) * _OCTAVE)

    for first in range(0, len(means), step):
        count = min(step, len(means) - first)
        multiply(queries[first : first + count], columns, start, products)
        _round_softmax(products[:count], rate, top, dither, weights, shares)
        multiply(weights[:count], pool, zeros, sums)
        for r in range(count):
            share = shares[r]
            for c in range(size):
                means[first + r, c] = float32(sums[r, c]) * share


@compiled
def _round_softmax(
    logits: Sums, rate: int32, top: int32, dither: Floats, levels: Levels, shares: Floats
) -> None:
    """Exponentials as levels, and one over each row's total. `_OCTAVE / rate` of logit is an octave.

    Most are below one level, and together they matter. With a dither of 0 to 1 they keep their sum.
    """
    (count, keys), span = logits.shape, _SPAN_OCTAVES * _OCTAVE // rate
    for r in range(count):
        most = int32(2 * _LOWEST)
        for key in range(keys):
            most = max(most, logits[r, key])
        shares[r] = int32(most).view(float32)
    # Apart from the loop above, so that no row waits for its greatest logit.
    for r in range(count):
        most = float32(shares[r]).view(int32)
        least, total = int32(most - span), int32(0)
        shift = int32(_ONE + top - most * rate)
        for key in range(keys):
            bits = int32(max(logits[r, key], least) * rate + shift)
            level = int32(as_float(bits + _OCTAVE // 2) * float32(0.5**0.5) + (as_float(bits) + dither[key]))
            levels[r, key], total = level, int32(total + level)
        shares[r] = float32(1) / float32(total)
