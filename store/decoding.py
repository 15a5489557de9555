"""Notes of which pictures each worker is decoding. They outlive a worker that a picture kills.

They are drafts that are never published, so they are in no backup and are swept away after an hour.
"""

import os
from array import array
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from normalworld.store.disk import GRACE_SECONDS, Disk, exists

_LABEL = "decoding"


class DecodingNotes:
    """A picture is noted as a number of 64 bits. A failing disk costs the notes, and raises nothing."""

    def __init__(self, root: Path) -> None:
        self._disk = Disk(root, GRACE_SECONDS)
        self._path: Path | None = None
        self._descriptor = 0
        self._written = b""
        self._length = 0

    def write(self, marks: Iterable[int]) -> None:
        """Replace this worker's note. It is not synced: it has to survive the process, not the host."""
        note = array("Q", marks).tobytes()
        if note != self._written:
            with suppress(OSError):
                if not self._path:
                    self._open()
                self._length = max(self._length, len(note))
                os.pwrite(self._descriptor, note.ljust(self._length, b"\0"), 0)
                self._written = note

    def of_others(self) -> set[int]:
        """What all other workers, live or dead, noted last."""
        marks = array("Q")
        with suppress(OSError):
            if self._path and not exists(self._path):
                self.close()
            for path in self._disk.drafts_labelled(_LABEL):
                with suppress(OSError, ValueError):
                    marks.frombytes(b"" if path == self._path else path.read_bytes())
        return set(marks) - {0}

    def close(self) -> None:
        if self._path:
            self._path, self._written, self._length = None, b"", 0
            with suppress(OSError):
                self._closing.close()

    def _open(self) -> None:
        with ExitStack() as stack:
            path = stack.enter_context(self._disk.draft(_LABEL))
            self._descriptor = stack.enter_context(path.open("xb", buffering=0)).fileno()
            self._path, self._closing = path, stack.pop_all()
