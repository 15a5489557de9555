"""A log of rows with keys: one order for all writers, with each key in it once."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from normalworld.errors import StoreError
from normalworld.store import parquet
from normalworld.store.compaction import Compactor, commit_label
from normalworld.store.damage import mends
from normalworld.store.disk import Disk, exists, store_errors, sync, write_synced
from normalworld.store.index import KeyIndex
from normalworld.store.keys import KEY_LENGTH
from normalworld.store.salvage import mending, reading_log
from normalworld.store.spans import Span, live_spans


class Log[Row]:
    """Writers take no locks, so one that is paused blocks nobody. Safe to share between threads."""

    def __init__(
        self,
        disk: Disk,
        folder: Path,
        encode: Callable[[Mapping[str, Row]], bytes],
        decode: Callable[[pa.Table], dict[str, Row]],
    ) -> None:
        self._disk = disk
        self._folder = folder
        self._encode = encode
        self._decode = decode
        self._index = KeyIndex(disk, folder, decode)
        self.compactor = Compactor(disk, folder)

    @store_errors()
    def stored(self, keys: Collection[str]) -> dict[str, Row]:
        """The rows already stored under any of `keys`. Never waits for `append`."""
        found, _ = self._find(keys)
        if found:
            # Their writer may have died between linking its file and syncing the folder.
            sync(self._folder)
        return found

    @store_errors()
    def append(self, rows: Mapping[str, Row]) -> dict[str, Row]:
        """Make the rows durable. Returns, for each key that was taken already, the row that has it."""
        held: dict[str, Row] = {}
        if not rows:
            return held
        for key in rows:
            # The index could never read a file with such a key.
            if not (len(key) == KEY_LENGTH and key.isascii()):
                raise StoreError(f"{key[:100]!r} is not a key: expected {KEY_LENGTH} hexadecimal digits")
        self._disk.prepare()
        while True:
            found, next_commit = self._find(rows)
            held |= found
            rows = {key: row for key, row in rows.items() if key not in found}
            if not rows or self._commit(rows, next_commit):
                break
        sync(self._folder)
        self.compactor.wake()
        return held

    @store_errors()
    def read(self, equal: Mapping[str, str]) -> dict[str, Row]:
        """All rows with these values, in the log's order. For logs that fit in memory."""
        return reading_log(self._disk, lambda: self._read(equal))

    @store_errors()
    def state(self) -> object:
        """Something that compares as equal for as long as `read` gives the same rows."""
        return mending(self._disk, lambda: (mends(self._disk, self._folder), live_spans(self._folder)))

    def _find(self, keys: Collection[str]) -> tuple[dict[str, Row], int]:
        return mending(self._disk, lambda: self._index.find(keys))

    def _read(self, equal: Mapping[str, str]) -> dict[str, Row]:
        rows: dict[str, Row] = {}
        for span in live_spans(self._folder):
            for table in parquet.row_groups(self._folder / span.name):
                for column, value in equal.items():
                    table = table.filter(pc.equal(table[column], value))
                rows |= self._decode(table)
        return rows

    def _commit(self, fresh: Mapping[str, Row], earliest: int) -> bool:
        """Publish the rows under the next free number, unless the log has moved on in a way that matters.

        The draft exists before the number is checked, and compaction removes such a draft before it deletes
        a file of that number. So a writer that is paused for any time cannot take a number a second time.
        """
        with self._disk.draft(commit_label(self._folder, earliest)) as draft:
            write_synced(draft, self._encode(fresh))
            while True:
                found, number = self._find(fresh)
                if found:
                    return False
                try:
                    os.link(draft, self._folder / Span(number, number).name)
                except FileExistsError:
                    continue
                except FileNotFoundError:
                    if exists(draft):
                        raise
                    return False
                self._index.note(number, fresh)
                return True
