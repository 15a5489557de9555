"""Compiling loops with Numba. Its cache only saves time, so no trouble with it may stop a line."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

Loop = TypeVar("Loop", bound=Callable[..., object])


class _Cache(FunctionCache):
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


def compiled(loop: Loop) -> Loop:
    """It runs without the interpreter's lock, and does not check its indices."""
    dispatcher: Any = numba.njit(nogil=True, fastmath=True, error_model="numpy")(loop)
    with suppress(RuntimeError):  # There is no folder to write to.
        dispatcher._cache = _Cache(loop)
    return cast(Loop, dispatcher)
