"""The folder `damaged`, which keeps each file that was set aside and a note on what became of it."""

import os
import uuid
from contextlib import closing, suppress
from pathlib import Path

from normalworld.store.disk import Disk, list_names, make_folder, publish
lazy from normalworld.store.logs import Logs  # The logs report their own damage.


def aside(disk: Disk, folder: Path) -> Path:
    """Where the damaged files of a folder go."""
    return disk.damaged / folder.relative_to(disk.root)


def mends(disk: Disk, log_folder: Path) -> list[str]:
    """Something that changes in the very step in which a file of this log is replaced."""
    return list_names(disk.damaged / log_folder.name)


def set_aside(disk: Disk, path: Path, message: str, *, keep: bool = True) -> None:
    """Leave a note, and keep the file, if there is one, beside it. The caller replaces or removes `path`."""
    disk.prepare()
    folder = aside(disk, path.parent)
    make_folder(folder)
    if keep:
        with suppress(FileNotFoundError, FileExistsError):
            publish(path, folder / f"{path.name}.{os.lstat(path).st_ino}")
    disk.write(folder / f"{path.name}.{uuid.uuid4().hex[:8]}.txt", os.fsencode(f"{message}\n"))


def alert(disk: Disk, subject: Path, message: str, *, mended: bool = False) -> None:
    """Open the alert about a file or folder, or clear it."""
    name = f"damage to {subject.relative_to(disk.root)}"
    with closing(Logs(disk)) as logs:
        tell = logs.alerts.clear if mended else logs.alerts.open
        tell(None, name, message.encode(errors="backslashreplace").decode())
