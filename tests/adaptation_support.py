"""A product that is quick to draw and to encode, for running the jobs through many rounds."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scenarios import Conditions, Line

from normalworld.jobs.pictures import card_of
from normalworld.recipe import Recipe

RATE, ROUND = 0.05, 120


class Plates:
    """A plate with two caps and a green block. On a defective one the block is missing."""

    def training(self):
        return [self.streamed(10**7 + number, False, Conditions()) for number in range(100)]

    def streamed(self, number, defective, conditions, cap=(200, 60, 50)):
        rng = np.random.default_rng(number)
        picture = Image.new("RGB", (336, 336), (90, 94, 100))
        canvas = ImageDraw.Draw(picture)
        canvas.rounded_rectangle((24, 24, 312, 312), 30, (170, 170, 175))
        canvas.ellipse(
            (210, 66, 258, 114), tuple(round(170 * (1 - conditions.stain)) + each for each in (0, 0, 5))
        )
        (x, y), (left, top), (u, v) = rng.uniform(-20, 20, (3, 2))
        canvas.ellipse((60 + x, 60 + y, 160 + x, 160 + y), cap, (40, 20, 20), 6)
        canvas.ellipse((60 + u, 210 + v, 110 + u, 260 + v), (50, 70, 190))
        if not defective:
            canvas.rectangle((150 + left, 190 + top, 270 + left, 270 + top), (60, 160, 80), (20, 50, 20), 6)
        levels = np.asarray(picture.reduce(3)) * conditions.light * rng.normal(1, 0.02)
        levels += rng.normal(0, 2, (112, 112, 1))
        encoded = io.BytesIO()
        Image.fromarray(levels.clip(0, 255).astype(np.uint8)).save(encoded, "JPEG", quality=92)
        return encoded.getvalue()

    def probes(self, number, conditions):
        return [], [self.streamed(10**6 + 5 * number + each, True, conditions) for each in range(5)]


PLATES = Plates()


def line_in(folder):
    """One picture at a time and in float32, so that every machine sees the same samples and scores."""
    return Line(folder, PLATES, ROUND, batch_size=1, precision="float32", device="cpu")


@pytest.fixture(scope="session")
def plates_store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plates")
    line = line_in(folder)
    with line.inspector:
        line.commission(Recipe(preset="fast", resolution=112, false_reject_rate=RATE))
    return folder / "store"


@pytest.fixture
def line(plates_store, tmp_path):
    """A freshly commissioned line."""
    shutil.copytree(plates_store, tmp_path / "store")
    running = line_in(tmp_path)
    with running.inspector:
        yield running


def live_card(line):
    store = line.inspector.store
    return card_of(store, line.name, store.models.live(line.name))
