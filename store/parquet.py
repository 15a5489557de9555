"""Parquet through pyarrow, with a checksum on every page and errors that name the damaged file."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from normalworld.store.columns import MEASURES, REGIONS, TAGS
from normalworld.store.disk import damaged

_ARROW_TYPES = {
    "VARCHAR": pa.string(),
    "BLOB": pa.binary(),
    "BOOLEAN": pa.bool_(),
    "INTEGER": pa.int32(),
    "BIGINT": pa.int64(),
    "DOUBLE": pa.float64(),
    "TIMESTAMPTZ": pa.timestamp("us", "UTC"),
    TAGS: pa.map_(pa.string(), pa.string()),
    MEASURES: pa.map_(pa.string(), pa.float64()),
    REGIONS: pa.list_(pa.struct({"name": pa.string(), "box": pa.list_(pa.float64()), "share": pa.float64()})),
}


def writer(sink: Any, schema: pa.Schema, **options: Any) -> pq.ParquetWriter:
    return pq.ParquetWriter(sink, schema, write_page_checksum=True, store_schema=False, **options)


def encode(rows: Sequence[Mapping[str, Any]], columns: Mapping[str, str]) -> bytes:
    """A small file, written for speed: dictionaries and compression would cost more than they save."""
    row_type = pa.struct({name: _ARROW_TYPES[kind] for name, kind in columns.items()})
    table = pa.Table.from_struct_array(pa.array(rows, row_type))
    sink = pa.BufferOutputStream()
    with writer(sink, table.schema, use_dictionary=False, compression="none") as file:
        file.write_table(table)
    return bytes(sink.getvalue())


@contextmanager
def reading(path: Path) -> Iterator[pq.ParquetFile]:
    """Open a file. One that is gone raises `FileNotFoundError`; one that cannot be decoded, `StoreError`."""
    with path.open("rb") as source:
        try:
            yield pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=False)
        except MemoryError:
            raise
        except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
            raise damaged(path, str(error).strip()) from error


def row_groups(path: Path) -> Iterator[pa.Table]:
    with reading(path) as file:
        for group in range(file.num_row_groups):
            yield file.read_row_group(group, use_threads=False)
