"""The frozen DINOv2 encoder, for inference only.

Every affine step that has a matrix product beside it (pixel normalisation, each norm's scale and shift,
layer scale, the scale of attention) is folded into that product when the weights are loaded.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from normalworld.errors import WeightsError
from normalworld.model.byte_kernels import BytesAfterGelu, NormedBytes
from normalworld.model.kernels import Dense, NormedDense, attend, normalise
from normalworld.model.weights import Weights

PATCH = 14
# The ImageNet statistics that DINOv2 was trained with.
_PIXEL_MEAN = (0.485, 0.456, 0.406)
_PIXEL_STD = (0.229, 0.224, 0.225)
# Pixels less this are whole numbers from -128 to 127, which bfloat16 holds exactly.
_PIXEL_CENTRE = 128
# A patch has 588 values, and the fast kernels of a GPU want a multiple of 8.
_PADDING = (0, 4)
# The last products of so many first blocks are never in bytes: the later blocks magnify their rounding.
_DELICATE_BLOCKS = 2


class _Stream(NamedTuple):
    """How tokens are held from block to block. They are only read through norms, which leaves a choice.

    Their mean is taken off, so that a cheaper norm serves. For products in bytes they are also turned, which
    spreads DINOv2's few huge channels over all, so that one fixed step suits every picture.
    """

    basis: Tensor  # held channel, true channel
    like: Tensor
    in_bytes: bool

    @classmethod
    def of(cls, channels: int, like: Tensor, in_bytes: bool) -> Self:
        basis = torch.eye(channels) - 1 / channels
        if in_bytes:
            # Two orthonormal bases of the tokens with a mean of 0. RandomState's numbers never change.
            drawn = torch.from_numpy(np.random.RandomState(0).randn(2, channels, channels - 1)).float()
            held, true = torch.linalg.qr(basis @ drawn).Q
            basis = held @ true.T
        return cls(basis, like, in_bytes)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.in_bytes else self.like.dtype

    def writer(self, weight: Tensor, bias: Tensor) -> Dense:
        return Dense(self.basis @ weight, self.basis @ bias, self.like)

    def writer_after_gelu(self, weight: Tensor, bias: Tensor) -> Dense | BytesAfterGelu:
        return (BytesAfterGelu if self.in_bytes else Dense)(self.basis @ weight, self.basis @ bias, self.like)

    def reader(self, weight: Tensor, bias: Tensor, *, gelu: bool = False) -> NormedDense | NormedBytes:
        return (NormedBytes if self.in_bytes else NormedDense)(
            weight @ self.basis.T, bias, self.like, gelu=gelu
        )


class Block:
    def __init__(self, weights: Weights, index: int, stream: _Stream) -> None:
        def linear(name: str) -> tuple[Tensor, Tensor]:
            prefix = f"encoder.layer.{index}.{name}"
            return weights.tensors[f"{prefix}.weight"], weights.tensors[f"{prefix}.bias"]

        def after_norm(norm: str, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
            scale, shift = linear(norm)
            return weight * scale, bias + weight @ shift

        def before_scale(name: str, layer_scale: str) -> tuple[Tensor, Tensor]:
            weight, bias = linear(name)
            scale = weights.tensors[f"encoder.layer.{index}.{layer_scale}.lambda1"]
            return weight * scale[:, None], bias * scale

        self._heads = weights.heads
        query, key, value = (linear(f"attention.attention.{name}") for name in ("query", "key", "value"))
        sharpness = (len(query[1]) / weights.heads) ** -0.5
        joined = (torch.cat([q * sharpness, k, v]) for q, k, v in zip(query, key, value, strict=True))
        self._qkv = stream.reader(*after_norm("norm1", *joined))
        self._mix = stream.writer(*before_scale("attention.output.dense", "layer_scale1"))
        self._widen = stream.reader(*after_norm("norm2", *linear("mlp.fc1")), gelu=True)
        narrowing = stream.writer if index < _DELICATE_BLOCKS else stream.writer_after_gelu
        self._narrow = narrowing(*before_scale("mlp.fc2", "layer_scale2"))

    def update(self, tokens: Tensor) -> None:
        query, key, value = self._qkv(tokens).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        self._mix.add_to(tokens, attend(query, key, value))
        self._narrow.add_to(tokens, self._widen(tokens))


class Encoder:
    def __init__(
        self,
        weights: Weights,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        *,
        in_bytes: bool = False,
    ) -> None:
        """With `in_bytes`, most of the linear layers are in 8-bit integers."""
        try:
            scale, shift = (weights.tensors[f"layernorm.{name}"] for name in ("weight", "bias"))
            self._stream = stream = _Stream.of(
                len(scale), torch.empty(0, device=device, dtype=dtype), in_bytes
            )
            self.blocks = [Block(weights, index, stream) for index in range(weights.depth)]
            kernel = weights.tensors["embeddings.patch_embeddings.projection.weight"]
            bias = weights.tensors["embeddings.patch_embeddings.projection.bias"]
            self._class_token = weights.tensors["embeddings.cls_token"][0]
            self._positions = weights.tensors["embeddings.position_embeddings"][0]
        except KeyError as missing:
            raise WeightsError(
                f"the weights are no DINOv2 of {weights.depth} layers: {missing} is missing"
            ) from None
        kernel = kernel.permute(0, 2, 3, 1) / torch.tensor(_PIXEL_STD)  # out, row, column, colour
        bias = bias + (kernel * (_PIXEL_CENTRE / 255 - torch.tensor(_PIXEL_MEAN))).sum((1, 2, 3))
        # Scaled by 128 / 255, not 1 / 255: smaller weights would underflow in float16.
        self._embed = stream.writer(functional.pad(kernel.flatten(1), _PADDING) * (_PIXEL_CENTRE / 255), bias)
        self._finish = Dense(scale[:, None] * stream.basis.T, shift, stream.like)
        self.digest = weights.digest()

    def positions(self, rows: int, columns: int) -> Tensor:
        """The class token, then the position code of each patch of a grid: (1 + patches, channels)."""
        side = math.isqrt(len(self._positions) - 1)
        grid = self._positions[1:].T.reshape(1, -1, side, side)
        grid = functional.interpolate(grid, (rows, columns), mode="bicubic")
        codes = torch.cat([self._class_token + self._positions[:1], grid[0].flatten(1).T])
        return (codes @ self._stream.basis.T).to(self._stream.like.device, self._stream.dtype)

    def __call__(self, pixels: Tensor, positions: Tensor, layers: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Bytes (batch, height, width, 3) to the mean of the layers' patches, and the last class token."""
        (batch, height, width, _), dtype = pixels.shape, self._stream.like.dtype
        patches = pixels.reshape(batch, height // PATCH, PATCH, width // PATCH, PATCH * 3).transpose(2, 3)
        patches = patches.reshape(batch, -1, PATCH * PATCH * 3).to(dtype) / _PIXEL_CENTRE - 1
        tokens = functional.pad(self._embed(functional.pad(patches, _PADDING)), (0, 0, 1, 0)) + positions
        outputs = []
        for number, block in enumerate(self.blocks[: max(layers)], start=1):
            block.update(tokens)
            if number in layers:
                outputs.append(normalise(tokens))
        mean = sum(outputs[1:], outputs[0])[:, 1:] / len(outputs)
        return self._finish(mean.to(dtype)), self._finish(outputs[-1][:, 0].to(dtype).contiguous())
