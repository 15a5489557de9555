"""Pictures that travel as a path and a hash, and lie under one root that senders and workers share."""

import errno
import os
import stat
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from normalworld.errors import PictureError, StoreError
from normalworld.messages import Image, Reference, content_hash
from normalworld.settings import Settings

# A BMP of 64 million pixels with alpha has 256 million bytes.
_MOST_BYTES = 256 * 2**20
# These tell of the path. Any other tells of the disk, and is waited out.
_BAD_PATH = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.ENAMETOOLONG, errno.ENXIO)


def largest_file(settings: Settings) -> int:
    """The bytes of the largest picture that can be sent, by reference or otherwise."""
    return max(settings.max_image_bytes, _MOST_BYTES if settings.picture_root else 0)


def by_reference(image: Image, root: Path) -> Image:
    """The image without its picture, if that was read from a file under `root`. Otherwise as it is."""
    path, root = Path(image.source or ""), Path(os.path.realpath(root))
    # A frame of a video has that file as its source, but not as its id.
    if image.image_id != image.source or not path.is_relative_to(root):
        return image
    return replace(
        image, data=b"", reference=Reference(path.relative_to(root).as_posix(), content_hash(image.data))
    )


def open_picture(reference: Reference, settings: Settings) -> tuple[BinaryIO, int]:
    """The file and its size. Raises `PictureError`, or `StoreError` for a fault of the disk."""
    if not settings.picture_root:
        raise PictureError("the picture was sent by reference, and this worker has no picture_root")
    root, name = Path(os.path.realpath(settings.picture_root)), repr(reference.path[:200])
    if not os.path.isdir(root):  # noqa: PTH112 (`Path.is_dir` raises on a failing disk)
        raise StoreError(f"the picture_root {root} is not a folder")
    try:
        path = Path(os.path.realpath(root / reference.path))
        if not path.is_relative_to(root):
            raise PictureError(f"the reference {name} leads outside picture_root")
        descriptor = _open_beneath(root, path.relative_to(root))
    except ValueError, RecursionError:
        raise PictureError(f"the reference {name} is not a path") from None
    except OSError as error:
        kind = PictureError if error.errno in _BAD_PATH else StoreError
        raise kind(f"the file {name} under picture_root cannot be read: {error.strerror}") from None
    status, limit = os.fstat(descriptor), largest_file(settings)
    if stat.S_ISREG(status.st_mode) and status.st_size <= limit:
        return os.fdopen(descriptor, "rb"), status.st_size
    os.close(descriptor)
    if stat.S_ISREG(status.st_mode):
        raise PictureError(f"the file {name} has {status.st_size:,} bytes, and the limit is {limit:,}")
    raise PictureError(f"the reference {name} is not a regular file")


def read_picture(reference: Reference, file: BinaryIO, size: int) -> bytes:
    try:
        data = file.read(size)
    except OSError as error:
        raise StoreError(f"{reference.path[:200]!r} under picture_root cannot be read: {error}") from error
    if content_hash(data) != reference.content_hash:
        raise PictureError(f"the file {reference.path[:200]!r} does not have the hash that was sent with it")
    return data


def _open_beneath(root: Path, path: Path) -> int:
    """Follows no link, so that one made since the path was resolved cannot lead outside."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with ExitStack() as folders:
        folder = os.open(root, flags | os.O_DIRECTORY)
        folders.callback(os.close, folder)
        for name in path.parts[:-1]:
            folder = os.open(name, flags | os.O_DIRECTORY, dir_fd=folder)
            folders.callback(os.close, folder)
        return os.open(path.name or ".", flags, dir_fd=folder)
