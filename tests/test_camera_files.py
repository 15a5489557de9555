"""A real model gives one scene one verdict, however the camera saved it."""

import io

import numpy as np
import pytest
from PIL import Image
from test_images import deep_colour, pgm, saved, turned

from normalworld.api.inspector import Inspector
from normalworld.producers.simulated import PackingLine
from normalworld.recipe import Recipe
from normalworld.settings import Settings


def scene(number, defect=None, mode="RGB"):
    return Image.open(io.BytesIO(PackingLine().picture(number, defect))).convert(mode)


def deep_grey(picture, white, form="PNG"):
    return saved(Image.fromarray(np.rint(np.asarray(picture) / 255 * white).astype(np.uint16)), form)


def in_colour(picture):
    return {
        "plain.png": saved(picture),
        "with space [1].JPG": saved(picture, "JPEG"),
        "progressive 'a' \"b\".jpeg": saved(picture, "JPEG", progressive=True),
        "really a bmp.jpg": saved(picture, "BMP"),
        "部品 ж.TIF": saved(picture, "TIFF", compression="tiff_lzw"),
        "lot 7/deeper/a.webp": saved(picture, "WEBP"),
        "no extension": saved(picture, "PPM"),
        "palette.png": saved(picture.quantize(method=Image.Quantize.MEDIANCUT)),
        "alpha.png": saved(picture.convert("RGBA")),
        "cmyk.jpg": saved(picture.convert("CMYK"), "JPEG"),
        "turned.jpg": turned(picture, "JPEG"),
        "turned.png": turned(picture, "PNG", 8),
        "48 bits.png": deep_colour(65535, "PNG", picture),
        "48 bits.tif": deep_colour(65535, "TIFF", picture),
    }


def in_grey(picture):
    return {
        "plain.png": deep_grey(picture, 4095),
        "12 in 16.tif": deep_grey(picture, 4095, "TIFF"),
        "12 in 16, as colour.png": deep_colour(4095, "PNG", picture.convert("RGB")),
        "16 bits.png": deep_grey(picture, 65535),
        "12 bits.pgm": pgm(4095, picture),
        "8 bits.pgm": pgm(255, picture),
        "8 bits.jpg": saved(picture, "JPEG"),
        "as colour.bmp": saved(picture.convert("RGB"), "BMP"),
    }


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """Decisions by file name, on a line fitted on colour PNG or on one fitted on grey of 12 bits in 16."""
    with Inspector(Settings(store=tmp_path_factory.mktemp("store"))) as inspector:
        for line, save in {"RGB": saved, "L": lambda picture: deep_grey(picture, 4095)}.items():
            good = {f"{number}.png": save(scene(number, mode=line)) for number in range(30)}
            folder = write(tmp_path_factory.mktemp("good"), good)
            assert inspector.fit(line, [folder], Recipe(preset="fast", resolution=168)).live

        def run(line, files):
            clutter = dict.fromkeys(["Thumbs.db", ".DS_Store", "._plain.png"], b"clutter")
            folder = write(tmp_path_factory.mktemp("new"), files | clutter)
            batches = inspector.inspect(line, [folder], dry_run=True)
            found = {each.source.removeprefix(f"{folder}/"): each for batch in batches for each in batch}
            assert found.keys() == files.keys()
            return found

        yield run


@pytest.mark.parametrize(("number", "defect", "verdict"), [(104, None, "accept"), (200, "missing", "reject")])
@pytest.mark.parametrize(("line", "forms"), [("RGB", in_colour), ("L", in_grey)])
def test_every_form_of_a_scene_gets_its_verdict_and_nearly_its_score(
    judge, line, forms, number, defect, verdict
):
    found = judge(line, forms(scene(number, defect, line)))
    assert {name: each.verdict for name, each in found.items()} == dict.fromkeys(found, verdict)
    plain = found["plain.png"]
    margin = abs(plain.score - plain.threshold)
    assert [name for name, each in found.items() if abs(each.score - plain.score) > margin / 2] == []


@pytest.mark.parametrize("line", ["RGB", "L"])
def test_no_dark_frame_is_accepted(judge, line):
    chance, files = np.random.default_rng(0), {}
    for level in 0, 4, 12, 30:
        noise = chance.normal(level, 1 + level / 3, (420, 560)).clip(0, 255).astype(np.uint8)
        noise[7, 7] = 255  # a hot pixel
        files[f"{level}.jpg"] = saved(Image.fromarray(noise), "JPEG")
        files[f"{level}.png"] = deep_grey(Image.fromarray(noise), 4095)
    files["failing lamp.png"] = saved(scene(102, mode=line).point(lambda level: level // 20))
    found = judge(line, files)
    assert "accept" not in {each.verdict for each in found.values()}
    assert "black" in found["failing lamp.png"].reason


def test_files_that_cannot_be_judged_get_an_error_with_the_cause(judge):
    causes = {
        "empty": b"",
        "truncated": saved(scene(102))[:5000],
        "times as wide as high": saved(scene(102).resize((300, 420))),
        "12 bits in 16": deep_colour(4095, "PNG", scene(102)),
    }
    for cause, decision in judge("RGB", causes).items():
        assert (decision.verdict, cause in decision.reason) == ("error", True)
