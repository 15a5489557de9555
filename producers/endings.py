"""Whether a picture's file has been written to its end, told without decoding it."""

import io
import re
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

from PIL import TiffImagePlugin

_NETPBM_HEADER = re.compile(rb"P([56])" + rb"(?:\s|#[^\n]*\n)+(\d{1,9})" * 3 + rb"\s")
# Where the strips or tiles lie, and how long they are.
_TIFF_PIECES = ((273, 279), (324, 325))


class Ending(NamedTuple):
    # The file reaches the end that its format promises.
    reached: bool
    # Bytes at the end that may not have been written yet: zeros, or what follows a closing mark.
    doubtful: int = 0


def ending_of(data: bytes) -> Ending:
    for signature, find in _FORMATS.items():
        if data.startswith(signature):
            try:
                return find(data)
            except struct.error, SyntaxError, LookupError, OSError, TypeError, ValueError:
                break
    return Ending(False)


def _jpeg(data: bytes) -> Ending:
    # Skip to the pixels: a thumbnail among the headers has a closing mark of its own.
    place = 2
    while data[place + 1] != 0xDA:
        if data[place] != 0xFF:
            return Ending(False)
        place += 1 if data[place + 1] == 0xFF else 2 + struct.unpack_from(">H", data, place + 2)[0]
    return Ending(True, len(data) - data.rindex(b"\xff\xd9", place) - 2)


def _png(data: bytes) -> Ending:
    place, kind, view = 8, b"", memoryview(data)
    while kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, place)
        start, place = place + 4, place + 12 + length
        if struct.unpack_from(">I", data, place - 4)[0] != zlib.crc32(view[start : place - 4]):
            return Ending(False)
    return Ending(True, len(data) - place)


def _sized(data: bytes, size: int) -> Ending:
    """For formats with no closing mark. A writer may set the size first, which fills the file with zeros."""
    return Ending(len(data) >= size, len(data) - len(data.rstrip(b"\0")))


def _bmp(data: bytes) -> Ending:
    size, start, _, width, height, _, bits, compression = struct.unpack_from("<2xI4xIIiiHHI", data)
    # Some cameras leave the size out.
    return _sized(data, size if compression else start + (width * bits + 31) // 32 * 4 * abs(height))


def _webp(data: bytes) -> Ending:
    return _sized(data, 8 + struct.unpack_from("<I", data, 4)[0])


def _netpbm(data: bytes) -> Ending:
    if not (header := _NETPBM_HEADER.match(data[:1000])):
        return Ending(False)
    kind, width, height, white = map(int, header.groups())
    return _sized(data, header.end() + width * height * (1 if kind == 5 else 3) * (1 if white < 256 else 2))


def _tiff(data: bytes) -> Ending:
    tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if data[2] == 43 else 8])
    file = _Exact(data)
    file.seek(tags.next)
    try:
        tags.load(file)
    except EOFError, OverflowError:
        return Ending(False)
    return _sized(
        data,
        max(
            start + length
            for starts, lengths in _TIFF_PIECES
            for start, length in zip(tags.get(starts, ()), tags.get(lengths, ()), strict=True)
        ),
    )


class _Exact(io.BytesIO):
    """Pillow only warns about a directory that is cut short."""

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if size is not None and len(data) < size:
            raise EOFError
        return data


_FORMATS: dict[bytes | tuple[bytes, ...], Callable[[bytes], Ending]] = {
    b"\xff\xd8": _jpeg,
    b"\x89PNG": _png,
    b"BM": _bmp,
    b"RIFF": _webp,
    (b"P5", b"P6"): _netpbm,
    (b"II", b"MM"): _tiff,
}
