"""Which files make up the log of inspections, told from their names alone."""

import re
from pathlib import Path
from typing import NamedTuple

from normalworld.errors import StoreError
from normalworld.store.disk import exists, list_names

# A file holds 1, 16, 256 ... commits and starts at a multiple of that, so two files nest or do not overlap.
FAN_IN = 16
WIDTHS = tuple(FAN_IN**level for level in range(6))
# How often to look again when a file appears or goes while it is being listed or read.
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
    for _ in range(ATTEMPTS):
        live: list[Span] = []
        following = 0
        for span in list_spans(folder):
            if span.first > following:
                break  # A listing can miss a file that appears while it runs.
            if span.first == following:
                live.append(span)
                following = span.last + 1
        else:
            return live
    raise StoreError(
        f"{folder / Span(following, span.first - 1).name} or the files that make it up are missing: "
        "restore them from a backup"
    )


def spans_holding(folder: Path, commit: int) -> list[Span]:
    """The files that hold a commit, narrowest first. None means that its number was free.

    A file is deleted only after a wider one has appeared, so looking from narrow to wide cannot miss both.
    """
    spans = (Span.around(commit, width) for width in WIDTHS)
    return [span for span in spans if exists(f"{folder}/{span.name}")]
