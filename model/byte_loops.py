"""The passes between the products in bytes, compiled by Numba. torch would need several for each.

Rows are tokens. A `scale` is what one level of a row or column of bytes stands for.
"""

from typing import Any

import numpy as np
from numpy import float32, int32
from numpy.typing import NDArray

from normalworld.model.compiling import compiled

Floats = NDArray[np.float32]
# float32, or the bits of bfloat16, which NumPy lacks. At half the size, more of it stays in the cache.
Reals = NDArray[np.float32 | np.int16]
Sums = NDArray[np.int32]
Bytes = NDArray[np.uint8]
SignedBytes = NDArray[np.int8]

# A byte holds normalised values up to four standard deviations either side of its middle.
MIDDLE, LEVELS_PER_UNIT = 128, 32
# GELU never goes below -0.17. That gets the levels under its zero, and a row's largest value those above.
GELU_ZERO, _GELU_DIP = 28, 0.172
# The normal distribution less a half, as a polynomial in odd powers. With it GELU is right within 0.002.
_NORMAL_REACH, _NORMAL = 3.5, (0.3939391, -0.05935486, 0.006554077, -0.0003949996, 9.707826e-06)
_TINY = 1e-20


@compiled
def _greater(bits: int32, value: float32) -> int32:
    """Floats from 0 up sort as their bits do, whose maximum, unlike that of floats, is vectorised."""
    return max(bits, float32(value).view(int32))


@compiled
def _float(bits: int32) -> float32:
    return int32(bits).view(float32)


@compiled
def _real(value: Any) -> float32:
    """One of some `Reals`. A bfloat16 is the upper half of a float32."""
    return _float(int32(value) << 16) if isinstance(value, np.int16) else float32(value)


@compiled
def round_normalised(rows: Floats, epsilon: float, levels: Bytes) -> None:
    """Of rows with a mean of 0."""
    count, channels = rows.shape
    for r in range(count):
        squares = float32(0)
        for c in range(channels):
            squares += rows[r, c] * rows[r, c]
        gain = float32(LEVELS_PER_UNIT / np.sqrt(squares / channels + epsilon))
        for c in range(channels):
            levels[r, c] = min(max(int32(rows[r, c] * gain + float32(MIDDLE + 0.5)), int32(0)), int32(255))


@compiled
def round_rows(rows: Reals, levels: Bytes, scales: Floats) -> None:
    for r in range(len(rows)):
        most = int32(0)
        for c in range(rows.shape[1]):
            most = _greater(most, abs(_real(rows[r, c])))
        scales[r] = _float(most) / 127 + _TINY
        gain = float32(1) / scales[r]
        for c in range(rows.shape[1]):
            levels[r, c] = int32(_real(rows[r, c]) * gain + float32(MIDDLE + 0.5))


@compiled
def round_gelu(rows: Reals, levels: Bytes, scales: Floats) -> None:
    reach, (a, b, c, d, e) = float32(_NORMAL_REACH), _NORMAL
    for r in range(len(rows)):
        most = int32(0)
        for column in range(rows.shape[1]):
            most = _greater(most, _real(rows[r, column]))
        scales[r] = max(float(_float(most)) / (254 - GELU_ZERO), _GELU_DIP / GELU_ZERO)
        gain = float32(1) / scales[r]
        for column in range(rows.shape[1]):
            x = _real(rows[r, column])
            z = min(max(x, -reach), reach)
            zz = z * z
            odd = float32(a) + zz * (float32(b) + zz * (float32(c) + zz * (float32(d) + zz * float32(e))))
            levels[r, column] = int32(x * gain * (float32(0.5) + z * odd) + float32(GELU_ZERO + 0.5))


@compiled
def add_scaled(tokens: Floats, rows: Reals, scales: Floats, bias: Floats) -> None:
    for r in range(len(rows)):
        for c in range(rows.shape[1]):
            tokens[r, c] += _real(rows[r, c]) * scales[r] + bias[c]


@compiled
def round_pairs(qkv: Reals, means: Floats, levels: SignedBytes, scales: Floats, key_bias: Floats) -> None:
    """Queries and keys about their means, from (token, 3 x head, channel) to (3 x head, token, channel).

    What the mean query adds to the logits is `key_bias` (head, token). A softmax ignores the mean key.
    """
    (count, _, size), heads = qkv.shape, len(key_bias)
    for r in range(count):
        for h in range(2 * heads):
            most = int32(0)
            for c in range(size):
                most = _greater(most, abs(_real(qkv[r, h, c]) - means[h, c]))
            scales[h, r] = _float(most) * float32(1 / 127) + float32(_TINY)
        for h in range(2 * heads):
            gain = float32(1) / scales[h, r]
            for c in range(size):
                levels[h, r, c] = int32(np.rint((_real(qkv[r, h, c]) - means[h, c]) * gain))
        for h in range(heads):
            total = float32(0)
            for c in range(size):
                total += means[h, c] * (_real(qkv[r, heads + h, c]) - means[heads + h, c])
            key_bias[h, r] = total


@compiled
def round_values(qkv: Reals, means: Floats, levels: SignedBytes, scales: Floats, sums: Floats) -> None:
    """Likewise, but with a scale and a sum of levels for each (head, channel)."""
    count, (heads, size) = len(qkv), scales.shape
    most = np.zeros((heads, size), int32)
    for r in range(count):
        for h in range(heads):
            for c in range(size):
                most[h, c] = _greater(
                    most[h, c], abs(_real(qkv[r, 2 * heads + h, c]) - means[2 * heads + h, c])
                )
    gains = np.empty((heads, size), float32)
    for h in range(heads):
        for c in range(size):
            scales[h, c] = _float(most[h, c]) / 127 + _TINY
            gains[h, c], sums[h, c] = 1 / scales[h, c], 0
    for r in range(count):
        for h in range(heads):
            for c in range(size):
                level = np.rint((_real(qkv[r, 2 * heads + h, c]) - means[2 * heads + h, c]) * gains[h, c])
                levels[2 * heads + h, r, c] = int32(level)
                sums[h, c] += level


@compiled
def column_means(rows: Reals, means: Floats) -> None:
    means[:] = 0
    for r in range(len(rows)):
        for c in range(len(means)):
            means[c] += _real(rows[r, c]) * float32(1 / len(rows))


@compiled
def round_softmax(
    products: Sums,
    query_scales: Floats,
    key_scales: Floats,
    key_bias: Floats,
    dither: Floats,
    levels: SignedBytes,
    totals: Floats,
) -> None:
    """Exponentials of the logits, from 0 to 255 less `MIDDLE`, and the total of each row.

    Most are below one level, and together they matter. With a dither of 0 to 1 they keep their sum.
    """
    keys = products.shape[1]
    logits, octaves = np.empty(keys, float32), float32(np.log2(np.e))
    for r in range(len(products)):
        scale, most = query_scales[r], int32(0)
        for c in range(keys):
            logits[c] = logit = float32(products[r, c]) * key_scales[c] * scale + key_bias[c]
            most = _greater(most, logit)
        # A float's exponent is 127 more than its power of two. The largest weight is to be just under 255.
        shift, total = float32(127 + 7.98) - _float(most) * octaves, int32(0)
        for c in range(keys):
            exponent = max(logits[c] * octaves + shift, float32(100))
            fraction = exponent - np.floor(exponent)
            # Read as a float, a number's bits are nearly its power of two. The parabola mends the rest.
            bits = int32((exponent + float32(0.344) * fraction * (fraction - float32(1))) * float32(2**23))
            level = int32(_float(bits) + dither[c])
            levels[r, c], total = level - MIDDLE, int32(total + level)
        totals[r] = total


@compiled
def join_heads(
    products: Sums, totals: Floats, scales: Floats, sums: Floats, means: Floats, mixed: Floats
) -> None:
    """The weighted means of the values, from (head, token, channel) to (token, head, channel)."""
    heads, count, size = products.shape
    for r in range(count):
        for h in range(heads):
            share = float32(1) / totals[h, r]
            for c in range(size):
                levels = float32(products[h, r, c]) + float32(MIDDLE) * sums[h, c]
                mixed[r, h, c] = levels * scales[h, c] * share + means[h, c]
