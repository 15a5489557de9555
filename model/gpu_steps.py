"""What the Triton programs share: their launch, and small steps."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(1.4426950408889634)
# A logit that weighs nothing. Unlike minus infinity, it can be taken from itself.
NEVER = tl.constexpr(-1e30)


def launch(
    program: Any, grid: tuple[int, ...], like: Tensor, *arguments: object, warps: int = 4, stages: int = 3
) -> None:
    """On the device of `like`. Triton would take the thread's current one."""
    with torch.cuda.device_of(like):
        program[grid](*arguments, num_warps=warps, num_stages=stages, enable_fp_fusion=True)


@triton.jit
def tanh(values: tl.tensor) -> tl.tensor:
    """One instruction, as precise as float16."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [values], tl.float32, True, 1)


@triton.jit
def halves(levels: tl.tensor) -> tl.tensor:
    """From int8 to float16, four at a time. The GPU's own conversion would take longer than the product.

    A level plus 128, under the byte 0x64, is the float16 of that level plus 1152.
    """
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 raised, low, high, excess;
        mov.b32 excess, 0x64806480;
        xor.b32 raised, $2, 0x80808080;
        prmt.b32 low, raised, 0x64, 0x4140;
        prmt.b32 high, raised, 0x64, 0x4342;
        sub.f16x2 $0, low, excess;
        sub.f16x2 $1, high, excess;
        }""",
        "=r,=r,r",
        [levels],
        tl.float16,
        True,
        4,
    )


@triton.jit
def weigh_more(
    logits: tl.tensor, values: tl.tensor, top: tl.tensor, total: tl.tensor, mixed: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take further keys into a softmax: each query's top logit, sum of weights, and weighted values."""
    new_top = tl.maximum(top, tl.max(logits, 1) * LOG2_E)
    weights, fade = tl.exp2(logits * LOG2_E - new_top[:, None]), tl.exp2(top - new_top)
    mixed = tl.dot(weights.to(tl.float16), values, mixed * fade[:, None])
    return new_top, total * fade + tl.sum(weights, 1), mixed
