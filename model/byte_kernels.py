"""Linear layers in 8-bit integers, on a CPU. Each row gets a scale of its own, so nothing is calibrated."""

import torch
from torch import Tensor

from normalworld.model.kernels import NORM_EPSILON, TYPICAL_ROWS, then

# A byte holds normalised values up to four standard deviations either side of its middle.
_MIDDLE, _LEVELS_PER_UNIT = 128, 32
# GELU never goes below -0.17. That gets the levels under its zero, and a row's largest value those above.
_GELU_DIP, _GELU_ZERO, _GELU_LEVELS = 0.171, 28, 225


class _Product:
    """Of levels that stand for (level - `zero`) x `step`."""

    def __init__(self, weight: Tensor, bias: Tensor | float, zero: int, step: float) -> None:
        steps = weight.abs().amax(1).clamp(min=1e-12) / 127
        levels = (weight / steps[:, None]).round().to(torch.int8)
        self._weight = torch.ops.onednn.qlinear_prepack(levels, [TYPICAL_ROWS, weight.shape[1]])
        self._steps, self._zeros = steps * step, torch.zeros(len(weight), dtype=torch.long)
        # The bias takes the zero off, which spares oneDNN doing so for each product.
        self._bias = bias - levels.sum(1) * self._steps * zero

    def __call__(self, levels: Tensor, dtype: torch.dtype, *, gelu: bool = False) -> Tensor:
        """`levels` are floats from 0 to below 256, which are rounded down."""
        # torch's direct way to bytes is not vectorised, and takes five times as long.
        levels = levels.to(torch.int16).to(torch.uint8)
        output: Tensor = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, self._weight, self._steps, self._zeros, self._bias, 1.0, 0, dtype, *then(gelu)
        )
        return output


class NormedBytes:
    """As `NormedDense`, for rows in float32. No channel of them may be far larger than the others."""

    def __init__(self, weight: Tensor, bias: Tensor, like: Tensor, *, gelu: bool = False) -> None:
        self._product = _Product(weight, bias, _MIDDLE, 1 / _LEVELS_PER_UNIT)
        self._middle = torch.full(weight.shape[1:], _MIDDLE + 0.5)
        self._dtype, self._gelu = like.dtype, gelu

    def __call__(self, rows: Tensor) -> Tensor:
        channels = rows.shape[-1]
        squares = torch.linalg.vector_norm(rows, dim=-1, keepdim=True).square_()
        scales = squares.add_(channels * NORM_EPSILON).rsqrt_()
        levels = torch.addcmul(self._middle, rows, scales, value=_LEVELS_PER_UNIT * channels**0.5)
        return self._product(levels.clamp_(0, 255), self._dtype, gelu=self._gelu)


class BytesAfterGelu:
    """As `Dense`, for rows that come from GELU."""

    def __init__(self, weight: Tensor, bias: Tensor, like: Tensor) -> None:
        self._product, self._bias = _Product(weight, 0.0, _GELU_ZERO, 1.0), bias
        self._zero = like.new_full(weight.shape[1:], _GELU_ZERO + 0.5)
        self._bits = torch.int16 if like.element_size() == 2 else torch.int32

    def add_to(self, tokens: Tensor, rows: Tensor) -> None:
        """This overwrites the rows."""
        # Positive floats sort as their bits do, and integers' maximum is found ten times as fast.
        largest = rows.view(self._bits).amax(-1, keepdim=True).view(rows.dtype)
        scales = _GELU_LEVELS / largest.clamp_(min=_GELU_DIP * _GELU_LEVELS / _GELU_ZERO)
        levels = torch.addcmul(self._zero, rows, scales, out=rows)
        tokens.addcdiv_(self._product(levels, tokens.dtype), scales.to(tokens.dtype)).add_(self._bias)
