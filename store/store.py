"""The store: a folder of inspections, samples and models, and SQL over them."""

import shutil
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Self, TextIO

lazy import pyarrow as pa

from normalworld.store import apart, catalog, export
from normalworld.store.columns import JOURNALS
from normalworld.store.disk import GRACE_SECONDS, Disk, store_errors
from normalworld.store.limits import Limits
from normalworld.store.model_rows import ModelRows
from normalworld.store.models import Models
from normalworld.store.notes import Notes
from normalworld.store.samples import Samples
from normalworld.store.spans import list_spans
from normalworld.store.sql import Answer, run
from normalworld.store.views import all_views
lazy from normalworld.store.inspections import Inspections
lazy from normalworld.store.logs import Logs
lazy from normalworld.store.tail import Tail


class Store:
    """Any number of threads, processes and hosts may use one folder. Nothing is created until a write."""

    def __init__(self, root: Path, *, grace_seconds: float = GRACE_SECONDS) -> None:
        self.root = root.absolute()
        self._disk = Disk(self.root, grace_seconds)
        with store_errors():
            self._disk.check()
        self.samples = Samples(self._disk)
        self.models = Models(self._disk)
        self.model_rows = ModelRows(self._disk)
        self.notes = Notes(self._disk)
        self._lock = threading.Lock()
        self._opened: Logs | None = None

    @property
    def logs(self) -> Logs:
        with self._lock:
            if self._opened is None:
                self._opened = Logs(self._disk)
            return self._opened

    @property
    def inspections(self) -> Inspections:
        return self.logs.inspections

    def tail(self, log: str, columns: Sequence[str]) -> Tail:
        """A reader of what is added to `inspections` or a journal."""
        return Tail(self._disk, log, columns)

    @store_errors()
    def commits(self, log: str) -> int:
        return max((span.last + 1 for span in list_spans(self.root / log)), default=0)

    @store_errors()
    def count_log_files(self) -> int:
        return sum(len(list_spans(self.root / log)) for log in ("inspections", *JOURNALS))

    @store_errors()
    def sweep_drafts(self) -> int:
        """Delete the drafts of processes that died, and count them."""
        self._disk.tick()
        return self._disk.sweep_drafts()

    def query(self, sql: str, *, limits: Limits | None = None) -> pa.Table:
        """The answer to one SELECT over the views. With `limits`, it can read nothing else."""
        if limits is None:
            return run(sql, all_views(self._disk), Answer.table)
        with apart.answered(self.root, sql, "arrow", limits) as answer:
            return pa.ipc.open_file(answer.read_bytes()).read_all()

    def export(self, sql: str, form: export.Form, out: TextIO, *, limits: Limits | None = None) -> None:
        """Write the answer as a table, CSV or JSON lines, in bounded memory, once the query has succeeded."""
        if limits is None:
            export.write(sql, all_views(self._disk), form, out)
            return
        with (
            apart.answered(self.root, sql, form, limits) as answer,
            answer.open(encoding="utf-8", newline="") as text,
        ):
            shutil.copyfileobj(text, out)

    @store_errors()
    def view_sql(self) -> str:
        """Statements that give any DuckDB the views and macros, over the files that are there now."""
        return catalog.whole(all_views(self._disk))

    def close(self) -> None:
        """Finish the merges that are due, and stop the thread that makes them."""
        if self._opened is not None:
            self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
