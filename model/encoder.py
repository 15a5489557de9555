"""The frozen DINOv2 encoder, for inference only.

Every affine step that has a matrix product beside it (pixel normalisation, the scale and shift of each norm,
layer scale) is folded into that product when the weights are loaded.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from normalworld.errors import WeightsError
from normalworld.model.weights import Weights

PATCH = 14
_NORM_EPSILON = 1e-6
# The ImageNet statistics that DINOv2 was trained with.
_PIXEL_MEAN = (0.485, 0.456, 0.406)
_PIXEL_STD = (0.229, 0.224, 0.225)
# Pixels less this are whole numbers from -128 to 127, which bfloat16 holds exactly.
_PIXEL_CENTRE = 128


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = (
        nn.Parameter(part.contiguous(), requires_grad=False) for part in (weight, bias)
    )
    return layer


def _norm(tokens: Tensor) -> Tensor:
    return functional.layer_norm(tokens, tokens.shape[-1:], eps=_NORM_EPSILON)


class Block(nn.Module):
    def __init__(self, weights: Weights, index: int) -> None:
        super().__init__()

        def tensor(name: str) -> Tensor:
            return weights.tensors[f"encoder.layer.{index}.{name}"]

        def after_norm(norm: str, *names: str) -> nn.Linear:
            weight, bias = (torch.cat([tensor(f"{n}.{part}") for n in names]) for part in ("weight", "bias"))
            return _linear(weight * tensor(f"{norm}.weight"), bias + weight @ tensor(f"{norm}.bias"))

        def before_scale(name: str, layer_scale: str) -> nn.Linear:
            scale = tensor(f"{layer_scale}.lambda1")
            return _linear(tensor(f"{name}.weight") * scale[:, None], tensor(f"{name}.bias") * scale)

        self.heads = weights.heads
        self.qkv = after_norm("norm1", *(f"attention.attention.{n}" for n in ("query", "key", "value")))
        self.mix = before_scale("attention.output.dense", "layer_scale1")
        self.widen = after_norm("norm2", "mlp.fc1")
        self.narrow = before_scale("mlp.fc2", "layer_scale2")

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(_norm(tokens)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value)  # batch, head, token, channel
        tokens = tokens + self.mix(attended.transpose(1, 2).flatten(2))
        widened = functional.gelu(self.widen(_norm(tokens)))
        return tokens + self.narrow(widened)  # type: ignore[no-any-return]


class Encoder(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        try:
            self.blocks = nn.ModuleList(Block(weights, index) for index in range(weights.depth))
            kernel = weights.tensors["embeddings.patch_embeddings.projection.weight"]
            bias = weights.tensors["embeddings.patch_embeddings.projection.bias"]
            self._class_token = weights.tensors["embeddings.cls_token"][0]
            self._positions = weights.tensors["embeddings.position_embeddings"][0]
            self.scale, self.shift = (
                nn.Parameter(weights.tensors[f"layernorm.{part}"], requires_grad=False)
                for part in ("weight", "bias")
            )
        except KeyError as missing:
            raise WeightsError(
                f"the weights are no DINOv2 of {weights.depth} layers: {missing} is missing"
            ) from None
        kernel = kernel.permute(0, 2, 3, 1) / torch.tensor(_PIXEL_STD)  # out, row, column, colour
        bias = bias + (kernel * (_PIXEL_CENTRE / 255 - torch.tensor(_PIXEL_MEAN))).sum((1, 2, 3))
        # Scaled by 128 / 255, not 1 / 255: smaller weights would underflow in float16.
        self.embed = _linear(kernel.flatten(1) * (_PIXEL_CENTRE / 255), bias)
        self.digest = weights.digest()

    def positions(self, rows: int, columns: int) -> Tensor:
        """The class token, then the position code of each patch of a grid: (1 + patches, channels)."""
        side = math.isqrt(len(self._positions) - 1)
        grid = self._positions[1:].T.reshape(1, -1, side, side)
        grid = functional.interpolate(grid, (rows, columns), mode="bicubic")
        return torch.cat([self._class_token + self._positions[:1], grid[0].flatten(1).T]).to(self.scale)

    def forward(self, pixels: Tensor, positions: Tensor, layers: Sequence[int]) -> list[Tensor]:
        """Bytes (batch, height, width, 3) to tokens (batch, 1 + patches, channel) after each layer asked."""
        batch, height, width, _ = pixels.shape
        patches = pixels.reshape(batch, height // PATCH, PATCH, width // PATCH, PATCH * 3).transpose(2, 3)
        patches = patches.reshape(batch, -1, PATCH * PATCH * 3).to(positions.dtype) / _PIXEL_CENTRE - 1
        tokens = functional.pad(self.embed(patches), (0, 0, 1, 0)) + positions
        outputs = []
        for number, block in enumerate(self.blocks[: max(layers)], start=1):
            tokens = block(tokens)
            if number in layers:
                outputs.append(
                    functional.layer_norm(tokens, tokens.shape[-1:], self.scale, self.shift, _NORM_EPSILON)
                )
        return outputs
