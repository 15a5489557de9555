"""The store as SQL views, each over the files that hold its rows at this moment."""

import glob
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from normalworld import messages
from normalworld.errors import StoreError
from normalworld.store import columns
from normalworld.store.disk import Disk
from normalworld.store.models import Models
from normalworld.store.samples import Samples
from normalworld.store.spans import live_spans


class View(NamedTuple):
    name: str
    columns: Mapping[str, str]
    # A view has its rows in Parquet files or, if they are few, in its own definition.
    files: Callable[[], list[Path]] = list
    records: Callable[[], list[dict[str, Any]]] = list
    select: str = "*"

    def define(self, files: Sequence[Path]) -> str:
        return self._create(_parquet(self.columns, files) if files else _inline(self.columns, self.records()))

    def declare(self) -> str:
        """A view that can be listed and described at no cost, and refuses to be read."""
        refusal = literal(f"write the name {self.name} out in the query to read that view")
        return self._create(f"(SELECT * FROM {_nulls(self.columns)} WHERE error({refusal}))")

    def _create(self, source: str) -> str:
        return f"CREATE OR REPLACE VIEW {self.name} AS SELECT {self.select} FROM {source};\n"


def all_views(disk: Disk) -> list[View]:
    samples, models = Samples(disk), Models(disk)
    energies = ", ".join(f"{literal(name)}: {identifier(name)}" for name in messages.ENERGIES)
    return [
        View(
            "inspections",
            columns.inspection(),
            files=partial(_files, disk.inspections),
            # `decided_at::DATE` gives the same day through the calendar library, nine times slower.
            select=f"*, {{{energies}}} AS energies, make_timestamp(epoch_us(decided_at))::DATE AS day",
        ),
        *(
            View(name, types, files=partial(_files, disk.root / name))
            for name, types in columns.JOURNALS.items()
        ),
        View("tokens", columns.SAMPLE, files=samples.files),
        View("models", columns.MODEL, records=lambda: list(_versions(models))),
        View("activations", columns.ACTIVATION, records=lambda: list(_activations(models))),
    ]


def _files(log: Path) -> list[Path]:
    return [log / span.name for span in live_spans(log)]


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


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
    rows = json.dumps([{name: record.get(name) for name in types} for record in records], default=str)
    return f"(SELECT unnest(from_json({literal(rows)}, {literal(json.dumps([types]))}), max_depth := 2))"


def _nulls(types: Mapping[str, str]) -> str:
    return f"(SELECT {', '.join(f'NULL::{kind} AS {identifier(name)}' for name, kind in types.items())})"


def _versions(models: Models) -> Iterator[dict[str, Any]]:
    for line in models.lines():
        live = models.live(line)
        for version in models.versions(line):
            try:
                facts = dict(json.loads(models.read(line, version, ["model.json"])["model.json"]))
            except (ValueError, TypeError) as error:
                raise StoreError(f"model.json of version {version} of {line!r} is no JSON object") from error
            created_at = models.manifest(line, version).created_at
            yield facts | {
                "line": line,
                "version": version,
                "created_at": created_at,
                "live": version == live,
            }


def _activations(models: Models) -> Iterator[dict[str, Any]]:
    for line in models.lines():
        for activation in models.history(line):
            yield {"line": line, **activation.model_dump()}
