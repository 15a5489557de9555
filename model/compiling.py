"""Compiling loops with Numba. Its cache only saves time, so no trouble with it may stop a line."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import intrinsic


@cache
def _sources() -> str:
    return sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("byte_*.py"))))).hexdigest()


class _Cache(FunctionCache):
    def _index_key(self, sig: Any, codegen: Any) -> Any:
        """Numba watches only a loop's own file, and not those of the loops that it calls."""
        return *super()._index_key(sig, codegen), _sources()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # Unpickling a damaged file may raise anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):  # It reads the index first.
            super().save_overload(sig, data)


def compiled[Loop: Callable[..., object]](loop: Loop) -> Loop:
    """It runs without the interpreter's lock, and does not check its indices."""
    dispatcher: Any = numba.njit(nogil=True, fastmath=True, error_model="numpy")(loop)
    with suppress(RuntimeError):  # There is no folder to write to.
        dispatcher._cache = _Cache(loop)
    return cast(Loop, dispatcher)


def emitted(typed: Callable[..., object]) -> Any:
    """A step for loops that writes its own LLVM code. `typed` gives its signature and what writes it."""
    return intrinsic(prefer_literal=True)(typed)


def cpu_features() -> set[str]:
    """The instruction sets that loops are compiled for, by LLVM's names."""
    *_, features = cpu_target.target_context.codegen().magic_tuple()
    return {feature[1:] for feature in features.split(",") if feature.startswith("+")}
