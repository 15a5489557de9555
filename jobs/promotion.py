"""The checks that stand between a job's candidate and the line."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import bdtr

from normalworld.jobs import approval
from normalworld.jobs.pictures import card_of
from normalworld.jobs.standing import LATEST, LEAST_LATEST, Standing
from normalworld.model.calibration import Scores, Tail
from normalworld.model.model import Card, Model
from normalworld.model.tensor_files import Chunks
from normalworld.model.yardstick import Reading
from normalworld.records import Result
from normalworld.settings import Settings

# How much nearer to passing the challenge set may come than under the approved model, in units of score.
# Near a threshold for 1%, this much halves the false rejects.
LOOSENING = 0.4
# The same against the live model, while that has no false rejects to spare.
_NEEDLESS_LOOSENING = 0.1
# The challenge defects that count are so many nearest to this margin over the approved threshold.
_NEAR_DEFECTS, _NEAR_MARGIN = 16, 0.5
_RATE_TOLERANCE, _CONFIDENCE = 1.5, 0.99
# A typical part that has come this share of the way to the live threshold did not get there slowly.
_LEAP = 0.6
# A median that has risen by this many spreads has moved.
_MOVED = 0.3
# How far the typical part may move under the approved model, where 1 takes it to the threshold: in all, and
# once a rise all over the picture is taken out.
_BUDGET, LOCAL_BUDGET = 1.5, 0.5
_ROUNDING = 1e-6
_FIGURES = re.compile(r"[0-9.]+")


@dataclass(frozen=True)
class Trial:
    """A candidate, and what it is judged by."""

    standing: Standing
    candidate: Model
    # Recent parts of any verdict that it was not made from: their scores by it, and by the live model.
    held_out: Scores
    held_out_live: Scores
    # What the yardstick makes of the latest samples.
    latest: Reading

    def objections(self) -> list[str]:
        return [*self._false_rejects(), *self._challenge(), *self._drift()]

    def loosest(self) -> float:
        """The highest threshold at which the candidate would pass the challenge."""
        threshold = self.candidate.card.threshold
        limits = [threshold + allowed - self._loss(card) for card, allowed in self._references()]
        return min([*limits, *(score - _ROUNDING for score in self._confirmed_defects.values())])

    def gain(self) -> float:
        """How much further above its threshold than the live model it puts the challenge set."""
        return -self._loss(self.standing.live)

    def _false_rejects(self) -> Iterator[str]:
        card, live, count = self.candidate.card, self.standing.live, len(self.held_out)
        if card.threshold < min(card.tightest_threshold, live.threshold):
            yield "it would reject too many of the pictures that the line was fitted on"
        if not count:
            return
        rate = card.false_reject_rate
        # The binomial's quantile. `scipy.stats` would take over a second to import.
        allowed = bdtr(np.arange(count + 1), count, min(_RATE_TOLERANCE * rate, 1)).searchsorted(_CONFIDENCE)
        newly = int(((self.held_out > card.threshold) & (self.held_out_live <= live.threshold)).sum())
        estimate = Tail.of_stream(self.held_out, rate).rate(card.threshold)
        if newly > allowed:
            yield f"it rejects {newly} of {count} held-out pictures that the live model accepts"
        elif estimate * count > allowed and (self.held_out > card.threshold).sum() > max(
            allowed, (self.held_out_live > live.threshold).sum()
        ):
            yield f"it would reject about {estimate:.1%} of good parts, where {rate:.1%} was asked for"

    def _challenge(self) -> Iterator[str]:
        card = self.candidate.card
        for reference, allowed in self._references():
            if (loss := self._loss(reference)) > allowed + _ROUNDING:
                which = "approved" if allowed == LOOSENING else "live"
                yield (
                    f"it is looser than the {which} model: it catches {_caught(card)} of "
                    f"{len(card.challenge_scores)} challenge defects against {_caught(reference)}, "
                    f"and the faint ones by {loss:.2f} less, where {allowed} is allowed"
                )
                break
        if passed := [name for name, score in self._confirmed_defects.items() if score <= card.threshold]:
            more = f" and {len(passed) - 1} more" * (len(passed) > 1)
            yield f"it accepts the confirmed defect {self.standing.labels[passed[0]].image_id!r}{more}"

    def _drift(self) -> Iterator[str]:
        standing, approved = self.standing, self.standing.baseline
        if len(self.latest.scores) < LEAST_LATEST:
            return
        rise, local = (float(np.median(scores)) - approved.usual_score for scores in self.latest)
        spent = max(rise / _BUDGET, local / LOCAL_BUDGET) / approved.reach
        if spent > 1:
            where = (
                "in one place, as with a growing fault"
                if local / LOCAL_BUDGET > rise / _BUDGET
                else "all over"
            )
            yield (
                f"the pictures have changed {where}, by {spent:.0%} of the drift budget since version "
                f"{standing.activation.baseline_version}, the last that a person approved"
            )
        elif leapt(standing) and rise > standing.shift() - approved.reach / 4:
            yield "the pictures changed suddenly, and no confirmed pictures explain it"

    def _references(self) -> Iterator[tuple[Card, float]]:
        standing = self.standing
        yield standing.baseline, LOOSENING
        rate = standing.false_reject_rate
        if rate is not None and rate <= standing.live.false_reject_rate and not moved(standing):
            yield standing.live, _NEEDLESS_LOOSENING

    def _loss(self, reference: Card) -> float:
        return _loss(self.standing.baseline, reference, self.candidate.card)

    @cached_property
    def _confirmed_defects(self) -> dict[str, float]:
        """The candidate's scores of those that the live model rejects, by key."""
        standing = self.standing
        if not standing.defects:
            return {}
        names, _, features = standing.defects.examples
        live, new = (model.scores(features).tolist() for model in (standing.live_model, self.candidate))
        threshold = standing.live.threshold
        return {
            name: after for name, before, after in zip(names, live, new, strict=True) if before > threshold
        }


def leapt(standing: Standing) -> bool:
    return standing.shift() > _LEAP * standing.live.reach


def at_loosest(standing: Standing) -> bool:
    return _loss(standing.baseline, standing.baseline, standing.live) > LOOSENING - _NEEDLESS_LOOSENING


def moved(standing: Standing) -> bool:
    """Plain defects do not count, since a run of them also lifts the median."""
    live = standing.live
    return standing.shift(2 * LATEST, live.threshold + live.spread) > _MOVED * live.spread or leapt(standing)


def conclude(
    trial: Trial, settings: Settings, what: str, files: Callable[[], Mapping[str, Chunks]]
) -> Result:
    """Store the candidate, and promote or hold it. `what` says how it differs, and `files` are its own."""
    standing, made_by = trial.standing, trial.candidate.card.made_by
    store, line, activation = standing.store, standing.line, standing.activation
    objections = trial.objections()
    if activation.kind == "rollback":
        objections.append(f"{activation.activated_by} rolled the line back, and no approval has followed")
    if not settings.of_line(line).promote:
        objections.append("the line's setting `promote` is off")
    why = "; ".join(objections)
    if why and made_by == "recalibrate" and (line, approval.HELD) in store.logs.alerts.current():
        return Result(
            outcome="unchanged",
            reason=f"another candidate is waiting, and this one ({what}) would be held too: {why}",
        )
    version = store.models.add(line, files(), parent=activation.version)
    if why:
        advice = "If the latest parts are good, mark five with `feedback`, or `approve` the candidate."
        message, alert = (
            f"A candidate is held: {why}. {advice}",
            store.logs.alerts.current().get((line, approval.HELD)),
        )
        if alert and _FIGURES.sub("", alert.opened.message) != _FIGURES.sub("", message):
            store.logs.alerts.clear(line, approval.HELD, "a newer candidate is held for other reasons")
        store.logs.alerts.open(line, approval.HELD, message, version)
        return Result(outcome="held", reason=f"{what}; held because {why}", version=version)
    store.models.activate(line, version, by=made_by, reason=what, kind="promotion", expected=activation)
    withdraw(standing, made_by)
    return Result(outcome="promoted", reason=what, version=version)


def withdraw(standing: Standing, made_by: str) -> None:
    """Clear the alert of a held candidate, if this job has no more need of one that it made."""
    store, line = standing.store, standing.line
    alert = store.logs.alerts.current().get((line, approval.HELD))
    if alert:
        waiting = approval.waiting(store, line)
        if waiting is None or card_of(store, line, waiting).made_by == made_by:
            store.logs.alerts.clear(line, approval.HELD, "the held candidate is no longer needed")


def _loss(baseline: Card, before: Card, after: Card) -> float:
    """How much nearer to passing the faint challenge defects have come."""
    near = np.abs(_margins(baseline) - _NEAR_MARGIN).argsort()[:_NEAR_DEFECTS]
    return float(np.median((_margins(before) - _margins(after))[near]))


def _margins(card: Card) -> Scores:
    return np.subtract(card.challenge_scores, card.threshold)


def _caught(card: Card) -> int:
    return int((_margins(card) > 0).sum())
