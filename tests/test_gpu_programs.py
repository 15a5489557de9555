"""The Triton programs without a GPU: their logic in Triton's interpreter, and their compilation."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton", reason="torch brings Triton only where it supports CUDA")

# The interpreter runs no assembly. `test_cuda.py` and each GPU's own trial cover those two steps.
INTERPRETED = """
import torch, triton.language as tl
from normalworld.model import gpu_steps
gpu_steps.tanh = lambda values: {gain} * (2 * tl.sigmoid(2 * values) - 1)
gpu_steps.halves = lambda levels: levels.to(tl.float16)
from normalworld.model.gpu_trial import try_programs
try_programs(torch.device("cpu"), {grid})
"""

COMPILED = """
import contextlib, torch, triton
from unittest.mock import Mock
from normalworld.model import gpu_steps

def compile_only(program, grid, like, *arguments, warps=4, stages=3):
    kernel = program.warmup(*arguments, grid=grid, num_warps=warps, num_stages=stages, enable_fp_fusion=True)
    print(kernel.name, kernel.metadata.shared)

hopper = triton.backends.compiler.GPUTarget("cuda", 90, 32)
triton.runtime.driver.set_active(Mock(get_current_device=lambda: 0, get_current_target=lambda: hopper))
gpu_steps.launch = compile_only
from normalworld.model.gpu_trial import try_programs
with contextlib.suppress(ArithmeticError):
    try_programs(torch.device("cpu"))
"""


def python(program, **variables):
    return subprocess.run(
        [sys.executable, "-c", program], env=os.environ | variables, capture_output=True, text=True
    )


# With the class token: exactly one block of keys, and two and a few.
@pytest.mark.parametrize("grid", [(7, 9), (10, 13)])
def test_the_programs_agree_with_torch_however_the_tokens_fill_their_tiles(grid):
    done = python(INTERPRETED.format(gain=1, grid=grid), TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stderr


def test_the_trial_refuses_a_program_that_is_a_little_off():
    done = python(INTERPRETED.format(gain=0.9, grid=(4, 4)), TRITON_INTERPRET="1")
    assert "ArithmeticError: its class tokens are off by" in done.stderr


def test_the_programs_compile_for_hopper_and_two_fit_each_multiprocessor(tmp_path):
    done = python(COMPILED, TRITON_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    programs = [line.split() for line in done.stdout.splitlines()]
    assert {"read", "write", "attend", "blend", "_weigh"} <= {name for name, _ in programs}
    assert max(int(shared) for _, shared in programs) <= 113 * 2**10
