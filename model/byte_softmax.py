"""Means under softmax weights, with both products in bytes. A few queries at a time stay in the cache."""

import math

import numpy as np
from numpy import float32, int32

from normalworld.model.byte_loops import Floats, as_float, greater, round_rows
from normalworld.model.byte_products import (
    LANES,
    MIDDLE,
    ROWS,
    Bytes,
    SignedBytes,
    Sums,
    aligned,
    multiply,
    packed,
    packed_transpose,
)
from normalworld.model.compiling import compiled

# The more bytes of keys each reading takes from the outer caches, the more queries share it.
_KEY_BYTES_PER_TILE, _MOST_TILES = 30_000, 10
_NEVER = -1e30
# Read as a float, the integer `_ONE` + x * `_OCTAVE` is nearly 2 ** x. The parabola, of its mantissa from 1
# to 2, is the factor that mends it to within 0.35%.
_OCTAVE, _ONE, _PARABOLA = 2**23, 127 * 2**23, (1.45709, -0.69423, 0.23370)
# The largest weight is just under 255 levels, and the least is no denormal, which would be slow.
_MOST_OCTAVES, _LEAST_OCTAVES = 7.98, -27
# The golden ratio in 16 bits. Its multiples are even over any run of keys.
_GOLDEN = 40503


@compiled
def weigh(
    queries: Floats, keys: SignedBytes, scales: Floats, bias: Floats, values: SignedBytes, means: Floats
) -> None:
    """`means` becomes softmax(queries @ keys.T * scales + bias) @ values."""
    if not len(keys) or keys.shape[1] % 16:
        raise ValueError("int8 needs one key or more, whose channels are a multiple of 16")
    columns, pool = packed_transpose(keys), packed(values)
    size, width = keys.shape[1], len(columns) * LANES
    start, by_key = aligned(width), aligned(3 * width).view(float32).reshape(3, width)
    start[:], by_key[0], by_key[1] = 0, 0, _NEVER
    for key in range(len(keys)):
        total = int32(0)
        for c in range(size):
            total = int32(total + keys[key, c])
        start[key], by_key[0, key], by_key[1, key] = -MIDDLE * total, scales[key], bias[key]
    for key in range(width):
        by_key[2, key] = float32(int32(key * _GOLDEN & 0xFFFF)) * float32(2**-16)

    step = ROWS * min(1 + keys.size // _KEY_BYTES_PER_TILE, _MOST_TILES)
    levels, gains = np.zeros((step, size), np.uint8), np.zeros(step, float32)
    products, sums = aligned(step * width).reshape(step, width), aligned(step * size).reshape(step, size)
    weights = aligned(step * width // 4).view(np.uint8).reshape(step, width)
    shares, zeros = np.empty(step, float32), np.zeros(size, int32)
    ones, origin = np.ones(step, float32), np.zeros(size, float32)
    for first in range(0, len(queries), step):
        count = min(step, len(queries) - first)
        rows = -(-count // ROWS) * ROWS
        round_rows(queries[first : first + count], ones, origin, levels, gains)
        multiply(levels[:rows], columns, start, products)
        _round_softmax(products[:count], gains, by_key, weights, shares)
        multiply(weights[:rows], pool, zeros, sums)
        for r in range(count):
            mean, share = means[first + r], shares[r]
            for c in range(size):
                mean[c] = float32(sums[r, c]) * share


@compiled
def _round_softmax(products: Sums, gains: Floats, by_key: Floats, levels: Bytes, shares: Floats) -> None:
    """Exponentials from 0 to 255, and one over each row's total. `by_key` has scales, bias and a dither.

    Most are below one level, and together they matter. With a dither of 0 to 1 they keep their sum.
    """
    (count, keys), (a, b, c) = products.shape, _PARABOLA
    for r in range(count):
        gain, most = gains[r], float32(_NEVER)
        for key in range(keys):
            logit = float32(float32(products[r, key]) * by_key[0, key] * gain + by_key[1, key])
            products[r, key], most = logit.view(int32), greater(most, logit)
        shares[r] = most
    octaves, top = float32(_OCTAVE * math.log2(math.e)), float32(_ONE + _MOST_OCTAVES * _OCTAVE)
    for r in range(count):
        most, total = shares[r], int32(0)
        for key in range(keys):
            exponent = (as_float(products[r, key]) - most) * octaves + top
            bits = int32(greater(exponent, float32(_ONE + _LEAST_OCTAVES * _OCTAVE)))
            m = as_float(int32(bits & (_OCTAVE - 1) | _ONE))
            level = int32(as_float(bits) * (float32(a) + m * (float32(b) + m * float32(c))) + by_key[2, key])
            levels[r, key], total = level, int32(total + level)
        shares[r] = float32(1) / float32(total)
