"""A simulated packing line: trays with compartments and loose parts, with seeded defects and drift."""

import io
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal, get_args

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from normalworld import messages
from normalworld.errors import SettingsError
from normalworld.producers import parts
from normalworld.producers.parts import Kind, Part, shade

Defect = Literal["missing", "extra", "swapped", "misplaced", "scratched"]
DEFECTS: tuple[Defect, ...] = get_args(Defect)
Area = tuple[int, int, int, int]

WIDTH, HEIGHT = 560, 420
_ZOOM = 2  # painted this much larger, then reduced, for smooth edges
_BELT, _TRAY, _FLOOR = (38, 40, 44), (150, 152, 158), (72, 76, 86)
_STEEL = (190, 194, 200)
_COMPARTMENTS: tuple[Area, ...] = ((30, 30, 160, 142), (30, 154, 160, 266), (30, 278, 160, 390))
_STAIN = (128, 36, 154, 62)
_PACKED = (parts.RED_CAP, parts.GREEN_BLOCK, parts.YELLOW_WEDGE)
_LOOSE = (*[parts.WASHER] * 3, *[parts.NUT] * 3, *[parts.LONG_SCREW] * 2, *[parts.SHORT_SCREW] * 2)


@dataclass(frozen=True)
class Drift:
    """How the camera and the trays differ from the day of commissioning."""

    light: float = 1.0  # a factor on the brightness
    focus: float = 0.0  # the radius of blur, in pixels
    position: float = 0.0  # how far the tray sits to the right, in pixels
    stain: float = 0.0  # how dark a spot on every tray is, from 0 to 1, as from a leak


@dataclass(frozen=True)
class PackingLine:
    """Each tray holds ten loose parts in a bin and, unless `compartments` is off, three packed ones."""

    seed: int = 0
    compartments: bool = True
    # All loose parts are steel, so that only shape and length tell them apart.
    one_colour: bool = False

    def images(self, line: str, defects: float = 0.25, first: int = 0) -> Iterator[messages.Image]:
        """Trays without end, under everyday drift. The tag `truth` is `good` or the defect."""
        for number in itertools.count(first):
            rng = np.random.default_rng([self.seed, number, 1])
            defect = DEFECTS[rng.integers(len(DEFECTS))] if rng.random() < defects else None
            data = self.picture(number, defect, self.everyday_drift(number))
            yield messages.Image(
                line, f"tray-{number:04}", data, datetime.now(UTC), tags={"truth": defect or "good"}
            )

    def everyday_drift(self, number: int) -> Drift:
        """Slow swings of light, focus and position, each with its own period."""
        light, focus, position = (math.sin(number / period + self.seed % 100) for period in (7, 5, 11))
        return Drift(1 + 0.06 * light, 0.15 * (1 + focus), 2 * position)

    def picture(self, number: int, defect: Defect | None = None, drift: Drift | None = None) -> bytes:
        """Tray `number` as a JPEG. The same arguments always give the same picture."""
        rng = np.random.default_rng([self.seed, number])
        drift = drift or Drift()
        bin_ = (172 if self.compartments else 30, 30, 530, 390)
        packed, loose = self._pack(rng, defect)
        placed = packed + _scatter(rng, loose, bin_)

        picture = Image.new("RGB", (WIDTH * _ZOOM, HEIGHT * _ZOOM), _BELT)
        canvas = ImageDraw.Draw(picture)
        canvas.rounded_rectangle([edge * _ZOOM for edge in (18, 18, 542, 402)], 16 * _ZOOM, _TRAY)
        for area in (bin_, *(_COMPARTMENTS if self.compartments else ())):
            canvas.rounded_rectangle([edge * _ZOOM for edge in area], 8 * _ZOOM, _FLOOR)
        canvas.ellipse([edge * _ZOOM for edge in _STAIN], shade(_FLOOR, 1 - drift.stain))
        for part in placed:
            colour = _STEEL if self.one_colour and part.kind in _LOOSE else part.kind.colour
            part.paint(canvas, _ZOOM, shade(colour, rng.uniform(0.95, 1.05)), _FLOOR)
        if defect == "scratched":
            _scratch(rng, canvas, (packed or placed)[rng.integers(len(packed or placed))])
        return _photograph(rng, picture, drift)

    def _pack(self, rng: np.random.Generator, defect: Defect | None) -> tuple[list[Part], list[Kind]]:
        packed = [
            Part(
                kind,
                (left + right) / 2 + rng.normal(0, 2),
                (top + bottom) / 2 + rng.normal(0, 2),
                rng.normal(0, 0.06),
            )
            for kind, (left, top, right, bottom) in zip(_PACKED, _COMPARTMENTS, strict=True)
            if self.compartments
        ]
        loose = list(_LOOSE)
        in_compartment = bool(packed) and rng.random() < 0.5
        which = int(rng.integers(len(packed if in_compartment else loose)))
        if defect == "missing":
            del (packed if in_compartment else loose)[which]
        elif defect == "extra":
            loose.append(loose[rng.integers(len(loose))])
        elif defect == "swapped" and in_compartment:
            packed[which] = replace(packed[which], kind=_PACKED[which - 1])
        elif defect == "swapped":
            others = [kind for kind in loose if kind is not loose[which]]
            loose[which] = others[rng.integers(len(others))]
        elif defect == "misplaced":
            if not packed:
                raise SettingsError("without compartments, no part has a place to be missing from")
            loose.append(packed.pop(rng.integers(len(packed))).kind)
        return packed, loose


def _scatter(rng: np.random.Generator, kinds: list[Kind], area: Area) -> list[Part]:
    """Drop parts anywhere in an area, at any angle, without overlap. The largest go first, to find room."""
    left, top, right, bottom = area
    placed: list[Part] = []
    for kind in sorted(kinds, key=lambda kind: -kind.radius):
        reach = kind.radius
        while True:
            x, y = rng.uniform(left + reach, right - reach), rng.uniform(top + reach, bottom - reach)
            if all(math.hypot(x - other.x, y - other.y) > reach + other.kind.radius for other in placed):
                break
        placed.append(Part(kind, x, y, rng.uniform(0, 2 * math.pi)))
    return placed


def _scratch(rng: np.random.Generator, canvas: ImageDraw.ImageDraw, part: Part) -> None:
    angle = rng.uniform(0, math.pi)
    along = (
        np.linspace(-0.7, 0.7, 5)[:, None] * part.kind.radius * np.array([math.cos(angle), math.sin(angle)])
    )
    points = along + rng.normal(0, 1.5, along.shape) + rng.normal((part.x, part.y), 5)
    canvas.line(list((points * _ZOOM).ravel()), fill=(45, 42, 40), width=2 * _ZOOM)


def _photograph(rng: np.random.Generator, scene: Image.Image, drift: Drift) -> bytes:
    right, down = rng.normal(0, 1.5, 2) + np.array([drift.position, 0])
    scene = scene.rotate(0, translate=(round(right * _ZOOM), round(down * _ZOOM)), fillcolor=_BELT)
    scene = scene.reduce(_ZOOM).filter(ImageFilter.GaussianBlur(0.4 + drift.focus))
    across = np.linspace(-1, 1, WIDTH, dtype=np.float32)[:, None]
    light = drift.light * rng.normal(1, 0.02) * (1 + rng.normal(0, 0.015) * across)
    grain = 2.5 * rng.standard_normal((HEIGHT, WIDTH, 1), dtype=np.float32)
    levels = (np.asarray(scene) * light + grain).clip(0, 255).astype(np.uint8)
    encoded = io.BytesIO()
    Image.fromarray(levels).save(encoded, "JPEG", quality=90)
    return encoded.getvalue()
