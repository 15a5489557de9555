"""The frozen DINOv2 encoder, for inference only.

Every affine step that has a matrix product beside it (pixel normalisation, each norm's scale and shift,
layer scale, the scale of attention) is folded into that product when the weights are loaded.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from normalworld.errors import WeightsError
from normalworld.model.gpu import runs_programs
from normalworld.model.kernels import PATCH, PIXEL_CENTRE, Kernels, Linear, Steps
from normalworld.model.weights import Weights
lazy from normalworld.model.byte_kernels import ByteKernels
lazy from normalworld.model.gpu_kernels import GpuKernels

# The ImageNet statistics that DINOv2 was trained with.
_PIXEL_MEAN = (0.485, 0.456, 0.406)
_PIXEL_STD = (0.229, 0.224, 0.225)
# Where a CPU has finer levels than bytes, only so many blocks are in bytes: the last ones, whose rounding
# is magnified least.
COARSE_BLOCKS = 5


def _basis(channels: int, *, turned: bool) -> Tensor:
    """How tokens are held from block to block, as (held channel, true channel).

    They are only read through norms, which leaves a choice. Their mean is taken off, so that a cheaper norm
    serves. Turning them spreads DINOv2's few huge channels over all, so that bytes can hold them.
    """
    basis = torch.eye(channels) - 1 / channels
    if turned:
        # Two orthonormal bases of the tokens with a mean of 0. RandomState's numbers never change.
        drawn = torch.from_numpy(np.random.RandomState(0).randn(2, channels, channels - 1)).float()
        held, true = torch.linalg.qr(basis @ drawn).Q
        basis = held @ true.T
    return basis


def _choose_kernels(like: Tensor, in_bytes: bool, *, fine: bool) -> Steps[Any]:
    if in_bytes:
        return ByteKernels(like, fine=fine)
    if runs_programs(like):
        return GpuKernels(like)
    return Kernels(like)


class Block:
    def __init__(self, weights: Weights, index: int, basis: Tensor, kernels: Steps[Any]) -> None:
        def linear(name: str) -> Linear:
            prefix = f"encoder.layer.{index}.{name}"
            return Linear(weights.tensors[f"{prefix}.weight"], weights.tensors[f"{prefix}.bias"])

        def reader(norm: str, weight: Tensor, bias: Tensor) -> Linear:
            scale, shift = linear(norm)
            return Linear((weight * scale) @ basis.T, bias + weight @ shift)

        def writer(name: str, layer_scale: str) -> Linear:
            weight, bias = linear(name)
            scale = weights.tensors[f"encoder.layer.{index}.{layer_scale}.lambda1"]
            return Linear(basis @ (weight * scale[:, None]), basis @ (bias * scale))

        query, key, value = (linear(f"attention.attention.{name}") for name in ("query", "key", "value"))
        sharpness = (len(query.bias) / weights.heads) ** -0.5
        joined = (torch.cat([q * sharpness, k, v]) for q, k, v in zip(query, key, value, strict=True))
        self._attention = kernels.attention(
            reader("norm1", *joined), writer("attention.output.dense", "layer_scale1"), weights.heads
        )
        self._perceptron = kernels.perceptron(
            reader("norm2", *linear("mlp.fc1")), writer("mlp.fc2", "layer_scale2"), first=index == 0
        )

    def update(self, tokens: object) -> None:
        self._attention(tokens)
        self._perceptron(tokens)


class Encoder:
    def __init__(
        self,
        weights: Weights,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        *,
        in_bytes: bool = False,
    ) -> None:
        """With `in_bytes`, nearly all products of the blocks are in 8-bit integers."""
        self._like = like = torch.empty(0, device=device, dtype=dtype)
        kernels, last = (_choose_kernels(like, in_bytes, fine=fine) for fine in (True, False))
        self.in_bytes, self._held = in_bytes, kernels.held
        try:
            scale, shift = (weights.tensors[f"layernorm.{name}"] for name in ("weight", "bias"))
            self._basis = basis = _basis(len(scale), turned=in_bytes)
            self.blocks = [
                Block(weights, index, basis, kernels if index < weights.depth - COARSE_BLOCKS else last)
                for index in range(weights.depth)
            ]
            kernel = weights.tensors["embeddings.patch_embeddings.projection.weight"]
            bias = weights.tensors["embeddings.patch_embeddings.projection.bias"]
            self._class_token = weights.tensors["embeddings.cls_token"][0]
            self._positions = weights.tensors["embeddings.position_embeddings"][0]
        except KeyError as missing:
            raise WeightsError(
                f"the weights are no DINOv2 of {weights.depth} layers: {missing} is missing"
            ) from None
        kernel = kernel.permute(0, 2, 3, 1) / torch.tensor(_PIXEL_STD)  # out, row, column, colour
        bias = bias + (kernel * (PIXEL_CENTRE / 255 - torch.tensor(_PIXEL_MEAN))).sum((1, 2, 3))
        self._embed = kernels.embedding(Linear(basis @ kernel.flatten(1) / 255, basis @ bias))
        self._end = kernels.ending(Linear(scale[:, None] * basis.T, shift))
        self.digest = weights.digest()
        if in_bytes:
            # The loops are compiled, or read from their cache, before a picture is waiting.
            self(
                torch.zeros(1, PATCH, 2 * PATCH, 3, dtype=torch.uint8), self.positions(1, 2), [weights.depth]
            )

    def positions(self, rows: int, columns: int) -> Tensor:
        """The class token, then the position code of each patch of a grid: (1 + patches, channels)."""
        side = math.isqrt(len(self._positions) - 1)
        grid = self._positions[1:].T.reshape(1, -1, side, side)
        grid = functional.interpolate(grid, (rows, columns), mode="bicubic")
        codes = torch.cat([self._class_token + self._positions[:1], grid[0].flatten(1).T])
        return (codes @ self._basis.T).to(self._like.device, self._held)

    def __call__(self, pixels: Tensor, positions: Tensor, layers: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Bytes (batch, height, width, 3) to the mean of the layers' patches, and the last class token."""
        return self._end(self._after(layers, self._embed(pixels, positions)), len(layers))

    def _after(self, layers: Sequence[int], tokens: object) -> Iterator[object]:
        for number, block in enumerate(self.blocks[: max(layers)], start=1):
            block.update(tokens)
            if number in layers:
                yield tokens
