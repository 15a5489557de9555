"""The encoder's heavy steps in floating point, each by the fastest route that torch has for the device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

PATCH = 14
NORM_EPSILON = 1e-6
# oneDNN lays weights out for about this many rows.
_TYPICAL_ROWS = 1024
# Above this many tokens, the matrix of attention weights is too large to write out.
_MOST_PLAIN_TOKENS = 1400
# With keys about their mean, each query's largest logit is at least 0, and seldom above 60. Less this, its
# exponential is still well within bfloat16's range.
_LOGIT_SHIFT = 72.0
# Up to this, a sigmoid is an exponential, within bfloat16's rounding.
_MOST_SIGMOID = 2**-8
# Pixels less this are whole numbers from -128 to 127, which bfloat16 holds exactly.
PIXEL_CENTRE = 128
# A patch has 588 values, and the fast kernels of a GPU want a multiple of 8.
_PADDING = (0, 4)

# From rows (picture, token, channel) to rows, in the precision that tokens are held in.
Product = Callable[[Tensor], Tensor]
# Adds what it makes of the tokens to them.
Update = Callable[[Tensor], object]
# Adds to the tokens what it makes of their patches of bytes.
Embedding = Callable[[Tensor, Tensor], object]


class Linear(NamedTuple):
    weight: Tensor  # out, in
    bias: Tensor


class Dense:
    """A linear layer, with or without GELU after it."""

    def __init__(self, layer: Linear, like: Tensor, *, gelu: bool = False) -> None:
        self._weight, self._bias, self._gelu = layer.weight.to(like).contiguous(), layer.bias.to(like), gelu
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


class Steps[Tokens](ABC):
    """What the encoder is made of, on the device and in the precision of `like`."""

    def __init__(self, like: Tensor) -> None:
        self.like = like
        # The precision of the tokens between the steps.
        self.held = like.dtype

    @abstractmethod
    def embedding(self, layer: Linear) -> Callable[[Tensor, Tensor], Tokens]:
        """From bytes (batch, height, width, 3) and positions.

        The layer takes a patch's pixels less `PIXEL_CENTRE`, with each one's colours side by side.
        """

    @abstractmethod
    def attention(self, qkv: Linear, mix: Linear, heads: int) -> Callable[[Tokens], object]:
        """Adds to the tokens what `normalise`, a layer, `attend` and a layer make of them."""

    @abstractmethod
    def perceptron(self, widen: Linear, narrow: Linear, *, first: bool) -> Callable[[Tokens], object]:
        """Adds to the tokens what `normalise`, a layer, GELU and a layer make of them."""

    @abstractmethod
    def ending(self, layer: Linear) -> Callable[[Iterable[Tokens], int], tuple[Tensor, Tensor]]:
        """From the tokens after each of so many blocks, which change as the next are asked for.

        The layer takes the mean of their normalised patches, and the last normalised class token.
        """


class Kernels(Steps[Tensor]):
    def embedding(self, layer: Linear) -> Callable[[Tensor, Tensor], Tensor]:
        add = self.patch_layer(layer)

        def embed(pixels: Tensor, positions: Tensor) -> Tensor:
            batch, height, width, _ = pixels.shape
            patches = pixels.reshape(batch, height // PATCH, PATCH, width // PATCH, PATCH * 3).transpose(2, 3)
            tokens = positions.repeat(batch, 1, 1)
            add(tokens[:, 1:], patches.reshape(batch, -1, PATCH * PATCH * 3))
            return tokens

        return embed

    def attention(self, qkv: Linear, mix: Linear, heads: int) -> Update:
        project, join = Dense(qkv, self.like), Dense(mix, self.like)
        return lambda tokens: tokens.add_(join(attend(project(normalise(tokens)), heads)))

    def perceptron(self, widen: Linear, narrow: Linear, *, first: bool) -> Update:
        widened, narrowed = Dense(widen, self.like, gelu=True), Dense(narrow, self.like)
        return lambda tokens: tokens.add_(narrowed(widened(normalise(tokens))))

    def ending(self, layer: Linear) -> Callable[[Iterable[Tensor], int], tuple[Tensor, Tensor]]:
        finish, dtype = self.linear(layer), self.like.dtype

        def end(layers: Iterable[Tensor], count: int) -> tuple[Tensor, Tensor]:
            mean, share = None, math.sqrt(len(layer.bias)) / count
            for tokens in layers:
                mean = torch.zeros_like(tokens) if mean is None else mean
                # As `normalise`, in a quarter of the time.
                mean.addcdiv_(tokens, torch.linalg.vector_norm(tokens, dim=2, keepdim=True), value=share)
            assert mean is not None
            mean[:, 0] = normalise(tokens[:, 0])
            finished = finish(mean)
            return finished[:, 1:].to(dtype).contiguous(), finished[:, 0].to(dtype, copy=True)

        return end

    def linear(self, layer: Linear) -> Product:
        return Dense(layer, self.like)

    def patch_layer(self, layer: Linear) -> Embedding:
        # The pixels are scaled down and the weights up: smaller ones would underflow in float16.
        dense = Dense(layer._replace(weight=functional.pad(layer.weight, _PADDING) * PIXEL_CENTRE), self.like)
        return lambda tokens, patches: tokens.add_(
            dense(functional.pad(patches, _PADDING).to(self.like.dtype).div_(PIXEL_CENTRE).sub_(1))
        )


def attend(qkv: Tensor, heads: int) -> Tensor:
    """From (batch, token, 3 x head x channel), with a scaled query, to (batch, token, head x channel)."""
    query, key, value = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    # On AMD with AVX-512 the fused kernel is slower, and in bfloat16 takes three times as long.
    wide = qkv.is_cpu and torch.backends.cpu.get_cpu_capability() == "AVX512"
    if wide and _onednn_takes(qkv.dtype) and qkv.shape[1] <= _MOST_PLAIN_TOKENS:
        mixed = _attend_by_head(query, key, value)
    else:
        mixed = functional.scaled_dot_product_attention(query, key, value, scale=1.0)
    return mixed.transpose(1, 2).flatten(2)


def products(rows: Tensor, others: Tensor) -> Tensor:
    """Of each row with each other, in float32. On AMD, torch's own product is half as fast as oneDNN's."""
    if rows.is_cpu and _onednn_takes(rows.dtype):
        found: Tensor = torch.ops.mkldnn._linear_pointwise(
            rows.contiguous(), others.contiguous(), None, *_then(gelu=False)
        )
        return found
    return rows @ others.T


def normalise(rows: Tensor) -> Tensor:
    """Of rows with a mean of 0, for which the two norms agree. Each device has a quick kernel for one."""
    norm = functional.rms_norm if rows.is_cuda else functional.layer_norm
    return norm(rows, rows.shape[-1:], eps=NORM_EPSILON)


def _attend_by_head(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """One head's weights stay in the core's cache.

    A softmax over them costs as much as both products. oneDNN cannot take an exponential as it writes a
    product out, but it can take a sigmoid, and the sums then divide the much smaller result.
    """
    batch, heads, tokens, _ = query.shape
    # oneDNN's quick kernels want contiguous rows; others take a thousand times as long.
    query, key = query.contiguous().flatten(0, 1), key.clone(memory_format=torch.contiguous_format)
    key, value = key.sub_(key.mean(2, keepdim=True)).flatten(0, 1), value.flatten(0, 1)
    shift = query.new_full((tokens,), -_LOGIT_SHIFT)
    mixed, sums = torch.empty_like(query), query.new_empty(len(query), tokens, 1)
    for q, k, v, out, total in zip(query, key, value, mixed, sums, strict=True):
        weights = torch.ops.mkldnn._linear_pointwise(q, k, shift, "sigmoid", (), "")
        torch.mm(weights, v, out=out)
        torch.sum(weights, 1, keepdim=True, out=total)
    mixed /= sums
    for head, most in enumerate(sums.amax((1, 2)).tolist()):
        if most > _MOST_SIGMOID:
            mixed[head] = (query[head] @ key[head].T).softmax(1) @ value[head]
    return mixed.view(batch, heads, tokens, -1)


def _then(gelu: bool) -> tuple[str, tuple[()], str]:
    """How oneDNN is told what follows a product."""
    return ("gelu", (), "none") if gelu else ("none", (), "")


def _onednn_takes(dtype: torch.dtype) -> bool:
    return bool(torch.backends.mkldnn.is_available()) and (
        dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )
