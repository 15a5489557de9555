"""The encoder's attention in 8-bit integers, in one call that does not hold the interpreter's lock."""

import numpy as np
from numpy import float32, int32

from normalworld.model.byte_loops import TINY, Floats, Reals, greater, real
from normalworld.model.byte_products import SignedBytes, aligned
from normalworld.model.byte_softmax import weigh
from normalworld.model.compiling import compiled


@compiled
def attend(qkv: Reals, gains: Floats, centres: Floats, heads: int) -> Floats:
    """As `kernels.attend`, of `Scaled` rows with one more than there are tokens.

    A softmax ignores the keys' centre. What the queries' centre adds to the logits is a bias for each key.
    """
    batch, count, size = len(qkv), qkv.shape[1] - 1, qkv.shape[2] // (3 * heads)
    mixed = aligned(batch * count * heads * size).view(float32).reshape(batch, count, heads, size)
    own = aligned(3 * count * size).view(float32).reshape(3, count, size)
    levels = aligned(count * size // 2).view(np.int8).reshape(2, count, size)
    scales, bias, steps = np.empty(count, float32), np.empty(count, float32), np.empty(size, float32)
    for picture in range(batch):
        parts, centre = qkv[picture].reshape(-1, 3, heads, size), centres[picture].reshape(3, heads, size)
        for head in range(heads):
            for r in range(count):
                gain = gains[picture, r]
                for part in range(3):
                    for c in range(size):
                        own[part, r, c] = real(parts[r, part, head, c]) * gain
            _round_keys(own[1], centre[0, head], levels[0], scales, bias)
            _round_values(own[2], levels[1], steps)
            weigh(own[0], levels[0], scales, bias, levels[1], own[2])
            for r in range(count):
                for c in range(size):
                    mixed[picture, r, head, c] = own[2, r, c] * steps[c] + centre[2, head, c]
    return mixed.reshape(batch, count, heads * size)


@compiled
def _round_keys(keys: Floats, query: Floats, levels: SignedBytes, scales: Floats, bias: Floats) -> None:
    count, size = keys.shape
    for r in range(count):
        most, total = float32(0), float32(0)
        for c in range(size):
            most, total = greater(most, abs(keys[r, c])), total + query[c] * keys[r, c]
        scales[r], bias[r] = most * float32(1 / 127) + float32(TINY), total
    for r in range(count):
        gain = float32(1) / scales[r]
        for c in range(size):
            levels[r, c] = int32(np.rint(keys[r, c] * gain))


@compiled
def _round_values(values: Floats, levels: SignedBytes, scales: Floats) -> None:
    """With a scale for each channel."""
    count, size = values.shape
    most = np.zeros(size, float32)
    for r in range(count):
        for c in range(size):
            most[c] = greater(most[c], abs(values[r, c]))
    for c in range(size):
        scales[c] = most[c] / 127 + TINY
        most[c] = 1 / scales[c]
    for r in range(count):
        for c in range(size):
            levels[r, c] = int32(np.rint(values[r, c] * most[c]))
