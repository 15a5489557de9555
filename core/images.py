"""From the bytes of a camera's file to the pixels that a line's encoder sees."""

import io
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import simplejpeg
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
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
_BLACK_LEVEL = 3
_IGNORED_GREY = 128
# By EXIF orientation.
_UPRIGHT: dict[int, Callable[[Pixels], Pixels]] = {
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


class Framing(BaseModel):
    """A line's preprocessing. It is fixed at `fit` and stored with the model."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    width: int
    height: int
    # The least and the greatest ratio of width to height among the fitted pictures.
    aspects: tuple[float, float]
    roi: Box = WHOLE
    ignore: tuple[Box, ...] = ()
    # The level of white in grey pictures of 16 bits, and of floating point.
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
    # For a deep grey picture: its kind, and the level of white that its brightest pixel implies.
    white: tuple[str, float] | None


def survey(data: bytes) -> Survey:
    with _opened(data) as picture:
        width, height = _upright_size(picture, _orientation(picture))
        white = None
        if depth := _depth(picture):
            peak = float(np.asarray(picture).max())
            # Cameras put 8, 10, 12 or 14 bits into files of 16.
            levels = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
            fitting = (level for level in ([1, *levels] if depth == "float" else levels) if level >= peak)
            white = depth, float(next(fitting, peak))
        return Survey(width / height, white)


def decode(data: bytes, framing: Framing) -> Pixels:
    """Upright RGB pixels of the region of interest, at the encoder's size. Raises `PictureError`."""
    with _opened(data) as picture:
        orientation = _orientation(picture)
        width, height = _upright_size(picture, orientation)
        _check_shape(width, height, framing)
        left, top, right, bottom = framing.roi
        spare = min(width * (right - left) / framing.width, height * (bottom - top) / framing.height)
        # JPEG decodes faster at a half, a quarter or an eighth. Other formats are reduced by the same
        # factor, so that a scene gives the same pixels in each.
        factor = 2 ** int(math.log2(max(spare, 1)))
        levels = _reduced_jpeg(data, picture, factor)
        if levels is None:
            levels = _reduced(picture, framing, factor)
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
    with _opened(data) as picture:
        return np.asarray(picture)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    too_large = f"the picture has more than the limit of {MAX_PIXELS // 10**6} million pixels"
    if not data:
        raise PictureError("the file is empty")
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise PictureError(too_large)
            yield picture
    except (PictureError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise PictureError("the file is not a JPEG, PNG, BMP, TIFF, WebP or PGM picture") from None
    except Image.DecompressionBombError:
        raise PictureError(too_large) from None
    except Exception as error:  # Pillow's parsers raise errors of many kinds on damaged files
        raise PictureError(f"the picture is damaged: {error}") from error


def _orientation(picture: Image.Image) -> int:
    # Pillow turns a TIFF upright by itself.
    return 1 if picture.format == "TIFF" else int(picture.getexif().get(ExifTags.Base.Orientation, 1))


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

    `None` for all but a flawless JPEG of common size: Pillow decides which flaws are harmless.
    """
    if picture.format == "JPEG" and picture.mode in ("L", "RGB") and factor <= 8:
        width, height = (math.ceil(side / factor) for side in picture.size)
        with suppress(ValueError):
            colours = "GRAY" if picture.mode == "L" else "RGB"
            levels: Pixels = simplejpeg.decode_jpeg(data, colours, min_height=height, min_width=width)
            return levels
    return None


def _reduced(picture: Image.Image, framing: Framing, factor: int) -> Pixels:
    stored_width = picture.width
    picture.draft(None, (picture.width // factor or 1, picture.height // factor or 1))
    left_to_do = factor // round(stored_width / picture.width)
    plain = _eight_bits(picture, framing)
    plain = plain.reduce(left_to_do) if left_to_do > 1 else plain
    return np.array(plain).reshape(plain.height, plain.width, -1)


def _depth(picture: Image.Image) -> str | None:
    return {"I": "integer", "F": "float"}.get(picture.mode[0])


def _eight_bits(picture: Image.Image, framing: Framing) -> Image.Image:
    if depth := _depth(picture):
        levels = np.array(picture, dtype=np.float32)
        if not np.isfinite(levels).all():
            raise PictureError("the picture has pixels that are not finite")
        levels *= 255 / framing.white.get(depth, 1.0 if depth == "float" else 65535.0)
        return Image.fromarray(np.rint(levels, out=levels).clip(0, 255, out=levels).astype(np.uint8))
    if picture.mode == "P":
        # By way of RGBA, which takes any kind of transparency. Alpha is dropped, not blended.
        return picture.convert("RGBA").convert("RGB")
    return picture if picture.mode in ("L", "RGB") else picture.convert("RGB")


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
