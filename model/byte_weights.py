"""Rounding a linear layer's weights to levels whose products this CPU sums exactly."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from normalworld.errors import WeightsError
from normalworld.model.byte_layers import Layer
from normalworld.model.byte_products import Levels, packed_transpose
from normalworld.model.byte_runs import in_runs, least_steps, packed_in_runs
from normalworld.model.byte_tiles import RUN, VNNI
from normalworld.model.kernels import Linear

# The middle levels of a layer's inputs. Without VNNI they may be of 16 bits, and a third slower. Of those
# they use 13, and the weights get what that leaves of a sum's 32.
COARSE = np.array([128], np.uint8)
FINE = COARSE if VNNI else np.array([4096], np.uint16)


def in_levels(
    layer: Linear, middle: Levels, zero: int | None = None, rounded: Callable[[Tensor], Tensor] = torch.round
) -> Layer:
    """For inputs whose level `zero`, or else the middle one, stands for 0."""
    weight, zero = layer.weight, zero or int(middle[0])
    runs, signed = in_runs(middle), np.iinfo(f"i{middle.itemsize}")
    inputs = 4 * RUN if runs else 4
    if len(weight) % 16 or weight.shape[1] % inputs:
        raise WeightsError(
            f"the precision int8 needs layers with a multiple of 16 outputs and of {inputs} inputs"
        )
    steps = least_steps(weight) if runs else _least_steps(weight, signed.max, 2 * int(middle[0]))
    steps.clamp_(min=1e-14)
    levels = rounded(weight / steps[:, None]).clamp_(-signed.max, signed.max)
    whole = levels.numpy().astype(signed.dtype, order="C")
    if runs:
        words, start = packed_in_runs(whole, zero), np.zeros(len(whole), np.int32)
    else:
        words, start = packed_transpose(whole), -zero * whole.sum(1, dtype=np.int32)
    return Layer(words, start, steps.numpy(), layer.bias.numpy(), middle)


def _least_steps(weight: Tensor, most: int, most_input: int) -> Tensor:
    """No level is above `most`, and no sum overflows, even if each is rounded up."""
    sizes, room = weight.abs(), 2**31 / most_input - weight.shape[1]
    return torch.maximum(sizes.amax(1) / most, sizes.sum(1) / room)


def round_by_colour(weight: Tensor) -> Tensor:
    """Each error is carried to the next pixel. Neighbours are alike, so little of it reaches the product."""
    sums = weight.unflatten(1, (-1, 3)).cumsum(1).round()
    return torch.diff(sums, dim=1, prepend=torch.zeros_like(sums[:, :1])).flatten(1)
