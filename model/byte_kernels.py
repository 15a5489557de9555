"""The encoder's heavy steps in 8-bit integers, on a CPU. Scales come from each picture, uncalibrated."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from normalworld.errors import WeightsError
from normalworld.model import byte_loops as loops
from normalworld.model.byte_attention import HEAD, attend
from normalworld.model.byte_products import MIDDLE, Bytes
from normalworld.model.kernels import (
    NORM_EPSILON,
    PIXEL_CENTRE,
    TYPICAL_ROWS,
    Dense,
    Embedding,
    Kernels,
    Linear,
    Update,
    then,
)

# GELU and a layer without its bias. It gives rows, and a scale for each.
_Narrowing = Callable[[loops.Scaled], tuple[loops.Reals, loops.Floats]]


class ByteKernels(Kernels):
    """No channel of the tokens may be far larger than the others."""

    def __init__(self, like: Tensor) -> None:
        super().__init__(like)
        self.held = torch.float32

    def embedding(self, layer: Linear) -> Embedding:
        product, bias = _Product(layer, self.like, PIXEL_CENTRE, _round_by_colour), layer.bias.numpy()[None]

        def embed(tokens: Tensor, patches: Tensor) -> None:
            ones = np.ones((1, patches.shape[1]), np.float32)
            # Without their class tokens, only each picture's own rows lie side by side.
            for rows, products in zip(tokens.numpy(), product(patches.numpy()), strict=True):
                loops.add_scaled(rows[None], products[None], ones, bias)

        return embed

    def attention(self, qkv: Linear, mix: Linear, heads: int) -> Update:
        if len(mix.bias) != heads * HEAD:
            raise WeightsError(f"the precision int8 needs heads of {HEAD} channels, as DINOv2 has")
        project, join = _Product(qkv, self.like), _Product(mix, self.like)

        def update(tokens: Tensor) -> None:
            rows = tokens.numpy()
            mixed = attend(*project.about_centre(rows, NORM_EPSILON))
            loops.add_scaled(rows, *join.about_centre(mixed))

        return update

    def perceptron(self, widen: Linear, narrow: Linear, *, first: bool) -> Update:
        widened, bias = _Product(widen, self.like), narrow.bias.numpy()
        # The later blocks would magnify the first one's rounding to more than that of all the rest.
        narrowed = self._after_gelu(narrow) if first else self._after_rounded_gelu(narrow)

        def update(tokens: Tensor) -> None:
            rows = tokens.numpy()
            products, scales = narrowed(widened.about_centre(rows, NORM_EPSILON))
            loops.add_scaled(rows, products, scales, np.tile(bias, (len(rows), 1)))

        return update

    def _after_gelu(self, layer: Linear) -> _Narrowing:
        dense = Dense(layer._replace(bias=torch.zeros_like(layer.bias)), self.like)

        def narrow(wide: loops.Scaled) -> tuple[loops.Reals, loops.Floats]:
            products, scales, _ = wide
            loops.gelu_in_place(*wide)
            return _reals(dense(torch.from_numpy(products).view(self.like.dtype))), np.ones_like(scales)

        return narrow

    def _after_rounded_gelu(self, layer: Linear) -> _Narrowing:
        product = _Product(layer, self.like, loops.GELU_ZERO)

        def narrow(wide: loops.Scaled) -> tuple[loops.Reals, loops.Floats]:
            levels, scales = loops.round_gelu(*wide)
            return product(levels), scales

        return narrow


def _round_by_colour(weight: Tensor) -> Tensor:
    """Each error is carried to the next pixel. Neighbours are alike, so little of it reaches the product."""
    sums = weight.unflatten(1, (-1, 3)).cumsum(1).round()
    return torch.diff(sums, dim=1, prepend=torch.zeros_like(sums[:, :1])).flatten(1).clamp(-127, 127)


class _Product:
    """A linear layer, for bytes whose level `zero` stands for 0."""

    def __init__(
        self,
        layer: Linear,
        like: Tensor,
        zero: int = MIDDLE,
        rounded: Callable[[Tensor], Tensor] = torch.round,
    ) -> None:
        weight, self._bias, self._dtype = layer.weight, layer.bias.numpy(), like.dtype
        self._steps = weight.abs().amax(1).clamp(min=1e-12) / 127
        levels = rounded(weight / self._steps[:, None]).to(torch.int8)
        self._weight = torch.ops.onednn.qlinear_prepack(levels, [TYPICAL_ROWS, weight.shape[1]])
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        # This takes the zero off, which spares oneDNN doing so for each product.
        self._shift = -levels.sum(1) * self._steps * zero

    def __call__(self, levels: Bytes) -> loops.Reals:
        """Without the bias."""
        return _reals(
            torch.ops.onednn.qlinear_pointwise.default(
                *(torch.from_numpy(levels), 1.0, 0),
                *(self._weight, self._steps, self._zeros, self._shift),
                *(1.0, 0, self._dtype, *then(gelu=False)),
            )
        )

    def about_centre(self, rows: loops.Floats, epsilon: float = 0.0) -> loops.Scaled:
        """Of the rows or, with an `epsilon`, of their norms.

        A picture's tokens have much in common, above all on a plain background. Rounding only what differs
        leaves a quarter of the noise.
        """
        levels, scales = loops.round_about_centre(rows, epsilon)
        products = self(levels)
        return products, scales, loops.last_rows(products, scales, self._bias)


def _reals(tensor: Tensor) -> NDArray[Any]:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
