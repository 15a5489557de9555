"""A threshold for a false-reject rate, from scores of good pictures that the statistics had not seen."""

import math
import statistics
from collections.abc import Sequence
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
# Of a stream, the tail is at least this many scores, and reaches this far past the threshold.
_STREAM_TAIL, _PAST_THRESHOLD = 60, 1.0
_ROUNDS = 12
_TIGHTEST = 5
# Of new parts, a fortieth score below the lowest usual quantile. More than this share is no chance.
_LOW_SHARE = 0.15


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


def tightest(scores: Scores, rate: float) -> float:
    """The threshold that would reject these good parts at several times the rate."""
    rate = min(_TIGHTEST * rate, 0.5)
    return Tail.of_stream(scores, rate).threshold(rate)


def of_new_parts(scores: Scores, usual: Sequence[float]) -> Scores:
    """Without the scores that may be of parts which the statistics have learned, if there are many.

    Such a part scores far below the `usual` quantiles, which are of parts held out. Half of all new parts lie
    above their median, so as many scores are kept below it as lie above. A fall of all scores is cut too, so
    the rest may overstate the false rejects.
    """
    if (scores < usual[0]).sum() <= _LOW_SHARE * len(scores):
        return scores
    new = 2 * int((scores > statistics.median(usual)).sum())
    return scores[np.sort(np.argsort(-scores)[:new])]


class Tail(NamedTuple):
    """The upper tail of the good parts' scores: `share` of them lie above `start`, falling off by `scale`."""

    start: float
    share: float
    scale: float

    @classmethod
    def of_stream(cls, scores: Scores, rate: float) -> Tail:
        """From the scores of all parts, accepted or not, among which there may be defects.

        Accepted scores alone lack the tail, and all scores have that of the defects. So an exponential is
        fitted up to a little past the threshold that it implies, where defects are still thinly spread, and
        continued from there. No earlier threshold enters, so errors do not add up from round to round.
        """
        low, median = np.quantile(scores, [0.2, 0.5])
        tail, ceiling = cls(median, 0.5, _PRIOR_SCALE), median + 5 * max(median - low, _PRIOR_SCALE / 2)
        for _ in range(_ROUNDS):
            below = np.sort(scores[scores <= ceiling])
            wanted = max(_STREAM_TAIL, round(5 * rate * len(below)))
            above = min(wanted, round(len(below) * max(_TAIL_SHARE, rate)), len(below) - 1)
            start, excess = below[-above - 1], below[len(below) - above :].sum() - above * below[-above - 1]
            scale, width = tail.scale, max(ceiling - start, 1e-3)
            for _ in range(_ROUNDS):
                # The scores cut off by the ceiling are put back as the present scale expects them.
                hidden = min(above * math.exp(-width / scale) / -math.expm1(-width / scale), above)
                total = excess + hidden * (width + scale) + _PRIOR_SCORES * _PRIOR_SCALE
                scale = total / (above + hidden + _PRIOR_SCORES)
            tail = cls(float(start), (above + hidden + 1) / (len(below) + hidden + 1), float(scale))
            ceiling = max(tail.threshold(rate), median) + _PAST_THRESHOLD
        return tail

    def threshold(self, rate: float) -> float:
        return self.start + self.scale * math.log(self.share / rate)

    def rate(self, threshold: float) -> float:
        """The share of good parts above a threshold."""
        return math.exp(min(math.log(self.share) + (self.start - threshold) / self.scale, 0))
