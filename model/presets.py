"""The three presets. None has a setting that depends on the product."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from normalworld.images import Framing, Survey
from normalworld.model.exemplars import Exemplars
from normalworld.model.fusion import Fusion, Quotient, SoftMaximum
from normalworld.model.kernels import PATCH
from normalworld.model.loose_parts import LooseParts
from normalworld.model.paper import PaperEnergies
from normalworld.model.term import Term
from normalworld.recipe import PresetName, Recipe
from normalworld.settings import WHOLE

# The hypergraph's 4 x 4 cells each need a patch.
_LEAST_PATCHES = 4


@dataclass(frozen=True)
class Preset:
    encoder: str
    # Patch tokens are the mean of the outputs of these layers, counted from 1.
    layers: tuple[int, ...]
    resolution: int
    terms: tuple[type[Term], ...] = (PaperEnergies, Exemplars, LooseParts)
    fusion: type[Fusion] = SoftMaximum
    false_reject_rate: float = 0.01
    # Squash each picture to a square, take the threshold as a plain percentile, and leave no outlier out.
    as_published: bool = False


PRESETS: dict[PresetName, Preset] = {
    "default": Preset("facebook/dinov2-small", (4, 6, 8), 336),
    "fast": Preset("facebook/dinov2-small", (4, 5, 6), 224),
    "paper": Preset("facebook/dinov2-base", (12,), 224, (PaperEnergies,), Quotient, 0.05, as_published=True),
}


def choose_framing(recipe: Recipe, surveys: Sequence[Survey]) -> Framing:
    """Whole patches, in the shape of the region of interest of the typical picture."""
    preset = PRESETS[recipe.preset]
    aspects = sorted(survey.aspect for survey in surveys)
    left, top, right, bottom = roi = recipe.roi or WHOLE
    aspect = 1.0 if preset.as_published else aspects[len(aspects) // 2] * (right - left) / (bottom - top)
    patches = ((recipe.resolution or preset.resolution) / PATCH) ** 2
    short = max(round(math.sqrt(patches * min(aspect, 1 / aspect))), _LEAST_PATCHES)
    long = max(min(round(short * max(aspect, 1 / aspect)), round(1.1 * patches / short)), _LEAST_PATCHES)
    columns, rows = (long, short) if aspect >= 1 else (short, long)
    return Framing(
        width=columns * PATCH,
        height=rows * PATCH,
        aspects=(aspects[0], aspects[-1]),
        roi=roi,
        ignore=recipe.ignore,
        # In rising order, so that each kind keeps its highest level.
        white=dict(sorted(survey.white for survey in surveys if survey.white)),
    )
