"""Opening a camera's file within the limits, and finding which way up its picture is."""

import io
import re
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from normalworld.errors import PictureError

MAX_PIXELS = 64_000_000
# Pillow knows many more, some of them through outside programs. PPM includes PGM.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM")
# Limits on a file's structure, far above what cameras write: chunks, strips or tags, and progressive scans.
_MAX_PIECES = 100_000
_MAX_SCANS = 500
_TOO_LARGE = f"the picture has more than the limit of {MAX_PIXELS // 10**6} million pixels"
_TOO_INTRICATE = "the file has more headers, chunks or strips than any camera writes"
# By EXIF orientation.
UPRIGHT: dict[int, Callable[[NDArray[Any]], NDArray[Any]]] = {
    2: lambda levels: levels[:, ::-1],
    3: lambda levels: levels[::-1, ::-1],
    4: lambda levels: levels[::-1],
    5: lambda levels: levels.swapaxes(0, 1),
    6: lambda levels: levels.swapaxes(0, 1)[:, ::-1],
    7: lambda levels: levels.swapaxes(0, 1)[::-1, ::-1],
    8: lambda levels: levels.swapaxes(0, 1)[::-1],
}
_SIDEWAYS = (5, 6, 7, 8)

# `MAX_PIXELS` refuses these pictures, with a better message.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# One for each odd tag of each file. What matters to the pixels is an error.
warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")


class _Guarded(io.BytesIO):
    """Pillow's way into a file. It takes headers one by one in Python, however many there are."""

    _reads_left = 5 * _MAX_PIECES

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads_left -= 1
        if self._reads_left < 0:
            raise PictureError(_TOO_INTRICATE)
        return super().read(size)


@contextmanager
def opened(data: bytes) -> Iterator[tuple[Image.Image, int]]:
    """A picture within the limits, not yet decoded, and its EXIF orientation."""
    if not data:
        raise PictureError("the file is empty")
    try:
        _check_webp(data)
        _check_tiff(data)
        with Image.open(_Guarded(data), formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise PictureError(_TOO_LARGE)
            if picture.info.get("progressive") and data.count(b"\xff\xda") > _MAX_SCANS:
                raise PictureError(_TOO_INTRICATE)
            if picture.format in ("PNG", "WEBP") and getattr(picture, "is_animated", False):
                raise PictureError("the file is an animation: save each picture in a file of its own")
            yield picture, _orientation(data, picture)
    except PictureError, MemoryError, ImportError:
        raise
    except UnidentifiedImageError:
        raise PictureError("the file is not a JPEG, PNG, BMP, TIFF, WebP or PGM picture") from None
    except Image.DecompressionBombError:
        raise PictureError(_TOO_LARGE) from None
    except Exception as error:  # Pillow's parsers raise errors of many kinds on damaged files
        raise PictureError(f"the picture is damaged: {error}") from error


def _check_webp(data: bytes) -> None:
    """Pillow sets aside memory for the pixels before it tells their number."""
    kind, width, height = data[8:16], 0, 0
    if kind == b"WEBPVP8X":
        width, height = (int.from_bytes(data[at : at + 3], "little") + 1 for at in (24, 27))
    elif kind == b"WEBPVP8L":
        width, height = ((int.from_bytes(data[21:25], "little") >> by) % 2**14 + 1 for by in (0, 14))
    elif kind == b"WEBPVP8 ":
        width, height = (int.from_bytes(data[at : at + 2], "little") % 2**14 for at in (26, 28))
    if width * height > MAX_PIXELS:
        raise PictureError(_TOO_LARGE)


def _check_tiff(data: bytes) -> None:
    """Pillow builds an object for each strip while it opens a file, and a buffer for a tile of any size."""
    pages = _directories(data)
    if not (first := next(pages, None)):
        return
    if any(first[tag].length > _MAX_PIECES for tag in first.keys() & {Tag.StripOffsets, Tag.TileOffsets}):
        raise PictureError(_TOO_INTRICATE)
    if _value(first, Tag.TileWidth) * _value(first, Tag.TileLength) > MAX_PIXELS:
        raise PictureError(_TOO_LARGE)
    # A smaller second page is a thumbnail.
    if _value(next(pages, {}), Tag.ImageWidth) >= max(_value(first, Tag.ImageWidth), 1):
        raise PictureError("the file has several pages: save each picture in a file of its own")


class _Entry(NamedTuple):
    length: int
    # Of use only for a tag that holds one whole number.
    value: int


def _directories(data: bytes) -> Iterator[dict[int, _Entry]]:
    """The tags of each page of a TIFF, or of EXIF, without what they point at."""
    if not (order := {b"II": "<", b"MM": ">"}.get(data[:2])):
        return
    counter, word, size = ("Q", "Q", 8) if b"+" in data[2:4] else ("H", "I", 4)
    entry, place = struct.Struct(f"{order}HH{word}{size}s"), size
    with suppress(struct.error, OverflowError):
        while place := struct.unpack_from(order + word, data, place)[0]:
            (count,) = struct.unpack_from(order + counter, data, place)
            start = place + struct.calcsize(counter)
            place = start + min(count, _MAX_PIECES, (len(data) - start) // entry.size) * entry.size
            yield {
                tag: _Entry(length, struct.unpack_from(order + {3: "H", 4: "I"}.get(kind, word), value)[0])
                for tag, kind, length, value in entry.iter_unpack(data[start:place])
            }


def _value(tags: dict[int, _Entry], tag: int) -> int:
    return tags[tag].value if tag in tags else 0


def png_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """The kind of each chunk, and all its bytes."""
    place, view = 8, memoryview(data)
    for _ in range(_MAX_PIECES):
        if place + 12 > len(data):
            raise PictureError("the picture is damaged: the file is truncated")
        length, kind = struct.unpack_from(">I4s", data, place)
        if kind == b"IEND":
            return
        yield kind, view[place : (place := place + 12 + length)]
    raise PictureError(_TOO_INTRICATE)


def _orientation(data: bytes, picture: Image.Image) -> int:
    if picture.format == "TIFF":
        return 1  # It is upright once it is decoded.
    exif = picture.info.get("exif", b"")
    if picture.format == "PNG":
        # Its EXIF may follow the pixels. ImageMagick writes it as text, after three lines.
        text = picture.info.get("Raw profile type exif", "")
        exif = bytes.fromhex("".join(text.split("\n")[3:])) or exif
        exif = b"".join(chunk[8:] for kind, chunk in png_chunks(data) if kind == b"eXIf") or exif
    exif = exif.removeprefix(b"Exif\0\0")
    if exif and (orientation := _value(next(_directories(exif), {}), Tag.Orientation)):
        return orientation
    stated = re.search(rb'tiff:Orientation(?:="|>)([0-9])', picture.info.get("xmp", b""))
    return int(stated[1]) if stated else 1


def upright_size(picture: Image.Image, orientation: int) -> tuple[int, int]:
    return (picture.height, picture.width) if orientation in _SIDEWAYS else picture.size
