"""Copies a store while workers write to it. The copy is a store too, and a later run adds what is new."""

import filecmp
from pathlib import Path

import numpy as np

from normalworld.errors import DamageError, StoreError
from normalworld.store import parquet
from normalworld.store.disk import (
    Disk,
    damaged,
    exists,
    identity,
    line_folder,
    list_names,
    make_folder,
    store_errors,
)
from normalworld.store.keys import keys_of, occurring
from normalworld.store.models import Models
from normalworld.store.samples import missing_samples, sample_folders, standing_names
from normalworld.store.spans import list_spans, live_spans, mark_reached
from normalworld.store.verify import existing, unless_discarded


@store_errors()
def back_up(root: Path, target: Path) -> int:
    """Bring the backup in `target` up to date. Returns how many files were copied."""
    store, copy = existing(root), Disk(target.absolute(), 0)
    one, other = root.resolve(), target.resolve()
    if one.is_relative_to(other) or other.is_relative_to(one):
        raise StoreError(f"{target} cannot hold a backup of {root}: one lies in the other")
    copy.prepare()
    # Models come first, to refuse the backup of another store, and again after the rows that name them.
    count = _models(store, copy)
    # These say how far jobs have come through the logs, so they must not be newer than the logs.
    for note in (store.root / "notes").glob("*.json"):
        copy.copy_in(note, copy.root / "notes" / note.name)
    count += sum(_log(folder, copy) for folder in store.logs)
    count += _models(store, copy)
    return count + sum(_samples(folder, copy, store) for folder in sample_folders(store))


def _same(source: Path, copy: Path) -> bool:
    return exists(copy) and filecmp.cmp(source, copy)


def _copy(source: Path, disk: Disk, target: Path) -> None:
    try:
        disk.copy_in(source, target, parquet.check)
    except DamageError as error:
        raise damaged(source, "a copy of it does not match its checksums") from error


def _log(source: Path, copy: Disk) -> int:
    folder, count = copy.root / source.name, 0
    while True:
        live = live_spans(source)
        try:
            identities = {span: identity(source / span.name) for span in live}
            new = [span for span in live if not _same(source / span.name, folder / span.name)]
            displaced = sorted(set(list_spans(folder)) - (set(live) - set(new)))
            if displaced:
                _check_nothing_is_lost([folder / span.name for span in displaced], source, displaced[0].first)
            # In order, so that the copy is a log without gaps at every moment.
            for span in new:
                if identity(source / span.name) != identities[span]:
                    raise FileNotFoundError(source / span.name)
                _copy(source / span.name, copy, folder / span.name)
                count += 1
            break
        except FileNotFoundError:
            # Unless a file was merged or mended meanwhile, another try would fail too.
            if live_spans(source) == live and all(
                identity(source / span.name) == identities[span] for span in live
            ):
                raise
    for span in set(list_spans(folder)) - set(live_spans(folder)):
        (folder / span.name).unlink()
    mark_reached(folder)
    return count


def _check_nothing_is_lost(paths: list[Path], source: Path, earliest: int) -> None:
    """A backup gives up a file only if the store still has each of its rows."""
    keys = np.unique(keys_of(table for path in paths for table in parquet.row_groups(path, ["key"])))
    if lacking := int((~occurring(keys, source, earliest)).sum()):
        raise StoreError(
            f"{paths[0].parent} has {lacking:,} rows that {source} lacks, so it was left as it is: "
            "restore them with `normalworld verify --repair --from`, or back up into a new folder"
        )


def _models(store: Disk, copy: Disk) -> int:
    models, copies, count = Models(store), Models(copy), 0
    for line in models.lines():
        source, target = line_folder(store.models, line), line_folder(copy.models, line)
        # Listed first, so that each names a version that is copied.
        activations = [f"{each.number:06}.json" for each in models.history(line)]
        for version in models.versions(line):
            name = f"versions/{version:06}"
            if _is_new(source / name / "manifest.json", target / name / "manifest.json"):
                with unless_discarded(models, line, version):
                    models.check(line, version)
                    count += copy.copy_folder_in(source / name, target / name)
        for name in (f"activations/{name}" for name in activations):
            if _is_new(source / name, target / name):
                copy.copy_in(source / name, target / name)
                count += 1
        # Candidates that have expired. `discard` refuses a version that has been live.
        for version in set(copies.versions(line)) - set(models.versions(line)):
            copies.discard(line, version)
    return count


def _is_new(source: Path, copy: Path) -> bool:
    if exists(copy) and exists(source) and not filecmp.cmp(source, copy):
        raise StoreError(
            f"{copy} differs from {source}, so this is not that store's backup: name a new folder"
        )
    return not exists(copy)


def _samples(source: Path, copy: Disk, store: Disk) -> int:
    folder, count = copy.root / source.relative_to(store.root), 0
    make_folder(folder)
    while True:
        present = list_names(folder)
        numbers = {name[:12] for name in present}
        for name in sorted(set(standing_names(source)) - set(present)):
            if name.endswith(".parquet"):
                try:
                    _copy(source / name, copy, folder / name)
                    count += 1
                except FileNotFoundError:
                    if exists(source / name):
                        raise
            elif not (name.endswith(".lost") and name[:12] in numbers):
                (folder / name).touch()
        # What expired meanwhile leaves a gap, until the next round takes the marker that accounts for it.
        if {each.name for each in missing_samples(folder)} <= {each.name for each in missing_samples(source)}:
            break
    for name in set(list_names(folder)) - set(standing_names(folder)):
        (folder / name).unlink()
    return count
