"""Bounds for a query that comes from outside, and the rules that confine it to the store's tables."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb

from normalworld.errors import QueryError
from normalworld.store.views import literal, pattern

MAX_QUERY_CHARACTERS = 100_000
# The other table functions read files, run further SQL or change settings.
_HARMLESS = {"range", "generate_series", "unnest", "json_each", "json_tree"}


@dataclass(frozen=True, kw_only=True)
class Limits:
    seconds: float = 15.0
    memory_bytes: int = 512 * 2**20
    # What DuckDB may put in the temporary folder when its memory is full.
    spill_bytes: int = 2**30
    rows: int = 100_000
    answer_bytes: int = 64 * 2**20
    # Whether an answer with more rows is cut to `rows`. If not, it is refused.
    truncate: bool = False

    def check(self, rows: int, size: int) -> None:
        if rows > self.rows:
            raise QueryError(f"the answer has more than {self.rows:,} rows: add a LIMIT, or sum the rows up")
        if size > self.answer_bytes:
            raise QueryError(f"the answer has more than {self.answer_bytes:,} bytes: select less")


def confine(
    connection: duckdb.DuckDBPyConnection, sql: str, macros: Collection[str], files: Collection[Path]
) -> None:
    """Leave the connection able to read these files and nothing else."""
    paths = {spelling for path in files for spelling in (str(path), pattern(path))}
    connection.execute(
        f"SET allowed_paths = [{', '.join(map(literal, paths))}];"
        "SET enable_external_access = false; SET lock_configuration = true"
    )
    ((text,),) = connection.execute(f"SELECT json_serialize_sql({literal(sql)})").fetchall()
    tree = json.loads(text)
    if tree["error"]:
        raise QueryError(f"only one SELECT can be run here: {tree['error_message']}")
    for name in _table_functions(tree):
        if name not in _HARMLESS and name not in macros:
            raise QueryError(f"{name}() cannot be used here: query the store's views and macros")


def _table_functions(tree: Any) -> Iterator[str]:
    nodes = [tree]
    while nodes:
        node = nodes.pop()
        if isinstance(node, list):
            nodes += node
        elif isinstance(node, dict):
            if node.get("type") == "TABLE_FUNCTION":
                yield node["function"]["function_name"].lower()
            nodes += node.values()
