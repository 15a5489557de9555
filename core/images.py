"""From the bytes of a camera's file to the pixels that a line's encoder sees."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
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
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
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
        stored_width = picture.width
        picture.draft(None, (picture.width // factor or 1, picture.height // factor or 1))
        drafted = round(stored_width / picture.width)
        plain = _eight_bits(picture, framing)
        if factor > drafted:
            plain = plain.reduce(factor // drafted)
        if orientation in _UPRIGHT:
            plain = plain.transpose(_UPRIGHT[orientation])
        levels = np.array(plain).reshape(plain.height, plain.width, -1)
    pixels = _resize(levels[_span(top, bottom, plain.height), _span(left, right, plain.width)], framing)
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
