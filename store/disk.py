"""The store's folder: its format, its paths, and writes that appear whole or not at all."""

import json
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

from normalworld.errors import DamageError, StoreError
from normalworld.store.columns import JOURNALS

FORMAT = 1
# How long a superseded or expired file stays, so that queries which listed it can finish.
GRACE_SECONDS = 60.0
# A draft that has not changed for this long belongs to a process that died.
ABANDONED_SECONDS = 3600.0

REMEDY = "run `normalworld verify --repair`, with `--from BACKUP` if there is one"

_PLAIN_BYTES = frozenset(b"abcdefghijklmnopqrstuvwxyz0123456789_-")
_LINE_PREFIX = "line-"
# A long file goes through so much of the page cache, again and again. On a virtual machine, fresh pages can
# take ten times as long as the writing.
_CACHED_BYTES = 2**23


class Disk:
    """Every file is written in `tmp` as a draft, synced, and linked to a name that is not yet taken."""

    def __init__(self, root: Path, grace_seconds: float) -> None:
        self.root = root
        self.grace_seconds = grace_seconds
        self.inspections = root / "inspections"
        self.samples = root / "samples"
        self.models = root / "models"
        self.damaged = root / "damaged"
        self.drafts = root / "tmp"
        self.logs = [self.inspections, *(root / name for name in JOURNALS)]
        self._format = root / "format.json"
        self._prepared = False

    def check(self) -> bool:
        """Whether the store exists. A folder that holds anything else is refused."""
        # File systems and file browsers leave these in a folder that its owner thinks is empty.
        ignored = {self.drafts.name, "lost+found", "Thumbs.db", ".DS_Store"}
        if not set(list_names(self.root)) - ignored:
            return False
        try:
            found = json.loads(self._format.read_bytes())["format"]
        except FileNotFoundError:
            raise StoreError(
                f"{self.root} is not empty and has no {self._format.name}, so it is not a store: "
                "name a store, an empty folder or a new one"
            ) from None
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(self._format, error) from error
        if found != FORMAT:
            raise StoreError(
                f"the store {self.root} has format {found!r} and this release reads format {FORMAT}: "
                "upgrade normalworld"
            )
        return True

    def prepare(self) -> None:
        """Create the store if it does not exist. Every writer calls this first."""
        if self._prepared:
            return
        exists = self.check()
        make_folder(self.drafts)
        if not exists:
            with suppress(FileExistsError):
                self.write(self._format, json.dumps({"format": FORMAT}).encode())
        for log in self.logs:
            make_folder(log)
        self._prepared = True
        self.sweep_drafts()

    @contextmanager
    def draft(self, label: str) -> Iterator[Path]:
        """A new name in `tmp`. Whatever is left under it is removed afterwards."""
        path = self.drafts / f"{label}.{uuid.uuid4().hex}.draft"
        try:
            yield path
        finally:
            _remove(path)

    def drafts_labelled(self, pattern: str) -> list[Path]:
        return list(self.drafts.glob(f"{pattern}.*.draft"))

    def write(self, target: Path, data: bytes) -> None:
        """Make `target` appear, whole and durable, or raise `FileExistsError`."""
        with self.draft("file") as draft:
            write_synced(draft, data)
            publish(draft, target)

    def copy_in(self, source: Path, target: Path, check: Callable[[Path], object] = Path.stat) -> None:
        """Make a copy of `source`, with its times, take the name `target`, unless `check` raises on it."""
        make_folder(target.parent)
        with self.draft("copy") as draft:
            shutil.copyfile(source, draft)
            check(draft)
            shutil.copystat(source, draft)
            sync(draft)
            draft.replace(target)
        sync(target.parent)

    def copy_folder_in(self, source: Path, target: Path) -> int:
        """Make a copy of a folder of files appear as `target`. Returns how many they are."""
        make_folder(target.parent)
        with self.draft("copy") as draft:
            shutil.copytree(source, draft)
            paths = list(draft.iterdir())
            for path in (*paths, draft):
                sync(path)
            draft.rename(target)
        sync(target.parent)
        return len(paths)

    def age(self, path: Path) -> float:
        """Seconds between the last change of `path` and the store's latest write, or 0 if it is gone.

        Both times are the file system's, so hosts need not agree on the time. A clock that jumps either way
        makes files seem old, and deleting early costs a retry but never a row.
        """
        try:
            return abs(self.drafts.stat().st_mtime - path.stat().st_mtime)
        except FileNotFoundError:
            return 0.0

    def tick(self) -> None:
        """Count this moment as a write, so that files come of age in a store that is idle."""
        if exists(self.drafts):
            os.utime(self.drafts)

    def past_grace(self, path: Path) -> bool:
        return self.age(path) >= self.grace_seconds

    def sweep_drafts(self) -> int:
        """Delete the drafts of processes that died, and count them."""
        stale = [draft for draft in self.drafts_labelled("*") if self.age(draft) > ABANDONED_SECONDS]
        for draft in stale:
            _remove(draft)
        return len(stale)


def _remove(draft: Path) -> None:
    with suppress(FileNotFoundError):
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink()


def write_synced(path: Path, data: bytes | Iterable[bytes]) -> None:
    with path.open("xb") as file:
        synced = 0
        for chunk in [data] if isinstance(data, bytes) else data:
            if sys.platform == "linux" and file.tell() - synced > _CACHED_BYTES:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                synced = file.tell()
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())


def sync(path: Path) -> None:
    """Make a file's content or a folder's names durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, target: Path) -> None:
    """Give a synced draft its name. Of several that try one name, all but one get `FileExistsError`."""
    os.link(draft, target)
    sync(target.parent)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def list_names(folder: Path) -> list[str]:
    """The names in a folder, sorted. A folder that does not exist has none."""
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208 (thousands of Path objects cost more than the listing)
    except FileNotFoundError:
        return []


def exists(path: str | Path) -> bool:
    """Unlike `Path.exists`, this never takes a failing disk for a missing file."""
    try:
        os.lstat(path)
    except FileNotFoundError:
        return False
    return True


def identity(path: Path) -> tuple[int, int, int] | None:
    """What tells a file from another that has taken its name, or `None` if there is none."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def line_folder(parent: Path, line: str) -> Path:
    """A folder of its own for any line name, even where file names ignore case or normalise Unicode."""
    encoded = line.encode(errors="surrogatepass")
    return parent / (_LINE_PREFIX + "".join(chr(b) if b in _PLAIN_BYTES else f"%{b:02X}" for b in encoded))


def lines_in(parent: Path) -> list[str]:
    names = (name for name in list_names(parent) if name.startswith(_LINE_PREFIX))
    return sorted(unquote(name.removeprefix(_LINE_PREFIX)) for name in names)


def damaged(path: Path, cause: object) -> DamageError:
    return DamageError(f"{path} is damaged ({cause}): {REMEDY}", path)


@contextmanager
def store_errors() -> Iterator[None]:
    """Report a failing disk as a `StoreError`. Decorates every public method that touches the disk."""
    try:
        yield
    except OSError as error:
        raise StoreError(f"the store cannot be read or written: {error}") from error
