"""Decisions as rows of Parquet, and back."""

from collections.abc import Mapping

import pyarrow as pa

from normalworld import messages
from normalworld.errors import StoreError
from normalworld.messages import Decision
from normalworld.store import columns, parquet


def encode(decisions: Mapping[str, Decision]) -> bytes:
    """A Parquet file of these decisions, which are given by key."""
    unknown = {name for decision in decisions.values() for name in decision.energies} - {*messages.ENERGIES}
    if unknown:
        raise StoreError(f"the store has no column for the energies {sorted(unknown)}")
    rows = [
        {**vars(decision), **decision.energies, "key": key, "regions": list(map(vars, decision.regions))}
        for key, decision in decisions.items()
    ]
    return parquet.encode(rows, columns.inspection())


def decode(table: pa.Table) -> dict[str, Decision]:
    """The stored decisions by key, marked as replayed. A column that a file lacks takes its default."""
    decisions = {}
    for row in table.to_pylist(maps_as_pydicts="strict"):
        fields = {name: row[name] for name in columns.DECISION if row.get(name) is not None}
        energies = {name: row[name] for name in messages.ENERGIES if row.get(name) is not None}
        key = fields.pop("key")
        decisions[key] = Decision.model_validate(
            {"line": None, **fields, "energies": energies, "replayed": True}
        )
    return decisions
