"""The encoder's attention in 8-bit integers, in one call that does not hold the interpreter's lock."""

import numpy as np
from numpy import float32, int32, uintp

from normalworld.model.byte_loops import Floats, Reals, greater, real
from normalworld.model.byte_products import MIDDLE, ROWS, Bytes, aligned
from normalworld.model.byte_softmax import weigh
from normalworld.model.compiling import compiled

# The channels of a head, in every size of DINOv2.
HEAD = 64
# Its square is still a float32.
_LEAST_PEAK = 1e-10


@compiled
def attend(qkv: Reals, gains: Floats, centres: Floats) -> Floats:
    """As `kernels.attend`, of `Scaled` rows with one more than there are tokens.

    A softmax ignores the keys' centre. What the queries' centre adds to the logits is a bias for each key.
    """
    batch, count, channels = len(qkv), qkv.shape[1] - 1, qkv.shape[2] // 3
    heads, rows = channels // HEAD, -(-count // ROWS) * ROWS
    mixed = aligned(batch * count * channels).view(float32).reshape(batch, count, channels)
    levels = aligned(3 * rows * channels // 4).view(np.uint8).reshape(3 * heads, rows, HEAD)
    signed, means = levels.view(np.int8), aligned(count * HEAD).view(float32).reshape(count, HEAD)
    bias = np.empty((heads, count), float32)
    for picture in range(batch):
        own, centre = qkv[picture, :count], centres[picture]
        steps = _steps(own, gains[picture])
        _round(own, gains[picture], steps, centre, levels, bias)
        for head in range(heads):
            query, key, value = head * HEAD, channels + head * HEAD, 2 * channels + head * HEAD
            keys, values = signed[heads + head, :count], signed[2 * heads + head, :count]
            weigh(levels[head], keys, float(steps[query] * steps[key]), bias[head], values, means)
            for r in range(count):
                for c in range(HEAD):
                    place = uintp(value + c)
                    mixed[picture, r, uintp(query + c)] = means[r, c] * steps[place] + centre[place]
    return mixed


@compiled
def _steps(qkv: Reals, gains: Floats) -> Floats:
    """What a level stands for in each channel. Within a head, a query's times a key's is the same in all."""
    peaks, channels = np.full(qkv.shape[1], _LEAST_PEAK, float32), qkv.shape[1] // 3
    for r in range(len(qkv)):
        gain = gains[r]
        for c in range(len(peaks)):
            peaks[c] = greater(peaks[c], abs(real(qkv[r, c]) * gain))
    for first in range(0, channels, HEAD):
        query, key, most = peaks[first:], peaks[channels + first :], float32(0)
        for c in range(HEAD):
            most = greater(most, query[c] * key[c])
        for c in range(HEAD):
            spare = np.sqrt(most / (query[c] * key[c]))
            query[c], key[c] = query[c] * spare, key[c] * spare
    for c in range(len(peaks)):
        peaks[c] *= float32(1 / 127)
    return peaks


@compiled
def _round(qkv: Reals, gains: Floats, steps: Floats, centre: Floats, levels: Bytes, bias: Floats) -> None:
    """Into (part x head, token, channel). Queries are about `MIDDLE`, and the others signed."""
    rates, zeros, line = np.empty_like(steps), np.empty_like(steps), np.empty(len(steps), np.uint8)
    channels = len(steps) // 3
    for c in range(len(steps)):
        rates[c], zeros[c] = 1 / steps[c], (MIDDLE if c < channels else 256) + 0.5
    words, places = line.view(np.int64).reshape(-1, HEAD // 8), levels.view(np.int64)
    for r in range(len(qkv)):
        gain = gains[r]
        for c in range(len(line)):
            line[c] = int32(real(qkv[r, c]) * gain * rates[c] + zeros[c])
        for head in range(len(bias)):
            total = float32(0)
            for c in range(HEAD):
                total += real(qkv[r, uintp(channels + head * HEAD + c)]) * centre[uintp(head * HEAD + c)]
            bias[head, r] = total * gain
        for head in range(len(words)):
            for c in range(HEAD // 8):
                places[head, r, c] = words[head, c]
