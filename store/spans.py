"""Which files make up a log, told from their names alone."""

import re
from pathlib import Path
from typing import NamedTuple

from normalworld.errors import DamageError
from normalworld.store.disk import REMEDY, exists, list_names, make_folder, sync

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
    def around(cls, commit: int, width: int) -> Span:
        first = commit - commit % width
        return cls(first, first + width - 1)

    def holds(self, other: Span) -> bool:
        return self.first <= other.first and other.last <= self.last

    @property
    def width(self) -> int:
        return self.last - self.first + 1

    @property
    def name(self) -> str:
        return f"{self.first:012}-{self.last:012}.parquet"


def named(name: str) -> Span | None:
    found = _NAME.fullmatch(name)
    return Span(int(found[1]), int(found[2])) if found else None


def list_spans(folder: Path) -> list[Span]:
    """Every file, superseded or not, in commit order, each before those that it covers."""
    return sorted(filter(None, map(named, list_names(folder))), key=lambda span: (span.first, -span.last))


def live_spans(folder: Path) -> list[Span]:
    """The files that no other covers. Together they hold every commit once."""
    live, missing = survey_spans(folder)
    if missing:
        path = folder / missing[0].name
        raise DamageError(f"{path} is missing: {REMEDY}", path)
    return live


def survey_spans(folder: Path) -> tuple[list[Span], list[Span]]:
    """The files that no other covers, and the fewest that would fill the gaps between them."""
    end = max(_marks(folder), default=-1) + 1
    live: list[Span] = []
    missing: list[Span] = []
    following = 0
    for span in [*list_spans(folder), None]:
        while following < (until := span.first if span else end):
            # A listing can miss a file that appears while it runs.
            if holding := spans_holding(folder, following):
                found = holding[-1]
                live = [*(earlier for earlier in live if earlier.last < found.first), found]
                missing = [gap for gap in missing if gap.last < found.first]
            else:
                width = max(w for w in WIDTHS if following % w == 0 and following + w <= until)
                missing.append(found := Span.around(following, width))
            following = found.last + 1
        if span and span.first == following:
            live.append(span)
            following = span.last + 1
    return live, missing


def mark_reached(folder: Path) -> None:
    """Note how far the log has come, so that the loss of its last files leaves a gap too."""
    marks, last = _marks(folder), max((span.last for span in list_spans(folder)), default=-1)
    if last > max(marks, default=-1):
        sync(folder)
        make_folder(_marks_folder(folder))
        (_marks_folder(folder) / f"{last:012}.reached").touch()
        for mark in marks:
            (_marks_folder(folder) / f"{mark:012}.reached").unlink(missing_ok=True)


def _marks_folder(folder: Path) -> Path:
    return folder.parent / "reached" / folder.name


def _marks(folder: Path) -> list[int]:
    return [int(name[:12]) for name in list_names(_marks_folder(folder)) if name[:12].isdecimal()]


def spans_holding(folder: Path, commit: int) -> list[Span]:
    """The files that hold a commit, narrowest first. There are none while its number is free.

    A file is deleted only after a wider one has appeared, so looking from narrow to wide cannot miss both.
    """
    spans = (Span.around(commit, width) for width in WIDTHS)
    return [span for span in spans if exists(f"{folder}/{span.name}")]
