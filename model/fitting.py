"""From the features of good pictures to a calibrated model."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from normalworld.images import Framing
from normalworld.model import calibration
from normalworld.model.alterations import GRADES, artificial_defects, jittered
from normalworld.model.crossfit import FOLDS, cross_fit, energies_of, padded, select
from normalworld.model.engine import Engine
from normalworld.model.features import Features, evenly
from normalworld.model.fusion import Fusion
from normalworld.model.model import Card, Model, Outlier
from normalworld.model.near_copies import near_copies
from normalworld.model.presets import PRESETS
from normalworld.progress import Progress, silent
from normalworld.recipe import Recipe

_PROBES = 8
# A picture this far above the median of the others is named, and one this far is taken for a defect.
_DOUBTFUL, _DEFECTIVE = 4.5, 7.0
# If more than this share (or two pictures) are that far out, that is how the product varies.
_MOST_OUTLIERS = 0.08
_LEAST_TO_COMPARE = 10


class Examples(NamedTuple):
    """Good pictures, encoded."""

    names: Sequence[str]
    framing: Framing
    features: Features


class Fitted(NamedTuple):
    model: Model
    # The energies of each example under statistics that had not seen it.
    held_out: dict[str, Tensor]


def fit(engine: Engine, recipe: Recipe, examples: Examples, progress: Progress = silent) -> Fitted:
    preset = PRESETS[recipe.preset]
    backbone = engine.backbone(preset)
    extractor = engine.extractor(backbone, examples.framing)
    good, count = examples.features, len(examples.features)
    advance = progress("Fitting and calibrating", FOLDS + 2)

    groups = near_copies(good)
    distinct = len(groups.unique())
    kinds = [kind for kind in preset.terms if kind.applies(good, groups)]
    challenge = artificial_defects(good.pixels)
    defects = engine.encode(extractor, challenge.pixels)
    good, groups, origins = padded(good, groups, partial(engine.encode, extractor))
    advance(1)

    scored_groups = torch.cat([groups, groups[challenge.sources]])
    energies = cross_fit(kinds, good, groups, Features.join([good, defects]), scored_groups, advance)
    held_out = select(energies, slice(len(good)))
    compared = distinct >= _LEAST_TO_COMPARE and not preset.as_published
    oddness = _oddness(preset.fusion, select(held_out, slice(count))) if compared else torch.zeros(count)
    left_out = oddness > _DEFECTIVE
    left_out &= left_out.sum() <= _most_outliers(count)
    kept = ~left_out[origins]

    fusion = preset.fusion.fit(select(held_out, kept), distinct)
    scores, defect_scores = fusion(energies).split([len(good), len(defects)])
    calibrating = kept & ((torch.arange(len(good)) < count) | (distinct == 1))
    # One score for each group, since near copies say no more about the tail than one of them does.
    by_group = dict(zip(groups[calibrating].tolist(), scores[calibrating].tolist(), strict=True))
    rate = recipe.false_reject_rate or preset.false_reject_rate
    calibrate = calibration.percentile if preset.as_published else calibration.tail_estimate
    threshold, rate_at_most = calibrate(torch.tensor(list(by_group.values())).double().numpy(), rate)

    rest = good[kept]
    terms = tuple(kind.fit(rest, groups[kept]) for kind in kinds)
    probes = jittered(rest.pixels[evenly(len(rest), _PROBES)])
    caught = [
        grade for grade, score in zip(challenge.grades, defect_scores, strict=True) if score > threshold
    ]
    card = Card(
        preset=recipe.preset,
        backbone=backbone,
        framing=examples.framing,
        fusion=fusion,
        threshold=threshold,
        false_reject_rate=rate,
        false_reject_rate_at_most=rate_at_most if distinct > 1 else 1.0,
        pictures=count,
        distinct_pictures=distinct,
        outliers=tuple(
            Outlier(picture=examples.names[index], score=float(scores[index]), left_out=bool(left_out[index]))
            for index in scores[:count].argsort(descending=True).tolist()
            if oddness[index] > _DOUBTFUL or (compared and scores[index] > threshold)
        ),
        artificial_defects={grade: (caught.count(grade), challenge.grades.count(grade)) for grade in GRADES},
        fitted_on=engine.name,
        probe_scores=tuple(fusion(energies_of(terms, engine.encode(extractor, probes))).tolist()),
    )
    advance(FOLDS + 2)
    return Fitted(Model(card, terms, probes), select(held_out, slice(count)))


def _most_outliers(count: int) -> int:
    return max(2, round(_MOST_OUTLIERS * count))


def _oddness(fusion: type[Fusion], energies: dict[str, Tensor]) -> Tensor:
    """Each score above the median, on a scale that the oddest pictures have not stretched."""
    count = len(next(iter(energies.values())))
    plain = fusion.fit(energies, count)(energies).argsort()[: -_most_outliers(count)]
    scores = fusion.fit(select(energies, plain), len(plain))(energies)
    return scores - scores.median()
