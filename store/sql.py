"""Runs one read-only query over the views, in a DuckDB of its own."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import duckdb
lazy import pyarrow as pa

from normalworld.errors import QueryError
from normalworld.store import catalog
from normalworld.store.disk import damaged, exists, store_errors
from normalworld.store.limits import Limits, confine
from normalworld.store.spans import ATTEMPTS
from normalworld.store.views import View, literal
lazy from normalworld.store import parquet

# Beyond this, DuckDB spills to the system's temporary folder.
MEMORY_LIMIT = "1GB"

# Few enough that rows of tokens fit in memory.
_FETCH_ROWS = 64


class Answer:
    """A query that is bound to the views, and runs when it is read."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, sql: str, limits: Limits | None) -> None:
        self._connection = connection
        self._limits = limits
        # `query` admits one SELECT and nothing that writes, not even a COPY inside a WITH.
        self._source = f"FROM query({literal(sql)})"
        if limits:
            self._source += f" LIMIT {limits.rows + (not limits.truncate)}"
        self.relation = connection.sql(self._source)

    def table(self) -> pa.Table:
        table = self.relation.to_arrow_table()
        if self._limits:
            self._limits.check(table.num_rows, table.nbytes)
        return table

    def stream(self, select: str) -> Iterator[tuple[Any, ...]]:
        """These texts for each row. A relation's own `iter_rows` would hold all rows in memory."""
        self._connection.execute(f"SELECT {select} {self._source}")
        count = size = 0
        while rows := self._connection.fetchmany(_FETCH_ROWS):
            if self._limits:
                count += len(rows)
                size += sum(len(text.encode()) for row in rows for text in row if text)
                self._limits.check(count, size)
            yield from rows


@store_errors()
def run[T](
    sql: str, views: Sequence[View], consume: Callable[[Answer], T], limits: Limits | None = None
) -> T:
    """Let `consume` read the answer, again from the start if a file is deleted under it."""
    if "\0" in sql or sql.encode(errors="replace").decode() != sql:
        raise QueryError("the query holds a NUL, or a character that is not valid Unicode")
    for attempt in range(ATTEMPTS):
        # The newest files are merged away first, so a query that was too slow for them starts there.
        statements, paths = catalog.bind(views, sql, newest_first=attempt > 0)
        try:
            with _connect(limits) as connection:
                connection.execute(statements)
                if limits:
                    confine(connection, sql, [each.name for each in catalog.derived()], paths)
                return consume(Answer(connection, sql, limits))
        except duckdb.Error as error:
            if isinstance(error, duckdb.IOException) and not all(map(exists, paths)):
                continue
            _blame_damage(error, paths)
            # The position that DuckDB quotes is in our wrapper, not in the user's text.
            raise QueryError(str(error).partition("\n\nLINE ")[0]) from error
    raise QueryError(f"files were merged or expired under the query {ATTEMPTS} times: make it shorter")


@contextmanager
def _connect(limits: Limits | None) -> Iterator[duckdb.DuckDBPyConnection]:
    with tempfile.TemporaryDirectory(prefix="normalworld-") as spill:
        config: dict[str, str | bool | int | float | list[str]] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "memory_limit": MEMORY_LIMIT,
            "temp_directory": spill,
        }
        if limits:
            config |= {
                "memory_limit": f"{limits.memory_bytes}B",
                "max_temp_directory_size": f"{limits.spill_bytes}B",
                "allow_persistent_secrets": False,
                # The line needs the other cores.
                "threads": 2,
            }
        with duckdb.connect(config=config) as connection:
            connection.execute(
                "SET TimeZone = 'UTC'; SET enable_progress_bar = false;"
                "SET python_enable_replacements = false; SET enable_external_file_cache = false"
            )
            yield connection


def _blame_damage(error: duckdb.Error, paths: Sequence[Path]) -> None:
    """Raise a `StoreError` if one of the files caused the error."""
    message = str(error)
    for path in paths:
        if str(path) in message:
            raise damaged(path, message.partition("\n")[0]) from error
    # Bytes that make no sense as Parquet give an error with no class and no file name.
    if type(error) is duckdb.Error:
        for path in reversed(paths):
            with suppress(FileNotFoundError):
                parquet.check(path)
