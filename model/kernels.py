"""The encoder's heavy steps, each by the fastest route that torch has for the device."""

import torch
from torch import Tensor
from torch.nn import functional

_NORM_EPSILON = 1e-6
# Above this many tokens, the matrix of attention weights is too large to write out.
_MOST_PLAIN_TOKENS = 1400
_TYPICAL_ROWS = 1024
# A byte holds normalised values up to four standard deviations either side of its middle.
_MIDDLE, _LEVELS_PER_UNIT = 128, 32


class Dense:
    """A linear layer, with or without GELU after it."""

    def __init__(self, weight: Tensor, bias: Tensor, like: Tensor, *, gelu: bool = False) -> None:
        self._weight, self._bias, self._gelu = weight.to(like).contiguous(), bias.to(like), gelu
        # `functional.linear` lays the weights out for oneDNN anew on each call, which costs a fifth.
        self._packed = like.is_cpu and _onednn_takes(like.dtype)
        if self._packed:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _TYPICAL_ROWS)

    def __call__(self, rows: Tensor) -> Tensor:
        if self._packed:
            output: Tensor = torch.ops.mkldnn._linear_pointwise(
                rows, self._weight, self._bias, *_then(self._gelu)
            )
            return output
        if self._gelu and rows.is_cuda:
            # cuBLAS applies GELU (by tanh, within float16's rounding) before it writes the product out.
            flat: Tensor = torch._addmm_activation(
                self._bias, rows.flatten(0, -2), self._weight.T, use_gelu=True
            )
            return flat.view(*rows.shape[:-1], -1)
        rows = functional.linear(rows, self._weight, self._bias)
        return functional.gelu(rows) if self._gelu else rows


class NormedDense(Dense):
    """`normalise`, and then a linear layer."""

    def __call__(self, rows: Tensor) -> Tensor:
        return super().__call__(normalise(rows))


class NormedBytes:
    """The same in 8-bit integers, on a CPU. No channel of the rows may be far larger than the others."""

    def __init__(self, weight: Tensor, bias: Tensor, like: Tensor, *, gelu: bool = False) -> None:
        self._steps = weight.abs().amax(1).clamp(min=1e-12) / 127
        levels = (weight / self._steps[:, None]).round().to(torch.int8)
        self._weight = torch.ops.onednn.qlinear_prepack(levels, [_TYPICAL_ROWS, weight.shape[1]])
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        self._to_levels = [like.new_full(weight.shape[1:], each) for each in (_LEVELS_PER_UNIT, _MIDDLE)]
        # The bias takes the middle level off again, which spares oneDNN doing so for each product.
        self._bias, self._gelu = bias - levels.sum(1) * self._steps * (_MIDDLE / _LEVELS_PER_UNIT), gelu

    def __call__(self, rows: Tensor) -> Tensor:
        scale, shift = self._to_levels
        levels = functional.layer_norm(rows, rows.shape[-1:], scale, shift, _NORM_EPSILON)
        output: Tensor = torch.ops.onednn.qlinear_pointwise(
            *(levels.clamp_(0, 255).round_().to(torch.uint8), 1 / _LEVELS_PER_UNIT, 0),
            *(self._weight, self._steps, self._zeros, self._bias),
            *(1.0, 0, rows.dtype),
            *_then(self._gelu),
        )
        return output


def normalise(rows: Tensor) -> Tensor:
    """Of rows with a mean of 0, for which the two norms agree. Each device has a quick kernel for one."""
    norm = functional.rms_norm if rows.is_cuda else functional.layer_norm
    return norm(rows, rows.shape[-1:], eps=_NORM_EPSILON)


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attention from (batch, head, token, channel) to (batch, token, head x channel), for a scaled query."""
    if query.is_cpu and query.dtype == torch.bfloat16 and query.shape[2] <= _MOST_PLAIN_TOKENS:
        # The fused CPU kernel does not use AMD's bfloat16 instructions, and takes over twice as long.
        # One head at a time keeps its weights in the core's cache.
        heads = zip(*(part.flatten(0, 1) for part in (query, key, value)), strict=True)
        mixed = torch.stack([(q @ k.T).softmax(1) @ v for q, k, v in heads], dim=1)
        return mixed.view(len(mixed), len(query), -1).transpose(0, 1)
    return functional.scaled_dot_product_attention(query, key, value, scale=1.0).transpose(1, 2).flatten(2)


def _then(gelu: bool) -> tuple[str, tuple[()], str]:
    return ("gelu", (), "none") if gelu else ("none", (), "")


def _onednn_takes(dtype: torch.dtype) -> bool:
    return bool(torch.backends.mkldnn.is_available()) and (
        dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )
