"""The passes between the products in bytes, compiled by Numba. torch would need several for each.

Rows are tokens. A `scale` is what one level of a row or column of bytes stands for.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy import float32, int32
from numpy.typing import NDArray

from normalworld.model.byte_products import MIDDLE, Bytes
from normalworld.model.compiling import compiled, emitted

Floats = NDArray[np.float32]
# float32, or the bits of bfloat16, which NumPy lacks. At half the size, more of it stays in the cache.
Reals = NDArray[np.float32 | np.int16]

# A byte holds normalised values up to four standard deviations either side of its middle.
LEVELS_PER_UNIT = 32
# GELU never goes below -0.17. That gets the levels under its zero, and a row's largest value those above.
GELU_ZERO, _GELU_DIP = 28, 0.172
# The normal distribution less a half, as a polynomial in odd powers. With it GELU is right within 0.002.
_NORMAL_REACH, _NORMAL = 3.5, (0.3939391, -0.05935486, 0.006554077, -0.0003949996, 9.707826e-06)
TINY = 1e-20


@emitted
def _maximum(_: Any, one: Any, other: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 2)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.maxnum.f32")
        return builder.call(function, values, fastmath=("fast",))

    return types.float32(types.float32, types.float32), generate


@compiled
def greater(one: float32, other: float32) -> float32:
    """Unlike `max`, it leaves a loop free to be vectorised."""
    return float32(_maximum(one, other))


@compiled
def as_float(bits: int32) -> float32:
    return int32(bits).view(float32)


@compiled
def real(value: Any) -> float32:
    """One of some `Reals`. A bfloat16 is the upper half of a float32."""
    return as_float(int32(value) << 16) if isinstance(value, np.int16) else float32(value)


@compiled
def round_normalised(rows: Floats, epsilon: float, levels: Bytes) -> None:
    """Of rows with a mean of 0."""
    count, channels = rows.shape
    for r in range(count):
        squares = float32(0)
        for c in range(channels):
            squares += rows[r, c] * rows[r, c]
        gain = float32(LEVELS_PER_UNIT / np.sqrt(squares / channels + epsilon))
        for c in range(channels):
            levels[r, c] = min(max(int32(rows[r, c] * gain + float32(MIDDLE + 0.5)), int32(0)), int32(255))


@compiled
def round_rows(rows: Reals, levels: Bytes, scales: Floats) -> None:
    for r in range(len(rows)):
        most = float32(0)
        for c in range(rows.shape[1]):
            most = greater(most, abs(real(rows[r, c])))
        scales[r] = most * float32(1 / 127) + float32(TINY)
        gain = float32(1) / scales[r]
        for c in range(rows.shape[1]):
            levels[r, c] = int32(real(rows[r, c]) * gain + float32(MIDDLE + 0.5))


@compiled
def round_gelu(rows: Reals, levels: Bytes, scales: Floats) -> None:
    reach, (a, b, c, d, e) = float32(_NORMAL_REACH), _NORMAL
    for r in range(len(rows)):
        most = float32(0)
        for column in range(rows.shape[1]):
            most = greater(most, real(rows[r, column]))
        scales[r] = max(float(most) / (254 - GELU_ZERO), _GELU_DIP / GELU_ZERO)
        gain = float32(1) / scales[r]
        for column in range(rows.shape[1]):
            x = real(rows[r, column])
            z = min(max(x, -reach), reach)
            zz = z * z
            odd = float32(a) + zz * (float32(b) + zz * (float32(c) + zz * (float32(d) + zz * float32(e))))
            levels[r, column] = int32(x * gain * (float32(0.5) + z * odd) + float32(GELU_ZERO + 0.5))


@compiled
def add_scaled(tokens: Floats, rows: Reals, scales: Floats, bias: Floats) -> None:
    for r in range(len(rows)):
        for c in range(rows.shape[1]):
            tokens[r, c] += real(rows[r, c]) * scales[r] + bias[c]
