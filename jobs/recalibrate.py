"""Moving the threshold, so that the line rejects the share of good parts that was asked for."""

import math
from dataclasses import replace

import numpy as np

from normalworld.jobs.promotion import Trial, conclude, withdraw
from normalworld.jobs.standing import LATEST, LEAST_LATEST, Standing
from normalworld.model.calibration import Tail, of_new_parts
from normalworld.model.engine import Engine
from normalworld.records import Result
from normalworld.settings import Settings
from normalworld.store.store import Store

# It takes so many scores that this many false rejects are expected among them.
_LEAST_EXPECTED, _LEAST_SCORES = 5, 200
# The rate may be off by this factor, and by its own uncertainty, before the threshold is moved.
_SLACK = 1.2
# Each run tests anew, and a threshold that chance has lowered rejects good parts. So that takes so many
# times the uncertainty.
_PROOF_TO_TIGHTEN = 2
_LEAST_STEP = 0.05
_HELD_OUT_EVERY = 4


def recalibrate(store: Store, engine: Engine, settings: Settings, line: str) -> Result:
    standing = Standing(store, engine, line)
    live, scores = standing.live, standing.calm_scores
    rate, found = live.false_reject_rate, standing.false_reject_rate
    needed = max(round(_LEAST_EXPECTED / rate), _LEAST_SCORES)
    bursts, usual = len(standing.scores) - len(scores), live.usual["score"]
    # Learned parts that pass the camera again prove nothing against the threshold. A model of few pictures
    # tells too little of how low a new part may score.
    if found is not None and found < rate and live.distinct_pictures >= len(usual):
        scores = of_new_parts(scores, usual)
    learned = len(standing.calm_scores) - len(scores)
    if found is None or len(scores) < needed:
        return _unchanged(
            f"too little data: {len(scores)} scores by the live statistics, where {needed} are needed"
            + f"; {bursts} more are of bursts of rejects or of a line at rest" * bool(bursts)
            + f"; {learned} more are as low as those of learned parts" * bool(learned)
        )
    if learned:
        found = min(Tail.of_stream(scores, rate).rate(live.threshold), rate)
    state = f"{len(scores):,} scores put false rejects at {found:.2%}, where {rate:.2%} was asked for"
    uncertainty = (rate * len(scores)) ** -0.5 * (_PROOF_TO_TIGHTEN if found < rate else 1)
    if abs(math.log(max(found, 1e-9) / rate)) < max(math.log(_SLACK), uncertainty):
        withdraw(standing, "recalibrate")
        return _unchanged(f"on target: {state}")

    latest = standing.latest(LATEST)
    if not latest or len(latest.accepted) < LEAST_LATEST:
        return _unchanged(f"too little data: {state}, but it takes {LEAST_LATEST} samples to check drift")
    apart = np.arange(len(scores)) % _HELD_OUT_EVERY == 0
    estimate = Tail.of_stream(scores[~apart], rate).threshold(rate)
    # A part of the scores may point the other way than all do.
    estimate = (min if found < rate else max)(estimate, live.threshold)
    # The fewer the scores, the more the present threshold still counts.
    trust = rate * len(scores) / (rate * len(scores) + _LEAST_EXPECTED)
    wanted = max(
        live.threshold + trust * (estimate - live.threshold), min(live.tightest_threshold, live.threshold)
    )
    reading = standing.yardstick(latest.examples.features)
    candidate = standing.live_model.remade(made_by="recalibrate", parent_version=standing.activation.version)
    trial = Trial(standing, candidate, scores[apart], scores[apart], reading)
    # Go as far as is allowed. Only once there, and still well off, ask a person for the rest.
    allowed = min(wanted, max(trial.loosest(), live.threshold))
    threshold = wanted if allowed - live.threshold < _LEAST_STEP and found > 2 * rate else allowed
    if abs(threshold - live.threshold) < _LEAST_STEP:
        return _unchanged(f"{state}; the threshold is as near to that as a job may take it")
    trial = replace(trial, candidate=candidate.remade(threshold=threshold))
    what = f"threshold {live.threshold:.2f} to {threshold:.2f}, since {state}"
    return conclude(trial, settings, what, trial.candidate.card.to_files)


def _unchanged(reason: str) -> Result:
    return Result(outcome="unchanged", reason=reason)
