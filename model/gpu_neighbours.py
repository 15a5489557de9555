"""Neighbours that a Hopper GPU reads straight from the bank. A copy is eight times the tokens."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from normalworld.model.gpu_steps import NEVER, halves, launch, weigh_more
from normalworld.model.neighbours import Neighbours

_IN_PLACE = 8, 128
COMPARING = 64, 128, 64, 4, 3
WEIGHING = 64, 128, 64, 4, 3


@triton.jit(do_not_specialize=["count", "patches"])
def _leave_in_place(
    query: tl.tensor,
    left: tl.tensor,
    step: tl.tensor,
    weights: tl.tensor,
    bank: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    patches: tl.tensor,
    channels: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    picture, rows = tl.program_id(2), tl.program_id(1) * height + tl.arange(0, height)[:, None]
    columns = tl.program_id(0) * width + tl.arange(0, width)[None, :]
    places, inside = rows * channels + columns, (rows < patches) & (columns < channels)
    mean = tl.zeros((height, width), tl.float32)
    for near in tl.range(picture * count, (picture + 1) * count, loop_unroll_factor=4):
        levels = tl.load(bank + tl.load(index + near) * patches * channels + places, inside)
        mean += halves(levels) * tl.load(weights + near)
    places += picture * patches * channels
    mean *= tl.load(step + columns, columns < channels)
    tl.store(left + places, tl.load(query + places, inside) - mean, inside)


@triton.jit(do_not_specialize=["queries", "patches"])
def _compare(
    query: tl.tensor,
    bias: tl.tensor,
    logits: tl.tensor,
    bank: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    queries: tl.tensor,
    patches: tl.tensor,
    padded: tl.tensor,
    channels: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    """The logits (picture, neighbour, query, patch). Those that pad a row weigh nothing."""
    near = tl.program_id(2)
    rows, keys = (
        tl.program_id(0) * height + tl.arange(0, height),
        tl.program_id(1) * width + tl.arange(0, width),
    )
    query += (near // count * queries + tl.minimum(rows, queries - 1))[None, :] * channels
    bank += (tl.load(index + near) * patches + tl.minimum(keys, patches - 1))[:, None] * channels
    values = tl.zeros((width, height), tl.float32)
    for start in range(0, channels, depth):
        some = start + tl.arange(0, depth)
        values = tl.dot(halves(tl.load(bank + some[None, :])), tl.load(query + some[:, None]), values)
    values += tl.load(bias + near * patches + keys, keys < patches, -float("inf"))[:, None]
    places = (near * queries + rows).to(tl.int64)[None, :] * padded + keys[:, None]
    tl.store(logits + places, values, rows[None, :] < queries)


@triton.jit(do_not_specialize=["queries", "patches"])
def _weigh(
    logits: tl.tensor,
    expected: tl.tensor,
    bank: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    queries: tl.tensor,
    patches: tl.tensor,
    padded: tl.tensor,
    channels: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    picture, rows = tl.program_id(2), tl.program_id(1) * height + tl.arange(0, height)
    columns, blocks = tl.program_id(0) * width + tl.arange(0, width)[None, :], tl.cdiv(patches, depth)
    top, total = tl.full((height,), NEVER, tl.float32), tl.zeros((height,), tl.float32)
    mixed = tl.zeros((height, width), tl.float32)
    for block in range(count * blocks):
        near, keys = picture * count + block // blocks, block % blocks * depth + tl.arange(0, depth)
        places = (near * queries + tl.minimum(rows, queries - 1)).to(tl.int64)[:, None] * padded
        some = (tl.load(index + near) * patches + tl.minimum(keys, patches - 1))[:, None] * channels
        top, total, mixed = weigh_more(
            tl.load(logits + places + keys[None, :]).to(tl.float32),
            halves(tl.load(bank + some + columns)),
            top,
            total,
            mixed,
        )
    places = (picture * queries + rows)[:, None] * channels + columns
    tl.store(expected + places, mixed / total[:, None], rows[:, None] < queries)


@dataclass(frozen=True)
class GpuNeighbours(Neighbours):
    bank: Tensor  # picture, patch, channel; the channels are a multiple of 128
    index: Tensor  # batch, neighbour

    def left_in_place(self, query: Tensor) -> Tensor:
        (batch, patches, channels), (height, width) = query.shape, _IN_PLACE
        left, index = torch.empty_like(query := query.contiguous()), self.index.contiguous()
        launch(
            _leave_in_place,
            (cdiv(channels, width), cdiv(patches, height), batch),
            query,
            *(query, left, self.step, self.weights.contiguous(), self.bank, index),
            *(index.shape[1], patches, channels, height, width),
        )
        return left

    def _weigh(self, query: Tensor, bias: Tensor) -> Tensor:
        (batch, queries, channels), (_, count, patches) = query.shape, self.norms.shape
        height, width, depth, warps, stages = COMPARING
        padded = cdiv(patches, width) * width
        logits, expected = query.new_empty(batch, count, queries, padded), query.new_empty(query.shape)
        shared = self.bank, self.index.contiguous(), count, queries, patches, padded, channels
        launch(
            _compare,
            (cdiv(queries, height), padded // width, batch * count),
            query,
            query.contiguous(),
            bias.contiguous(),
            logits,
            *shared,
            height,
            width,
            depth,
            warps=warps,
            stages=stages,
        )
        height, width, depth, warps, stages = WEIGHING
        launch(
            _weigh,
            (channels // width, cdiv(queries, height), batch),
            query,
            logits,
            expected,
            *shared,
            height,
            width,
            depth,
            warps=warps,
            stages=stages,
        )
        return expected
