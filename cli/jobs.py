"""Commands that run jobs and show alerts."""

from collections.abc import Callable

COMMANDS: tuple[Callable[..., None], ...] = ()
