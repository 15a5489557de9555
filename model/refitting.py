"""New statistics from stored features, with no pass of the encoder."""

from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from normalworld.model import calibration
from normalworld.model.crossfit import Crossed, energies, energies_of, select
from normalworld.model.features import Encoded, evenly
from normalworld.model.fitting import Examples, one_each
from normalworld.model.measures import measure, usual
from normalworld.model.model import Model
from normalworld.model.near_copies import near_copies
from normalworld.model.presets import PRESETS

# Fewer different parts than this from the line say too little.
LEAST_RECENT = 60
_SCORED_ANCHORS = 80
_HELD_OUT_EVERY = 3
# A picture that the others leave this far above the threshold is not learned after all.
_STRAY = 1.0


@dataclass(frozen=True)
class Material:
    """Pictures, and a mask over them for each part that they play."""

    pictures: Examples
    # Of the fit, or of a refit that a person approved.
    anchors: Tensor
    # Drawn from the line without regard to their verdicts, so there may be defects among them.
    sampled: Tensor
    # Pictures that are known or taken to be good: the anchors, those confirmed, and some from the line.
    good: Tensor
    confirmed: Tensor
    # A number for each picture, by where and when it came from.
    eras: Tensor
    challenge: Examples
    probes: Encoded


class Refitted(NamedTuple):
    model: Model
    # Masks: the pictures from the line that it learned, and the sampled ones that had no part in it.
    learned: Tensor
    held_out: Tensor
    distinct_sampled: int


def refit(parent: Model, material: Material) -> Refitted:
    card, features, anchors = parent.card, material.pictures.features, material.anchors
    groups, vouched = near_copies(features), anchors | material.confirmed
    # Only samples serve the checks. The other pictures are few, and may be all that is left of a variant.
    testable = torch.isin(groups, groups[material.sampled]) & ~torch.isin(groups, groups[vouched])
    apart = testable & (groups % _HELD_OUT_EVERY == 0)
    good, calibrating = material.good & ~apart, material.sampled & ~apart
    distinct_sampled = len(groups[material.sampled].unique())
    some_anchors = torch.zeros_like(anchors)
    some_anchors[anchors.nonzero()[evenly(int(anchors.sum()), _SCORED_ANCHORS), 0]] = True
    if distinct_sampled < LEAST_RECENT:
        calibrating = some_anchors | (good & ~anchors)
    scored = calibrating | some_anchors | (good & ~vouched)
    judged, rate = features.some(scored), card.false_reject_rate

    for last in (False, True):
        crossed = Crossed.fit(map(type, parent.terms), features.some(good), groups[good], material.eras[good])
        evidence = crossed(judged, groups[scored])
        distinct = len(groups[good].unique())
        fusion = PRESETS[card.preset].fusion.fit(select(energies(evidence), good[scored]), distinct)
        measures = measure(fusion, evidence, judged)
        scores = torch.zeros(len(features)).masked_scatter(scored, measures["score"])
        by_group = one_each(scores[calibrating], groups[calibrating])
        threshold = calibration.Tail.of_stream(by_group, rate).threshold(rate)
        strays = good & ~vouched & (scores > threshold + _STRAY)
        if last or not strays.any():
            break
        good = good & ~strays

    typical = calibrating & (scores <= threshold + _STRAY)
    inherited = float(scores[typical].median()) + card.reach
    if distinct_sampled < LEAST_RECENT:
        threshold = inherited
    elif card.distinct_pictures >= LEAST_RECENT:
        # The parent's reach rests on other pictures, and the mean of two estimates scatters less.
        threshold = (threshold + inherited) / 2
    tightest = calibration.tightest(one_each(scores[some_anchors], groups[some_anchors]), rate)
    group_of = dict(zip(compress(material.pictures.names, anchors), groups[anchors].tolist(), strict=True))
    sources = torch.tensor([group_of.get(name, 0) for name in material.challenge.names])
    update = {
        "fusion": fusion,
        "threshold": max(threshold, tightest),
        "pictures": int(good.sum()),
        "distinct_pictures": distinct,
        "probe_scores": tuple(fusion(energies_of(crossed.terms, material.probes)).tolist()),
        "challenge_scores": tuple(fusion(energies(crossed(material.challenge.features, sources))).tolist()),
        "usual": usual(measures, typical[scored]),
        "tightest_threshold": tightest,
    }
    model = Model(card.model_copy(update=update), crossed.terms, parent.probes)
    return Refitted(model, good & ~vouched, material.sampled & apart, distinct_sampled)
