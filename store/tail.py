"""Follows the end of a log. It goes by the order of commits, so no clock can mislead it."""

from collections.abc import Generator, Sequence
from contextlib import closing

import pyarrow as pa
import pyarrow.compute as pc

from normalworld.store import parquet
from normalworld.store.disk import Disk, store_errors
from normalworld.store.salvage import reading_log
from normalworld.store.spans import Span, live_spans

# A reader that is further behind than this skips the older rows.
MOST_ROWS = 200_000


class Tail:
    def __init__(self, disk: Disk, log: str, columns: Sequence[str]) -> None:
        self._disk = disk
        self._folder = disk.root / log
        self._columns = ["key", *columns]
        self._commit = -1
        self._key: str | None = None

    @store_errors()
    def read(self) -> pa.Table | None:
        """The rows since the last call, in order, or None if there are none."""
        return reading_log(self._disk, self._read)

    def _read(self) -> pa.Table | None:
        spans = [span for span in live_spans(self._folder) if span.last > self._commit]
        tables, count = [], 0
        with closing(self._backwards(spans)) as groups:
            for table in groups:
                seen = pc.index(table["key"], self._key).as_py() if self._key else -1
                tables.append(table.slice(seen + 1))
                count += len(table)
                if seen >= 0 or count >= MOST_ROWS:
                    break
        self._commit = spans[-1].last if spans else self._commit
        if not any(map(len, tables)):
            return None
        rows = pa.concat_tables(reversed(tables), promote_options="default")
        self._key = rows["key"][-1].as_py()
        return rows

    def _backwards(self, spans: Sequence[Span]) -> Generator[pa.Table]:
        for span in reversed(spans):
            with parquet.reading(self._folder / span.name) as file:
                for group in reversed(range(file.num_row_groups)):
                    if file.metadata.row_group(group).num_rows:
                        yield file.read_row_group(group, self._columns, use_threads=False)
