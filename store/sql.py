"""Runs one read-only query over the views, in a DuckDB of its own."""

import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import duckdb

from normalworld.errors import QueryError
from normalworld.store.disk import damaged, exists, store_errors
from normalworld.store.spans import ATTEMPTS
from normalworld.store.views import View, literal

# Beyond this, DuckDB spills to the system's temporary folder.
MEMORY_LIMIT = "1GB"

# Few enough that rows of tokens fit in memory.
_FETCH_ROWS = 64

T = TypeVar("T")


class Answer:
    """A query that is bound to the views, and runs when it is read."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, sql: str) -> None:
        self._connection = connection
        # `query` admits one SELECT and nothing that writes, not even a COPY inside a WITH.
        self._source = f"FROM query({literal(sql)})"
        self.relation = connection.sql(self._source)

    def stream(self, select: str) -> Iterator[tuple[Any, ...]]:
        """These expressions for each row. A relation's own `iter_rows` would hold all rows in memory."""
        self._connection.execute(f"SELECT {select} {self._source}")
        while rows := self._connection.fetchmany(_FETCH_ROWS):
            yield from rows


@store_errors()
def run(sql: str, views: Sequence[View], consume: Callable[[Answer], T]) -> T:
    """Let `consume` read the answer, again from the start if a file is deleted under it."""
    words = set(re.findall(r"\w+", sql.lower()))
    for attempt in range(ATTEMPTS):
        files = {view.name: view.files() for view in views if view.name in words}
        # The newest files are merged away first, so a query that was too slow for them starts there.
        order = -1 if attempt else 1
        try:
            with _connect() as connection:
                for view in views:
                    named = view.name in files
                    connection.execute(view.define(files[view.name][::order]) if named else view.declare())
                return consume(Answer(connection, sql))
        except duckdb.Error as error:
            paths = [path for listed in files.values() for path in listed]
            if isinstance(error, duckdb.IOException) and not all(map(exists, paths)):
                continue
            _blame_damage(error, paths)
            # The position that DuckDB quotes is in our wrapper, not in the user's text.
            raise QueryError(str(error).partition("\n\nLINE ")[0]) from error
    raise QueryError(f"files were merged or expired under the query {ATTEMPTS} times: make it shorter")


@contextmanager
def _connect() -> Iterator[duckdb.DuckDBPyConnection]:
    with tempfile.TemporaryDirectory(prefix="normalworld-") as spill:
        config: dict[str, str | bool | int | float | list[str]] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "memory_limit": MEMORY_LIMIT,
            "temp_directory": spill,
        }
        with duckdb.connect(config=config) as connection:
            connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            yield connection


def _blame_damage(error: duckdb.Error, paths: Sequence[Path]) -> None:
    """Raise a `StoreError` if one of the files caused the error."""
    message = str(error)
    for path in paths:
        if str(path) in message:
            raise damaged(path, message.partition("\n")[0]) from error
    # Bytes that make no sense as Parquet give an error with no class and no file name.
    if type(error) is duckdb.Error:
        from normalworld.store import parquet  # Here, so that queries do not wait for pyarrow.

        for path in reversed(paths):
            with suppress(FileNotFoundError):
                for _ in parquet.row_groups(path):
                    pass
