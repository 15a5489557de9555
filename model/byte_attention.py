"""The encoder's attention in 8-bit integers, a head at a time."""

import numpy as np
from numpy import float32, int32, uintp

from normalworld.model.byte_layers import Layer, about_centre, add_layer
from normalworld.model.byte_numbers import Floats, greater
from normalworld.model.byte_products import (
    MIDDLE,
    MOST,
    Level,
    Levels,
    SignedLevel,
    Sums,
    aligned,
    level_room,
    multiply,
)
from normalworld.model.byte_softmax import weigh
from normalworld.model.byte_tiles import LANES
from normalworld.model.compiling import compiled
from normalworld.model.lanes import with_idle_cores

# The channels of a head, in every size of DINOv2.
HEAD = 64
_QKV = 3 * HEAD
# Rounding wants a positive number, and a level drops this again.
_WRAP = int(np.iinfo(Level).max) + 1
# Its square is still a float32.
_LEAST_PEAK = 1e-10


def add_attention(tokens: Floats, project: Layer, join: Layer, epsilon: float) -> None:
    """Of one picture. `project` gives each head's query, key and value side by side."""
    rounded = about_centre(tokens, project, epsilon)
    mixed = aligned(tokens.size).view(float32).reshape(tokens.shape)
    with_idle_cores(lambda heads: _mix(*rounded, project, mixed, heads), tokens.shape[1] // HEAD)
    add_layer(tokens, mixed, join)


@compiled
def _mix(
    levels: Levels, scales: Floats, centres: Floats, project: Layer, mixed: Floats, heads: slice
) -> None:
    sums = aligned(len(levels) * _QKV).reshape(len(levels), _QKV)
    for head in range(heads.start, heads.stop):
        own = slice(head * _QKV, (head + 1) * _QKV)
        multiply(levels, project.weight[own.start // LANES : own.stop // LANES], project.start[own], sums)
        attend(sums, scales, project.steps[own], centres[own], mixed, head * HEAD)


@compiled
def attend(sums: Sums, gains: Floats, steps: Floats, centre: Floats, mixed: Floats, first: int) -> None:
    """One head, into the channels from `first` on. Its inputs are sums x gains (row) x steps + centre.

    A softmax ignores the keys' centre. What the queries' centre adds to the logits is a bias for each key.
    """
    count = len(sums)
    levels = level_room(count, _QKV, Level).reshape(3, count, HEAD)
    means, bias = aligned(count * HEAD).view(float32).reshape(count, HEAD), np.empty(count, float32)
    peaks = _peaks(sums, gains, steps)
    _round(sums, gains, steps, peaks, centre, levels, bias)
    signed, unit = levels.view(SignedLevel), float(peaks[0] * peaks[HEAD]) / MOST**2
    weigh(levels[0], signed[1], unit, bias, signed[2], means)
    for r in range(count):
        for c in range(HEAD):
            value = means[r, c] * (peaks[2 * HEAD + c] * float32(1 / MOST))
            mixed[r, uintp(first + c)] = value + centre[2 * HEAD + c]


@compiled
def _peaks(sums: Sums, gains: Floats, steps: Floats) -> Floats:
    """What the last level stands for in each channel. A query's times a key's is the same in all."""
    peaks, most = np.zeros(_QKV, float32), float32(0)
    for r in range(len(sums)):
        gain = gains[r]
        for c in range(len(steps)):
            peaks[c] = greater(peaks[c], abs(float32(sums[r, c]) * gain))
    for c in range(_QKV):
        peaks[c] = greater(peaks[c] * steps[c], float32(_LEAST_PEAK))
    for c in range(HEAD):
        most = greater(most, peaks[c] * peaks[HEAD + c])
    for c in range(HEAD):
        spare = np.sqrt(most / (peaks[c] * peaks[HEAD + c]))
        peaks[c], peaks[HEAD + c] = peaks[c] * spare, peaks[HEAD + c] * spare
    return peaks


@compiled
def _round(
    sums: Sums, gains: Floats, steps: Floats, peaks: Floats, centre: Floats, levels: Levels, bias: Floats
) -> None:
    """Into (part, token, channel). Queries are about `MIDDLE`, and the others signed."""
    rates, query = np.empty(_QKV, float32), np.empty(HEAD, float32)
    for c in range(_QKV):
        rates[c] = MOST * steps[c] / peaks[c]
    for c in range(HEAD):
        query[c] = centre[c] * steps[HEAD + c]
    for r in range(len(sums)):
        gain, total = gains[r], float32(0)
        for part in range(3):
            zero = float32((_WRAP if part else MIDDLE) + 0.5)
            for c in range(HEAD):
                levels[part, r, c] = int32(
                    float32(sums[r, part * HEAD + c]) * gain * rates[part * HEAD + c] + zero
                )
        for c in range(HEAD):
            total += float32(sums[r, HEAD + c]) * query[c]
        bias[r] = total * gain
