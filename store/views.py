"""The store as SQL views, each over the files that hold its rows at this moment."""

import glob
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from normalworld import messages
from normalworld.store import columns
from normalworld.store.disk import Disk
from normalworld.store.model_rows import ModelRows
from normalworld.store.samples import Samples
from normalworld.store.spans import live_spans


class View(NamedTuple):
    name: str
    columns: Mapping[str, str]
    # A view has its rows in Parquet files or, if they are few, in its own definition.
    files: Callable[[], list[Path]] = list
    records: Callable[[], Iterable[Mapping[str, Any]]] = list
    select: str = "*"
    # Whether the view has the column `place`: the order in which rows were stored, whatever the clocks said.
    numbered: bool = False

    def define(self, files: Sequence[Path]) -> str:
        if files:
            return self._create(_parquet(self.columns, files), "ORDER BY filename, file_row_number")
        return self._create(_inline(self.columns, list(self.records())))

    def declare(self) -> str:
        """A view that can be listed and described at no cost, and refuses to be read."""
        refusal = literal(f"write the name {self.name} out in the query to read that view")
        return self._create(f"(SELECT * FROM {_nulls(self.columns)} WHERE error({refusal}))")

    def _create(self, source: str, order: str = "") -> str:
        select = self.select + f", row_number() OVER ({order}) AS place" * self.numbered
        return f"CREATE OR REPLACE VIEW {self.name} AS SELECT {select} FROM {source};\n"


def all_views(disk: Disk) -> list[View]:
    samples, models = Samples(disk), ModelRows(disk)

    def journal(name: str) -> View:
        return View(name, columns.JOURNALS[name], files=partial(_files, disk.root / name))

    energies = ", ".join(f"{literal(name)}: {identifier(name)}" for name in messages.ENERGIES)
    return [
        View(
            "inspections",
            columns.inspection(),
            files=partial(_files, disk.inspections),
            # `decided_at::DATE` gives the same day through the calendar library, nine times slower.
            select=f"*, {{{energies}}} AS energies, make_timestamp(epoch_us(decided_at))::DATE AS day",
        ),
        journal("events")._replace(name="recorded_events"),
        journal("labels")._replace(numbered=True),
        *map(journal, ("job_runs", "measurements", "changeovers")),
        View("tokens", columns.SAMPLE, files=samples.files),
        View("models", columns.MODEL, records=models.versions),
        View("activations", columns.ACTIVATION, records=models.activations),
        View("baselines", columns.BASELINE, records=models.baselines),
    ]


def _files(log: Path) -> list[Path]:
    return [log / span.name for span in live_spans(log)]


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    quoted = "'" + text.replace("'", "''") + "'"
    # A NUL would end the statement.
    return "(" + quoted.replace("\0", "' || chr(0) || '") + ")" if "\0" in text else quoted


def pattern(path: Path) -> str:
    """DuckDB takes every file name for a pattern."""
    return glob.escape(str(path))


def _parquet(types: Mapping[str, str], files: Sequence[Path]) -> str:
    # With the schema given, files are opened only as they are scanned, and a column that one lacks is NULL.
    schema = ", ".join(
        f"{literal(name)}: {{name: {literal(name)}, type: {literal(kind)}, default_value: NULL}}"
        for name, kind in types.items()
    )
    paths = ",\n".join(literal(pattern(path)) for path in files)
    return f"read_parquet([\n{paths}\n], hive_partitioning = false, schema = MAP {{{schema}}})"


def _inline(types: Mapping[str, str], records: Sequence[Mapping[str, Any]]) -> str:
    if not records:
        return f"(SELECT * FROM {_nulls(types)} WHERE false)"
    rows = json.dumps([{name: record.get(name) for name in types} for record in records])
    return f"(SELECT unnest(from_json({literal(rows)}, {literal(json.dumps([types]))}), max_depth := 2))"


def _nulls(types: Mapping[str, str]) -> str:
    return f"(SELECT {', '.join(f'NULL::{kind} AS {identifier(name)}' for name, kind in types.items())})"
