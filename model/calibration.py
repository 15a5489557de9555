"""A threshold for a false-reject rate, from scores of good pictures that the statistics had not seen."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float64]

# An accepted picture this close under the threshold is a near miss.
NEAR_MISS = 0.5
CONFIDENCE = 0.9
_TAIL_SHARE = 0.25
# With this many scores expected above the threshold, they speak for themselves.
_ENOUGH_ABOVE = 20
# Scores are standardised, so the tail's scale is known roughly: as well as from this many scores.
_PRIOR_SCORES = 8
_PRIOR_SCALE = 0.55
_DRAWS = 20_000


class Calibration(NamedTuple):
    threshold: float
    # The true rate is no higher than this, with the probability `CONFIDENCE`.
    rate_at_most: float


def _draw_share_above(count: int, above: int) -> Scores:
    """The share of all good parts that lie above the highest but `above` of `count` scores."""
    return np.random.default_rng(0).beta(above + 1, count - above, _DRAWS)


def percentile(scores: Scores, rate: float) -> Calibration:
    threshold = float(np.quantile(scores, 1 - rate))
    shares = _draw_share_above(len(scores), int((scores > threshold).sum()))
    return Calibration(threshold, float(np.quantile(shares, CONFIDENCE)))


def tail_estimate(scores: Scores, rate: float) -> Calibration:
    """Fit an exponential to the upper quarter, and allow for doubt about its scale.

    The threshold is the quantile of the predictive distribution, so over many fits the rate is `rate` on
    average. The fewer the scores, the further out it lies.
    """
    count = len(scores)
    above = min(math.ceil(count * _TAIL_SHARE), count - 1)
    share = (above + 1) / (count + 1)
    if count * rate >= _ENOUGH_ABOVE or rate >= share:
        return percentile(scores, rate)
    start, *tail = np.sort(scores)[-above - 1 :]
    excess = sum(tail) - above * start + _PRIOR_SCORES * _PRIOR_SCALE
    evidence = above + _PRIOR_SCORES
    reach = excess * ((share / rate) ** (1 / evidence) - 1)
    decays = np.random.default_rng(1).gamma(evidence, 1 / excess, _DRAWS)
    rates = _draw_share_above(count, above) * np.exp(-decays * reach)
    return Calibration(float(start + reach), float(np.quantile(rates, CONFIDENCE)))
