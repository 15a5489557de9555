"""Attention with both products in 8-bit integers, one head at a time."""

import math
from functools import cache

import numpy as np
import torch

from normalworld.model import byte_loops as loops

# Keys are padded to whole vectors of the CPU.
_VECTOR = 16
# So many logits are taken at a time, which stay in or near a core's cache.
_LOGITS = 400_000


def attend(qkv: loops.Reals, heads: int) -> loops.Floats:
    """As `Kernels.attend`."""
    batch, count, width = qkv.shape
    mixed = np.empty((batch, count, width // 3), np.float32)
    for picture, out in zip(qkv, mixed, strict=True):
        _attend_one(picture.reshape(count, 3 * heads, -1), out.reshape(count, heads, -1))
    return mixed


def _attend_one(qkv: loops.Reals, mixed: loops.Floats) -> None:
    count, heads, size = mixed.shape
    keys = _VECTOR * math.ceil(count / _VECTOR)
    means, levels = np.empty((3 * heads, size), np.float32), np.zeros((3 * heads, keys, size), np.int8)
    scales, key_bias = np.zeros((2 * heads, keys), np.float32), np.full((heads, keys), -1e9, np.float32)
    value_scales, value_sums = np.empty((2, heads, size), np.float32)
    loops.column_means(qkv.reshape(count, -1), means.reshape(-1))
    loops.round_pairs(qkv, means, levels, scales, key_bias)
    loops.round_values(qkv, means, levels, value_scales, value_sums)

    products, totals = np.empty((heads, count, size), np.int32), np.empty((heads, count), np.float32)
    step = math.ceil(count / math.ceil(count * keys / _LOGITS))
    for start in range(0, count, step):
        rows = slice(start, min(start + step, count))
        logits = np.empty((rows.stop - start, keys), np.int32)
        weights = np.empty(logits.shape, np.int8)
        for head in range(heads):
            query, key, value = levels[head::heads]
            query_scales, key_scales = scales[head::heads]
            _multiply(query[rows], key.T, logits)
            loops.round_softmax(
                logits,
                query_scales[rows],
                key_scales,
                key_bias[head],
                _dither(keys),
                weights,
                totals[head, rows],
            )
            _multiply(weights, value, products[head, rows])
    loops.join_heads(products, totals, value_scales, value_sums, means[2 * heads :], mixed)


@cache
def _dither(keys: int) -> loops.Floats:
    """Steps of the golden ratio, which are even over any run of keys."""
    return (np.arange(keys) * (math.sqrt(5) - 1) / 2 % 1).astype(np.float32)


def _multiply(left: loops.SignedBytes, right: loops.SignedBytes, out: loops.Sums) -> None:
    torch._int_mm(torch.from_numpy(left), torch.from_numpy(right), out=torch.from_numpy(out))
