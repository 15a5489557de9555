"""What a line's latest parts say. Each test has a band of doubt, in which an alert stays as it is."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The numbers of latest parts that are tested for a burst. Counting parts, not time, suits every line speed.
WINDOWS = (10, 30, 100, 300)
# Chance gives a window this unlikely a count less than once in 100,000 looks, even at the tolerated rate.
_SURPRISE = math.log(1e5)
TOLERATED_ERROR_RATE = 0.01

SAME_PICTURES = 10
STILL_PARTS = 30
# Spreads as shares of the baseline's. Real parts differ from each other; one scene differs only by noise.
_STILL_BELOW, _MOVING_ABOVE = 0.2, 0.4


class Finding(NamedTuple):
    present: bool
    message: str


def tolerated_reject_rate(false_reject_rate: float) -> float:
    """Room for the error of the calibration, and for the few real defects of a sound line."""
    return min(2 * false_reject_rate + 0.03, (1 + false_reject_rate) / 2)


def burst(hits: NDArray[np.bool_], fresh: int, tolerated: float, what: str) -> Finding | None:
    """`hits` marks the latest parts, oldest first. The last `fresh` have come since the previous look."""
    recent, longest = hits[-WINDOWS[1] :], WINDOWS[-1]
    windows = [hits[-size:] for size in WINDOWS] if _above(recent, tolerated) else []
    if fresh > longest:
        # On a fast line a burst may begin and end between two looks.
        counts = np.concatenate([[0], hits[-fresh:].cumsum()])
        start = len(hits) - fresh + int((counts[longest:] - counts[:-longest]).argmax())
        windows += [hits[-fresh:], hits[start : start + longest]]
    for window in windows:
        if _above(window, tolerated) and _surprise(int(window.sum()), len(window), tolerated) > _SURPRISE:
            return Finding(True, f"{window.sum():,} of {len(window):,} parts in a row {what}")
    calm = not any(_above(window, tolerated) for window in (recent, hits[-max(WINDOWS[2], fresh) :]))
    if calm and len(recent) == WINDOWS[1]:
        return Finding(False, f"{recent.sum()} of the last {len(recent)} parts {what}")
    return None


def stillness(measures: Mapping[str, NDArray[np.float64]], spreads: Mapping[str, float]) -> bool | None:
    """Whether the parts are too alike to be different parts. None if that is in doubt."""
    if not spreads.get("score"):
        return False
    if len(measures["score"]) < STILL_PARTS:
        return None
    moving = max(np.std(values) / spreads[name] for name, values in measures.items() if spreads.get(name))
    return True if moving < _STILL_BELOW else False if moving > _MOVING_ABOVE else None


def _above(hits: NDArray[np.bool_], rate: float) -> bool:
    return bool(hits.sum() > rate * len(hits))


def _surprise(count: int, among: int, rate: float) -> float:
    """The exponent of Chernoff's bound on the chance of so many."""
    shares = (count / among, rate), (1 - count / among, 1 - rate)
    return among * sum(found * math.log(found / due) for found, due in shares if found)
