"""Which files under a folder are pictures."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from normalworld.errors import SettingsError

_CLUTTER = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "#recycle"})
# Cameras save under wrong, odd and missing extensions, so only what is plainly something else is left out.
_OTHER_EXTENSIONS = re.compile(
    r"\.(txt|md|rst|log|csv|tsv|jsonl?|xml|xmp|ya?ml|toml|ini|cfg|html?|pdf|docx?|xlsx?"
    r"|db|sqlite|parquet|np[yz]|pth?|safetensors|py|ipynb|sh|bat|exe|dll|lnk"
    r"|zip|tar|t?gz|xz|7z|mp4|avi|mov|mkv|md5|sha256|draft|expired|lost|reached)"
)


def find_pictures(paths: Iterable[Path]) -> list[Path]:
    """The files named and the pictures under the folders named: resolved, in natural order, each once."""
    found: list[Path] = []
    walked: set[Path] = set()
    for path in paths:
        try:
            path.stat()
            found.extend(_walk(path, walked) if path.is_dir() else [_resolve(path)])
        except OSError as error:
            raise SettingsError(f"{error.filename} cannot be read: {error.strerror}") from None
    return list(dict.fromkeys(found))


def is_clutter(name: str) -> bool:
    """Whether a file or folder is one that systems leave behind."""
    return name.startswith(".") or name.lower() in _CLUTTER


def is_other_file(name: str) -> bool:
    return bool(_OTHER_EXTENSIONS.fullmatch(name.lower(), max(name.rfind("."), 0)))


def _walk(folder: Path, walked: set[Path]) -> Iterator[Path]:
    folder = _resolve(folder)
    if folder in walked:
        return
    walked.add(folder)
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: natural_order(entry.name))
    for entry in entries:
        if is_clutter(entry.name):
            continue
        path = folder / entry.name
        if path.is_dir():
            yield from _walk(path, walked)
        elif is_other_file(entry.name):
            continue
        elif entry.is_symlink():
            # A broken link is kept, so that its picture gets an error and is not silently missing.
            yield _resolve(path)
        elif entry.is_file():
            yield path


def _resolve(path: Path) -> Path:
    # Unlike `Path.resolve`, this does not raise on a link that leads to itself.
    return Path(os.path.realpath(path))


def natural_order(name: str) -> tuple[list[str | int], str]:
    """`part2` before `part10`, whatever the case. The name itself breaks ties."""
    pieces = re.split(r"([0-9]+)", name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name
