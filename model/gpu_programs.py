"""The encoder's steps as Triton programs. Each reads and writes the card's memory once."""

import triton
import triton.language as tl

from normalworld.model import kernels
from normalworld.model.gpu_steps import NEVER, tanh, weigh_more

_EPSILON = tl.constexpr(kernels.NORM_EPSILON)
_CENTRE = tl.constexpr(kernels.PIXEL_CENTRE)
_PATCH = tl.constexpr(kernels.PATCH)


@triton.jit
def _tile(
    inputs: tl.tensor_descriptor, weight: tl.tensor_descriptor, inner: tl.constexpr, outer: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's first row and column of a product, and its values. Neighbours share their rows."""
    height: tl.constexpr = inputs.block_shape[0]
    width: tl.constexpr = weight.block_shape[0]
    across: tl.constexpr = (outer + width - 1) // width
    row, column = tl.program_id(0) // across * height, tl.program_id(0) % across * width
    values = tl.zeros((height, width), tl.float32)
    for start in range(0, inner, inputs.block_shape[1]):
        values = tl.dot(inputs.load([row, start]), weight.load([column, start]).T, values)
    return row, column, values


@triton.jit
def _inverse_norms(
    squares: tl.tensor, rows: tl.tensor, count: tl.tensor, parts: tl.constexpr, channels: tl.constexpr
) -> tl.tensor:
    total = tl.zeros(rows.shape, tl.float32)
    for part in tl.static_range(parts):
        total += tl.load(squares + part * count + tl.minimum(rows, count - 1))
    return tl.rsqrt(total / channels + _EPSILON)


@triton.jit(do_not_specialize=["count"])
def read(
    tokens: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    outputs: tl.tensor_descriptor,
    bias: tl.tensor,
    count: tl.tensor,
    inner: tl.constexpr,
    outer: tl.constexpr,
    squares: tl.tensor,
    parts: tl.constexpr,
    gelu: tl.constexpr,
) -> None:
    """A layer on normalised tokens. Their norms divide the product, so they are never written out."""
    row, column, values = _tile(tokens, weight, inner, outer)
    rows, columns = row + tl.arange(0, values.shape[0]), column + tl.arange(0, values.shape[1])
    values = values * _inverse_norms(squares, rows, count, parts, inner)[:, None]
    values += tl.load(bias + columns, columns < outer, 0.0)[None, :]
    if gelu:
        half = 0.5 * values
        values = half + half * tanh(values * (0.7978845608 + 0.0356774081 * values * values))
    outputs.store([row, column], values.to(tl.float16))


@triton.jit(do_not_specialize=["count", "period"])
def write(
    inputs: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    outputs: tl.tensor_descriptor,
    bias: tl.tensor,
    count: tl.tensor,
    inner: tl.constexpr,
    outer: tl.constexpr,
    tokens: tl.tensor_descriptor,
    period: tl.tensor,
    squares: tl.tensor,
) -> None:
    """The tokens plus a layer, and the sums of the result's squares: (tile across, row).

    Tokens that repeat after `period` rows need be there only once, and for a tile's height more.
    """
    row, column, values = _tile(inputs, weight, inner, outer)
    rows, columns = row + tl.arange(0, values.shape[0]), column + tl.arange(0, values.shape[1])
    values += tl.load(bias + columns, columns < outer, 0.0)[None, :] + tokens.load([row % period, column])
    tl.store(squares + column // values.shape[1] * count + rows, tl.sum(values * values, 1), rows < count)
    outputs.store([row, column], values.to(tl.float16))


@triton.jit
def _head(qkv: tl.tensor_descriptor, token: tl.tensor, third: tl.constexpr) -> tl.tensor:
    """Queries, keys or values of this program's picture and head. Past the last token they are 0."""
    width: tl.constexpr = qkv.block_shape[2]
    block = qkv.load([tl.program_id(2), token, (third * tl.num_programs(1) + tl.program_id(1)) * width])
    return block.reshape(qkv.block_shape[1], width)


@triton.jit(do_not_specialize=["count", "whole"])
def attend(
    queries: tl.tensor_descriptor,
    blocks: tl.tensor_descriptor,
    tail: tl.tensor_descriptor,
    outputs: tl.tensor_descriptor,
    count: tl.tensor,
    whole: tl.tensor,
) -> None:
    """The first three are one tensor. Of `count` tokens, `whole` fill blocks; the rest take a shorter one."""
    first = tl.program_id(0) * queries.block_shape[1]
    query = _head(queries, first, 0)
    top, total = tl.full(query.shape[:1], NEVER, tl.float32), tl.zeros(query.shape[:1], tl.float32)
    logits = tl.dot(query, _head(tail, whole, 1).T)
    logits = tl.where(whole + tl.arange(0, tail.block_shape[1])[None, :] < count, logits, NEVER)
    top, total, mixed = weigh_more(
        logits, _head(tail, whole, 2), top, total, tl.zeros(query.shape, tl.float32)
    )
    for key in range(0, whole, blocks.block_shape[1]):
        top, total, mixed = weigh_more(
            tl.dot(query, _head(blocks, key, 1).T), _head(blocks, key, 2), top, total, mixed
        )
    mixed = (mixed * (1 / total)[:, None]).to(tl.float16)
    outputs.store([tl.program_id(2), first, tl.program_id(1) * query.shape[1]], mixed[None])


@triton.jit(do_not_specialize=["down", "across"])
def cut_patches(
    pixels: tl.tensor, rows: tl.tensor, down: tl.tensor, across: tl.tensor, width: tl.constexpr
) -> None:
    """A row for each token: its pixels from -1 to 1, and a 1 for the bias. The class token's is all 0."""
    line: tl.constexpr = 3 * _PATCH
    token, picture, places = tl.program_id(0), tl.program_id(1), tl.arange(0, 1024)
    y = (picture * down + (token - 1) // across) * _PATCH + places // line
    length = tl.where(token > 0, _PATCH * line, -1)
    inside = places < length
    levels = tl.load(pixels + (y * across + (token - 1) % across) * line + places % line, inside, 0)
    values = tl.where(inside, levels.to(tl.float32) / _CENTRE - 1, (places == length).to(tl.float32))
    tl.store(rows + (picture * tl.num_programs(0) + token) * width + places, values, places < width)


@triton.jit(do_not_specialize=["count", "each"])
def blend(
    layers: tl.tuple,
    squares: tl.tuple,
    outputs: tl.tensor,
    count: tl.tensor,
    each: tl.tensor,
    parts: tl.constexpr,
    channels: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """The mean of the normalised layers for all patches, and after them the last layer's class tokens."""
    rows = tl.program_id(0) * height + tl.arange(0, height)
    columns = tl.program_id(1) * width + tl.arange(0, width)[None, :]
    inside, patch = (rows[:, None] < count) & (columns < channels), rows % each > 0
    mean = tl.zeros((height, width), tl.float32)
    for layer in tl.static_range(len(layers)):
        share = tl.where(patch, 1 / len(layers), 1.0 * (layer == len(layers) - 1))
        share *= _inverse_norms(squares[layer], rows, count, parts, channels)
        mean += tl.load(layers[layer] + rows[:, None] * channels + columns, inside) * share[:, None]
    places = tl.where(patch, rows - rows // each - 1, count - count // each + rows // each)
    tl.store(outputs + places[:, None] * channels + columns, mean, inside)
