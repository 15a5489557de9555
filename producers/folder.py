"""Images from files and folders."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from normalworld.files import find_pictures
from normalworld.messages import Image
from normalworld.transport.base import oversize_fault


def folder_images(
    line: str, paths: Iterable[Path], *, tags: Mapping[str, str], max_bytes: int
) -> Iterator[Image]:
    """One image for each picture under `paths`. The files are listed now, and each is read in its turn."""
    return (read_image(line, path, tags, max_bytes) for path in find_pictures(paths))


def read_image(line: str, path: Path, tags: Mapping[str, str], max_bytes: int) -> Image:
    """The file as an image, with a fault if it cannot be read."""
    data, captured_at, fault = b"", None, None
    try:
        status = path.stat()
        with suppress(OverflowError, ValueError, OSError):  # a time past the year 9999
            captured_at = datetime.fromtimestamp(status.st_mtime, UTC)
        if not stat.S_ISREG(status.st_mode):
            fault = "the file cannot be read: it is not a regular file"
        elif status.st_size > max_bytes:
            fault = oversize_fault(status.st_size, max_bytes)
        else:
            with path.open("rb") as file:
                data = file.read(status.st_size)  # No more, though it may have grown.
    except OSError as error:
        fault = f"the file cannot be read: {error.strerror}"
    name = as_text(path)
    return Image(line, name, data, captured_at, source=name, tags=tags, fault=fault)


def as_text(path: Path) -> str:
    """The path, or its percent-encoded `file:` URI if it is not UTF-8. No full path starts with `file:`."""
    try:
        return os.fsencode(path).decode()
    except UnicodeDecodeError:
        return path.as_uri()
