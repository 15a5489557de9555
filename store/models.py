"""Immutable model versions, and the record of which one is live."""

import errno
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from types import EllipsisType
from typing import Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, ValidationError

from normalworld.errors import ConflictError, ModelError, StoreError
from normalworld.messages import content_hash
from normalworld.settings import MAX_LINE_NAME_BYTES, check_line_name
from normalworld.store.disk import (
    Disk,
    damaged,
    exists,
    line_folder,
    lines_in,
    list_names,
    make_folder,
    store_errors,
    sync,
    write_synced,
)

_MANIFEST = "manifest.json"
_FILE_NAME = re.compile(r"[a-z0-9][a-z0-9._-]*")

Change = Literal["fit", "approval", "promotion", "rollback"]


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    created_at: AwareDatetime
    sha256: dict[str, str]
    # Files that are those of an earlier version, and lie in that one's folder.
    borrowed: dict[str, int] = {}


class Activation(BaseModel):
    """One change of a line's live version. The one with the highest number is in force."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    number: int
    version: int
    previous_version: int | None
    activated_at: AwareDatetime
    activated_by: str
    reason: str
    # Only a promotion is a job's doing. After a rollback, jobs promote nothing until the next approval.
    kind: Change
    # The last version that a person approved, from which drift is measured.
    baseline_version: int


class Models:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        # For each line, the latest activation seen and the path that the next one will have.
        self._seen: dict[str, tuple[Activation, str]] = {}

    @store_errors()
    def add(self, line: str, files: Mapping[str, bytes | Iterable[bytes]], parent: int | None = None) -> int:
        """Store the files, and the parent's others, as the line's next version. It is not yet live."""
        check_line_name(line)
        for name in files:
            if name == _MANIFEST or not _FILE_NAME.fullmatch(name):
                raise StoreError(f"{name!r} cannot name a file of a model")
        checksums, borrowed = {}, {}
        if parent is not None:
            lender = self.manifest(line, parent)
            borrowed = {
                name: lender.borrowed.get(name, parent) for name in lender.sha256.keys() - files.keys()
            }
            checksums = lender.sha256
        self._disk.prepare()
        make_folder(self._versions(line))
        with self._disk.draft("model") as draft, ThreadPoolExecutor() as pool:
            draft.mkdir()
            written = pool.map(_write, [draft / name for name in files], files.values())
            checksums |= zip(files, written, strict=True)
            manifest = Manifest(created_at=datetime.now(UTC), sha256=checksums, borrowed=borrowed)
            write_synced(draft / _MANIFEST, _dump(manifest))
            sync(draft)
            version = max(self.versions(line), default=0) + 1
            while not _rename_if_free(draft, self._version(line, version)):
                version += 1
        sync(self._versions(line))
        return version

    @store_errors()
    def discard(self, line: str, version: int) -> None:
        """Remove a version that was never live. The newest stays, so that no number is used twice."""
        if version >= max(self.versions(line)) or any(each.version == version for each in self.history(line)):
            raise StoreError(f"version {version} of line {line!r} stays: it was live, or is the newest")
        self._disk.prepare()
        folder = self._version(line, version)
        with self._disk.draft("discarded") as draft, suppress(FileNotFoundError):
            folder.rename(draft)
            if any(each.version == version for each in self.history(line)):  # Someone approved it meanwhile.
                draft.rename(folder)

    @store_errors()
    def read(self, line: str, version: int, names: Iterable[str]) -> dict[str, bytes]:
        """The named files of a version, each checked against its checksum."""
        manifest, files = self.manifest(line, version), {}
        for name in names:
            path = self._file(line, version, manifest, name)
            files[name] = path.read_bytes()
            _check(path, content_hash(files[name]), manifest)
        return files

    @store_errors()
    def check(self, line: str, version: int) -> None:
        """Check all files of a version against their checksums, without holding them in memory."""
        manifest = self.manifest(line, version)
        for name in manifest.sha256:
            path = self._file(line, version, manifest, name)
            with path.open("rb") as file:
                _check(path, hashlib.file_digest(file, "sha256").hexdigest(), manifest)

    @store_errors()
    def manifest(self, line: str, version: int) -> Manifest:
        folder = self._version(line, version)
        if not exists(folder):
            raise StoreError(
                f"line {line!r} has no version {version}; it has {self.versions(line) or 'none'}"
            )
        return _load(Manifest, folder / _MANIFEST)

    @store_errors()
    def activate(
        self,
        line: str,
        version: int,
        *,
        by: str,
        reason: str,
        kind: Change = "approval",
        expected: Activation | EllipsisType | None = ...,
    ) -> Activation:
        """Make a version live. If `expected` is given, that activation (or none) must still be in force."""
        # A fit has only just written every file of its version.
        (self.manifest if kind == "fit" else self.check)(line, version)
        self._disk.prepare()
        make_folder(self._activations(line))
        while True:
            latest = self.in_force(line)
            if expected is not ... and latest != expected:
                raise ConflictError(
                    f"line {line!r} was changed meanwhile, so version {version} was not activated"
                )
            # A version that a job made never becomes the baseline, not even by a rollback to it.
            inherited = (
                self.undoable(line)[-2] if kind == "rollback" else latest if kind == "promotion" else None
            )
            activation = Activation(
                number=latest.number + 1 if latest else 1,
                version=version,
                previous_version=latest.version if latest else None,
                activated_at=datetime.now(UTC),
                activated_by=by,
                reason=reason,
                kind=kind,
                baseline_version=inherited.baseline_version if inherited else version,
            )
            with suppress(FileExistsError):
                self._disk.write(self._activation(line, activation.number), _dump(activation))
                return activation

    def rollback(self, line: str, *, by: str, reason: str) -> Activation:
        """Undo the latest change of version that is not yet undone."""
        latest, standing = self.in_force(line), self.undoable(line)
        if len(standing) < 2:
            raise ModelError(f"line {line!r} has no earlier version to go back to")
        return self.activate(
            line, standing[-2].version, by=by, reason=reason, kind="rollback", expected=latest
        )

    def undoable(self, line: str) -> list[Activation]:
        """The changes of version that no rollback has undone, oldest first. All but the first can be."""
        standing: list[Activation] = []
        for activation in self.history(line):
            if activation.kind == "rollback":
                standing.pop()
            else:
                standing.append(activation)
        return standing

    @store_errors()
    def live(self, line: str) -> int | None:
        """The live version as of now, for the price of one `stat`. Any text may be asked about."""
        latest = self.in_force(line)
        return latest.version if latest else None

    @store_errors()
    def lines(self) -> list[str]:
        """The lines that have a version, live or not."""
        return [line for line in lines_in(self._disk.models) if any(_numbered(self._versions(line), ""))]

    def check_known(self, line: str) -> None:
        if len(line.encode(errors="surrogatepass")) > MAX_LINE_NAME_BYTES or not self.versions(line):
            others = ", ".join(map(repr, self.lines())) or "none"
            raise ModelError(f"there is no line {line[:100]!r}; the store {self._disk.root} has {others}")

    @store_errors()
    def versions(self, line: str) -> list[int]:
        return _numbers(self._versions(line), "")

    @store_errors()
    def history(self, line: str) -> list[Activation]:
        """Every activation, oldest first."""
        numbers = _numbers(self._activations(line), ".json")
        return [self.activation(line, number) for number in numbers]

    @store_errors()
    def activation(self, line: str, number: int) -> Activation:
        return _load(Activation, self._activation(line, number))

    @store_errors()
    def running_lines(self) -> list[str]:
        """The lines that have had a live version, for the price of one `stat` each."""
        return [line for line in lines_in(self._disk.models) if exists(self._activation(line, 1))]

    @store_errors()
    def in_force(self, line: str) -> Activation | None:
        seen = self._seen.get(line)
        if seen and not exists(seen[1]):
            return seen[0]
        if len(line.encode(errors="surrogatepass")) > MAX_LINE_NAME_BYTES:
            return None
        numbers = _numbers(self._activations(line), ".json")
        if not numbers:
            return None
        latest = self.activation(line, numbers[-1])
        self._seen[line] = latest, str(self._activation(line, numbers[-1] + 1))
        return latest

    def _versions(self, line: str) -> Path:
        return line_folder(self._disk.models, line) / "versions"

    def _version(self, line: str, version: int) -> Path:
        return self._versions(line) / f"{version:06}"

    def _file(self, line: str, version: int, manifest: Manifest, name: str) -> Path:
        if name not in manifest.sha256:
            raise StoreError(
                f"version {version} of line {line!r} has no {name}, only {sorted(manifest.sha256)}"
            )
        return self._version(line, manifest.borrowed.get(name, version)) / name

    def _activations(self, line: str) -> Path:
        return line_folder(self._disk.models, line) / "activations"

    def _activation(self, line: str, number: int) -> Path:
        return self._activations(line) / f"{number:06}.json"


def _write(path: Path, data: bytes | Iterable[bytes]) -> str:
    """Its checksum."""
    checksum = hashlib.sha256()

    def counted() -> Iterator[bytes]:
        for chunk in [data] if isinstance(data, bytes) else data:
            checksum.update(chunk)
            yield chunk

    write_synced(path, counted())
    return checksum.hexdigest()


def _check(path: Path, checksum: str, manifest: Manifest) -> None:
    if checksum != manifest.sha256[path.name]:
        raise damaged(path, f"it does not match its checksum in {_MANIFEST}")


def _rename_if_free(draft: Path, target: Path) -> bool:
    try:
        draft.rename(target)
    except OSError as error:
        # POSIX allows either code for a folder that has files in it.
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    return True


def _numbered(folder: Path, suffix: str) -> Iterator[str]:
    return filter(str.isdecimal, (name.removesuffix(suffix) for name in list_names(folder)))


def _numbers(folder: Path, suffix: str) -> list[int]:
    return sorted(map(int, _numbered(folder, suffix)))


def _dump(record: BaseModel) -> bytes:
    return record.model_dump_json(indent=2).encode()


def _load[Record: (Manifest, Activation)](kind: type[Record], path: Path) -> Record:
    try:
        return kind.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise damaged(path, error.errors()[0]["msg"]) from error
