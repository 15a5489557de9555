"""Which files make up the log of inspections, told from their names alone."""

import re
from pathlib import Path
from typing import NamedTuple

from normalworld.errors import StoreError
from normalworld.store.disk import exists, list_names

# A file holds 1, 16, 256 ... commits and starts at a multiple of that, so two files nest or do not overlap.
FAN_IN = 16
WIDTHS = tuple(FAN_IN**level for level in range(6))
# How often to try when files are deleted between being listed and being read.
ATTEMPTS = 5

_NAME = re.compile(r"(\d{12})-(\d{12})\.parquet")


class Span(NamedTuple):
    """The commits that one file holds, both ends included."""

    first: int
    last: int

    @classmethod
    def around(cls, commit: int, width: int) -> "Span":
        first = commit - commit % width
        return cls(first, first + width - 1)

    @property
    def width(self) -> int:
        return self.last - self.first + 1

    @property
    def name(self) -> str:
        return f"{self.first:012}-{self.last:012}.parquet"


def list_spans(folder: Path) -> list[Span]:
    """Every file, superseded or not, in commit order, each before those that it covers."""
    spans = (
        Span(int(found[1]), int(found[2])) for found in map(_NAME.fullmatch, list_names(folder)) if found
    )
    return sorted(spans, key=lambda span: (span.first, -span.last))


def live_spans(folder: Path) -> list[Span]:
    """The files that no other covers. Together they hold every commit once."""
    live: list[Span] = []
    following = 0
    for span in list_spans(folder):
        while following < span.first:
            # A listing can miss a file that appears while it runs.
            holding = spans_holding(folder, following)
            if not holding:
                raise StoreError(
                    f"{folder / Span(following, span.first - 1).name} or the files that make it up "
                    "are missing: restore them from a backup"
                )
            missed = holding[-1]
            live = [*(earlier for earlier in live if earlier.last < missed.first), missed]
            following = missed.last + 1
        if span.first == following:
            live.append(span)
            following = span.last + 1
    return live


def spans_holding(folder: Path, commit: int) -> list[Span]:
    """The files that hold a commit, narrowest first. There are none while its number is free.

    A file is deleted only after a wider one has appeared, so looking from narrow to wide cannot miss both.
    """
    spans = (Span.around(commit, width) for width in WIDTHS)
    return [span for span in spans if exists(f"{folder}/{span.name}")]
