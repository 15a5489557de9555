"""A log of small records of one kind."""

from collections.abc import Iterable, Mapping

import pyarrow as pa

from normalworld.records import Record
from normalworld.store import columns, parquet
from normalworld.store.disk import Disk
from normalworld.store.log import Log


class Journal[Kind: Record]:
    def __init__(self, disk: Disk, name: str, kind: type[Kind]) -> None:
        self._columns = columns.JOURNALS[name]
        self._kind = kind
        self.log = Log(disk, disk.root / name, self._encode, self._decode)

    def add(self, records: Iterable[Kind]) -> list[Kind]:
        """Make the records durable. Returns those whose keys were new."""
        by_key: dict[str, Kind] = {}
        for record in records:
            by_key.setdefault(record.key, record)
        held = self.log.append(by_key)
        return [record for key, record in by_key.items() if key not in held]

    def read(self, **equal: str) -> list[Kind]:
        """The records with these values, such as `line="bottles"`, in the order they were stored."""
        return list(self.log.read(equal).values())

    def _encode(self, records: Mapping[str, Kind]) -> bytes:
        return parquet.encode([vars(record) for record in records.values()], self._columns)

    def _decode(self, table: pa.Table) -> dict[str, Kind]:
        rows = table.to_pylist(maps_as_pydicts="strict")
        return {row["key"]: self._kind.model_validate(row) for row in rows}
