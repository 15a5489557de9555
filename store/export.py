"""Writes an answer as text, in bounded memory. DuckDB renders every value."""

import csv
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from typing import IO, Literal, TextIO

from normalworld.store.limits import Limits
from normalworld.store.sql import Answer, run
from normalworld.store.views import View, identifier

Form = Literal["table", "csv", "json"]

# A table is for reading; CSV and JSON give whole values.
MAX_CELL_CHARACTERS = 80
_FLOATS = ("FLOAT", "DOUBLE")
# Where a spreadsheet would find a formula in ids and tags, which come from outside. In many countries a
# cell also begins after a semicolon.
_FORMULA = re.compile(r'^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=[ "]*[-=+@])')


def write(sql: str, views: Sequence[View], form: Form, out: TextIO, limits: Limits | None = None) -> None:
    """The text waits in a temporary file, so a retry repeats no row and a slow reader needs no store file."""
    render = {"table": _table, "csv": _csv, "json": _json}[form]
    with _spool() as spool:

        def consume(answer: Answer) -> None:
            spool.seek(0)
            spool.truncate()
            render(answer, spool)

        run(sql, views, consume, limits)
        spool.seek(0)
        shutil.copyfileobj(spool, out)


def _spool() -> IO[str]:
    return tempfile.TemporaryFile("w+", encoding="utf-8", newline="")


def _each_column(answer: Answer, expression: Callable[[str, str], str]) -> str:
    columns = zip(answer.relation.columns, answer.relation.types, strict=True)
    return ", ".join(expression(identifier(name), str(kind)) for name, kind in columns)


def _json(answer: Answer, out: IO[str]) -> None:
    def field(name: str, kind: str) -> str:
        # JSON has no NaN and no infinity.
        value = f"CASE WHEN isfinite({name}) THEN {name} END" if kind in _FLOATS else name
        return f"{name} := {value}"

    fields = _each_column(answer, field)
    for (text,) in answer.stream(f"to_json(struct_pack({fields}))::VARCHAR"):
        out.write(text + "\n")


def _csv(answer: Answer, out: IO[str]) -> None:
    numeric = _numeric(answer)
    writer = csv.writer(out)
    writer.writerow(_FORMULA.sub("'", name) for name in answer.relation.columns)
    for row in answer.stream(_each_column(answer, lambda name, _: f"{name}::VARCHAR")):
        writer.writerow(
            text if number or text is None else _FORMULA.sub("'", text)
            for text, number in zip(row, numeric, strict=True)
        )


def _numeric(answer: Answer) -> list[bool]:
    return [
        str(kind).endswith(("INT", "INTEGER", *_FLOATS)) or kind.id == "decimal"
        for kind in answer.relation.types
    ]


def _table(answer: Answer, out: IO[str]) -> None:
    def cell(name: str, kind: str) -> str:
        text = f"printf('%.6g', {name})" if kind in _FLOATS else f"{name}::VARCHAR"
        return f"coalesce(left({text}, {MAX_CELL_CHARACTERS + 1}), 'NULL')"

    def write_row(cells: Sequence[str]) -> None:
        padded = (
            text.rjust(width) if right else text.ljust(width)
            for text, width, right in zip(cells, widths, numeric, strict=True)
        )
        out.write("  ".join(padded).rstrip() + "\n")

    numeric = _numeric(answer)
    header = list(map(_legible, answer.relation.columns))
    widths = list(map(len, header))
    # The widths are known only after the last row.
    with _spool() as body:
        for row in answer.stream(_each_column(answer, cell)):
            cells = list(map(_legible, row))
            widths = list(map(max, widths, map(len, cells), strict=True))
            body.write(json.dumps(cells) + "\n")
        write_row(header)
        write_row(["-" * width for width in widths])
        body.seek(0)
        for line in body:
            write_row(json.loads(line))


def _legible(text: str) -> str:
    if len(text) > MAX_CELL_CHARACTERS:
        text = text[: MAX_CELL_CHARACTERS - 1] + "…"
    # Control characters would break the table, or be obeyed by the terminal.
    return text if text.isprintable() else "".join(each if each.isprintable() else " " for each in text)
