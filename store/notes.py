"""Small files that are replaced whole: digests, and lists of what has been delivered."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from normalworld.store.disk import Disk, make_folder, store_errors, write_synced


class Claim(NamedTuple):
    # Whether no other process is at the work.
    alone: bool
    renew: Callable[[], None]


class Notes:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk

    @store_errors()
    def read(self, name: str) -> Any:
        """None if there is no such note, or none that can be understood."""
        try:
            return json.loads(self._path(name).read_bytes())
        except FileNotFoundError, ValueError:
            return None

    @store_errors()
    def write(self, name: str, content: Any) -> None:
        self._disk.prepare()
        make_folder(self._path(name).parent)
        with self._disk.draft("note") as draft:
            write_synced(draft, json.dumps(content).encode())
            draft.replace(self._path(name))

    @contextmanager
    def claim(self, name: str) -> Iterator[Claim]:
        """Keeps others from the same work. It lapses with the grace period, so it is no lock."""
        disk, label = self._disk, f"claim-{name}"
        with store_errors():
            disk.prepare()
            with disk.draft(label) as mine:
                mine.touch()
                others = (each for each in disk.drafts_labelled(label) if each != mine)
                yield Claim(all(map(disk.past_grace, others)), mine.touch)

    def _path(self, name: str) -> Path:
        return self._disk.root / "notes" / f"{name}.json"
