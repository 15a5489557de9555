"""From the bytes of a camera's file to the pixels that a line's encoder sees."""

import io
import math
import re
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import av
import numpy as np
import simplejpeg
import torch
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from pydantic import BaseModel, ConfigDict
from torch.nn import functional

from normalworld.errors import PictureError
from normalworld.settings import WHOLE, Box

Pixels = NDArray[np.uint8]  # height, width, RGB

MAX_PIXELS = 64_000_000
# A picture may be this much wider or taller than those that its line was fitted on.
ASPECT_TOLERANCE = 1.15
# Pillow knows many more, some of them through outside programs. PPM includes PGM.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM")
# Sensor noise in the dark stays under this, once the picture is reduced.
_BLACK_LEVEL = 16
_IGNORED_GREY = 128
_FULL_WHITE = 65535
# Limits on a file's structure, far above what cameras write: chunks, strips or tags, and progressive scans.
_MAX_PIECES = 100_000
_MAX_SCANS = 500
_TOO_LARGE = f"the picture has more than the limit of {MAX_PIXELS // 10**6} million pixels"
_TOO_INTRICATE = "the file has more headers, chunks or strips than any camera writes"
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
# By EXIF orientation.
_UPRIGHT: dict[int, Callable[[NDArray[Any]], NDArray[Any]]] = {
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


class Framing(BaseModel):
    """A line's preprocessing. It is fixed at `fit` and stored with the model."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    width: int
    height: int
    # The least and the greatest ratio of width to height among the fitted pictures.
    aspects: tuple[float, float]
    roi: Box = WHOLE
    ignore: tuple[Box, ...] = ()
    # The level of white in pictures of 16 bits, and of floating point.
    white: dict[str, float] = {}

    def in_picture(self, box: Box) -> Box:
        """A box in fractions of the region of interest, in fractions of the whole picture."""
        left, top, right, bottom = self.roi
        across, down = right - left, bottom - top
        return left + box[0] * across, top + box[1] * down, left + box[2] * across, top + box[3] * down


@dataclass(frozen=True)
class Survey:
    """What a picture tells about the framing of its line."""

    aspect: float
    # For a picture of more than 8 bits: its kind, and the level of white that its brightest pixel implies.
    white: tuple[str, float] | None


class _Deep(NamedTuple):
    """Levels that are yet to be scaled to 8 bits."""

    levels: NDArray[Any]
    # The level of white, if the file states one below its full range.
    white: int | None = None

    @property
    def kind(self) -> str:
        return "float" if self.levels.dtype.kind == "f" else "integer"


def survey(data: bytes) -> Survey:
    with _opened(data) as (picture, orientation):
        width, height = _upright_size(picture, orientation)
        white = None
        if deep := _deep(data, picture):
            peak = float(deep.white or deep.levels.max())
            # Cameras put 8, 10, 12 or 14 bits into files of 16.
            levels = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
            fitting = (level for level in ([1, *levels] if deep.kind == "float" else levels) if level >= peak)
            white = deep.kind, float(next(fitting, peak))
        return Survey(width / height, white)


def decode(data: bytes, framing: Framing) -> Pixels:
    """Upright RGB pixels of the region of interest, at the encoder's size. Raises `PictureError`."""
    with _opened(data) as (picture, orientation):
        width, height = _upright_size(picture, orientation)
        _check_shape(width, height, framing)
        left, top, right, bottom = framing.roi
        spare = min(width * (right - left) / framing.width, height * (bottom - top) / framing.height)
        # JPEG decodes faster at a half, a quarter or an eighth. Other formats are reduced by the same
        # factor, so that a scene gives the same pixels in each.
        factor = 2 ** int(math.log2(max(spare, 1)))
        levels = _reduced_jpeg(data, picture, factor)
        if levels is None:
            levels = _reduced(data, picture, framing, factor)
    levels = _UPRIGHT[orientation](levels) if orientation in _UPRIGHT else levels
    pixels = _resize(
        levels[_span(top, bottom, levels.shape[0]), _span(left, right, levels.shape[1])], framing
    )
    if pixels.max() <= _BLACK_LEVEL:
        raise PictureError("the picture is black: check the light, the lens cap and the trigger")
    return _paint_ignored(pixels, framing) if framing.ignore else pixels


def to_jpeg(pixels: Pixels) -> bytes:
    """A small copy of framed pixels, to keep beside their tokens."""
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=95, subsampling=0)
    return encoded.getvalue()


def from_jpeg(data: bytes) -> Pixels:
    with _opened(data) as (picture, _):
        return np.asarray(picture)


class _Guarded(io.BytesIO):
    """Pillow's way into a file. It takes headers one by one in Python, however many there are."""

    _reads_left = 5 * _MAX_PIECES

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads_left -= 1
        if self._reads_left < 0:
            raise PictureError(_TOO_INTRICATE)
        return super().read(size)


@contextmanager
def _opened(data: bytes) -> Iterator[tuple[Image.Image, int]]:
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
    except (PictureError, MemoryError):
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


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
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
        exif = b"".join(chunk[8:] for kind, chunk in _png_chunks(data) if kind == b"eXIf") or exif
    exif = exif.removeprefix(b"Exif\0\0")
    if exif and (orientation := _value(next(_directories(exif), {}), Tag.Orientation)):
        return orientation
    stated = re.search(rb'tiff:Orientation(?:="|>)([0-9])', picture.info.get("xmp", b""))
    return int(stated[1]) if stated else 1


def _upright_size(picture: Image.Image, orientation: int) -> tuple[int, int]:
    return (picture.height, picture.width) if orientation in _SIDEWAYS else picture.size


def _check_shape(width: int, height: int, framing: Framing) -> None:
    least, greatest = framing.aspects
    if not least / ASPECT_TOLERANCE <= width / height <= greatest * ASPECT_TOLERANCE:
        fitted = " to ".join(dict.fromkeys(f"{aspect:.2f}" for aspect in framing.aspects))
        raise PictureError(
            f"the picture is {width} x {height}, {width / height:.2f} times as wide as high, "
            f"but the line was fitted on pictures that are {fitted} times as wide as high"
        )


def _reduced_jpeg(data: bytes, picture: Image.Image, factor: int) -> Pixels | None:
    """The pixels that Pillow would give, in one call that frees the interpreter, so that threads scale.

    `None` for all but a flawless JPEG: Pillow decides which flaws are harmless.
    """
    if picture.format != "JPEG" or picture.mode not in ("L", "RGB"):
        return None
    width, height = (math.ceil(side / min(factor, 8)) for side in picture.size)
    try:
        colours = "GRAY" if picture.mode == "L" else "RGB"
        levels: Pixels = simplejpeg.decode_jpeg(data, colours, min_height=height, min_width=width)
    except ValueError as error:
        # Pillow would fill in what is missing with grey.
        if re.search("premature end|bad Huffman", str(error), re.I):
            raise
        return None
    return levels if factor <= 8 else _shrunk(_as_picture(levels), factor // 8)


def _reduced(data: bytes, picture: Image.Image, framing: Framing, factor: int) -> Pixels:
    if deep := _deep(data, picture):
        return _shrunk(_as_picture(_eight_bits(deep, framing)), factor)
    if picture.format == "PNG" and picture.mode == "RGB":
        # FFmpeg takes a third less time than Pillow over these.
        return _shrunk(_as_picture(_through_ffmpeg(data, picture, "rgb24")), factor)
    stored_width = picture.width
    picture.draft(None, (picture.width // factor or 1, picture.height // factor or 1))
    factor //= round(stored_width / picture.width)
    # A palette goes by way of RGBA, which takes any kind of transparency. Alpha is dropped, not blended.
    picture = picture.convert("RGBA") if picture.mode == "P" else picture
    return _shrunk(picture if picture.mode in ("L", "RGB") else picture.convert("RGB"), factor)


def _as_picture(levels: Pixels) -> Image.Image:
    return Image.fromarray(levels[..., 0] if levels.shape[2:] == (1,) else levels)


def _shrunk(picture: Image.Image, factor: int) -> Pixels:
    picture = picture.reduce(factor) if factor > 1 else picture
    return np.array(picture).reshape(picture.height, picture.width, -1)


def _deep(data: bytes, picture: Image.Image) -> _Deep | None:
    """The levels of a picture that does not have plain 8 bits."""
    tile = getattr(picture, "tile", None)
    if tile and tile[0].codec_name == "ppm":
        # Pillow scales these one by one in Python.
        white, bands = tile[0].args[-1], len(picture.getbands())
        count = picture.height * picture.width * bands
        levels = np.frombuffer(data, ">u2" if white > 255 else "u1", count, tile[0].offset)
        return _Deep(levels.reshape(picture.height, picture.width, bands), white * (white < _FULL_WHITE))
    layout = str(tile[0].args) if tile else ""
    if picture.mode[0] in "IF":
        return _Deep(np.asarray(picture), 4095 if "I;12" in layout else None)
    tags = getattr(picture, "tag_v2", {})
    if picture.mode in ("RGB", "RGBA") and (";16B" in layout or 16 in tags.get(Tag.BitsPerSample, ())):
        # Pillow keeps the upper 8 bits of each colour, of which 12-in-16 uses four.
        turn = _UPRIGHT.get(tags.get(Tag.Orientation, 1), np.asarray)
        return _Deep(turn(_through_ffmpeg(data, picture, "rgb48le")))
    return None


def _through_ffmpeg(data: bytes, picture: Image.Image, layout: str) -> NDArray[Any]:
    if picture.format == "PNG":
        # FFmpeg would inflate compressed text of any length.
        needed = (chunk for kind, chunk in _png_chunks(data) if kind in (b"IHDR", b"IDAT"))
        data = b"".join([data[:8], *needed, _PNG_END])
    else:
        picture.load()  # To find damage: FFmpeg is either blind to it or refuses every unknown tag.
    codec: Any = av.CodecContext.create(str(picture.format).lower(), "r")
    codec.thread_count = 1
    # It counts rows as padded to 64 pixels.
    limit = (picture.width + 64) * (picture.height + 64)
    checks = "crccheck+explode" if picture.format == "PNG" else "crccheck"
    codec.options = {"err_detect": checks, "max_pixels": str(limit)}
    (frame,) = codec.decode(av.Packet(data))
    levels: NDArray[Any] = frame.to_ndarray(format=layout)
    return levels


def _eight_bits(deep: _Deep, framing: Framing) -> Pixels:
    scale, levels = np.float32(255 / (deep.white or _white(deep, framing))), deep.levels
    plain = np.empty(levels.shape, np.uint8)
    # In bands, which stay in the cache and take little memory.
    rows = max(2**17 // levels.shape[1], 1)
    for top in range(0, len(levels), rows):
        band = levels[top : top + rows].astype(np.float32)
        if not np.isfinite(band).all():
            raise PictureError("the picture has pixels that are not finite")
        band.clip(0, 255 / scale, out=band)
        plain[top : top + rows] = np.rint(band * scale)
    return plain


def _white(deep: _Deep, framing: Framing) -> float:
    """The line's level of white. It never follows a picture's brightness, which would hide a failing lamp."""
    if deep.kind == "float":
        return framing.white.get(deep.kind, 1.0)
    white = framing.white.get(deep.kind, _FULL_WHITE)
    if deep.levels[::8, ::8].mean() > white:
        white = _FULL_WHITE  # The line's depth cannot hold these levels.
    if white == _FULL_WHITE and (peak := deep.levels.max()) < 2**12:
        raise PictureError(
            f"the picture is black for one of 16 bits, with no level above {peak}: check the light, "
            "or if the camera now saves 10 or 12 bits in 16, fit the line on such files"
        )
    return white


def _paint_ignored(pixels: Pixels, framing: Framing) -> Pixels:
    """Cover the regions before the encoder, whose attention would spread what is in them to all tokens."""
    left, top, right, bottom = framing.roi
    painted, across, down = pixels.copy(), right - left, bottom - top
    for x, y, x_end, y_end in framing.ignore:
        rows = _span((y - top) / down, (y_end - top) / down, framing.height)
        painted[rows, _span((x - left) / across, (x_end - left) / across, framing.width)] = _IGNORED_GREY
    return painted


def _span(start: float, stop: float, size: int) -> slice:
    """The pixels that lie, wholly or in part, between two fractions of a side."""
    return slice(max(math.floor(start * size), 0), max(math.ceil(stop * size), 0))


def _resize(levels: Pixels, framing: Framing) -> Pixels:
    """Pillow's bicubic filter, which torch runs on bytes ten times as fast."""
    planes = torch.from_numpy(np.ascontiguousarray(levels))[None].permute(0, 3, 1, 2)
    planes = functional.interpolate(planes, (framing.height, framing.width), mode="bicubic", antialias=True)
    pixels = planes[0].permute(1, 2, 0).numpy()
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)
