"""Each step in 8-bit integers, against the same step in floating point."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from test_lanes import in_a_lane

from normalworld.errors import WeightsError
from normalworld.model.kernels import Kernels, Linear
from normalworld.model.neighbours import FloatNeighbours

CPU = torch.cpu.get_capabilities()
if not CPU.get("avx2"):
    pytest.skip("the CPU has no AVX2", allow_module_level=True)

# ruff: noqa: E402
from normalworld.model import byte_products as products
from normalworld.model.byte_attention import attend
from normalworld.model.byte_kernels import ByteKernels
from normalworld.model.byte_neighbours import ByteNeighbours
from normalworld.model.byte_products import MIDDLE, MOST, Level, SignedLevel
from normalworld.model.byte_softmax import weigh
from normalworld.model.byte_tiles import VNNI

HEADS, SIZE = 3, 64
FLOATS, BYTES = Kernels(torch.empty(0)), ByteKernels(torch.empty(0), fine=False)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def errors(found, exact):
    """Of each token, as a share of the typical token."""
    return (found - exact).norm(dim=2) / exact.norm(dim=2).mean()


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 16, 1), (12, 64, 70), (17, 384, 589)])
def test_products_of_bytes_are_exact_at_the_ends_of_their_range(rows, depth, columns):
    rng = np.random.default_rng(columns)
    left = rng.choice(np.array([0, 1, 200, 2 * MIDDLE - 1], Level), (rows, depth))
    right = rng.choice(np.array([-MIDDLE, -3, 0, MOST], SignedLevel), (columns, depth))
    packed = products.packed_transpose(right)
    width = len(packed) * products.LANES
    start, out = rng.integers(-999, 999, width, np.int32), np.full((rows + 6, width), 7, np.int32)
    products.multiply(left, packed, start, out)
    whole = np.pad(right, ((0, width - columns), (0, 0)))
    assert np.array_equal(out[:rows], left.astype(int) @ whole.T + start)
    assert (out[rows:] == 7).all()
    assert np.array_equal(products.packed(right), products.packed_transpose(whole.T.copy()))


def attended(query, key, value):
    qkv = torch.cat([part.unflatten(2, (HEADS, SIZE)) for part in (query, key, value)], dim=3)
    found, steps = np.empty(query.shape, "f"), np.linspace(1e-4, 3e-4, 3 * SIZE, dtype="f")
    gains = np.linspace(0.5, 2, query.shape[1], dtype="f")
    for picture, head in np.ndindex(len(qkv), HEADS):
        rows = qkv[picture, :, head].numpy()
        sums = ((rows - rows.mean(0)) / gains[:, None] / steps).round().astype(np.int32)
        attend(sums, gains, steps, rows.mean(0), found[picture], head * SIZE)
    heads = (part.unflatten(2, (HEADS, SIZE)).transpose(1, 2).double() for part in (query, key, value))
    exact = torch.nn.functional.scaled_dot_product_attention(*heads, scale=1.0)
    return torch.from_numpy(found), exact.transpose(1, 2).flatten(2).float()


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


def test_the_weighted_sum_of_very_many_keys_does_not_overflow():
    keys, means = np.full((70_000, 16), MOST, SignedLevel), np.empty((1, 16), "f")
    weigh(np.full((1, 16), MIDDLE, Level), keys, 1e-3, np.zeros(70_000, "f"), keys, means)
    assert means == pytest.approx(MOST)


def test_attention_over_equal_tokens_gives_their_value():
    query, key, value = noise(3, 1, 1, HEADS * SIZE).expand(-1, -1, 50, -1)
    torch.testing.assert_close(attended(query, key, value)[0], value, atol=1e-4, rtol=0)


def test_attention_follows_the_keys_alone_where_all_queries_are_equal():
    query, key, value = noise(3, 1, 300, HEADS * SIZE)
    found, exact = attended(query[:, :1].expand_as(key) * 30, key, value)
    assert errors(found, exact).max() < 0.03


def test_attention_bears_channels_of_very_different_sizes():
    query, key, value = noise(3, 1, 200, HEADS * SIZE)
    sizes = (2 * noise(HEADS * SIZE, seed=1)).exp()
    assert errors(*attended(0.2 * query * sizes, key / sizes, value)).mean() < 0.04


def layer(outputs, inputs, gain=1.0, seed=1):
    return Linear(gain * noise(outputs, inputs, seed=seed) / inputs**0.5, noise(outputs, seed=seed + 1) / 4)


STEPS = {
    "attention": lambda kernels, gain: kernels.attention(layer(384, 128, 0.3), layer(128, 128, gain, 3), 2),
    "first": lambda kernels, gain: kernels.perceptron(layer(512, 128, gain), layer(128, 512), first=True),
    "later": lambda kernels, gain: kernels.perceptron(layer(512, 128, gain), layer(128, 512), first=False),
}


def added(update, tokens):
    tokens = tokens - tokens.mean(2, keepdim=True)
    total = tokens.clone()
    update(total)
    return total - tokens


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("gain", [0.5, 30])
@pytest.mark.parametrize("dtype", [torch.float32, *[torch.bfloat16] * bool(CPU.get("avx512_bf16"))])
@pytest.mark.parametrize("fine", [False, True])
def test_each_step_is_right_however_large_its_activations(step, gain, dtype, fine):
    kernels = ByteKernels(torch.empty(0, dtype=dtype), fine=fine), FLOATS
    error = errors(*(added(STEPS[step](each, gain), noise(2, 30, 128)) for each in kernels)).max()
    assert 0 < error < (0.006 if fine and not VNNI else 0.04)


def test_shapes_that_the_loops_would_overrun_are_refused():
    with pytest.raises(WeightsError, match="multiple of 16 outputs"):
        BYTES.linear(layer(20, 64))
    with pytest.raises(ValueError, match="takes 64 channels, not 32"):
        BYTES.linear(layer(16, 64))(noise(1, 3, 32))


def test_heads_of_another_size_are_refused():
    with pytest.raises(WeightsError, match="needs heads of 64 channels"):
        BYTES.attention(layer(384, 128), layer(128, 128), 4)


@pytest.mark.parametrize("step", STEPS)
def test_a_picture_does_not_feel_its_batch(step):
    update, tokens = STEPS[step](BYTES, 1), noise(2, 40, 128) + 3 * noise(2, 1, 128, seed=5)
    torch.testing.assert_close(added(update, tokens)[:1], added(update, tokens[:1]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("step", STEPS)
def test_a_picture_does_not_feel_how_many_cores_help_with_it(step):
    update, tokens = STEPS[step](BYTES, 1), noise(1, 307, 128)
    alone, helped = (in_a_lane(lambda: added(update, tokens), cores) for cores in (1, 3))
    assert torch.equal(alone, helped)


def test_what_tokens_share_does_not_drown_their_differences():
    tokens = noise(1, 1, 128) + noise(1, 60, 128, seed=5) / 100
    found, exact = (added(STEPS["first"](each, 1), tokens) for each in (BYTES, FLOATS))
    assert errors(found.diff(dim=1), exact.diff(dim=1)).max() < 0.05


@pytest.mark.parametrize("level", [0, 60, 250])
def test_a_plain_patch_keeps_its_faint_texture_however_light_it_is(level):
    weight = noise(128, 196, 3, seed=1)
    edges = Linear((weight - weight.mean(1, keepdim=True)).flatten(1), noise(128, seed=2))
    patches = (level + 2 + noise(2, 9, 588).clamp(-2, 2)).round().byte()
    found, exact = torch.zeros(2, 2, 10, 128)
    BYTES.patch_layer(edges)(found[:, 1:], patches)
    FLOATS.patch_layer(edges)(exact[:, 1:], patches)
    assert not found[:, 0].any()
    assert 0 < errors(found, exact).max() < 0.03


@pytest.mark.parametrize(("patches", "count"), [(16, 1), (45, 8), (588, 3)])
@pytest.mark.parametrize("offset", [0, -6])
def test_the_bank_leaves_the_same_over_in_bytes(patches, count, offset):
    """A query with an offset lies opposite to all of the bank, so that each of its logits is negative."""
    step, weights = noise(384).abs() / 50 + 0.03, noise(2, count, seed=1).softmax(1)
    bank = (20 * noise(20, patches, 384, seed=2) + 30).round().clamp(-127, 127).to(torch.int8)
    index = noise(2, 20, seed=4).argsort()[:, :count]
    levels = bank[index]
    query = levels[:, 0] * step + noise(2, patches, 384, seed=3) + offset
    parts = step, (levels * step).square().sum(3), weights
    found, exact = ByteNeighbours(*parts, bank, index), FloatNeighbours(*parts, levels.float())
    torch.testing.assert_close(found.left_in_place(query), exact.left_in_place(query), atol=1e-4, rtol=0)
    assert errors(*(each.left_anywhere(query[:, 3:]) for each in (found, exact))).max() < 0.05
    with pytest.raises(ValueError, match="does not hold such pictures"):
        found.left_in_place(query[:, 3:])


def in_a_process(program, cache, **variables):
    variables |= {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": str(cache)}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)


ON_ANOTHER_CPU = f"""
import sys
sys.path.append({str(Path(__file__).parent)!r})
import test_byte_kernels as kernels, test_byte_weights as weights
kernels.test_attention_is_right_for_any_number_of_tokens(589, 0.4)
weights.test_sums_are_exact_for_results_of_gelu_that_point_along_the_weights(weights.COARSE)
print(kernels.products.LANES, kernels.VNNI)
"""


@pytest.mark.parametrize(
    ("cpu", "features", "needed", "chosen"),
    [
        ("alderlake", "+avxvnni,+fma", "avx_vnni", "8 True"),
        ("haswell", "+avx2,+fma", "avx2", "8 False"),
        ("skylake-avx512", "+avx2,+avx512bw", "avx512_vnni", "16 False"),
    ],
)
def test_the_loops_are_right_on_a_lesser_cpu(tmp_path, cpu, features, needed, chosen):
    if not CPU.get(needed):
        pytest.skip(f"the CPU has no {needed}")
    run = in_a_process(ON_ANOTHER_CPU, tmp_path, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)
    assert (run.returncode, run.stdout.strip()) == (0, chosen), run.stderr


def test_numba_set_to_another_cpu_gives_an_error_and_no_crash(tmp_path):
    run = in_a_process("import normalworld.model.byte_products", tmp_path, NUMBA_CPU_NAME="generic")
    assert "SettingsError: the precision int8 needs AVX2, which Numba is told not to use" in run.stderr


def run_a_loop(cache, before=""):
    """In a new process. Returns how often the cache spared it the compiling."""
    program = (
        "from normalworld.model.byte_products import aligned as run; "
        "print(len(run(3)), len(run.stats.cache_hits))"
    )
    run = in_a_process(before + program, cache)
    assert run.stdout.startswith("3 "), run.stderr
    return int(run.stdout.split()[1])


def test_the_loops_run_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert run_a_loop(tmp_path / "file" / "cache") == 0


def test_a_cache_that_a_power_cut_has_emptied_is_made_anew(tmp_path):
    run_a_loop(tmp_path)
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(b"")
    assert [run_a_loop(tmp_path), run_a_loop(tmp_path)] == [0, 1]


def test_a_loop_is_compiled_anew_when_an_upgrade_has_changed_one_in_another_file(tmp_path):
    upgraded = (
        "from pathlib import Path; read = Path.read_bytes; "
        "Path.read_bytes = lambda path: read(path) + b'#' * (path.name == 'byte_softmax.py'); "
    )
    assert [run_a_loop(tmp_path), run_a_loop(tmp_path, upgraded)] == [0, 0]
