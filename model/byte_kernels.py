"""The encoder's heavy steps in 8-bit integers, on a CPU. Scales come from each picture, uncalibrated."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from normalworld.errors import WeightsError
from normalworld.model.byte_attention import HEAD, add_attention
from normalworld.model.byte_layers import Layer, add_layer, add_perceptron, add_product, widen_unrounded
from normalworld.model.byte_loops import GELU_ZERO_BY_MIDDLE
from normalworld.model.byte_numbers import Floats
from normalworld.model.byte_weights import COARSE, FINE, in_levels, round_by_colour
from normalworld.model.kernels import (
    NORM_EPSILON,
    PIXEL_CENTRE,
    Dense,
    Embedding,
    Kernels,
    Linear,
    Product,
    Update,
)


class ByteKernels(Kernels):
    """No channel of the tokens may be far larger than the others."""

    def __init__(self, like: Tensor, *, fine: bool = True) -> None:
        """With `fine`, the blocks' layers get finer levels than bytes, on a CPU that has them."""
        super().__init__(like)
        self.held, self._middle = torch.float32, FINE if fine else COARSE

    def linear(self, layer: Linear) -> Product:
        return product(layer)

    def patch_layer(self, layer: Linear) -> Embedding:
        rounded = in_levels(layer, FINE, PIXEL_CENTRE, round_by_colour)

        def embed(tokens: Tensor, patches: Tensor) -> None:
            ones = np.ones(patches.shape[1], np.float32)
            for rows, levels in zip(
                tokens.numpy(), patches.numpy().astype(FINE.dtype, copy=False), strict=True
            ):
                add_product(rows, levels, ones, rounded, rounded.bias)

        return embed

    def attention(self, qkv: Linear, mix: Linear, heads: int) -> Update:
        if len(mix.bias) != heads * HEAD:
            raise WeightsError(f"the precision int8 needs heads of {HEAD} channels, as DINOv2 has")
        by_head = (part.unflatten(0, (3, heads, HEAD)).transpose(0, 1).flatten(0, 2) for part in qkv)
        project, join = in_levels(Linear(*by_head), self._middle), in_levels(mix, self._middle)
        return partial(_by_picture, add_attention, project, join)

    def perceptron(self, widen: Linear, narrow: Linear, *, first: bool) -> Update:
        widened = in_levels(widen, self._middle)
        if not first or self._middle is not COARSE:
            narrowed = in_levels(narrow, self._middle, int(GELU_ZERO_BY_MIDDLE * self._middle[0]))
            return partial(_by_picture, add_perceptron, widened, narrowed)
        # The later blocks would magnify the first one's rounding to bytes to more than that of all the rest.
        dense = Dense(narrow, self.like)

        def update(tokens: Tensor) -> None:
            for rows in tokens:
                wide = self.like.new_empty(len(rows), len(widen.bias))
                reals = wide.view(torch.int16) if wide.dtype == torch.bfloat16 else wide
                widen_unrounded(rows.numpy(), widened, NORM_EPSILON, reals.numpy())
                rows += dense(wide)

        return update


def _by_picture(
    add: Callable[[Floats, Layer, Layer, float], None], first: Layer, second: Layer, tokens: Tensor
) -> None:
    for rows in tokens.numpy():
        add(rows, first, second, NORM_EPSILON)


def product(layer: Linear) -> Product:
    """It takes rows of any precision."""
    rounded, (outputs, inputs) = in_levels(layer, FINE), layer.weight.shape

    def apply(rows: Tensor) -> Tensor:
        if rows.shape[2] != inputs:
            raise ValueError(f"the layer takes {inputs} channels, not {rows.shape[2]}")
        results = torch.zeros(*rows.shape[:2], outputs)
        for result, own in zip(results.numpy(), rows, strict=True):
            add_layer(result, own.float().contiguous().numpy(), rounded)
        return results

    return apply
