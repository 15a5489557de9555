"""Fitting a line's statistics again, on what people have vouched for and on recent parts like it."""

from dataclasses import replace

from normalworld.jobs.material import gather, to_store
from normalworld.jobs.promotion import Trial, at_loosest, conclude, moved, withdraw
from normalworld.jobs.standing import LATEST, Standing
from normalworld.messages import key_of
from normalworld.model import archive, refitting
from normalworld.model.engine import Engine
from normalworld.model.refitting import LEAST_RECENT
from normalworld.model.tensor_files import Chunks
from normalworld.records import Result
from normalworld.settings import Settings
from normalworld.store.store import Store

# Besides scores that have moved, reasons to refit are false rejects at this many times their rate, and a
# model of fewer pictures than this, if the new one gains so much on the challenge set.
_OFF_TARGET, _FEW_PICTURES, _GAIN = 1.5, 60, 0.3
# False rejects are judged once this many are expected among the scores.
_LEAST_EXPECTED = 10
# Even new labels bring no refit on fewer different pictures in all.
_LEAST_PICTURES = 10


def refit(store: Store, engine: Engine, settings: Settings, line: str) -> Result:
    standing = Standing(store, engine, line)
    live, (labels, about_labels) = standing.live, _labels(standing)
    relabelled, keys = labels != live.labels, standing.keys("sample")
    pressing = "the labels have changed" if relabelled else _drifted(standing)
    wish = _off_target(standing) or (
        live.distinct_pictures < _FEW_PICTURES and "more pictures give a sharper model"
    )

    def unchanged(reason: str) -> Result:
        return Result(outcome="unchanged", reason=reason + about_labels)

    if not relabelled and len(keys) < LEAST_RECENT:
        return unchanged(f"too little data: {len(keys)} sampled pictures, where {LEAST_RECENT} are needed")
    if not (pressing or wish):
        withdraw(standing, "refit")
        return unchanged("the scores have not moved, so there is nothing to learn")

    material, latest = gather(standing, keys, relabelled=relabelled)
    if not material.anchors.any():
        return unchanged("too little data: every picture of the fit is of a confirmed defect")
    model, learned, held_out, distinct = refitting.refit(standing.live_model, material)
    found, needed = (
        (model.card.distinct_pictures, _LEAST_PICTURES) if relabelled else (distinct, LEAST_RECENT)
    )
    if found < needed:
        return unchanged(f"too little data: {found} different parts, where {needed} are needed")
    model = model.remade(made_by="refit", parent_version=standing.activation.version, labels=labels)
    apart = material.pictures.features.some(held_out)
    trial = Trial(standing, model, model.scores(apart), standing.live_model.scores(apart), latest)
    # A threshold that no check could let pass is left as calibrated, for a person to approve.
    if model.card.tightest_threshold <= trial.loosest() < model.card.threshold:
        trial = replace(trial, candidate=model.remade(threshold=trial.loosest()))
    if not pressing:
        # At their calibrated thresholds, it must be the sharper of the two.
        gain = replace(trial, candidate=model).gain() + (_GAIN if _off_target(standing) else 0)
        if gain < _GAIN or trial.objections():
            withdraw(standing, "refit")
            return unchanged("the scores have not moved, and a refit gave no better model")

    def files() -> dict[str, Chunks]:
        return trial.candidate.to_files() | archive.pack("recent", to_store(material, learned))

    what = f"refitted on {model.card.pictures} pictures, {int(learned.sum())} of them recent"
    return conclude(trial, settings, f"{what}, since {pressing or wish}{about_labels}", files)


def _labels(standing: Standing) -> tuple[str | None, str]:
    """What stands for the labels that contradict a verdict and count, and a clause about all labels."""
    good, defective, about = list[str](), list[str](), ""
    if confirmed := standing.confirmed:
        counted = standing.yardstick.borne_out
        good = list(confirmed.examples.only(counted & ~confirmed.accepted).names)
        about += f"; confirmed good pictures that count: {int(counted.sum())}"
        if lone := int((~counted).sum()):
            about += f", and {lone} will once others like them are confirmed"
    if defects := standing.defects:
        defective = list(defects.examples.only(defects.accepted).names)
        about += f"; confirmed defects in the challenge set: {len(defects.accepted)}"
    return key_of(*sorted(good), None, *sorted(defective)) if good or defective else None, about


def _drifted(standing: Standing) -> str | None:
    rise = max(standing.shift(2 * LATEST), standing.shift())
    return f"the typical score has risen by {rise:.2f}" if moved(standing) else None


def _off_target(standing: Standing) -> str | None:
    found, rate = standing.false_reject_rate, standing.live.false_reject_rate
    enough = len(standing.calm_scores) * rate >= _LEAST_EXPECTED
    # While the threshold may still rise, `recalibrate` mends that with less ado.
    if enough and found is not None and found > _OFF_TARGET * rate and at_loosest(standing):
        return f"about {found:.1%} of good parts are rejected"
    return None
