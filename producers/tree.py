"""What has changed under a folder, found by looking: network shares send no notifications."""

import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from normalworld.files import is_clutter, is_other_file, natural_order

# What writers call a file until it is whole.
_TEMPORARY = re.compile(r"^~|~$|\.tmp\.|\.(te?mp|part|partial|filepart|crdownload|writing|lock)$", re.I)
# Some file systems keep times in steps of 2 s, so a folder may change again and keep its time.
TIME_STEP_SECONDS = 2.5
# Some shares do not update a folder's time at all.
_RELIST_SECONDS = 5.0
# After a listing, wait this many times as long as it took.
_REST = 3


def signature(path: str) -> int:
    """A number that changes when the file does."""
    status = os.stat(path)  # noqa: PTH116 (Path objects would cost more than the call)
    return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@dataclass(slots=True)
class _Folder:
    signature: int | None = None
    changed_at: float = 0.0
    listed_at: float = 0.0
    names: set[str] = field(default_factory=set)
    # The signature that each picture had when it was last looked at.
    files: dict[str, int | None] = field(default_factory=dict)
    # The real path of each subfolder.
    folders: dict[str, str] = field(default_factory=dict)


class Tree:
    def __init__(self, root: str) -> None:
        self._root = root
        self._folders: dict[str, _Folder] = {}
        self._device: int | None = None
        self._next_listing = 0.0
        self._tour: Iterator[str] = iter(())
        # Why a subfolder cannot be listed at the moment.
        self.troubles: dict[str, str] = {}

    def check(self) -> None:
        """Raise `OSError` while the root is away."""
        device = os.stat(self._root).st_dev  # noqa: PTH116
        if self._device not in (None, device) and not os.listdir(self._root):  # noqa: PTH208
            raise OSError(0, "it is no longer mounted")
        self._device = device

    def new_files(self) -> list[str]:
        """The pictures whose names have appeared."""
        began = time.monotonic()
        if began < self._next_listing:
            return []
        new: list[str] = []
        reached: dict[str, _Folder] = {}
        troubles, ahead = {}, [self._root]
        while ahead:
            if (path := ahead.pop()) not in reached:
                folder = reached[path] = self._folders.get(path) or _Folder()
                try:
                    new += _list(path, folder)
                except FileNotFoundError:
                    pass
                except OSError as error:
                    troubles[path] = str(error.strerror)
                ahead += reversed(folder.folders.values())
        if self._folders:  # The first listing also sorts every name, which says little about the next.
            self._next_listing = began + (time.monotonic() - began) * (1 + _REST)
        self._folders, self.troubles = reached, troubles
        return new

    def next_to_visit(self, count: int) -> list[str]:
        """The next files of an endless tour, as a file that is overwritten changes no listing."""
        paths = list(islice(self._tour, count))
        if not paths:
            folders = self._folders.items()
            self._tour = (f"{path}/{name}" for path, folder in folders for name in list(folder.files))
        return paths

    def note(self, path: str, now: int) -> bool:
        """Remember a file's signature. Returns whether it had another one before."""
        parent, _, name = path.rpartition("/")
        if parent not in self._folders or name not in (files := self._folders[parent].files):
            return False
        before, files[name] = files[name], now
        return before not in (None, now)

    def forget(self, path: str) -> None:
        """If this name is there again, it is new."""
        parent, _, name = path.rpartition("/")
        if folder := self._folders.get(parent):
            folder.names.discard(name)
            folder.files.pop(name, None)
            folder.signature = None


def _list(path: str, folder: _Folder) -> list[str]:
    now, found = time.monotonic(), signature(path)
    if found != folder.signature:
        folder.signature, folder.changed_at = found, now
    if folder.listed_at - folder.changed_at > TIME_STEP_SECONDS and now - folder.listed_at < _RELIST_SECONDS:
        return []
    names, new = set[str](), []
    with os.scandir(path) as listing:
        for entry in listing:
            names.add(entry.name)
            if entry.name not in folder.names and not is_clutter(entry.name):
                new.append(entry)
    gone = folder.names - names
    for name in gone:
        folder.files.pop(name, None)
        folder.folders.pop(name, None)
    # In place, so that each name is held once.
    folder.names -= gone
    folder.names.update(entry.name for entry in new)
    folder.listed_at = now
    pictures = []
    for entry in sorted(new, key=lambda entry: natural_order(entry.name)):
        # Unlike the entry's own methods, these do not raise on a link that leads to itself.
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
            folder.folders[entry.name] = os.path.realpath(entry)
        elif is_other_file(entry.name) or _TEMPORARY.search(entry.name):
            continue
        elif entry.is_symlink() or entry.is_file():
            folder.files[entry.name] = None
            pictures.append(entry.path)
    return pictures
