import io
import struct
import zlib
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from normalworld.errors import PictureError
from normalworld.images import Framing, decode, from_jpeg, survey, to_jpeg
from normalworld.producers.simulated import PackingLine

FRAMING = Framing(width=112, height=84, aspects=(4 / 3, 4 / 3))
FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM")
SCENE = Image.open(io.BytesIO(PackingLine().picture(0))).convert("RGB")
GREY = SCENE.convert("L")
# How a camera stores the scene under each orientation: where its first row and first column lie.
STORED = {
    1: lambda scene: scene,
    2: lambda scene: scene[:, ::-1],
    3: lambda scene: scene[::-1, ::-1],
    4: lambda scene: scene[::-1],
    5: lambda scene: scene.swapaxes(0, 1),
    6: lambda scene: scene[:, ::-1].swapaxes(0, 1),
    7: lambda scene: scene[::-1, ::-1].swapaxes(0, 1),
    8: lambda scene: scene[::-1].swapaxes(0, 1),
}


def saved(picture, form="PNG", **options):
    file = io.BytesIO()
    picture.save(file, form, **{"JPEG": {"quality": 95}, "WEBP": {"quality": 95}}.get(form, {}), **options)
    return file.getvalue()


def framed(**changes):
    return FRAMING.model_copy(update=changes)


def difference(data, scene=SCENE, framing=FRAMING):
    """In grey levels, on average, from the scene as an 8-bit PNG."""
    return np.abs(decode(data, framing).astype(int) - decode(saved(scene), framing)).mean()


def tolerance(form):
    return 1.5 if form in ("JPEG", "WEBP") else 0


def deep(white):
    return Image.fromarray(np.rint(np.asarray(GREY) / 255 * white).astype(np.uint16))


def test_pixels_are_the_scene_at_the_encoders_size():
    pixels = decode(saved(SCENE), FRAMING)
    assert (pixels.shape, pixels.dtype) == ((84, 112, 3), np.uint8)
    assert np.abs(pixels.astype(int) - np.asarray(SCENE.resize((112, 84)))).mean() < 1.5


@pytest.mark.parametrize("scene", [SCENE, GREY], ids=["colour", "grey"])
@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_same_pixels(form, scene):
    assert difference(saved(scene, form), scene) <= tolerance(form)


@pytest.mark.parametrize(
    ("mode", "form"),
    [("RGBA", "PNG"), ("RGBA", "TIFF"), ("RGBA", "WEBP"), ("CMYK", "JPEG"), ("CMYK", "TIFF")],
)
def test_every_colour_mode_gives_the_same_pixels(mode, form):
    assert difference(saved(SCENE.convert(mode), form)) <= tolerance(form)


@pytest.mark.parametrize(("form", "options"), [("BMP", {}), ("PNG", {"transparency": bytes(range(256))})])
def test_a_palette_gives_its_colours(form, options):
    indexed = SCENE.quantize()
    assert difference(saved(indexed, form, **options), indexed.convert("RGB")) == 0


@pytest.mark.parametrize(("scene", "mode"), [(SCENE, "RGBA"), (GREY, "LA")])
def test_an_unused_alpha_channel_hides_nothing(scene, mode):
    clear = scene.convert(mode)
    clear.putalpha(0)
    assert difference(saved(clear), scene) == 0


@pytest.mark.parametrize("form", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize("white", [2**10 - 1, 2**12 - 1, 2**16 - 1])
def test_deep_grey_is_scaled_by_the_depth_that_its_line_was_fitted_on(form, white):
    data = saved(deep(white), form)
    assert survey(data).white == ("integer", white)
    assert difference(data, GREY, framed(white={"integer": white})) == 0


def test_a_dim_picture_is_not_stretched_and_a_new_depth_uses_its_full_range():
    bright = decode(saved(GREY), FRAMING).mean()
    assert decode(saved(deep(1023)), framed(white={"integer": 4095})).mean() == pytest.approx(
        bright / 4, 0.05
    )
    assert difference(saved(deep(65535)), GREY) == 0


def test_floating_point_runs_from_0_to_1_and_must_be_finite():
    levels = np.asarray(GREY, np.float32) / 255
    assert difference(saved(Image.fromarray(levels), "TIFF"), GREY) == 0
    levels[0, 0] = np.nan
    with pytest.raises(PictureError, match="not finite"):
        decode(saved(Image.fromarray(levels), "TIFF"), FRAMING)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_comes_out_upright(form, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = saved(Image.fromarray(STORED[orientation](np.asarray(SCENE))), form, exif=exif)
    assert survey(data).aspect == 4 / 3
    assert difference(data) <= tolerance(form)
    assert difference(data, framing=framed(roi=(0, 0.5, 0.5, 1))) <= tolerance(form)


def test_the_region_of_interest_is_all_that_is_seen():
    framing = framed(roi=(0.5, 0.25, 1, 0.75))
    expected = np.asarray(SCENE.crop((280, 105, 560, 315)).resize((112, 84)))
    assert np.abs(decode(saved(SCENE), framing).astype(int) - expected).mean() < 1.5
    assert framing.in_picture((0, 0, 0.5, 0.5)) == (0.5, 0.25, 0.75, 0.5)


@pytest.mark.parametrize(
    ("box", "rows", "columns"),
    [
        ((0.75, 0.5, 0.875, 0.625), slice(42, 63), slice(56, 84)),
        ((0, 0, 0.75, 0.5), slice(0, 42), slice(0, 56)),
        ((0, 0, 0.25, 1), slice(0), slice(0)),
    ],
    ids=["inside", "overlapping", "outside"],
)
def test_an_ignored_box_is_in_fractions_of_the_whole_picture(box, rows, columns):
    roi, data = (0.5, 0.25, 1, 0.75), saved(SCENE)
    expected = decode(data, framed(roi=roi)).copy()
    expected[rows, columns] = 128
    np.testing.assert_array_equal(decode(data, framed(roi=roi, ignore=(box,))), expected)


def test_a_kept_copy_is_close_to_its_pixels():
    pixels = decode(saved(SCENE), FRAMING)
    assert np.abs(from_jpeg(to_jpeg(pixels)).astype(int) - pixels).mean() < 2


def claiming(width, height):
    """A PNG whose header gives this size."""
    data = saved(GREY)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(b"", "empty", id="empty"),
        pytest.param(b"a note", "not a JPEG", id="text"),
        pytest.param(saved(SCENE, "GIF"), "not a JPEG", id="gif"),
        pytest.param(saved(Image.new("RGB", (560, 420), (2, 2, 2)), "JPEG"), "black", id="black"),
        pytest.param(saved(SCENE.resize((420, 560))), "420 x 560.*1.33 times", id="upright"),
        pytest.param(claiming(9600, 7200), "64 million pixels", id="69-million"),
        pytest.param(claiming(40_000, 30_000), "64 million pixels", id="1200-million"),
    ],
)
def test_an_unusable_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(PictureError, match=cause):
        decode(data, FRAMING)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("share", [0.5, 0.97])
def test_a_truncated_file_is_refused(form, share):
    data = saved(SCENE, form)
    with pytest.raises(PictureError, match="damaged"):
        decode(data[: int(share * len(data))], FRAMING)


@cache
def small_file(form, mode):
    picture = (deep(4095) if mode == "I;16" else SCENE.convert(mode)).resize((32, 24))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    return saved(picture, form, exif=exif)


@settings(max_examples=600, derandomize=True, database=None, deadline=None)
@given(
    st.sampled_from([*((form, "RGB") for form in FORMATS), ("PNG", "P"), ("PNG", "I;16"), ("TIFF", "I;16")]),
    # Most changes fall in the headers.
    st.lists(st.tuples(st.integers(0, 160) | st.integers(0, 4000), st.integers(0, 255)), max_size=6),
    st.none() | st.integers(0, 4000),
)
def test_a_mutated_file_gives_pixels_or_a_picture_error(kind, changes, length):
    data = bytearray(small_file(*kind))
    for place, byte in changes:
        data[place % len(data)] = byte
    try:
        pixels = decode(bytes(data[:length]), FRAMING)
    except PictureError:
        return
    assert (pixels.shape, pixels.dtype) == ((84, 112, 3), np.uint8)
