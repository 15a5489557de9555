"""Markdown tables, and figures held against their targets."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def megabytes(pid: int, field: str = "VmRSS") -> float:
    """A process's resident memory on Linux, or with `VmHWM` its peak."""
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


class Targets:
    def __init__(self) -> None:
        self._rows: list[tuple[str, float, str, bool]] = []

    def at_least(self, what: str, measured: float, target: float) -> None:
        self._rows.append((what, measured, f"at least {target:g}", measured >= target))

    def at_most(self, what: str, measured: float, target: float) -> None:
        self._rows.append((what, measured, f"at most {target:g}", measured <= target))

    def conclude(self) -> None:
        rows = (
            [what, f"{measured:,.2f}", target, "met" if met else "MISSED"]
            for what, measured, target, met in self._rows
        )
        table(["what", "measured", "target", ""], rows)
        sys.exit(not all(met for *_, met in self._rows))
