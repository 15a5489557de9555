"""The encoder's heavy steps in 8-bit integers, on a CPU. Scales come from each picture, uncalibrated."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from normalworld.model import byte_loops as loops
from normalworld.model.byte_attention import attend
from normalworld.model.byte_products import MIDDLE, Bytes
from normalworld.model.kernels import NORM_EPSILON, TYPICAL_ROWS, Kernels, Linear, Step, Update, then


class ByteKernels(Kernels):
    """No channel of the tokens may be far larger than the others."""

    def __init__(self, like: Tensor) -> None:
        super().__init__(like)
        self.held = torch.float32
        # Elsewhere torch multiplies two matrices of bytes by a plain loop.
        self._attends_in_bytes = torch.cpu.get_capabilities().get("avx512_vnni")

    def normed(self, layer: Linear, *, gelu: bool = False) -> Step:
        product = _Product(layer.weight, layer.bias, self.like, MIDDLE, 1 / loops.LEVELS_PER_UNIT)
        return partial(_after_norm, partial(product, gelu=gelu))

    def adding(self, layer: Linear) -> Update:
        return partial(
            _add, loops.round_rows, _Product(layer.weight, 0.0, self.like, MIDDLE), layer.bias.numpy()
        )

    def perceptron(self, widen: Linear, narrow: Linear, *, first: bool) -> tuple[Step, Update]:
        # The later blocks would magnify this one's rounding to more than that of all the rest.
        if first:
            return self.normed(widen, gelu=True), super().adding(narrow)
        product = _Product(narrow.weight, 0.0, self.like, loops.GELU_ZERO)
        return self.normed(widen), partial(_add, loops.round_gelu, product, narrow.bias.numpy())

    def attend(self, qkv: Tensor, heads: int) -> Tensor:
        if not self._attends_in_bytes:
            return super().attend(qkv, heads)
        return torch.from_numpy(attend(_reals(qkv), heads))


class _Product:
    """Of levels that stand for (level - `zero`) x `step`."""

    def __init__(
        self, weight: Tensor, bias: Tensor | float, like: Tensor, zero: int, step: float = 1.0
    ) -> None:
        self._dtype = like.dtype
        steps = weight.abs().amax(1).clamp(min=1e-12) / 127
        levels = (weight / steps[:, None]).round().to(torch.int8)
        self._weight = torch.ops.onednn.qlinear_prepack(levels, [TYPICAL_ROWS, weight.shape[1]])
        self._steps, self._zeros = steps * step, torch.zeros(len(weight), dtype=torch.long)
        # The bias takes the zero off, which spares oneDNN doing so for each product.
        self._bias = bias - levels.sum(1) * self._steps * zero

    def __call__(self, levels: Bytes, *, gelu: bool = False) -> Tensor:
        output: Tensor = torch.ops.onednn.qlinear_pointwise.default(
            *(torch.from_numpy(levels), 1.0, 0),
            *(self._weight, self._steps, self._zeros, self._bias),
            *(1.0, 0, self._dtype, *then(gelu)),
        )
        return output


def _reals(tensor: Tensor) -> NDArray[Any]:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _rows(tensor: Tensor) -> NDArray[Any]:
    return _reals(tensor.view(-1, tensor.shape[-1]))


def _after_norm(product: Callable[[Bytes], Tensor], tokens: Tensor) -> Tensor:
    levels = np.empty(tokens.shape, np.uint8)
    loops.round_normalised(_rows(tokens), NORM_EPSILON, levels.reshape(-1, tokens.shape[-1]))
    return product(levels)


def _add(
    round_each: Callable[[loops.Reals, Bytes, loops.Floats], None],
    product: _Product,
    bias: loops.Floats,
    tokens: Tensor,
    source: Tensor,
) -> None:
    rows = _rows(source)
    levels, scales = np.empty(rows.shape, np.uint8), np.empty(len(rows), np.float32)
    round_each(rows, levels, scales)
    loops.add_scaled(_rows(tokens), _reals(product(levels)), scales, bias)
