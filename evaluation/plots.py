"""The report's figures, as SVG. Names come from folders, so no text is ever read as mathematics."""

import io
import itertools
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

# Text stays text, so that the browser supplies the letters that matplotlib's font lacks.
_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "normalworld",
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_WIDTH = 8
_NAME_LETTERS = 28


@contextmanager
def _drawing(svg: io.BytesIO, height: float) -> Iterator[Axes]:
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(_WIDTH, height), layout="constrained")
        yield figure.subplots()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


def _short(name: str) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in name)
    return textwrap.fill(printable, _NAME_LETTERS, max_lines=2, placeholder="…")


def bars(values: Mapping[str, float], measure: str, errors: Sequence[float] | None = None) -> bytes:
    """One bar for each name, from the top down."""
    svg = io.BytesIO()
    with _drawing(svg, 0.8 + 0.4 * len(values)) as axes:
        drawn = axes.barh(range(len(values)), list(values.values()), 0.65, xerr=errors, capsize=3)
        axes.bar_label(drawn, fmt="{:.4g}", padding=4)
        axes.set_yticks(range(len(values)), [_short(name) for name in values])
        axes.invert_yaxis()
        axes.use_sticky_edges = min(values.values()) >= 0
        axes.margins(x=0.15)
        axes.set_xlabel(measure)
    return svg.getvalue()


def auroc_bars(steps: Sequence[str], step: str, series: Sequence[tuple[str, Sequence[float]]]) -> bytes:
    """At each step, one bar of each named series."""
    svg, width = io.BytesIO(), 0.8 / len(series)
    with _drawing(svg, max(3.4, 0.4 * len(series))) as axes:
        places = np.arange(len(steps))
        for index, (name, values) in enumerate(series):
            axes.bar(places - 0.4 + (index + 0.5) * width, values, width, label=_short(name), zorder=2)
        axes.set_xticks(places, steps)
        axes.set(xlabel=step, ylabel="AUROC", ylim=(0, 1))
        axes.grid(axis="y", color="0.88")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return svg.getvalue()


def scatter(groups: Mapping[str, NDArray[np.float32]]) -> bytes:
    """Points (point, 2) by the name of their group, on axes that have no unit."""
    svg = io.BytesIO()
    with _drawing(svg, max(4.5, 0.4 * len(groups))) as axes:
        # Seven markers and ten colours tell seventy groups apart.
        for (name, points), marker in zip(groups.items(), itertools.cycle("o^sDvPX")):
            axes.scatter(points[:, 0], points[:, 1], 26, marker=marker, alpha=0.8, label=_short(name))
        axes.set(xticks=[], yticks=[])
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return svg.getvalue()
