"""Keeping the products of bytes exact on a CPU without VNNI, which sums them in 16 bits.

Its instruction adds two neighbouring products, and clips the result. A *run* is `RUN` such pairs of channels,
evenly spread over a row, whose results are added up in the same 16 bits. That sum may wrap on its way, if it
ends within range. It is at most the length of the run's inputs times that of its weights, so the scales are
chosen to bound both.
"""

import math

import numpy as np
import torch
from numpy import float32, uintp
from numpy.typing import NDArray
from torch import Tensor

from normalworld.model.byte_numbers import Floats, greater
from normalworld.model.byte_products import Levels, Packed, packed_words
from normalworld.model.byte_tiles import RUN, VNNI
from normalworld.model.compiling import compiled

# Their product is below 2 ** 15. Inputs get nearly all of a byte's levels, since their rounding is noise,
# while that of the weights is the same for every picture.
_INPUTS_LENGTH, _WEIGHTS_LENGTH = 216, 151
# The most that rounding adds to a length.
_ROUNDING = math.sqrt(2 * RUN) / 2
# Two weights of one sign, before each is rounded. Times an input of 255 they are not clipped.
_MOST_PAIR = 127


@compiled
def in_runs(levels: Levels) -> bool:
    return not VNNI and levels.itemsize == 1


@compiled
def least_scale(row: Floats, room: Floats) -> float32:
    """The least that a level of these inputs may stand for. It writes to `room`, which may be `row`."""
    stride, most = len(row) // RUN, float32(0)
    for c in range(stride):
        squares = float32(0)
        for step in range(RUN):
            squares += row[uintp(step * stride + c)] ** 2
        room[c] = squares
    for pair in range(stride // 2):
        most = greater(most, room[uintp(2 * pair)] + room[uintp(2 * pair + 1)])
    return float32(np.sqrt(most) * float32(1 / (_INPUTS_LENGTH - _ROUNDING)))


def least_steps(weight: Tensor) -> Tensor:
    """The least that a level of each output's weights may stand for."""
    one, other = weight[:, ::2], weight[:, 1::2]
    pairs = torch.maximum((one + other).abs(), torch.maximum(one.abs(), other.abs()))
    lengths = (one.square() + other.square()).unflatten(1, (RUN, -1)).sum(1).sqrt()
    return torch.maximum(pairs.amax(1) / _MOST_PAIR, lengths.amax(1) / (_WEIGHTS_LENGTH - _ROUNDING))


def packed_in_runs(levels: NDArray[np.int8], zero: int) -> Packed:
    """Of `levels.T`. Before the words of each two runs comes one that takes off the inputs' level for 0."""
    steps = levels.reshape(len(levels), RUN, -1)
    sums = steps.sum(1, dtype=np.int16)
    starts = (sums[:, ::2] + sums[:, 1::2]) * np.int16(-zero)
    words = np.concatenate([starts.view(np.int32)[:, None], steps.view(np.int32)], axis=1)
    return packed_words(words.transpose(0, 2, 1).reshape(len(levels), -1))
