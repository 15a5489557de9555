"""Linear layers in bytes, for the rows of one picture. What follows a product reads it from the cache."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import float32

from normalworld.model.byte_loops import Reals, gelu_of_sums, round_about_centre, round_gelu
from normalworld.model.byte_numbers import Floats
from normalworld.model.byte_products import Levels, Packed, Sums, aligned, level_room, multiply
from normalworld.model.byte_tiles import ROWS
from normalworld.model.compiling import compiled
from normalworld.model.lanes import with_idle_cores

# So many rows share one reading of the weights, and their sums stay in the second cache.
_AT_ONCE = 8 * ROWS
# Fewer rows are not worth waking another thread for.
_LEAST_SHARE = 2 * _AT_ONCE


class Layer(NamedTuple):
    weight: Packed
    # For each output: what takes off the level that stands for an input of 0, and what a unit of its sum is.
    start: Sums
    steps: Floats
    bias: Floats
    # Of its inputs.
    middle: Levels


@compiled
def about_centre(rows: Floats, layer: Layer, epsilon: float) -> tuple[Levels, Floats, Floats]:
    """The levels and scales of `round_about_centre`, and what the layer makes of the centre.

    A picture's tokens have much in common, above all on a plain background. Rounding only what differs leaves
    a quarter of the noise.
    """
    levels, scales = round_about_centre(rows, epsilon, layer.middle)
    offsets = np.zeros((1, len(layer.bias)), float32)
    _add_product(offsets, levels[-1:], scales[-1:], layer, layer.bias)
    return levels[:-1], scales[:-1], offsets[0]


def add_product(tokens: Floats, levels: Levels, scales: Floats, layer: Layer, offsets: Floats) -> None:
    _by_rows(lambda some: _add_product(tokens[some], levels[some], scales[some], layer, offsets), len(levels))


def add_layer(tokens: Floats, rows: Floats, layer: Layer) -> None:
    levels, scales, offsets = about_centre(rows, layer, 0.0)
    add_product(tokens, levels, scales, layer, offsets)


def add_perceptron(tokens: Floats, widen: Layer, narrow: Layer, epsilon: float) -> None:
    """`narrow` takes levels about the zero of GELU."""
    levels, scales, offsets = about_centre(tokens, widen, epsilon)
    _by_rows(
        lambda some: _add_perceptron(tokens[some], levels[some], scales[some], widen, offsets, narrow),
        len(levels),
    )


def widen_unrounded(rows: Floats, widen: Layer, epsilon: float, wide: Reals) -> None:
    """The first half of `add_perceptron`, with GELU's values as they are."""
    levels, scales, offsets = about_centre(rows, widen, epsilon)
    _by_rows(lambda some: _widen(levels[some], scales[some], widen, offsets, wide[some]), len(levels))


def _by_rows(work: Callable[[slice], object], count: int) -> None:
    with_idle_cores(work, count, _LEAST_SHARE)


@compiled
def _add_product(tokens: Floats, levels: Levels, scales: Floats, layer: Layer, offsets: Floats) -> None:
    sums, steps = _room(layer), layer.steps
    for first in range(0, len(levels), len(sums)):
        some = levels[first : first + len(sums)]
        multiply(some, layer.weight, layer.start, sums)
        for r in range(len(some)):
            row, scale = np.uintp(first + r), scales[first + r]
            for c in range(len(steps)):
                tokens[row, c] += float32(sums[r, c]) * steps[c] * scale + offsets[c]


@compiled
def _add_perceptron(
    tokens: Floats, levels: Levels, scales: Floats, widen: Layer, offsets: Floats, narrow: Layer
) -> None:
    wide = level_room(len(levels), len(offsets), narrow.middle.dtype)
    gains, sums = np.empty(len(levels), float32), _room(widen)
    for first in range(0, len(levels), len(sums)):
        some = slice(first, first + len(sums))
        multiply(levels[some], widen.weight, widen.start, sums)
        round_gelu(sums, scales[some], widen.steps, offsets, narrow.middle, wide[some], gains[some])
    _add_product(tokens, wide, gains, narrow, narrow.bias)


@compiled
def _widen(levels: Levels, scales: Floats, widen: Layer, offsets: Floats, wide: Reals) -> None:
    sums = _room(widen)
    for first in range(0, len(levels), len(sums)):
        some = slice(first, first + len(sums))
        multiply(levels[some], widen.weight, widen.start, sums)
        gelu_of_sums(sums, scales[some], widen.steps, offsets, wide[some])


@compiled
def _room(layer: Layer) -> Sums:
    return aligned(_AT_ONCE * len(layer.start)).reshape(_AT_ONCE, -1)
