"""The frozen DINOv2 encoder, for inference only.

Every affine step that has a matrix product beside it (pixel normalisation, each norm's scale and shift,
layer scale, the scale of attention) is folded into that product when the weights are loaded.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from normalworld.errors import WeightsError
from normalworld.model.kernels import Dense, attend, normalise
from normalworld.model.weights import Weights

PATCH = 14
_NORM_EPSILON = 1e-6
# The ImageNet statistics that DINOv2 was trained with.
_PIXEL_MEAN = (0.485, 0.456, 0.406)
_PIXEL_STD = (0.229, 0.224, 0.225)
# Pixels less this are whole numbers from -128 to 127, which bfloat16 holds exactly.
_PIXEL_CENTRE = 128
# A patch has 588 values, and the fast kernels of a GPU want a multiple of 8.
_PADDING = (0, 4)


def _norm(tokens: Tensor, scale: Tensor | None = None) -> Tensor:
    return normalise(tokens, scale, _NORM_EPSILON)


def _centred(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens are only ever read through a norm, so what is added to them may as well have a mean of 0."""
    return weight - weight.mean(0), bias - bias.mean()


class Block:
    def __init__(self, weights: Weights, index: int, like: Tensor) -> None:
        def linear(name: str) -> tuple[Tensor, Tensor]:
            prefix = f"encoder.layer.{index}.{name}"
            return weights.tensors[f"{prefix}.weight"], weights.tensors[f"{prefix}.bias"]

        def after_norm(norm: str, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
            scale, shift = linear(norm)
            return weight * scale, bias + weight @ shift

        def before_scale(name: str, layer_scale: str) -> Dense:
            (weight, bias), scale = (
                linear(name),
                weights.tensors[f"encoder.layer.{index}.{layer_scale}.lambda1"],
            )
            return Dense(*_centred(weight * scale[:, None], bias * scale), like)

        self._heads = weights.heads
        query, key, value = (linear(f"attention.attention.{name}") for name in ("query", "key", "value"))
        sharpness = (len(query[1]) / weights.heads) ** -0.5
        joined = (torch.cat([q * sharpness, k, v]) for q, k, v in zip(query, key, value, strict=True))
        self._qkv = Dense(*after_norm("norm1", *joined), like)
        self._mix = before_scale("attention.output.dense", "layer_scale1")
        self._widen = Dense(*after_norm("norm2", *linear("mlp.fc1")), like, gelu=True)
        self._narrow = before_scale("mlp.fc2", "layer_scale2")

    def __call__(self, tokens: Tensor) -> Tensor:
        query, key, value = self._qkv(_norm(tokens)).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        tokens = tokens + self._mix(attend(query, key, value))
        return tokens + self._narrow(self._widen(_norm(tokens)))


class Encoder:
    def __init__(
        self, weights: Weights, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        like = torch.empty(0, device=device, dtype=dtype)
        try:
            self.blocks = [Block(weights, index, like) for index in range(weights.depth)]
            kernel = weights.tensors["embeddings.patch_embeddings.projection.weight"]
            bias = weights.tensors["embeddings.patch_embeddings.projection.bias"]
            self._class_token = weights.tensors["embeddings.cls_token"][0]
            self._positions = weights.tensors["embeddings.position_embeddings"][0]
            self._scale, self._shift = (
                weights.tensors[f"layernorm.{n}"].to(like) for n in ("weight", "bias")
            )
        except KeyError as missing:
            raise WeightsError(
                f"the weights are no DINOv2 of {weights.depth} layers: {missing} is missing"
            ) from None
        kernel = kernel.permute(0, 2, 3, 1) / torch.tensor(_PIXEL_STD)  # out, row, column, colour
        bias = bias + (kernel * (_PIXEL_CENTRE / 255 - torch.tensor(_PIXEL_MEAN))).sum((1, 2, 3))
        # Scaled by 128 / 255, not 1 / 255: smaller weights would underflow in float16.
        self._embed = Dense(*_centred(functional.pad(kernel.flatten(1), _PADDING) * (_PIXEL_CENTRE / 255), bias), like)
        self.digest = weights.digest()

    def positions(self, rows: int, columns: int) -> Tensor:
        """The class token, then the position code of each patch of a grid: (1 + patches, channels)."""
        side = math.isqrt(len(self._positions) - 1)
        grid = self._positions[1:].T.reshape(1, -1, side, side)
        grid = functional.interpolate(grid, (rows, columns), mode="bicubic")
        codes = torch.cat([self._class_token + self._positions[:1], grid[0].flatten(1).T])
        return (codes - codes.mean(1, keepdim=True)).to(self._scale)

    def __call__(self, pixels: Tensor, positions: Tensor, layers: Sequence[int]) -> list[Tensor]:
        """Bytes (batch, height, width, 3) to tokens (batch, 1 + patches, channel) after each layer asked."""
        batch, height, width, _ = pixels.shape
        patches = pixels.reshape(batch, height // PATCH, PATCH, width // PATCH, PATCH * 3).transpose(2, 3)
        patches = patches.reshape(batch, -1, PATCH * PATCH * 3).to(positions.dtype) / _PIXEL_CENTRE - 1
        tokens = functional.pad(self._embed(functional.pad(patches, _PADDING)), (0, 0, 1, 0)) + positions
        outputs = []
        for number, block in enumerate(self.blocks[: max(layers)], start=1):
            tokens = block(tokens)
            if number in layers:
                outputs.append(
                    _norm(tokens, self._scale).add_(self._shift)
                )
        return outputs
