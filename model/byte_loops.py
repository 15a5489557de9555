"""The passes between the products in bytes, compiled by Numba. torch would need several for each.

Rows are tokens. A `scale` is what one level of a row or column stands for. A `middle` holds one level, the
middle one of those in use, which stands for 0 in a number of either sign.
"""

import numpy as np
from numpy import float32, int32
from numpy.typing import NDArray

from normalworld.model.byte_numbers import Floats, greater
from normalworld.model.byte_products import Levels, Sums, level_room
from normalworld.model.byte_runs import in_runs, least_scale
from normalworld.model.compiling import compiled

# float32, or the bits of bfloat16, which NumPy lacks.
Reals = NDArray[np.float32 | np.int16]

# Any centre gives the same result but for rounding, so it is the mean of a few tokens.
_STRIDE = 11
_CACHED_ROWS = 12
# GELU never goes below -0.17. That gets the levels under its zero, and a row's largest value those above.
GELU_ZERO_BY_MIDDLE, _GELU_DIP = 7 / 32, 0.172
# The normal distribution less a half, as a polynomial in odd powers. With it GELU is right within 0.0006.
_NORMAL_REACH = 3.8
_NORMAL = (0.3960968, -0.062143052, 0.0076836913, -0.0005913282, 2.5033734e-05, -4.4167007e-07)
TINY = 1e-20


@compiled
def _gelu(x: float32) -> float32:
    reach, (a, b, c, d, e, f) = float32(_NORMAL_REACH), _NORMAL
    z = -greater(-greater(x, -reach), -reach)
    zz = z * z
    odd = float32(d) + zz * (float32(e) + zz * float32(f))
    odd = float32(a) + zz * (float32(b) + zz * (float32(c) + zz * odd))
    return float32(x * (float32(0.5) + z * odd))


@compiled
def round_rows(
    rows: Floats, gains: Floats, centre: Floats, zero: int, levels: Levels, scales: Floats, room: Floats
) -> None:
    """Of each row times its gain, less the centre."""
    count, channels = rows.shape
    for r in range(count):
        most = float32(0)
        for c in range(channels):
            value = rows[r, c] * gains[r] - centre[c]
            most = greater(most, abs(value))
            if in_runs(levels):
                room[c] = value
        scale = most * float32(1 / (zero - 1)) + float32(TINY)
        scales[r] = greater(scale, least_scale(room, room)) if in_runs(levels) else scale
    for r in range(count):
        gain, rate = gains[r], float32(1) / scales[r]
        for c in range(channels):
            levels[r, c] = int32((rows[r, c] * gain - centre[c]) * rate + float32(zero + 0.5))


@compiled
def _gain(rows: Floats, row: int, epsilon: float) -> float32:
    """What normalises the row, or 1 without an `epsilon`."""
    if not epsilon:
        return float32(1)
    squares = float32(0)
    for c in range(rows.shape[1]):
        squares += rows[row, c] * rows[row, c]
    return float32(1 / np.sqrt(squares / float32(rows.shape[1]) + float32(epsilon)))


@compiled
def round_about_centre(rows: Floats, epsilon: float, middle: Levels) -> tuple[Levels, Floats]:
    """A picture's tokens less their centre, and the centre as a last row.

    With an `epsilon` they are normalised first, for which their channels need a mean of 0.
    """
    count, channels = rows.shape
    levels, zero = level_room(count + 1, channels, middle.dtype), int(middle[0])
    scales, gains = np.empty(count + 1, float32), np.empty(count, float32)
    centre, some = np.zeros((1, channels), float32), range(count // 2 % _STRIDE, count, _STRIDE)
    for r in some:
        share = _gain(rows, r, epsilon) * float32(1 / len(some))
        for c in range(channels):
            centre[0, c] += rows[r, c] * share
    room, none = np.empty(channels, float32), np.zeros(channels, float32)
    round_rows(centre, np.ones(1, float32), none, zero, levels[count:], scales[count:], room)
    for c in range(channels):
        centre[0, c] = (float32(levels[count, c]) - zero) * scales[count]
    for first in range(0, count, _CACHED_ROWS):
        part = slice(first, min(first + _CACHED_ROWS, count))
        for r in range(first, part.stop):
            gains[r] = _gain(rows, r, epsilon)
        round_rows(rows[part], gains[part], centre[0], zero, levels[part], scales[part], room)
    return levels, scales


@compiled
def round_gelu(
    sums: Sums, gains: Floats, steps: Floats, offsets: Floats, middle: Levels, levels: Levels, scales: Floats
) -> None:
    """Of the sums times their rows' gains and their columns' steps, plus the offsets."""
    count, channels = levels.shape
    zero = GELU_ZERO_BY_MIDDLE * middle[0]
    above = 2 * (middle[0] - 1.0) - zero
    row, room = np.empty(channels, float32), np.empty(channels, float32)
    for r in range(count):
        gain, most = gains[r], float32(0)
        for c in range(channels):
            value = float32(float32(sums[r, c]) * steps[c] * gain + offsets[c])
            row[c], most = _gelu(value), greater(most, value)
        scale = float32(max(float(most) / above, _GELU_DIP / zero))
        scales[r] = greater(scale, least_scale(row, room)) if in_runs(levels) else scale
        rate = float32(1) / scales[r]
        for c in range(channels):
            levels[r, c] = int32(row[c] * rate + float32(zero + 0.5))


@compiled
def gelu_of_sums(sums: Sums, gains: Floats, steps: Floats, offsets: Floats, rows: Reals) -> None:
    """As `round_gelu`, unrounded."""
    for r in range(len(rows)):
        gain = gains[r]
        for c in range(rows.shape[1]):
            value = _gelu(float32(sums[r, c]) * steps[c] * gain + offsets[c])
            if isinstance(rows[0, 0], np.int16):
                rows[r, c] = float32(value).view(int32) + 0x8000 >> 16
            else:
                rows[r, c] = value
