"""Parquet through pyarrow, with checksums on pages and footer, and errors that name the damaged file."""

import io
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from normalworld.errors import StoreError
from normalworld.store.columns import MEASURES, REGIONS, TAGS
from normalworld.store.disk import damaged, sync

# A merge holds about this many rows in memory, and a replay reads this many to fetch one.
GROUP_ROWS = 65_536
# Such a file is read at once. Arrow would wait for the interpreter twice for each column.
_SMALL_BYTES = 2**18

# Parquet has no checksum for the footer, where one wrong bit can rename a column or hide rows from a filter.
_SEAL_NAME, _BLANK = "normalworld.footer", b"00000000"
# The name, and how Thrift begins a value of 8 bytes.
_SEAL = _SEAL_NAME.encode() + b"\x18\x08"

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
    try:
        table = pa.Table.from_struct_array(pa.array(rows, row_type))
    except UnicodeEncodeError as error:
        raise StoreError(f"{error.object!r} cannot be stored: it is not valid Unicode") from error
    sink = pa.BufferOutputStream()
    with writer(sink, table.schema, use_dictionary=False, compression="none") as file:
        file.write_table(table)
        file.add_key_value_metadata({_SEAL_NAME: _BLANK})
    sealed = io.BytesIO(sink.getvalue())
    _seal(sealed)
    return sealed.getvalue()


def write(target: Path, schema: pa.Schema, tables: Iterable[pa.Table], notes: Mapping[str, str]) -> None:
    """A large file, synced, with the rows in order. A column that a table lacks is NULL."""
    with target.open("x+b") as sink:
        with writer(sink, schema, compression="zstd") as file:
            waiting = schema.empty_table()
            for table in tables:
                waiting = pa.concat_tables([waiting, table], promote_options="default")
                while len(waiting) >= GROUP_ROWS:
                    file.write_table(waiting.slice(0, GROUP_ROWS))
                    waiting = waiting.slice(GROUP_ROWS)
            if len(waiting):
                file.write_table(waiting)
            file.add_key_value_metadata({**notes, _SEAL_NAME: _BLANK})
        _seal(sink)
    sync(target)


@contextmanager
def reading(path: Path) -> Iterator[pq.ParquetFile]:
    """Open a file. Bytes that make no sense raise `DamageError`, and a failure to read them `OSError`."""
    with path.open("rb") as file:
        try:
            if (seal := _find_seal(file)) and seal[1] != seal[2]:
                raise damaged(path, "its footer does not match its checksum")
            source = file
            if file.seek(0, io.SEEK_END) <= _SMALL_BYTES:
                file.seek(0)
                source = pa.BufferReader(file.read())
            yield pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=False)
        except MemoryError:
            raise
        except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
            # Arrow reports bad bytes as an `OSError` too, but with no number.
            if isinstance(error, OSError) and error.errno:
                raise OSError(error.errno, error.strerror, str(path)) from error
            raise damaged(path, " ".join(str(error).split())) from error


def row_group(file: pq.ParquetFile, group: int, columns: list[str] | None = None) -> pa.Table:
    table = file.read_row_group(group, columns, use_threads=False)
    # The headers of pages have no checksum.
    if len(table) != file.metadata.row_group(group).num_rows:
        raise pa.ArrowInvalid(f"row group {group} is short of rows")
    return table


def row_groups(path: Path, columns: list[str] | None = None) -> Iterator[pa.Table]:
    with reading(path) as file:
        for group in range(file.num_row_groups):
            yield row_group(file, group, columns)


def check(path: Path) -> int:
    """Read the whole file. Returns its number of rows."""
    return sum(map(len, row_groups(path)))


def _seal(file: BinaryIO) -> None:
    seal = _find_seal(file)
    assert seal
    file.seek(seal[0])
    file.write(seal[2])


def _find_seal(file: BinaryIO) -> tuple[int, bytes, bytes] | None:
    """Where the footer's checksum lies, what it is, and what it should be."""
    end = file.seek(max(file.seek(0, io.SEEK_END) - 8, 0))
    length = int.from_bytes(file.read(4), "little")
    if length > end:
        return None
    start = file.seek(end - length)
    before, found, after = file.read(length).rpartition(_SEAL)
    due = b"%08x" % zlib.crc32(after[8:], zlib.crc32(before))
    return (start + len(before) + len(found), after[:8], due) if found else None
