"""The parts of the simulated line: their outlines, and how one is painted."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import ImageDraw

Colour = tuple[int, int, int]
Outline = NDArray[np.float64]  # (points, 2), about the part's centre, in pixels of the finished picture


def _polygon(sides: int, radius: float) -> Outline:
    angles = np.arange(sides) * (2 * math.pi / sides)
    return np.column_stack([radius * np.cos(angles), radius * np.sin(angles)])


def _bar(length: float, width: float) -> Outline:
    return np.array([(x * length / 2, y * width / 2) for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1))])


def _screw(length: float) -> Outline:
    head, tip = -length / 2, length / 2
    half = [(head, 11.0), (head + 9, 11.0), (head + 9, 5.0), (tip - 5, 5.0), (tip, 2.0)]
    return np.array(half + [(x, -y) for x, y in reversed(half)])


@dataclass(frozen=True, eq=False)
class Kind:
    outline: Outline
    colour: Colour
    # A hole through a loose part, or the print on a packed one.
    inner: Outline | None = None
    inner_colour: Colour | None = None

    @property
    def radius(self) -> float:
        return float(np.linalg.norm(self.outline, axis=1).max())


WASHER = Kind(_polygon(28, 19), (205, 170, 80), _polygon(20, 9))
NUT = Kind(_polygon(6, 19), (110, 160, 215), _polygon(16, 7))
LONG_SCREW = Kind(_screw(72), (200, 205, 210))
SHORT_SCREW = Kind(_screw(52), (200, 205, 210))

RED_CAP = Kind(_polygon(36, 40), (195, 60, 50), _polygon(28, 18), (240, 225, 205))
GREEN_BLOCK = Kind(_bar(78, 58), (70, 150, 85), _bar(46, 14), (235, 235, 215))
YELLOW_WEDGE = Kind(_polygon(3, 46), (230, 195, 70), _polygon(16, 8), (70, 60, 50))


@dataclass(frozen=True)
class Part:
    kind: Kind
    x: float
    y: float
    angle: float

    def paint(self, canvas: ImageDraw.ImageDraw, zoom: int, colour: Colour, floor: Colour) -> None:
        cos, sin = math.cos(self.angle), math.sin(self.angle)

        def placed(outline: Outline, shift: float = 0.0) -> list[float]:
            points = outline @ np.array([[cos, sin], [-sin, cos]]) + (self.x + shift, self.y + shift)
            return list((points * zoom).ravel())

        canvas.polygon(placed(self.kind.outline, shift=2.0), fill=shade(floor, 0.7))
        canvas.polygon(placed(self.kind.outline), fill=colour, outline=shade(colour, 0.75))
        if self.kind.inner is not None:
            canvas.polygon(placed(self.kind.inner), fill=self.kind.inner_colour or shade(floor, 0.85))


def shade(colour: Colour, factor: float) -> Colour:
    red, green, blue = (min(255, round(level * factor)) for level in colour)
    return red, green, blue
