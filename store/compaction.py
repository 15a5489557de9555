"""Keeps the log's files few: merges each 16 into one, and deletes them once queries have had time to end."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import pyarrow as pa

from normalworld.errors import StoreError
from normalworld.store import parquet
from normalworld.store.damage import mends
from normalworld.store.disk import Disk, identity, publish, store_errors, sync
from normalworld.store.salvage import is_stand_in, mending, stand_in_note
from normalworld.store.spans import FAN_IN, WIDTHS, Span, list_spans, live_spans, mark_reached

# Files that would hold more rows together stay apart, which bounds how long a merge takes.
MAX_FILE_ROWS = 4_000_000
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
        # Merges that would be too large, or would take in a file whose rows may yet be restored.
        self._barred: set[Span] = set()
        self._mends: list[str] = []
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
            self._disk.tick()
            mending(self._disk, self._delete_superseded)
            mark_reached(self._folder)
            if (found := mends(self._disk, self._folder)) != self._mends:
                self._barred, self._mends = set(), found
            self._disk.sweep_drafts()
            tried: set[Span] = set()
            while due := {span: parts for span, parts in self._merges() if span not in tried}:
                tried.update(due)
                for span, parts in due.items():
                    try:
                        mending(self._disk, partial(self._merge, span, parts))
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
        for span in mending(self._disk, lambda: live_spans(self._folder)):
            if span.width < WIDTHS[-1]:
                families[Span.around(span.first, span.width * FAN_IN)].append(span)
        for span, parts in families.items():
            if len(parts) == FAN_IN and span not in self._barred:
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
            identities = list(map(identity, paths))
            schemas, count, whole = [], 0, True
            for path in paths:
                with parquet.reading(path) as file:
                    schemas.append(file.schema_arrow)
                    count += file.metadata.num_rows
                    whole &= stand_in_note(file) is None
            if count > MAX_FILE_ROWS or not whole:
                self._barred.add(span)
                return
            with disk.draft(label) as draft:
                # Columns that only some files have are kept, whichever release wrote them.
                tables = (table for path in paths for table in parquet.row_groups(path))
                parquet.write(draft, pa.unify_schemas(schemas), tables, {})
                if list(map(identity, paths)) == identities:
                    publish(draft, self._folder / span.name)

    def _delete_superseded(self) -> None:
        disk = self._disk
        covered: dict[Span, list[Span]] = {}
        cover = None
        for span in list_spans(self._folder):
            if cover and cover.holds(span):
                covered.setdefault(cover, []).append(span)
            elif span.width > 1 and disk.past_grace(self._folder / span.name):
                cover = span
        doomed = []
        for cover, spans in covered.items():
            with suppress(FileNotFoundError):
                # This is the last moment at which damage to the wider file costs nothing.
                if not is_stand_in(self._folder / cover.name):
                    parquet.check(self._folder / cover.name)
                    doomed += spans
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
