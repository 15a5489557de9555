"""Tokens and small pictures of a bounded number of recent images, one file each.

A line's folder for one kind holds `<number>-<key>.parquet`, numbered in order of arrival, so expiry needs no
clock. An empty file `<name>.expired` hides that name and all before it; they go a grace period later.
An empty file `<name>.lost` takes the place of one that was damaged or missing.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal, get_args

from normalworld.errors import DamageError, StoreError
from normalworld.messages import Verdict
from normalworld.store import columns, damage
from normalworld.store.disk import Disk, exists, line_folder, lines_in, list_names, make_folder, store_errors
lazy from normalworld.store import parquet

# "sample" is drawn without regard to the verdict; "flagged" is for rejects and near misses; "labelled" is
# for those that an operator has marked.
Kind = Literal["sample", "flagged", "labelled"]

log = logging.getLogger(__name__)

# The pictures of this many of a line's latest labels are kept.
LABELLED_PICTURES = 500

_NAME = re.compile(
    r"(?P<number>\d{12})-(?P<key>[0-9a-f]{32})\.parquet((?P<marker>\.expired)|(?P<lost>\.lost))?"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    key: str
    line: str
    image_id: str
    model_version: int
    verdict: Verdict
    decided_at: datetime
    tags: dict[str, str] = field(default_factory=dict)
    kind: Kind
    # The grid of patches, and the length of each token.
    rows: int
    columns: int
    dim: int
    # Little-endian float16: the class token, then the patches row by row.
    tokens: bytes
    # A small encoded picture.
    picture: bytes


def limits(token_sample: int) -> dict[Kind, int]:
    """How many samples of each kind a line keeps."""
    return {"flagged": -(-token_sample // 4), "sample": token_sample, "labelled": LABELLED_PICTURES}


class Samples:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk

    @store_errors()
    def add(self, samples: Sequence[Sample], keep: int) -> None:
        """Store the samples, and expire all but the latest `keep` of their lines and kinds."""
        by_folder = defaultdict(list)
        for sample in samples:
            by_folder[self._folder(sample.line, sample.kind)].append(sample)
        for folder, arrivals in by_folder.items():
            self._disk.prepare()
            make_folder(folder)
            listing = _listing(folder)
            listing += self._write(folder, listing, arrivals[max(len(arrivals) - keep, 0) :])
            self._expire(folder, listing, keep)

    @store_errors()
    def expire(self, line: str, kind: Kind, keep: int) -> int:
        """Expire all but the latest `keep`, and delete what expired earlier. Returns how many expired now."""
        folder = self._folder(line, kind)
        self._disk.tick()
        return self._expire(folder, _listing(folder), keep)

    @store_errors()
    def find(self, line: str, key: str) -> Sample | None:
        name = self._files_of(line).get(key)
        return self._read(name) if name else None

    @store_errors()
    def keys(self, line: str, kind: Kind) -> list[str]:
        """Oldest first."""
        folder = self._folder(line, kind)
        listing = _listing(folder)
        for path in missing_samples(folder) if _gaps(listing) else ():
            log.error("%s", give_up(self._disk, path, "is missing"))
        return list(_current(listing))

    def read(self, line: str, kind: Kind, keys: Iterable[str]) -> Iterator[Sample]:
        """The samples of these keys, in that order and one at a time, but for those that have expired."""
        folder = self._folder(line, kind)
        with store_errors():
            names = _current(_listing(folder))
            yield from filter(None, (self._read(folder / names[key]) for key in keys if key in names))

    @store_errors()
    def files(self) -> list[Path]:
        """One file for each key that has not expired."""
        return [path for line in lines_in(self._disk.samples) for path in self._files_of(line).values()]

    def _read(self, path: Path) -> Sample | None:
        """The sample, or `None` if it has expired since it was listed, or is damaged."""
        with suppress(FileNotFoundError):
            with suppress(DamageError):  # Only what fails twice is damage.
                return _decode(path)
            try:
                return _decode(path)
            except DamageError:
                log.error("%s", give_up(self._disk, path, "is damaged"))
        return None

    def _folder(self, line: str, kind: Kind) -> Path:
        return line_folder(self._disk.samples, line) / kind

    def _files_of(self, line: str) -> dict[str, Path]:
        folders = (self._folder(line, kind) for kind in get_args(Kind))
        return {key: folder / name for folder in folders for key, name in _current(_listing(folder)).items()}

    def _write(
        self, folder: Path, listing: Sequence[re.Match[str]], samples: Sequence[Sample]
    ) -> list[re.Match[str]]:
        written = []
        present = _current(listing)
        following = int(listing[-1]["number"]) + 1 if listing else 0
        fresh = {sample.key: sample for sample in samples if sample.key not in present}
        for number, sample in enumerate(fresh.values(), following):
            name = f"{number:012}-{sample.key}.parquet"
            if not (entry := _NAME.fullmatch(name)):
                raise StoreError(f"{sample.key!r} is not the key of an image: expected 32 hexadecimal digits")
            row = {column: getattr(sample, column) for column in columns.SAMPLE}
            with suppress(FileExistsError):
                self._disk.write(folder / name, parquet.encode([row], columns.SAMPLE))
            written.append(entry)
        return written

    def _expire(self, folder: Path, listing: list[re.Match[str]], keep: int) -> int:
        names = list(_current(listing).values())
        if len(names) > keep:
            (folder / f"{names[-keep - 1]}.expired").touch()
        for marker in reversed(listing):
            if marker["marker"] and self._disk.past_grace(folder / marker.string):
                # Samples go before their markers, so that none comes back into view.
                for entry in listing[: listing.index(marker)]:
                    (folder / entry.string).unlink(missing_ok=True)
                break
        return max(len(names) - keep, 0)


def _listing(folder: Path) -> list[re.Match[str]]:
    return [entry for entry in map(_NAME.fullmatch, list_names(folder)) if entry]


def _current(listing: Sequence[re.Match[str]]) -> dict[str, str]:
    """File names by key, oldest first, from the last marker on."""
    names: dict[str, str] = {}
    for entry in listing:
        if entry["marker"]:
            names.clear()
        elif not entry["lost"]:
            names.setdefault(entry["key"], entry.string)
    return names


def _gaps(listing: Sequence[re.Match[str]]) -> set[int]:
    """The numbers after the last marker that no file has."""
    numbers = {int(entry["number"]) for entry in listing}
    start = max((int(entry["number"]) + 1 for entry in listing if entry["marker"]), default=0)
    return set(range(start, max(numbers, default=0))) - numbers


def _decode(path: Path) -> Sample:
    (table,) = parquet.row_groups(path, list(columns.SAMPLE))
    return Sample(**table.to_pylist(maps_as_pydicts="strict")[0])


def sample_folders(disk: Disk) -> list[Path]:
    folders = (
        line_folder(disk.samples, line) / kind for line in lines_in(disk.samples) for kind in get_args(Kind)
    )
    return list(filter(exists, folders))


def standing_names(folder: Path) -> list[str]:
    """The last marker, and all that follows it."""
    listing = _listing(folder)
    start = max((place for place, entry in enumerate(listing) if entry["marker"]), default=0)
    return [entry.string for entry in listing[start:]]


def missing_samples(folder: Path) -> list[Path]:
    """A name for each, with zeros for its key. One listing alone can miss a file that appears meanwhile."""
    numbers = _gaps(_listing(folder)) & _gaps(_listing(folder))
    return [folder / f"{number:012}-{0:032}.parquet" for number in sorted(numbers)]


def give_up(disk: Disk, path: Path, trouble: str) -> str:
    """Set a sample aside, with one alert for its folder. Returns what was said."""
    message = f"{path} {trouble}: one sample is lost, and its verdict is not affected"
    damage.set_aside(disk, path, message)
    damage.alert(disk, path.parent, message)
    path.with_name(f"{path.name}.lost").touch()
    path.unlink(missing_ok=True)
    return message
