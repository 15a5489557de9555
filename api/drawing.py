"""An explanation as a picture."""

import warnings
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from normalworld.api.explanation import Explanation
from normalworld.errors import SettingsError
from normalworld.settings import Box

_PANEL_INCHES = 4.5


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

    heated.imshow(explanation.overlay(), extent=_extent(explanation.roi), interpolation="bilinear")
    for rank, region in enumerate(explanation.regions):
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
