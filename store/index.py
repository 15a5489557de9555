"""Finds the stored row for a key among the log's most recent rows."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from normalworld.errors import DamageError, StoreError
from normalworld.store import parquet
from normalworld.store.damage import mends
from normalworld.store.disk import Disk
from normalworld.store.keys import KEY_LENGTH
from normalworld.store.spans import ATTEMPTS, Span, live_spans, spans_holding

WINDOW_ROWS = 1_000_000
# New keys wait in a dict, at about 120 bytes each, until there are this many and the index is built again.
NEW_KEYS = 100_000

# After a pause of this length, a free number may be a gap in the log and not its end.
IDLE_SECONDS = 5.0


# An entry is a 44-bit fingerprint of a key above the 20-bit number of the part that holds it.
_PART_MASK = np.uint64(2**20 - 1)
# Odd constants with well-mixed bits (those of xxHash), one for each 8 characters of a key.
_MIXERS = np.array(
    [0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63], np.uint64
)


class Part(NamedTuple):
    """A row group: what is read to confirm a key and fetch its row."""

    span: Span
    group: int


def _fingerprints(keys: pa.Array) -> NDArray[np.uint64]:
    fixed = keys.cast(pa.binary(KEY_LENGTH))
    words = np.frombuffer(fixed.buffers()[1], np.uint64, 4 * len(fixed), KEY_LENGTH * fixed.offset)
    return (words.reshape(-1, 4) @ _MIXERS) & ~_PART_MASK


class KeyIndex[Row]:
    """Follows the log as any process adds to it. Threads may share it; it never waits for a sync."""

    def __init__(self, disk: Disk, folder: Path, decode: Callable[[pa.Table], dict[str, Row]]) -> None:
        self._disk = disk
        self._folder = folder
        self._decode = decode
        self._lock = threading.Lock()
        self._built = False
        self._mends: list[str] = []
        self._caught_up_at = 0.0
        self._next_commit = 0
        self._entries = np.empty(0, np.uint64)
        self._parts: list[Part] = []
        self._new: dict[str, Part] = {}
        # Replays come in runs, so the next batch usually wants the same row group.
        self._last_read: tuple[Part, pa.Table] | None = None

    def find(self, keys: Collection[str]) -> tuple[dict[str, Row], int]:
        """The stored rows among `keys`, and the number of the first commit that was not yet made."""
        with self._lock:
            for _ in range(ATTEMPTS):
                try:
                    answer = self._find(keys)
                except FileNotFoundError:
                    pass  # The file was merged into another.
                except DamageError:
                    self._built = False
                    raise
                else:
                    if mends(self._disk, self._folder) == self._mends:
                        return answer
                self._built = False
        raise StoreError(f"the files in {self._folder} changed {ATTEMPTS} times while they were read")

    def note(self, commit: int, keys: Iterable[str]) -> None:
        """Take in a commit of this process without reading it back."""
        with self._lock:
            if commit == self._next_commit:
                self._new.update(dict.fromkeys(keys, Part(Span(commit, commit), 0)))
                self._next_commit += 1

    def _find(self, keys: Collection[str]) -> tuple[dict[str, Row], int]:
        self._catch_up()
        found: dict[str, Row] = {}
        for part, wanted in self._candidates(keys).items():
            if self._last_read is None or self._last_read[0] != part:
                with parquet.reading(self._folder / part.span.name) as file:
                    self._last_read = part, parquet.row_group(file, part.group)
            table = self._last_read[1]
            found |= self._decode(table.filter(pc.is_in(table["key"], pa.array(wanted))))
        return found, self._next_commit

    def _candidates(self, keys: Collection[str]) -> dict[Part, list[str]]:
        candidates = defaultdict(list)
        older = []
        for key in keys:
            if key in self._new:
                candidates[self._new[key]].append(key)
            else:
                older.append(key)
        if older and self._parts:
            fingerprints = _fingerprints(pa.array(older))
            starts = self._entries.searchsorted(fingerprints).tolist()
            ends = self._entries.searchsorted(fingerprints | _PART_MASK, side="right").tolist()
            for key, start, end in zip(older, starts, ends, strict=True):
                for entry in range(start, end):
                    candidates[self._parts[self._entries[entry] & _PART_MASK]].append(key)
        return candidates

    def _catch_up(self) -> None:
        if not self._built or len(self._new) > NEW_KEYS:
            self._build()
        elif time.monotonic() - self._caught_up_at > IDLE_SECONDS:
            live_spans(self._folder)
        while holding := spans_holding(self._folder, self._next_commit):
            starting_here = [span for span in holding if span.first == self._next_commit]
            if not starting_here or not self._take_in(starting_here[-1]):
                self._build()
        self._caught_up_at = time.monotonic()

    def _take_in(self, span: Span) -> bool:
        """Add a file's keys to the new ones, unless they are too many."""
        with parquet.reading(self._folder / span.name) as file:
            if len(self._new) + file.metadata.num_rows > NEW_KEYS:
                return False
            for group in range(file.num_row_groups):
                keys = parquet.row_group(file, group, ["key"])["key"].to_pylist()
                self._new.update(dict.fromkeys(keys, Part(span, group)))
        self._next_commit = span.last + 1
        return True

    def _build(self) -> None:
        self._built, self._last_read, self._mends = False, None, mends(self._disk, self._folder)
        spans = live_spans(self._folder)
        parts: list[Part] = []
        entries = [np.empty(0, np.uint64)]
        missing = WINDOW_ROWS
        for span in reversed(spans):
            if missing <= 0:
                break
            with parquet.reading(self._folder / span.name) as file:
                for group in reversed(range(file.num_row_groups)):
                    if missing > 0 and file.metadata.row_group(group).num_rows:
                        keys = parquet.row_group(file, group, ["key"])["key"].combine_chunks()
                        entries.append(_fingerprints(keys) | np.uint64(len(parts)))
                        parts.append(Part(span, group))
                        missing -= len(keys)
        self._entries = np.concatenate(entries)
        self._entries.sort()
        self._parts = parts
        self._new = {}
        self._next_commit = spans[-1].last + 1 if spans else 0
        self._built = True
