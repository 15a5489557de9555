import io
import struct
import subprocess
import sys
import zlib
from functools import cache

import av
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


def deep_colour(white, form, scene=SCENE):
    levels = np.rint(np.asarray(scene) / 255 * white).astype(np.uint16)
    if form == "PPM":
        return b"P6 %d %d 65535\n" % scene.size + levels.astype(">u2").tobytes()
    codec = av.CodecContext.create(form.lower(), "w")
    codec.width, codec.height = scene.size
    codec.pix_fmt = "rgb48be" if form == "PNG" else "rgb48le"
    return b"".join(map(bytes, codec.encode(av.VideoFrame.from_ndarray(levels, "rgb48le")) + codec.encode()))


def pgm(white, scene=GREY):
    levels = np.rint(np.asarray(scene) / 255 * white).astype(">u2" if white > 255 else "u1")
    return b"P5\n# camera\n%d %d\n%d\n" % (*scene.size, white) + levels.tobytes()


def turned(scene, form, orientation=6):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return saved(Image.fromarray(STORED[orientation](np.asarray(scene))), form, exif=exif)


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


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


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
@pytest.mark.parametrize("size", [(113, 85), (601, 451), (1283, 963)])
def test_a_bitmap_gives_the_pixels_of_a_png_whichever_way_up_it_is_stored(mode, size):
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8))
    picture = picture.convert(mode)
    top_down = bytearray(saved(picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM), "BMP"))
    struct.pack_into("<i", top_down, 22, -picture.height)
    for data in saved(picture, "BMP"), bytes(top_down):
        assert difference(data, picture) == 0
        with pytest.raises(PictureError, match="damaged"):
            decode(data[:-8], FRAMING)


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


@pytest.mark.parametrize("form", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize("white", [2**12 - 1, 2**16 - 1])
def test_deep_colour_keeps_all_its_bits(form, white):
    data = deep_colour(white, form)
    assert survey(data).white == ("integer", white)
    assert difference(data, framing=framed(white={"integer": white})) == 0
    with pytest.raises(PictureError, match="damaged"):
        decode(data[: len(data) // 2], FRAMING)


@pytest.mark.parametrize("fitted", [{}, {"integer": 1023}, {"integer": 65535}])
def test_a_file_that_states_its_white_is_right_on_any_line(fitted):
    assert difference(pgm(4095), GREY, framed(white=fitted)) == 0
    assert difference(pgm(200), GREY, framed(white=fitted)) < 0.5


def test_a_depth_that_the_line_does_not_know_is_neither_clipped_nor_stretched():
    assert difference(saved(deep(65535)), GREY, framed(white={"integer": 4095})) == 0
    with pytest.raises(PictureError, match="12 bits in 16, fit the line on such files"):
        decode(saved(deep(4095)), FRAMING)


def test_deep_colour_in_a_tiff_comes_out_upright():
    data = deep_colour(65535, "TIFF", SCENE.transpose(Image.Transpose.ROTATE_90))
    # The first tag, which says that this is no thumbnail, makes way for the orientation, after the sixth.
    start = struct.unpack_from("<I", data, 4)[0] + 2
    tags = data[start + 12 : start + 7 * 12] + struct.pack("<HHII", 274, 3, 1, 6)
    assert difference(data[:start] + tags + data[start + len(tags) :]) == 0


def test_grey_saved_as_colour_gives_the_same_pixels():
    assert difference(saved(GREY.convert("RGB")), GREY) == 0


def test_orientation_is_found_after_the_pixels_and_in_xmp_and_broken_exif_is_harmless():
    exif, flipped = Image.Exif(), SCENE.rotate(180)
    exif[ExifTags.Base.Orientation] = 3
    plain = saved(flipped)
    assert difference(plain[:-12] + chunk(b"eXIf", exif.tobytes()[6:]) + plain[-12:]) == 0
    assert difference(saved(flipped, "JPEG", xmp=b'<x tiff:Orientation="3"/>')) <= tolerance("JPEG")
    assert difference(saved(SCENE, "JPEG", exif=b"Exif\0\0II*\0\xff\xff")) <= tolerance("JPEG")


@pytest.mark.parametrize("form", ["TIFF", "MPO"])
def test_a_thumbnail_after_the_picture_is_passed_over(form):
    data = saved(SCENE, form, save_all=True, append_images=[SCENE.resize((80, 60))])
    assert difference(data) <= (0 if form == "TIFF" else 2.5)


@pytest.mark.parametrize("form", ["TIFF", "PNG", "WEBP"])
def test_a_file_of_several_pictures_is_not_judged_by_its_first(form):
    with pytest.raises(PictureError, match="a file of its own"):
        decode(saved(SCENE, form, save_all=True, append_images=[SCENE.rotate(180)]), FRAMING)


@pytest.mark.parametrize("ending", [b"\xff\xd9", bytes(100_000)], ids=["closed", "filled"])
def test_half_a_jpeg_is_refused_whatever_follows(ending):
    data = saved(SCENE, "JPEG")
    with pytest.raises(PictureError, match="damaged"):
        decode(data[: len(data) // 2] + ending, FRAMING)


def test_a_png_with_one_wrong_bit_is_refused():
    data = bytearray(saved(SCENE))
    data[len(data) // 2] ^= 1
    with pytest.raises(PictureError, match="damaged"):
        decode(bytes(data), FRAMING)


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
    data = turned(SCENE, form, orientation)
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
    return data[:8] + chunk(b"IHDR", struct.pack(">II", width, height) + data[24:29]) + data[33:]


def tiff(*entries, padding=0):
    """Each entry is a tag, a type, a count and a value."""
    tags = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + tags + bytes(4 + padding)


def bombs():
    small = (256, 4, 1, 400), (257, 4, 1, 300), (258, 3, 1, 8), (262, 3, 1, 1)
    greedy = [(tag, 7, 500_000, 8) for tag in range(1000, 21_000)]
    png, jpeg, webp = saved(SCENE), saved(SCENE, "JPEG"), saved(SCENE, "WEBP", lossless=True)
    deflate = zlib.compressobj(1)
    text = b"".join(deflate.compress(bytes(2**20)) for _ in range(650)) + deflate.flush()
    exif = tiff(*greedy, padding=500_000)
    segments = (exif[at : at + 60_000] for at in range(0, len(exif), 60_000))
    segments = b"".join(b"\xff\xe1" + struct.pack(">H", len(s) + 8) + b"Exif\0\0" + s for s in segments)
    scans = saved(SCENE, "JPEG", progressive=True)
    return {
        "png: million pixels": claiming(9600, 7200),
        "png: wide as high": claiming(60_000_000, 1),
        "png: chunks": png[:33] + chunk(b"abCd", b"") * 500_000 + png[33:],
        "png text: decoded": png[:-12] + chunk(b"zTXt", b"a\0\0" + text) + png[-12:],
        "png tags: decoded": png[:33] + chunk(b"eXIf", exif) + png[33:],
        "jpeg tags: decoded": jpeg[:2] + segments + jpeg[2:],
        "jpeg: headers": jpeg[:2] + b"\xff\xfe\0\2" * 10**6 + jpeg[2:],
        "jpeg: chunks": scans[:-2] + scans[scans.rindex(b"\xff\xda") : -2][:20] * 5000 + scans[-2:],
        "webp: million pixels": webp[:21] + struct.pack("<I", 2**28 - 1) + webp[25:],
        "tiff: million pixels": tiff((256, 4, 1, 40_000), (257, 4, 1, 30_000), *small[2:], (273, 4, 1, 8)),
        "tile: million pixels": tiff(*small, (322, 4, 1, 2**15), (323, 4, 1, 2**15), (324, 4, 1, 8)),
        "tiff: strips": tiff(*small, (273, 3, 5_000_000, 8), (278, 4, 1, 1), padding=10**7),
        "tiff tags: decoded": tiff(*small, (273, 4, 1, 8), *greedy, padding=500_000),
    }


UNDER_A_CAP = """
import av, pathlib, resource, sys, torch
from normalworld.errors import PictureError
from normalworld.images import Framing, decode
torch.set_num_threads(1)
size = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 600 * 2**20,) * 2)
for path in sys.argv[1:]:
    try:
        decode(pathlib.Path(path).read_bytes(), Framing(width=112, height=84, aspects=(4 / 3, 4 / 3)))
        print("decoded")
    except PictureError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_under_a_cap_on_memory_large_pictures_are_decoded_and_bombs_do_no_harm(tmp_path):
    large = SCENE.resize((8200, 6150), Image.Resampling.NEAREST)
    files = bombs() | {
        "50 Mpx jpeg: decoded": saved(large, "JPEG"),
        "50 Mpx png: decoded": saved(large, compress_level=1),
        "50 MB bmp: decoded": saved(large.convert("L"), "BMP"),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    answers = subprocess.check_output([sys.executable, "-c", UNDER_A_CAP, *files], cwd=tmp_path, text=True)
    for name, answer in zip(files, answers.splitlines(), strict=True):
        assert name.partition(": ")[2] in answer, name


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(b"", "empty", id="empty"),
        pytest.param(b"a note", "not a JPEG", id="text"),
        pytest.param(saved(SCENE, "GIF"), "not a JPEG", id="gif"),
        pytest.param(saved(Image.new("RGB", (560, 420), (2, 2, 2)), "JPEG"), "black", id="black"),
        pytest.param(saved(SCENE.resize((420, 560))), "420 x 560.*1.33 times", id="upright"),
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
