"""Writes the table `answer.result` as text, a few rows at a time. DuckDB renders every value."""

import csv
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TextIO

import duckdb

from normalworld.store.views import identifier

Form = Literal["table", "csv", "json"]

# A table is for reading; CSV and JSON give whole values.
MAX_CELL_CHARACTERS = 80
# Few enough that rows of tokens fit in memory.
_FETCH_ROWS = 64


def write(connection: duckdb.DuckDBPyConnection, form: Form, out: TextIO) -> None:
    types = {name: kind for name, kind, *_ in connection.execute("DESCRIBE answer.result").fetchall()}
    {"table": _table, "csv": _csv, "json": _json}[form](connection, types, out)


def _rows(connection: duckdb.DuckDBPyConnection, cells: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    connection.execute(f"SELECT {', '.join(cells)} FROM answer.result")
    while rows := connection.fetchmany(_FETCH_ROWS):
        yield from rows


def _json(connection: duckdb.DuckDBPyConnection, types: dict[str, str], out: TextIO) -> None:
    def field(name: str, kind: str) -> str:
        # JSON has no NaN and no infinity.
        value = f"CASE WHEN isfinite({name}) THEN {name} END" if kind in ("FLOAT", "DOUBLE") else name
        return f"{name} := {value}"

    fields = ", ".join(field(identifier(name), kind) for name, kind in types.items())
    for (text,) in _rows(connection, [f"to_json(struct_pack({fields}))::VARCHAR"]):
        out.write(text + "\n")


def _csv(connection: duckdb.DuckDBPyConnection, types: dict[str, str], out: TextIO) -> None:
    def cell(name: str, kind: str) -> str:
        # A spreadsheet would run text that starts like a formula, and ids and tags come from outside.
        return rf"regexp_replace({name}, '^[-=+@\t\r]', '''\0')" if kind == "VARCHAR" else f"{name}::VARCHAR"

    writer = csv.writer(out)
    writer.writerow(types)
    writer.writerows(_rows(connection, [cell(identifier(name), kind) for name, kind in types.items()]))


def _table(connection: duckdb.DuckDBPyConnection, types: dict[str, str], out: TextIO) -> None:
    def cell(name: str, kind: str) -> str:
        text = f"printf('%.6g', {name})" if kind in ("FLOAT", "DOUBLE") else f"{name}::VARCHAR"
        cut = f"regexp_replace({text}, '(?s)^(.{{{MAX_CELL_CHARACTERS - 1}}})..+', '\\1…')"
        # Control characters would break the table, or be obeyed by the terminal.
        return rf"coalesce(regexp_replace({cut}, '\p{{Cc}}', ' ', 'g'), 'NULL')"

    cells = [cell(identifier(name), kind) for name, kind in types.items()]
    (longest,) = _rows(connection, [f"max(length({cell}))" for cell in cells])
    widths = [max(len(name), length or 0) for name, length in zip(types, longest, strict=True)]
    numeric = [
        kind.endswith(("INT", "INTEGER", "FLOAT", "DOUBLE")) or "DECIMAL" in kind for kind in types.values()
    ]
    layout = "  ".join(
        f"{{:{'>' if right else '<'}{width}}}" for right, width in zip(numeric, widths, strict=True)
    )
    for rows in ([types, ["-" * width for width in widths]], _rows(connection, cells)):
        for row in rows:
            out.write(layout.format(*row).rstrip() + "\n")
