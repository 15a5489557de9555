"""An explanation as a picture."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from normalworld.api.explanation import Explanation
from normalworld.errors import SettingsError
from normalworld.settings import Box

_PANEL_INCHES = 4.5
# A hyperedge with less of the anomaly than this is not outlined, unless it leads.
_LEAST_SHARE = 0.2


def _extent(box: Box) -> tuple[float, float, float, float]:
    left, top, right, bottom = box
    return left, right, bottom, top


def figure(explanation: Explanation) -> Figure:
    """The picture, the same under its heat map and responsible hyperedges, and the nearest good example."""
    left, top, right, bottom = explanation.picture_box
    height, width, _ = explanation.picture.shape
    tall = min(max(height / width, 0.3), 1.6)
    drawn = Figure((3 * _PANEL_INCHES, _PANEL_INCHES * tall + 1.3), layout="constrained")
    plain, heated, good = panels = drawn.subplots(1, 3)
    for panel in (plain, heated):
        panel.imshow(explanation.picture, extent=_extent(explanation.picture_box))
    good.imshow(explanation.nearest, extent=_extent(explanation.roi))

    floor = np.median(explanation.heat)
    heat = ((explanation.heat - floor) / (explanation.heat.max() - floor + 1e-12)).clip(0, 1)
    # Every picture has a hottest spot. That of a good part is drawn faintly.
    strength = 0.7 if explanation.score > explanation.threshold else 0.25
    overlay = np.stack(
        [np.ones_like(heat), 0.9 * (1 - heat), np.zeros_like(heat), strength * heat**1.5], axis=2
    )
    heated.imshow(overlay, extent=_extent(explanation.roi), interpolation="bilinear")
    for rank, region in enumerate(explanation.regions):
        if not rank or region.share >= _LEAST_SHARE:
            x, y, x_end, y_end = region.box
            style: dict[str, Any] = {"linewidth": 1 if rank else 2.5, "linestyle": "--" if rank else "-"}
            label = f"{region.name}: {region.share:.0%}"
            heated.add_patch(
                Rectangle((x, y), x_end - x, y_end - y, fill=False, color="cyan", label=label, **style)
            )
    drawn.legend(loc="outside lower center", ncols=len(explanation.regions), frameon=False)

    titles = (
        explanation.name,
        "heat and responsible hyperedges",
        f"nearest good: {explanation.nearest_name}",
    )
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title if len(title) <= 48 else f"…{title[-47:]}", fontsize=10, parse_math=False)
        aspect = height / width * (right - left) / (bottom - top)
        panel.set(xlim=(left, right), ylim=(bottom, top), aspect=aspect)
        panel.set_axis_off()
    drawn.suptitle(explanation.summary.replace(": ", "\n", 1), parse_math=False)
    return drawn


def draw(explanation: Explanation, path: Path) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "Glyph .* missing from font"
            )  # names in scripts that the font lacks
            figure(explanation).savefig(path, dpi=110)
    except (OSError, ValueError) as error:
        raise SettingsError(f"cannot draw to {path}: {error}") from None
