"""The encoder's two heavy steps, each by the fastest route that torch has for the device."""

import torch
from torch import Tensor
from torch.nn import functional

# Above this many tokens, the matrix of attention weights is too large to write out.
_MOST_PLAIN_TOKENS = 1400
_TYPICAL_ROWS = 1024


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
            after = ("gelu", (), "none") if self._gelu else ("none", (), "")
            output: Tensor = torch.ops.mkldnn._linear_pointwise(rows, self._weight, self._bias, *after)
            return output
        if self._gelu and rows.is_cuda:
            # cuBLAS applies GELU (by tanh, within float16's rounding) before it writes the product out.
            flat = torch._addmm_activation(self._bias, rows.flatten(0, -2), self._weight.T, use_gelu=True)
            return flat.unflatten(0, rows.shape[:-1])
        rows = functional.linear(rows, self._weight, self._bias)
        return functional.gelu(rows) if self._gelu else rows


def normalise(rows: Tensor, scale: Tensor | None, epsilon: float) -> Tensor:
    """Of rows with a mean of 0, for which the two norms agree. Each device has a quick kernel for one."""
    if rows.is_cuda:
        return functional.rms_norm(rows, rows.shape[-1:], scale, epsilon)
    return functional.layer_norm(rows, rows.shape[-1:], scale, eps=epsilon)


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attention from (batch, head, token, channel) to (batch, token, head x channel), for a scaled query."""
    if query.is_cpu and query.dtype == torch.bfloat16 and query.shape[2] <= _MOST_PLAIN_TOKENS:
        # The fused CPU kernel does not use AMD's bfloat16 instructions, and takes over twice as long.
        # One head at a time keeps its weights in the core's cache.
        heads = zip(*(part.flatten(0, 1) for part in (query, key, value)), strict=True)
        mixed = torch.stack([(q @ k.T).softmax(1) @ v for q, k, v in heads], dim=1)
        return mixed.unflatten(1, query.shape[:2]).transpose(0, 1).flatten(2)
    return functional.scaled_dot_product_attention(query, key, value, scale=1.0).transpose(1, 2).flatten(2)


def _onednn_takes(dtype: torch.dtype) -> bool:
    return bool(torch.backends.mkldnn.is_available()) and (
        dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )
