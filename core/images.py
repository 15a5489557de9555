"""From the bytes of a camera's file to the pixels that a line's encoder sees."""

import math
import re
from dataclasses import dataclass

import numpy as np
import simplejpeg
import torch
from numpy.typing import NDArray
from PIL import Image
from PIL.BmpImagePlugin import BmpImageFile
from pydantic import BaseModel, ConfigDict
from torch.nn import functional

from normalworld.errors import PictureError
from normalworld.formats import UPRIGHT, opened, upright_size
from normalworld.levels import deep_levels, eight_bits, through_ffmpeg
from normalworld.settings import WHOLE, Box

Pixels = NDArray[np.uint8]  # height, width, RGB

# A picture may be this much wider or taller than those that its line was fitted on.
ASPECT_TOLERANCE = 1.15
# Sensor noise in the dark stays under this, once the picture is reduced.
_BLACK_LEVEL = 16
_IGNORED_GREY = 128
_BAND_PIXELS = 2**17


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


def survey(data: bytes) -> Survey:
    with opened(data) as (picture, orientation):
        width, height = upright_size(picture, orientation)
        white = None
        if deep := deep_levels(data, picture):
            peak = float(deep.white or deep.levels.max())
            # Cameras put 8, 10, 12 or 14 bits into files of 16.
            levels = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
            fitting = (level for level in ([1, *levels] if deep.kind == "float" else levels) if level >= peak)
            white = deep.kind, float(next(fitting, peak))
        return Survey(width / height, white)


def decode(data: bytes, framing: Framing) -> Pixels:
    """Upright RGB pixels of the region of interest, at the encoder's size. Raises `PictureError`."""
    with opened(data) as (picture, orientation):
        width, height = upright_size(picture, orientation)
        _check_shape(width, height, framing)
        left, top, right, bottom = framing.roi
        spare = min(width * (right - left) / framing.width, height * (bottom - top) / framing.height)
        # JPEG decodes faster at a half, a quarter or an eighth. Other formats are reduced by the same
        # factor, so that a scene gives the same pixels in each.
        factor = 2 ** int(math.log2(max(spare, 1)))
        levels = _reduced_jpeg(data, picture, factor)
        if levels is None:
            levels = _reduced(data, picture, framing, factor)
    levels = UPRIGHT[orientation](levels) if orientation in UPRIGHT else levels
    pixels = _resize(
        levels[_span(top, bottom, levels.shape[0]), _span(left, right, levels.shape[1])], framing
    )
    if pixels.max() <= _BLACK_LEVEL:
        raise PictureError("the picture is black: check the light, the lens cap and the trigger")
    return _paint_ignored(pixels, framing) if framing.ignore else pixels


def to_jpeg(pixels: Pixels) -> bytes:
    """A small copy of framed pixels, to keep beside their tokens."""
    encoded: bytes = simplejpeg.encode_jpeg(
        np.ascontiguousarray(pixels), 95, colorsubsampling="444", fastdct=False
    )
    return encoded


def from_jpeg(data: bytes) -> Pixels:
    """The reverse of `to_jpeg`."""
    pixels: Pixels = simplejpeg.decode_jpeg(data)
    return pixels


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
    if deep := deep_levels(data, picture):
        return _shrunk(_as_picture(eight_bits(deep, framing.white)), factor)
    if picture.format == "PNG" and picture.mode == "RGB":
        # FFmpeg takes a third less time than Pillow over these.
        return _shrunk(_as_picture(through_ffmpeg(data, picture, "rgb24")), factor)
    if (
        isinstance(picture, BmpImageFile)
        and picture.mode in ("L", "RGB")
        and picture.tile[0].codec_name == "raw"
    ):
        return _reduced_bitmap(data, picture, factor)
    stored_width = picture.width
    picture.draft(None, (picture.width // factor or 1, picture.height // factor or 1))
    factor //= round(stored_width / picture.width)
    # A palette goes by way of RGBA, which takes any kind of transparency. Alpha is dropped, not blended.
    picture = picture.convert("RGBA") if picture.mode == "P" else picture
    return _shrunk(picture if picture.mode in ("L", "RGB") else picture.convert("RGB"), factor)


def _reduced_bitmap(data: bytes, picture: BmpImageFile, factor: int) -> Pixels:
    """In bands, which stay in the cache. Whole, a large picture takes up to four times as long."""
    (codec, _, start, layout), (width, height) = picture.tile[0], picture.size
    assert isinstance(layout, tuple)
    *_, stride, direction = layout
    rows, bands = factor * math.ceil(_BAND_PIXELS / width / factor), []
    for top in range(0, height, rows):
        count = min(rows, height - top)
        stored = memoryview(data)[start + stride * (top if direction > 0 else height - top - count) :]
        bands.append(_shrunk(Image.frombytes(picture.mode, (width, count), stored, codec, layout), factor))
    return np.concatenate(bands)


def _as_picture(levels: Pixels) -> Image.Image:
    return Image.fromarray(levels[..., 0] if levels.shape[2:] == (1,) else levels)


def _shrunk(picture: Image.Image, factor: int) -> Pixels:
    picture = picture.reduce(factor) if factor > 1 else picture
    return np.array(picture).reshape(picture.height, picture.width, -1)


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
    # Each step in torch hands the interpreter to another thread, and those in NumPy do not.
    planes = torch.from_numpy(np.ascontiguousarray(levels).reshape(1, *levels.shape).transpose(0, 3, 1, 2))
    planes = functional.interpolate(planes, (framing.height, framing.width), mode="bicubic", antialias=True)
    pixels: Pixels = planes.numpy()[0].transpose(1, 2, 0)
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)
