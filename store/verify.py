"""Checks every checksum in a store, and mends what can be mended."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from normalworld.errors import DamageError, StoreError
from normalworld.store import damage, parquet
from normalworld.store.disk import GRACE_SECONDS, REMEDY, Disk, exists, line_folder, lines_in, store_errors
from normalworld.store.models import Models
from normalworld.store.salvage import is_stand_in, mend, mending
from normalworld.store.samples import give_up, missing_samples, sample_folders, standing_names
from normalworld.store.spans import survey_spans


class Finding(NamedTuple):
    path: Path
    # A file that is `incomplete` was mended earlier, and lacks rows that only a backup has.
    state: Literal["sound", "damaged", "mended", "incomplete"]
    message: str = ""


def existing(root: Path) -> Disk:
    disk = Disk(root.absolute(), GRACE_SECONDS)
    if not disk.check():
        raise StoreError(f"there is no store at {disk.root}")
    return disk


def verify(root: Path, *, repair: bool = False, backup: Path | None = None) -> Iterator[Finding]:
    """A finding for each file. Workers may go on writing. Nothing is changed without `repair`."""
    with store_errors():
        disk = existing(root)
        backup = existing(backup).root if backup else None
        for folder in disk.logs:
            yield from _log(disk, folder, repair, backup)
        for folder in sample_folders(disk):
            yield from _samples(disk, folder, repair, backup)
        yield from _models(disk, repair, backup)


def _log(disk: Disk, folder: Path, repair: bool, backup: Path | None) -> Iterator[Finding]:
    done: set[Path] = set()
    while True:
        live, missing = survey_spans(folder)
        merged_away = False
        # Latest first: they are the first to be merged, and a restore reads the keys of all that follow.
        for span in sorted([*live, *missing], reverse=True):
            if (path := folder / span.name) in done:
                continue
            try:
                finding = _missing(path) if span in missing else _check(path)
                if finding.state == "sound" and is_stand_in(path):
                    finding = Finding(path, "incomplete", f"{path} lacks rows that were lost: {REMEDY}")
            except FileNotFoundError:
                merged_away = True
                continue
            if repair and finding.state != "sound":
                message = mending(disk, partial(mend, disk, path, backup))
                finding = Finding(path, "mended", message) if message else finding
            done.add(path)
            yield finding
        if not merged_away:
            return


def _missing(path: Path) -> Finding:
    return Finding(path, "damaged", f"{path} is missing: {REMEDY}")


def _check(path: Path) -> Finding:
    """Only what fails twice is damage."""
    for _ in range(2):
        try:
            parquet.check(path)
            return Finding(path, "sound")
        except DamageError as error:
            message = str(error)
    return Finding(path, "damaged", message)


def _samples(disk: Disk, folder: Path, repair: bool, backup: Path | None) -> Iterator[Finding]:
    findings = list(map(_missing, missing_samples(folder)))
    for path in (folder / name for name in standing_names(folder)):
        if path.suffix == ".lost":
            findings.append(Finding(path, "incomplete", f"{path.with_suffix('')} was lost: {REMEDY}"))
        elif path.suffix == ".parquet":
            with suppress(FileNotFoundError):
                findings.append(_check(path))
    for finding in findings:
        path = finding.path
        if repair and finding.state == "damaged":
            message = give_up(disk, path, "was damaged" if exists(path) else "was missing")
            finding, path = Finding(path, "mended", message), path.with_name(f"{path.name}.lost")
        if repair and backup and path.suffix == ".lost":
            for copy in (backup / folder.relative_to(disk.root)).glob(f"{path.name[:12]}-*.parquet"):
                with suppress(DamageError):
                    disk.copy_in(copy, folder / copy.name, parquet.check)
                    path.unlink(missing_ok=True)
                    finding = Finding(folder / copy.name, "mended", f"{folder / copy.name} was restored")
        yield finding
    if repair and backup and not any(name.endswith(".lost") for name in standing_names(folder)):
        damage.alert(disk, folder, f"no sample is lacking in {folder}", mended=True)


def _models(disk: Disk, repair: bool, backup: Path | None) -> Iterator[Finding]:
    models = Models(disk)
    for line in lines_in(disk.models):
        checks: list[Callable[[], object]] = [partial(_check_history, disk, models, line)]
        checks += [partial(_check_version, models, line, version) for version in models.versions(line)]
        for check in checks:
            tried: set[Path] = set()
            while (finding := _model_fault(check)) and repair and finding.path not in tried:
                tried.add(path := finding.path)
                # The file stays where it is, so that the version goes on being refused.
                damage.set_aside(disk, path, finding.message, keep=path.is_file())
                damage.alert(disk, path, finding.message)
                if backup and exists(copy := backup / path.relative_to(disk.root)):
                    (disk.copy_folder_in if copy.is_dir() else disk.copy_in)(copy, path)
            for path in tried - {finding and finding.path}:
                damage.alert(disk, path, f"{path} was restored", mended=True)
                yield Finding(path, "mended", f"{path} was restored")
            yield finding or Finding(disk.models, "sound")


def _check_history(disk: Disk, models: Models, line: str) -> None:
    folder, history = line_folder(disk.models, line), models.history(line)
    for number, activation in enumerate(history, 1):
        for name in f"activations/{number:06}.json", f"versions/{activation.version:06}":
            if not exists(folder / name):
                raise DamageError(_missing(folder / name).message, folder / name)


def _check_version(models: Models, line: str, version: int) -> None:
    with unless_discarded(models, line, version):
        models.check(line, version)


@contextmanager
def unless_discarded(models: Models, line: str, version: int) -> Iterator[None]:
    """A candidate may expire while it is read."""
    try:
        yield
    except StoreError, OSError:
        if version in models.versions(line):
            raise


def _model_fault(check: Callable[[], object]) -> Finding | None:
    try:
        check()
    except StoreError as error:
        if isinstance(error, DamageError) and error.path:
            return Finding(error.path, "damaged", str(error))
        if isinstance(error.__cause__, FileNotFoundError):
            return _missing(Path(error.__cause__.filename))
        raise
    return None
