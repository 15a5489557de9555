"""Pictures of more than 8 bits, and the decoding that FFmpeg does better than Pillow."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import Base as Tag
lazy import av

from normalworld.errors import PictureError
from normalworld.formats import UPRIGHT, png_chunks

_FULL_WHITE = 65535
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


class Deep(NamedTuple):
    """Levels that are yet to be scaled to 8 bits."""

    levels: NDArray[Any]
    # The level of white, if the file states one below its full range.
    white: int | None = None

    @property
    def kind(self) -> str:
        return "float" if self.levels.dtype.kind == "f" else "integer"


def deep_levels(data: bytes, picture: Image.Image) -> Deep | None:
    """The levels of a picture that does not have plain 8 bits."""
    tile = getattr(picture, "tile", None)
    if tile and tile[0].codec_name == "ppm":
        # Pillow scales these one by one in Python.
        white, bands = tile[0].args[-1], len(picture.getbands())
        count = picture.height * picture.width * bands
        levels = np.frombuffer(data, ">u2" if white > 255 else "u1", count, tile[0].offset)
        return Deep(levels.reshape(picture.height, picture.width, bands), white * (white < _FULL_WHITE))
    layout = str(tile[0].args) if tile else ""
    if picture.mode[0] in "IF":
        return Deep(np.asarray(picture), 4095 if "I;12" in layout else None)
    tags = getattr(picture, "tag_v2", {})
    if picture.mode in ("RGB", "RGBA") and (";16B" in layout or 16 in tags.get(Tag.BitsPerSample, ())):
        # Pillow keeps the upper 8 bits of each colour, of which 12-in-16 uses four.
        turn = UPRIGHT.get(tags.get(Tag.Orientation, 1), np.asarray)
        return Deep(turn(through_ffmpeg(data, picture, "rgb48le")))
    return None


def through_ffmpeg(data: bytes, picture: Image.Image, layout: str) -> NDArray[Any]:
    if picture.format == "PNG":
        # FFmpeg would inflate compressed text of any length.
        needed = (chunk for kind, chunk in png_chunks(data) if kind in (b"IHDR", b"IDAT"))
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


def eight_bits(deep: Deep, whites: Mapping[str, float]) -> NDArray[np.uint8]:
    scale, levels = np.float32(255 / (deep.white or _white(deep, whites))), deep.levels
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


def _white(deep: Deep, whites: Mapping[str, float]) -> float:
    """The line's level of white. It never follows a picture's brightness, which would hide a failing lamp."""
    if deep.kind == "float":
        return whites.get(deep.kind, 1.0)
    white = whites.get(deep.kind, _FULL_WHITE)
    if deep.levels[::8, ::8].mean() > white:
        white = _FULL_WHITE  # The line's depth cannot hold these levels.
    if white == _FULL_WHITE and (peak := deep.levels.max()) < 2**12:
        raise PictureError(
            f"the picture is black for one of 16 bits, with no level above {peak}: check the light, "
            "or if the camera now saves 10 or 12 bits in 16, fit the line on such files"
        )
    return white
