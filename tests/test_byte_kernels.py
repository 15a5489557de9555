"""Each step in 8-bit integers, against the same step in float32."""

import os
import subprocess
import sys

import pytest
import torch

from normalworld.model.byte_kernels import ByteKernels
from normalworld.model.kernels import Kernels, Linear

pytestmark = pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx512_vnni"), reason="the CPU has no AVX-512 VNNI"
)

HEADS, SIZE = 3, 64
FLOATS, BYTES = Kernels(torch.empty(0)), ByteKernels(torch.empty(0))


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def errors(found, exact):
    """Of each token, as a share of the typical token."""
    return (found - exact).norm(dim=2) / exact.norm(dim=2).mean()


def attended(query, key, value):
    qkv = torch.cat([query, key, value], dim=2)
    heads = (part.unflatten(2, (HEADS, SIZE)).transpose(1, 2).double() for part in (query, key, value))
    exact = torch.nn.functional.scaled_dot_product_attention(*heads, scale=1.0)
    return BYTES.attend(qkv, HEADS), exact.transpose(1, 2).flatten(2).float()


@pytest.mark.parametrize("tokens", [1, 2, 17, 64, 589, 1025])
@pytest.mark.parametrize("sharpness", [0.02, 0.4])
def test_attention_is_right_for_any_number_of_tokens(tokens, sharpness):
    query, key, value = noise(3, 2, tokens, HEADS * SIZE)
    assert errors(*attended(sharpness * query, key, value)).max() < 0.1


def test_attention_bears_logits_in_the_hundreds():
    query, key, value = noise(3, 1, 200, HEADS * SIZE)
    found, exact = attended(0.3 * query + 2, key + 5, value)
    assert errors(found, exact).mean() < 0.03


def test_attention_keeps_many_weights_that_are_each_below_one_level():
    query, key, value = torch.zeros(3, 1, 600, HEADS * SIZE)
    # The first token outweighs each other one 600 times over, as with a part on a plain background.
    query[..., ::SIZE], key[:, 0, ::SIZE], value[:, 0] = 1.0, 6.4, 1.0
    found, exact = attended(query, key, value)
    assert float(exact.mean()) == pytest.approx(0.5, abs=0.01)
    torch.testing.assert_close(found, exact, atol=0.01, rtol=0)


def test_attention_over_equal_tokens_gives_their_value():
    query, key, value = noise(3, 1, 1, HEADS * SIZE).expand(-1, -1, 50, -1)
    torch.testing.assert_close(attended(query, key, value)[0], value, atol=1e-4, rtol=0)


def test_a_picture_does_not_feel_its_batch():
    qkv = noise(2, 40, 3 * HEADS * SIZE) * torch.tensor([0.3, 30]).view(2, 1, 1)
    assert torch.equal(BYTES.attend(qkv, HEADS)[:1], BYTES.attend(qkv[:1], HEADS))


def test_attention_reads_bfloat16_as_it_reads_float32():
    qkv = noise(1, 40, 3 * HEADS * SIZE).bfloat16()
    assert errors(BYTES.attend(qkv, HEADS), BYTES.attend(qkv.float(), HEADS)).max() < 0.01


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("gain", [0.5, 30])
def test_the_perceptron_is_right_however_large_its_activations(first, gain):
    widen = Linear(gain * noise(512, 128, seed=1) / 128**0.5, noise(512, seed=2) / 2)
    narrow = Linear(noise(128, 512, seed=3) / 512**0.5, noise(128, seed=4) / 10)
    tokens = noise(2, 30, 128)
    tokens -= tokens.mean(2, keepdim=True)

    def added(kernels):
        (hidden, add), total = kernels.perceptron(widen, narrow, first=first), torch.zeros_like(tokens)
        add(total, hidden(tokens))
        return total

    assert 0 < errors(added(BYTES), added(FLOATS)).max() < 0.04


def test_rows_of_any_size_keep_their_own_precision():
    layer, sizes = Linear(noise(32, 64), torch.zeros(32)), torch.tensor([0, 1e-6, 1, 1e6]).view(1, 4, 1)
    rows, total = noise(1, 4, 64, seed=1) * sizes, torch.zeros(1, 4, 32)
    BYTES.adding(layer)(total, rows)
    exact = rows @ layer.weight.T
    assert ((total - exact).norm(dim=2) <= 0.02 * exact.norm(dim=2) + 1e-12).all()


def run_a_loop(cache):
    """In a new process. Returns how often the cache spared it the compiling."""
    variables = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": str(cache)}
    program = (
        "import numpy as np; from normalworld.model.byte_loops import column_means as run; "
        "means = np.empty(2, 'f'); run(np.eye(2, dtype='f'), means); print(*means, len(run.stats.cache_hits))"
    )
    *means, hits = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | variables
    ).split()
    assert means == [b"0.5", b"0.5"]
    return int(hits)


def test_the_loops_run_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert run_a_loop(tmp_path / "file" / "cache") == 0


def test_a_cache_that_a_power_cut_has_emptied_is_made_anew(tmp_path):
    run_a_loop(tmp_path)
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(b"")
    assert [run_a_loop(tmp_path), run_a_loop(tmp_path)] == [0, 1]
