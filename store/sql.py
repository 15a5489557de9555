"""Runs one read-only query over the views, in a DuckDB of its own."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb

from normalworld.errors import QueryError
from normalworld.store.disk import damaged, exists, store_errors
from normalworld.store.spans import ATTEMPTS
from normalworld.store.views import View

# Beyond this, DuckDB spills to the system's temporary folder.
MEMORY_LIMIT = "1GB"


@contextmanager
def evaluated(sql: str, views: Sequence[View]) -> Iterator[duckdb.DuckDBPyConnection]:
    """A connection whose table `answer.result` holds the answer, so a slow reader needs no store file."""
    with tempfile.TemporaryDirectory(prefix="normalworld-") as spill:
        config: dict[str, str | bool | int | float | list[str]] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "memory_limit": MEMORY_LIMIT,
            "temp_directory": spill,
        }
        with duckdb.connect(config=config) as connection:
            try:
                connection.execute(
                    "SET TimeZone = 'UTC'; SET enable_progress_bar = false; CREATE SCHEMA answer"
                )
                _evaluate(connection, sql, views)
                yield connection
            except duckdb.Error as error:
                # The position that DuckDB quotes is in our wrapper, not in the user's text.
                raise QueryError(str(error).partition("\n\nLINE 1: ")[0]) from error


@store_errors()
def _evaluate(connection: duckdb.DuckDBPyConnection, sql: str, views: Sequence[View]) -> None:
    words = set(re.findall(r"\w+", sql.lower()))
    for attempt in range(ATTEMPTS):
        files = {view.name: view.files() for view in views if view.name in words}
        # The newest files are merged away first, so a query that was too slow for them starts there.
        order = -1 if attempt else 1
        try:
            for view in views:
                connection.execute(
                    view.define(files[view.name][::order]) if view.name in files else view.declare()
                )
            # `query` admits one SELECT and nothing that writes, not even a COPY inside a WITH.
            connection.execute("CREATE TABLE answer.result AS FROM query(?)", [sql]).fetchall()
        except duckdb.Error as error:
            paths = [path for listed in files.values() for path in listed]
            if isinstance(error, duckdb.IOException) and not all(map(exists, paths)):
                continue
            _blame_damage(error, paths)
            raise
        return
    raise QueryError(f"files were merged or expired under the query {ATTEMPTS} times: make it shorter")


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
