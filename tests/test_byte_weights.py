"""No input can make a layer's sums overflow or clip, whichever levels it takes."""

import numpy as np
import pytest
import torch

if not torch.cpu.get_capabilities().get("avx2"):
    pytest.skip("the CPU has no AVX2", allow_module_level=True)

from normalworld.model.byte_loops import GELU_ZERO_BY_MIDDLE, round_about_centre, round_gelu
from normalworld.model.byte_products import multiply
from normalworld.model.byte_weights import COARSE, FINE, in_levels
from normalworld.model.kernels import Linear

CHANNELS = 4096


def hard_weights():
    """Even, of one sign, sparse, and with a few large neighbours."""
    rng = np.random.default_rng(0)
    usual = rng.normal(size=(8, CHANNELS))
    pairs = np.repeat(usual[:, ::2] * (rng.random((8, CHANNELS // 2)) < 0.003), 2, axis=1)
    kinds = [usual, np.sign(usual), np.abs(usual), -np.ones_like(usual), usual**5, pairs, 0 * usual, -usual]
    return np.concatenate(kinds).astype("f")


def sums_of(levels, layer):
    sums = np.empty((len(levels), len(layer.bias)), np.int32)
    multiply(levels, layer.weight, layer.start, sums)
    return sums


def assert_exact(levels, weight, middle, zero):
    layer = in_levels(Linear(torch.from_numpy(weight), torch.zeros(len(weight))), middle, zero)
    held = sums_of(np.eye(CHANNELS, dtype=middle.dtype) + zero, layer)
    assert (np.abs(held.T * layer.steps[:, None] - weight) <= 0.51 * layer.steps[:, None]).all()
    assert np.array_equal(sums_of(levels, layer), (levels.astype(float) - zero) @ held)


@pytest.mark.parametrize("middle", [COARSE, FINE], ids=["coarse", "fine"])
def test_sums_are_exact_for_tokens_that_point_along_the_weights(middle):
    weight = hard_weights()
    # The rows that the centre is taken from are 0.
    rows = np.zeros((11 * 2 * len(weight), CHANNELS), "f")
    rows[1::11] = np.concatenate([weight, -weight])
    levels, _ = round_about_centre(rows, 0.0, middle)
    assert_exact(levels[1::11].copy(), weight, middle, int(middle[0]))


@pytest.mark.parametrize("middle", [COARSE, FINE], ids=["coarse", "fine"])
def test_sums_are_exact_for_results_of_gelu_that_point_along_the_weights(middle):
    weight = hard_weights()
    sums = (1000 * np.concatenate([weight, -weight])).astype(np.int32)
    levels, scales = np.empty(sums.shape, middle.dtype), np.empty(len(sums), "f")
    steps, offsets = np.full(CHANNELS, 0.02, "f"), np.zeros(CHANNELS, "f")
    round_gelu(sums, np.ones(len(sums), "f"), steps, offsets, middle, levels, scales)
    assert_exact(levels, weight, middle, int(GELU_ZERO_BY_MIDDLE * middle[0]))
