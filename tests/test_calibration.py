import numpy as np
import pytest
from scipy import stats

from normalworld.model.calibration import CONFIDENCE, percentile, tail_estimate

# Standardised scores of good parts lie between these two in the weight of their tails.
SHAPES = {"normal": stats.norm(), "gumbel": stats.gumbel_r(scale=0.7)}


def true_rates(shape, count, rate, fits=150):
    rng = np.random.default_rng(count)
    calibrations = [tail_estimate(shape.rvs(count, random_state=rng), rate) for _ in range(fits)]
    thresholds, bounds = np.array(calibrations).T
    return shape.sf(thresholds), bounds


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("count", "rate"), [(20, 0.01), (100, 0.01), (400, 0.01), (400, 0.1), (100, 0.3)])
def test_the_rate_asked_for_is_the_rate_got_and_the_bound_holds(shape, count, rate):
    rates, bounds = true_rates(SHAPES[shape], count, rate)
    # An exponential tail errs on the safe side of a normal one, the more so the further it is extrapolated.
    assert rate / 4 < rates.mean() < rate * 1.35
    assert (rates <= bounds).mean() > CONFIDENCE - 0.08


def test_fewer_scores_give_a_wider_bound():
    bounds = [np.median(true_rates(SHAPES["gumbel"], count, 0.01, fits=20)[1]) for count in (20, 100, 1000)]
    assert bounds[0] > bounds[1] > bounds[2] > 0.01


def test_one_score_or_equal_scores_still_leave_room_above_them():
    assert tail_estimate(np.array([1.0]), 0.01).threshold > 2
    assert tail_estimate(np.ones(50), 0.01).threshold > 1


def test_the_papers_threshold_is_the_95th_percentile():
    assert percentile(np.arange(101.0), 0.05).threshold == pytest.approx(95)
