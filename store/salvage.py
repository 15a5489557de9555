"""Replaces a damaged or missing file of a log by one with all the rows that can still be found.

If some cannot, the new file is a stand-in. It is never merged, so that a backup can still fill it in place.
"""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from normalworld.errors import DamageError, StoreError
from normalworld.store import damage, parquet
from normalworld.store.disk import Disk, identity, make_folder, sync
from normalworld.store.keys import keys_of, occurring
from normalworld.store.spans import ATTEMPTS, Span, list_spans, named, spans_holding, survey_spans

# In a stand-in's footer: how many rows the original had, or nothing if that is not known.
_NOTE = "normalworld.stand_in"


log = logging.getLogger(__name__)


def stand_in_note(file: pq.ParquetFile) -> str | None:
    note: bytes | None = (file.metadata.metadata or {}).get(_NOTE.encode())
    return None if note is None else note.decode()


def is_stand_in(path: Path) -> bool:
    with parquet.reading(path) as file:
        return stand_in_note(file) is not None


def mending[T](disk: Disk, action: Callable[[], T]) -> T:
    """Do something that reads logs, again after mending each file that it finds damaged."""
    false_alarms = 0
    while True:
        try:
            return action()
        except DamageError as error:
            if not (error.path and error.path.parent in disk.logs):
                raise
            if message := mending(disk, partial(mend, disk, error.path)):
                log.error("%s", message)
            false_alarms += not message
            if false_alarms == ATTEMPTS:
                raise StoreError(f"{error.path} reads differently from one time to the next") from error


def reading_log[T](disk: Disk, action: Callable[[], T]) -> T:
    """Like `mending`, and also again if a file is merged into another under it."""
    for _ in range(ATTEMPTS - 1):
        with suppress(FileNotFoundError):
            return mending(disk, action)
    return mending(disk, action)


@dataclass(frozen=True)
class _Source:
    """What can be read of a file."""

    path: Path
    span: Span
    schema: pa.Schema
    groups: list[int]
    # It has all the rows of its commits.
    whole: bool
    damaged: bool
    rows_due: int | None

    @classmethod
    def examine(cls, path: Path, span: Span) -> _Source:
        """Only what fails twice is damage."""
        first = cls._examine(path, span)
        return cls._examine(path, span) if first.damaged else first

    @classmethod
    def _examine(cls, path: Path, span: Span) -> _Source:
        try:
            with parquet.reading(path) as file:
                schema, count, note = file.schema_arrow, file.num_row_groups, stand_in_note(file)
                rows_due = file.metadata.num_rows if note is None else int(note) if note else None
        except DamageError:
            return cls(path, span, pa.schema([]), [], whole=False, damaged=True, rows_due=None)
        groups = []
        for group in range(count):
            with suppress(DamageError), parquet.reading(path) as file:
                parquet.row_group(file, group)
                groups.append(group)
        damaged = len(groups) < count
        return cls(path, span, schema, groups, note is None and not damaged, damaged, rows_due)

    def tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        for group in self.groups:
            with parquet.reading(self.path) as file:
                yield parquet.row_group(file, group, columns)


def mend(disk: Disk, path: Path, backup: Path | None = None) -> str | None:
    """Mend a file if it is damaged, missing, or a stand-in that can be bettered. Returns what was done."""
    while True:
        # Either error means that another process has merged or mended something meanwhile.
        with suppress(FileNotFoundError, FileExistsError):
            return _mend(disk, path, backup)
        if not (path.parent.is_dir() and disk.drafts.is_dir()):
            raise StoreError(f"{path.parent} or {disk.drafts} has gone")


def _mend(disk: Disk, path: Path, backup: Path | None) -> str | None:
    folder, span = path.parent, named(path.name)
    assert span
    before = identity(path)
    if any(wider != span and wider.holds(span) for wider in spans_holding(folder, span.first)):
        return None
    own = _Source.examine(path, span) if before else None
    if own.whole if own else span not in survey_spans(folder)[1]:
        return None
    places = [folder, backup / folder.name] if backup else [folder]
    # A backup may hold these commits in a wider file, which then comes back as a whole.
    target = next((each for each in list_spans(places[-1]) if each.holds(span)), span)
    sources = [
        own if own and place / each.name == path else _Source.examine(place / each.name, each)
        for place in places
        for each in list_spans(place)
        if target.holds(each)
    ]
    sources, whole = _in_order(sources, target)
    known_loss = own is not None and not own.damaged
    # An image whose row was lost may have been sent again since, and then keeps its later row.
    kept, found = _choose(sources, folder if known_loss or backup else None, target)
    due = next((each.rows_due for each in sources if each.span == target and each.rows_due), None)
    whole = whole or (due is not None and found >= due)
    if known_loss and not whole and kept.sum() <= parquet.check(path):
        return None
    trouble = "was filled in" if known_loss else "was damaged" if own else "was missing"
    lost = "no rows" if whole else f"{due - found:,} rows" if due else "an unknown number of rows"
    message = (
        f"{path} {trouble}: {found:,} rows of its {target.width:,} commits are saved, and {lost} are lost"
    )

    disk.prepare()
    notes = {} if whole else {_NOTE: str(due or "")}
    with disk.draft("mend") as draft:
        _write(draft, sources, kept, notes)
        if identity(path) != before:
            raise FileExistsError(path)
        # The alert comes first, so that no crash can lose it, unless it needs this very log.
        if not known_loss and folder.name != "events":
            damage.alert(disk, path, message)
        _replace(disk, draft, folder / target.name, message, keep=not known_loss)
    if known_loss or backup:
        _drop_resent(disk, folder / target.name, target, notes)
    damage.alert(disk, path, message, mended=whole and (known_loss or backup is not None))
    return message


def _drop_resent(disk: Disk, path: Path, span: Span, notes: Mapping[str, str]) -> None:
    """Take out the rows whose images were sent again while the file was being restored."""
    sources = [_Source.examine(path, span)]
    kept, _ = _choose(sources, path.parent, span)
    if not kept.all():
        with disk.draft("mend") as draft:
            _write(draft, sources, kept, notes)
            _replace(disk, draft, path, f"{path} gave up rows that were stored again", keep=False)


def _in_order(sources: Sequence[_Source], span: Span) -> tuple[list[_Source], bool]:
    """The files in the order of their rows, and whether the whole ones leave no commit out."""
    following, start, rest = span.first, [], []
    for source in sorted(sources, key=lambda each: (not each.whole, each.span.first, -each.span.last)):
        if source.whole and source.span.first <= following:
            following = max(following, source.span.last + 1)
            start.append(source)
        else:
            rest.append(source)
    return [*start, *sorted(rest, key=lambda each: each.span.first)], following > span.last


def _choose(sources: Sequence[_Source], later: Path | None, span: Span) -> tuple[NDArray[np.bool_], int]:
    """Which rows are first of their key and not in the log `later` after `span`; and the number of keys."""
    keys = keys_of(table for source in sources for table in source.tables(["key"]))
    distinct, firsts = np.unique(keys, return_index=True)
    kept = np.zeros(len(keys), np.bool_)
    kept[firsts[~occurring(distinct, later, span.last + 1)] if later else firsts] = True
    return kept, len(distinct)


def _write(
    draft: Path, sources: Sequence[_Source], kept: NDArray[np.bool_], notes: Mapping[str, str]
) -> None:
    def tables() -> Iterator[pa.Table]:
        start = 0
        for table in (table for source in sources for table in source.tables()):
            yield table.filter(kept[start : (start := start + len(table))])

    schema = pa.unify_schemas([pa.schema({"key": pa.string()}), *(each.schema for each in sources)])
    parquet.write(draft, schema, tables(), notes)


def _replace(disk: Disk, draft: Path, path: Path, message: str, *, keep: bool) -> None:
    """The draft leaves `damaged` as it takes its name, which tells every writer to read the keys anew."""
    waiting = damage.aside(disk, path.parent) / draft.name
    make_folder(waiting.parent)
    os.link(draft, waiting)
    damage.set_aside(disk, path, message, keep=keep)
    waiting.replace(path)
    sync(path.parent)
