"""Comparing the keys of whole files, beyond the window of the index."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from normalworld.store import parquet
from normalworld.store.spans import survey_spans

KEY_LENGTH = 32

Keys = NDArray[np.bytes_]


def keys_of(tables: Iterable[pa.Table]) -> Keys:
    columns = (table["key"].cast(pa.binary(KEY_LENGTH)).combine_chunks() for table in tables if len(table))
    kind = np.dtype(f"S{KEY_LENGTH}")
    parts = [np.frombuffer(keys.buffers()[1], kind, len(keys), KEY_LENGTH * keys.offset) for keys in columns]
    return np.concatenate([np.empty(0, kind), *parts])


def occurring(wanted: Keys, folder: Path, earliest: int) -> NDArray[np.bool_]:
    """For each of these sorted keys, whether a file that reaches commit `earliest` or beyond has it."""
    found = np.zeros(len(wanted), np.bool_)
    for span in survey_spans(folder)[0] if len(wanted) else ():
        for table in parquet.row_groups(folder / span.name, ["key"]) if span.last >= earliest else ():
            keys = keys_of([table])
            places = wanted.searchsorted(keys).clip(max=len(wanted) - 1)
            found[places[wanted[places] == keys]] = True
    return found
