"""From the features of good pictures to a calibrated model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from normalworld.images import Framing
from normalworld.model import calibration
from normalworld.model.alterations import GRADES, artificial_defects, faded, jittered
from normalworld.model.crossfit import Crossed, energies, energies_of, padded, select
from normalworld.model.engine import Engine
from normalworld.model.features import Encoded, Features, Selection, evenly, most_varied, pairwise
from normalworld.model.fusion import Fusion
from normalworld.model.measures import measure, usual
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
# The examples that are stored: so many evenly spaced, and so many picked to cover rare variants.
_EVEN_ANCHORS, _VARIED_ANCHORS = 160, 32
# The plainest artificial defects get a faded copy, aimed this far above the threshold.
_FADED, _FADED_MARGIN = 16, 1.0
# How far a defect's score falls with the logarithm of its strength: at least, and at most.
_LEAST_SLOPE, _MOST_SLOPE = 5.0, 30.0


class Examples(NamedTuple):
    """Pictures, encoded."""

    names: Sequence[str]
    framing: Framing
    features: Encoded

    def only(self, pictures: Tensor) -> Self:
        """By number or by mask."""
        numbers = torch.arange(len(self.names))[pictures]
        return self._replace(
            names=[self.names[each] for each in numbers], features=self.features.some(numbers)
        )

    def plus(self, *others: Self) -> Self:
        parts = (self, *others)
        names = [name for part in parts for name in part.names]
        return self._replace(names=names, features=Selection.of(*(part.features for part in parts)))


class Fitted(NamedTuple):
    model: Model
    # The energies of each example under statistics that had not seen it.
    held_out: dict[str, Tensor]
    # What every refit starts from and is tested with.
    anchors: Examples
    challenge: Examples
    probes: Examples


def fit(engine: Engine, recipe: Recipe, examples: Examples, progress: Progress = silent) -> Fitted:
    preset = PRESETS[recipe.preset]
    backbone = engine.backbone(preset)
    encode = partial(engine.encode, engine.extractor(backbone, examples.framing))
    count, advance = len(examples.names), progress("Fitting and calibrating", 4)

    groups = near_copies(examples.features)
    distinct = len(groups.unique())
    kinds = [kind for kind in preset.terms if kind.applies(examples.features, groups)]
    good, groups, origins = padded(examples.features, groups, encode)
    crossed = Crossed.fit(kinds, good, groups)
    advance(1)
    evidence = crossed(good, groups)
    advance(1)

    compared = distinct >= _LEAST_TO_COMPARE and not preset.as_published
    oddness = torch.zeros(count)
    if compared:
        oddness = _oddness(preset.fusion, select(energies(evidence), slice(count)))
    left_out = oddness > _DEFECTIVE
    left_out &= left_out.sum() <= _most_outliers(count)
    kept = ~left_out[origins]
    if left_out.any():
        crossed = Crossed.fit(kinds, good.some(kept), groups[kept])
    advance(1)

    fusion = preset.fusion.fit(select(energies(evidence), kept), distinct)
    measures = measure(fusion, evidence, good)
    scores, calibrating = measures["score"], kept & ((torch.arange(len(good)) < count) | (distinct == 1))
    by_group = one_each(scores[calibrating], groups[calibrating])
    rate = recipe.false_reject_rate or preset.false_reject_rate
    calibrate = calibration.percentile if preset.as_published else calibration.tail_estimate
    threshold, rate_at_most = calibrate(by_group, rate)

    chosen = _choose_anchors(examples.features, ~left_out)
    anchors = examples.only(chosen)
    challenge, challenge_scores, caught = _challenge(
        anchors, encode, lambda spoilt, at: fusion(energies(crossed(spoilt, groups[chosen[at]]))), threshold
    )
    probes = anchors.only(evenly(len(chosen), _PROBES))
    probed = encode(jittered(probes.features[:].pixels))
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
        artificial_defects=caught,
        fitted_on=engine.name,
        probe_scores=tuple(fusion(energies_of(crossed.terms, probed)).tolist()),
        challenge_scores=tuple(challenge_scores.tolist()),
        usual=usual(measures, calibrating),
        tightest_threshold=calibration.tightest(by_group, rate),
    )
    advance(1)
    model = Model(card, crossed.terms, probed.pixels)
    return Fitted(
        model, select(energies(evidence), slice(count)), anchors, challenge, probes._replace(features=probed)
    )


def one_each(scores: Tensor, groups: Tensor) -> calibration.Scores:
    """One score for each group, since near copies say no more about the tail than one of them does."""
    by_group = dict(zip(groups.tolist(), scores.tolist(), strict=True))
    return torch.tensor(list(by_group.values())).double().numpy()


def _choose_anchors(good: Encoded, allowed: Tensor) -> Tensor:
    numbers = allowed.nonzero()[:, 0]
    if len(numbers) <= _EVEN_ANCHORS + _VARIED_ANCHORS:
        return numbers
    varied = most_varied(pairwise(good.own_keys())[numbers][:, numbers], _VARIED_ANCHORS)
    return numbers[torch.cat([evenly(len(numbers), _EVEN_ANCHORS), varied]).unique()]


def _challenge(
    good: Examples,
    encode: Callable[[Tensor], Features],
    score: Callable[[Features, Tensor], Tensor],
    threshold: float,
) -> tuple[Examples, Tensor, dict[str, tuple[int, int]]]:
    """Artificial defects, their scores, and how many of each grade are caught and were made."""
    pixels, sources, grades = artificial_defects(good.features)
    full = encode(pixels)
    scores = score(full, sources)
    caught = [grade for grade, each in zip(grades, scores, strict=True) if each > threshold]
    plain, plainest = scores.topk(_FADED)
    excess = plain - threshold - _FADED_MARGIN
    fade = partial(faded, full[plainest], good.features[sources[plainest]])
    # A first try shows each defect's own slope. It falls short, since a lost defect's score is flat.
    tried = _strengths(excess / _MOST_SLOPE)
    slopes = (score(fade(tried), sources[plainest]) - plain) / tried.log()
    faint = fade(_strengths(excess / slopes.clamp(_LEAST_SLOPE, _MOST_SLOPE)))
    names = [good.names[source] for source in (*sources, *sources[plainest])]
    return (
        Examples(names, good.framing, Selection.of(full, faint)),
        torch.cat([scores, score(faint, sources[plainest])]),
        {grade: (caught.count(grade), grades.count(grade)) for grade in GRADES},
    )


def _strengths(falls: Tensor) -> Tensor:
    return (-falls).exp().clamp(0.1, 0.9)


def _most_outliers(count: int) -> int:
    return max(2, round(_MOST_OUTLIERS * count))


def _oddness(fusion: type[Fusion], energies: dict[str, Tensor]) -> Tensor:
    """Each score above the median, on a scale that the oddest pictures have not stretched."""
    count = len(next(iter(energies.values())))
    plain = fusion.fit(energies, count)(energies).argsort()[: -_most_outliers(count)]
    scores = fusion.fit(select(energies, plain), len(plain))(energies)
    return scores - scores.median()
