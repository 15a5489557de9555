"""Keeps the log's files few: merges each 16 into one, and deletes them once queries have had time to end."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from normalworld.errors import StoreError
from normalworld.store import parquet
from normalworld.store.disk import Disk, publish, store_errors, sync
from normalworld.store.spans import FAN_IN, WIDTHS, Span, list_spans, live_spans

# Files that would hold more rows together stay apart, which bounds how long a merge takes.
MAX_FILE_ROWS = 4_000_000
# A merge holds about this many rows in memory, and a replay reads this many to fetch one.
GROUP_ROWS = 65_536
PAUSE_SECONDS = 1.0
PAUSE_AFTER_FAILURE_SECONDS = 30.0

log = logging.getLogger(__name__)


def commit_label(folder: Path, earliest: int | str) -> str:
    """The label of a draft that will be published as commit `earliest` or a later one."""
    return f"{folder.name}-commit-{earliest}"


class Compactor:
    """Compacts in a thread that runs while commits are being made. Any number may work on one store."""

    def __init__(self, disk: Disk, folder: Path) -> None:
        self._disk = disk
        self._folder = folder
        self._too_large: set[Span] = set()
        self._lock = threading.Lock()
        self._due = False
        self._thread: threading.Thread | None = None
        self._hurry = threading.Event()

    def wake(self) -> None:
        with self._lock:
            self._due = True
            if self._thread is None:
                self._hurry.clear()
                self._thread = threading.Thread(target=self._run, name="compaction", daemon=False)
                self._thread.start()

    def close(self) -> None:
        with self._lock:
            self._hurry.set()
            thread = self._thread
        if thread is not None:
            thread.join()

    def compact(self) -> list[StoreError]:
        """Do all that is due. A merge that fails does not hold up the others; its error is returned."""
        failures = []
        with store_errors():
            self._delete_superseded()
            self._disk.sweep_drafts()
            tried: set[Span] = set()
            while due := {span: parts for span, parts in self._merges() if span not in tried}:
                tried.update(due)
                for span, parts in due.items():
                    try:
                        self._merge(span, parts)
                    except StoreError as error:
                        failures.append(error)
        return failures

    def _run(self) -> None:
        while self._take_turn():
            try:
                failures: Sequence[Exception] = self.compact()
            except Exception as error:  # Verdicts go on, and so must later rounds.
                failures = [error]
            for failure in failures:
                log.error("compaction failed and will be tried again: %s", failure)
            self._hurry.wait(PAUSE_AFTER_FAILURE_SECONDS if failures else PAUSE_SECONDS)

    def _take_turn(self) -> bool:
        with self._lock:
            due, self._due = self._due, False
            if not due:
                self._thread = None
            return due

    def _merges(self) -> Iterator[tuple[Span, list[Span]]]:
        families = defaultdict(list)
        for span in live_spans(self._folder):
            if span.width < WIDTHS[-1]:
                families[Span.around(span.first, span.width * FAN_IN)].append(span)
        for span, parts in families.items():
            if len(parts) == FAN_IN and span not in self._too_large:
                yield span, parts

    @store_errors()
    def _merge(self, span: Span, parts: Sequence[Span]) -> None:
        disk = self._disk
        label = f"{self._folder.name}-merge-{span.first}-{span.last}"
        # Only a saving: two merges of one span give the same rows, and the second link fails.
        if not all(map(disk.past_grace, disk.drafts_labelled(label))):
            return
        paths = [self._folder / part.name for part in parts]
        # Either error means that another process has merged these.
        with suppress(FileNotFoundError, FileExistsError):
            schemas, count = [], 0
            for path in paths:
                with parquet.reading(path) as file:
                    schemas.append(file.schema_arrow)
                    count += file.metadata.num_rows
            if count > MAX_FILE_ROWS:
                self._too_large.add(span)
                return
            with disk.draft(label) as draft:
                _concatenate(paths, pa.unify_schemas(schemas), draft)
                sync(draft)
                publish(draft, self._folder / span.name)

    def _delete_superseded(self) -> None:
        disk = self._disk
        doomed = []
        covered_until = -1
        for span in list_spans(self._folder):
            if span.last <= covered_until:
                doomed.append(span)
            elif span.width > 1 and disk.past_grace(self._folder / span.name):
                covered_until = span.last
        if not doomed:
            return
        sync(self._folder)
        # Deleting frees names, so first stop every paused writer that may still be about to take one.
        highest = max(span.last for span in doomed)
        for draft in disk.drafts_labelled(commit_label(self._folder, "*")):
            if int(draft.name.partition(".")[0].rpartition("-")[2]) <= highest:
                draft.unlink(missing_ok=True)
        for span in doomed:
            (self._folder / span.name).unlink(missing_ok=True)


def _concatenate(paths: Sequence[Path], schema: pa.Schema, target: Path) -> None:
    """Copy the rows in order. Columns that only some files have are kept, whichever release wrote them."""
    empty = schema.empty_table()
    with target.open("xb") as sink, parquet.writer(sink, schema, compression="zstd") as file:
        waiting = empty
        for path in paths:
            for table in parquet.row_groups(path):
                waiting = pa.concat_tables([waiting, table], promote_options="default")
                while len(waiting) >= GROUP_ROWS:
                    file.write_table(waiting.slice(0, GROUP_ROWS))
                    waiting = waiting.slice(GROUP_ROWS)
        if len(waiting):
            file.write_table(waiting)
