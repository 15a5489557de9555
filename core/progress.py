"""How long work tells of its progress, without knowing who listens."""

from collections.abc import Callable

# Called with what is about to be done and how many steps it has. Returns the function to report steps to.
Progress = Callable[[str, int], Callable[[int], None]]


def silent(what: str, steps: int) -> Callable[[int], None]:
    return lambda done: None
