"""Steps on single numbers, for use inside compiled loops."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy import float32, int32
from numpy.typing import NDArray

from normalworld.model.compiling import compiled, emitted

Floats = NDArray[np.float32]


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
