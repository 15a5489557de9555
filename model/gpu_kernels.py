"""The encoder's heavy steps in float16, on a Hopper GPU, where memory and not arithmetic is the limit."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from normalworld.model import gpu_programs as programs
from normalworld.model.gpu_steps import launch
from normalworld.model.kernels import PATCH, PIXEL_CENTRE, Dense, Linear, Steps


class Tiling(NamedTuple):
    height: int
    width: int
    depth: int
    warps: int
    stages: int


READING = Tiling(128, 128, 64, 4, 2)
WRITING = Tiling(128, 128, 64, 4, 3)
ATTENDING = Tiling(64, 64, 64, 4, 3)
_LEAST_TAIL = 16
_BLENDING = 16, 128
# A patch has 588 values and one for the bias, and rows must start at multiples of 16 bytes.
_PADDING = 3

_blocks = TensorDescriptor.from_tensor


@dataclass
class Tokens:
    """A step replaces these tensors, and leaves the old ones as they were."""

    rows: Tensor  # picture, token, channel
    squares: Tensor  # part, picture x token: the parts add up to each row's squared length


class _Layer:
    def __init__(self, layer: Linear, like: Tensor) -> None:
        self._weight, self._bias = layer.weight.to(like).contiguous(), layer.bias.to(like.device)

    def read(self, tokens: Tokens, *, gelu: bool) -> Tensor:
        return self._run(programs.read, READING, tokens.rows, tokens.squares, len(tokens.squares), gelu)

    def write(self, inputs: Tensor, rows: Tensor, period: int | None = None) -> tuple[Tensor, Tensor]:
        count, added = inputs.shape[0] * inputs.shape[1], _blocks(rows.flatten(0, 1), list(WRITING[:2]))
        squares = self._bias.new_empty(cdiv(rows.shape[2], WRITING.width), count)
        return self._run(programs.write, WRITING, inputs, added, period or count, squares), squares

    def _run(self, program: Any, tiling: Tiling, inputs: Tensor, *more: object) -> Tensor:
        height, width, depth, warps, stages = tiling
        (outer, inner), flat = self._weight.shape, inputs.flatten(0, 1)
        outputs = flat.new_empty(len(flat), outer)
        launch(
            program,
            (cdiv(len(flat), height) * cdiv(outer, width),),
            flat,
            _blocks(flat, [height, depth]),
            _blocks(self._weight, [width, depth]),
            _blocks(outputs, [height, width]),
            *(self._bias, len(flat), inner, outer, *more),
            warps=warps,
            stages=stages,
        )
        return outputs.view(*inputs.shape[:2], outer)


def attend(qkv: Tensor, heads: int) -> Tensor:
    """As `kernels.attend`."""
    (batch, count, _), (queries, keys, _, warps, stages) = qkv.shape, ATTENDING
    mixed, whole = qkv.new_empty(batch, count, qkv.shape[2] // 3), (count - 1) // keys * keys
    tail, head = max(next_power_of_2(count - whole), _LEAST_TAIL), mixed.shape[2] // heads
    launch(
        programs.attend,
        (cdiv(count, queries), heads, batch),
        qkv,
        *(_blocks(qkv, [1, tokens, head]) for tokens in (queries, keys, tail)),
        *(_blocks(mixed, [1, queries, head]), count, whole),
        warps=warps,
        stages=stages,
    )
    return mixed


class GpuKernels(Steps[Tokens]):
    def embedding(self, layer: Linear) -> Callable[[Tensor, Tensor], Tokens]:
        weight = functional.pad(torch.column_stack([layer.weight * PIXEL_CENTRE, layer.bias]), (0, _PADDING))
        embedded = _Layer(Linear(weight, torch.zeros_like(layer.bias)), self.like)

        def embed(pixels: Tensor, positions: Tensor) -> Tokens:
            batch, height, width, _ = pixels.shape
            patches = self.like.new_empty(batch, len(positions), weight.shape[1])
            launch(
                programs.cut_patches,
                (len(positions), batch),
                patches,
                pixels.contiguous(),
                patches,
                height // PATCH,
                width // PATCH,
                weight.shape[1],
                warps=2,
            )
            repeated = positions.repeat(1 + cdiv(WRITING.height, len(positions)), 1, 1)
            return Tokens(*embedded.write(patches, repeated, len(positions)))

        return embed

    def attention(self, qkv: Linear, mix: Linear, heads: int) -> Callable[[Tokens], None]:
        project, join = _Layer(qkv, self.like), _Layer(mix, self.like)

        def update(tokens: Tokens) -> None:
            tokens.rows, tokens.squares = join.write(
                attend(project.read(tokens, gelu=False), heads), tokens.rows
            )

        return update

    def perceptron(self, widen: Linear, narrow: Linear, *, first: bool) -> Callable[[Tokens], None]:
        widened, narrowed = _Layer(widen, self.like), _Layer(narrow, self.like)

        def update(tokens: Tokens) -> None:
            tokens.rows, tokens.squares = narrowed.write(widened.read(tokens, gelu=True), tokens.rows)

        return update

    def ending(self, layer: Linear) -> Callable[[Iterable[Tokens], int], tuple[Tensor, Tensor]]:
        dense = Dense(layer, self.like)

        def end(layers: Iterable[Tokens], _: int) -> tuple[Tensor, Tensor]:
            rows, squares = zip(*((tokens.rows, tokens.squares) for tokens in layers), strict=True)
            (batch, each, channels), (parts, count) = rows[0].shape, squares[0].shape
            mean, (height, width) = self.like.new_empty(count, channels), _BLENDING
            launch(
                programs.blend,
                (cdiv(count, height), cdiv(channels, width)),
                mean,
                rows,
                squares,
                mean,
                count,
                each,
                parts,
                channels,
                height,
                width,
            )
            finished = dense(mean)
            return finished[:-batch].unflatten(0, (batch, -1)), finished[-batch:]

        return end
