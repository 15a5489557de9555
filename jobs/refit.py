"""Fitting a line's statistics again, on what people have vouched for and on recent parts like it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from normalworld.jobs.pictures import recent_set, stored_set
from normalworld.jobs.promotion import Trial, at_loosest, conclude, leapt, moved, withdraw
from normalworld.jobs.standing import LATEST, Standing
from normalworld.messages import key_of
from normalworld.model import archive, refitting
from normalworld.model.calibration import NEAR_MISS
from normalworld.model.engine import Engine
from normalworld.model.features import Features, evenly, most_varied
from normalworld.model.fitting import Examples
from normalworld.model.refitting import LEAST_RECENT, Material
from normalworld.model.yardstick import Reading
from normalworld.records import Result
from normalworld.settings import Settings
from normalworld.store.store import Store

# The samples used: the newest, and some spread over the earlier ones for the variants that ran then.
_NEWEST, _EARLIER = 220, 60
_FLAGGED = 90
# By where a picture comes from. Confirmed pictures and the rejects like them are of one era.
_ERAS = {
    "fitted": 0,
    "approved": 1,
    "confirmed": 2,
    "flagged": 2,
    "learned before": 3,
    "sampled": 4,
    "latest": 5,
}
# Besides scores that have moved, reasons to refit are false rejects at this many times their rate, and a
# model of fewer pictures than this, if the new one gains so much on the challenge set.
_OFF_TARGET, _FEW_PICTURES, _GAIN = 1.5, 60, 0.3
# So many of the learned pictures are stored for the next refit. An approval makes anchors of them.
_STORED = 48
# Pictures this much nearer to each other than to the typical other one are the same picture.
_SAME = 0.1


def refit(store: Store, engine: Engine, settings: Settings, line: str) -> Result:
    standing = Standing(store, engine, line)
    live, (labels, about_labels) = standing.live, _labels(standing)
    relabelled = labels != live.labels
    need = "the labels have changed" if relabelled else _need(standing)
    keys = standing.keys("sample")
    if not relabelled and len(keys) < LEAST_RECENT:
        return _unchanged(
            f"too little data: {len(keys)} sampled pictures, where {LEAST_RECENT} are needed{about_labels}"
        )
    if not need and live.distinct_pictures >= _FEW_PICTURES:
        withdraw(standing, "refit")
        return _unchanged(f"the scores have not moved, so there is nothing to learn{about_labels}")

    material, latest = _gather(standing, keys, relearning=relabelled or leapt(standing))
    model, learned, held_out, distinct = refitting.refit(standing.live_model, material)
    if not relabelled and distinct < LEAST_RECENT:
        return _unchanged(
            f"too little data: the samples since the fit show {distinct} different parts, "
            f"where {LEAST_RECENT} are needed{about_labels}"
        )
    model = model.remade(made_by="refit", parent_version=standing.activation.version, labels=labels)
    apart = material.pictures.features[held_out]
    trial = Trial(standing, model, model.scores(apart), standing.live_model.scores(apart), latest)
    trial = replace(trial, candidate=model.remade(threshold=min(model.card.threshold, trial.loosest())))
    if not need and (trial.gain() < _GAIN or trial.objections()):
        withdraw(standing, "refit")
        return _unchanged(f"the scores have not moved, and more pictures gave no better model{about_labels}")

    def files() -> dict[str, bytes]:
        return trial.candidate.to_files() | archive.pack("recent", _to_store(material, learned))

    what = (
        f"refitted on {model.card.pictures} pictures, {int(learned.sum())} of them recent, "
        f"since {need or 'more pictures give a sharper model'}{about_labels}"
    )
    return conclude(trial, settings, what, files)


def _labels(standing: Standing) -> tuple[str | None, str]:
    """What stands for the labels that count, and a clause about them."""
    good, defective, about = list[str](), list[str](), ""
    if standing.confirmed:
        good = list(standing.confirmed.examples.only(standing.yardstick.borne_out).names)
        about += f"; {len(good)} confirmed good pictures count"
        if lone := len(standing.confirmed.accepted) - len(good):
            about += f", and {lone} will once others like them are confirmed"
    if standing.defects:
        defective = list(standing.defects.examples.names)
        about += f"; {len(defective)} confirmed defects are in the challenge set"
    return key_of(*sorted(good), None, *sorted(defective)) if good or defective else None, about


def _need(standing: Standing) -> str | None:
    live, shift, rate = standing.live, standing.shift(2 * LATEST), standing.false_reject_rate
    if moved(standing):
        return f"the typical score has risen by {max(shift, standing.shift()):.2f}"
    enough = len(standing.calm_scores) * live.false_reject_rate >= 10
    # While the threshold may still rise, `recalibrate` mends that with less ado.
    if enough and rate is not None and rate > _OFF_TARGET * live.false_reject_rate and at_loosest(standing):
        return f"about {rate:.1%} of good parts are rejected"
    return None


def _gather(standing: Standing, keys: list[str], *, relearning: bool) -> tuple[Material, Reading]:
    """The pictures for a refit, and what the yardstick makes of the latest.

    A picture from the line is taken for good if the yardstick finds it no odder than a good part among the
    latest ones, and the live model accepted it. While `relearning`, the live model's word does not count.
    """
    store, engine, line, approved = standing.store, standing.engine, standing.line, standing.baseline
    version, earlier = standing.activation.baseline_version, keys[:-_NEWEST]
    keys = [*(earlier[index] for index in evenly(len(earlier), _EARLIER)), *keys[-_NEWEST:]]
    flagged = [key for key in standing.keys("flagged")[-_FLAGGED:] if key not in keys] if relearning else []
    parts: list[tuple[str, Examples, Tensor]] = []

    def take(role: str, examples: Examples, good: Tensor | None = None) -> None:
        parts.append(
            (role, examples, torch.ones(len(examples.names), dtype=torch.bool) if good is None else good)
        )

    take("fitted", stored_set(store, engine, line, version, "examples", approved.framing))
    if carried := recent_set(store, engine, line, version):
        take("approved", carried)
    if standing.confirmed and standing.yardstick.confirmed:
        take("confirmed", standing.confirmed.examples.only(standing.yardstick.borne_out))
    latest, limit = Reading(np.empty(0), np.empty(0)), approved.threshold - NEAR_MISS
    if sampled := standing.pictures("sample", keys):
        scores, local = standing.yardstick(sampled.examples.features)
        latest = Reading(scores[-LATEST:], local[-LATEST:])
        limit += max(float(np.median(latest.scores)) - approved.usual_score, 0)
        take("sampled", sampled.examples, torch.from_numpy(scores <= limit) & (sampled.accepted | relearning))
    rejects, live = standing.pictures("flagged", flagged), standing.activation.version
    before = recent_set(store, engine, line, live) if standing.live.fusion != approved.fusion else None
    for role, examples in {"flagged": rejects and rejects.examples, "learned before": before}.items():
        if examples:
            take(role, examples.only(torch.from_numpy(standing.yardstick(examples.features).scores <= limit)))

    first, *others = (examples for _, examples, _ in parts)
    pictures, roles = first.plus(*others), np.array([role for role, each, _ in parts for _ in each.names])
    good = torch.cat([good for *_, good in parts])
    if standing.defects:
        good &= ~_among(pictures.features, standing.defects.examples.features)
    eras = np.array([_ERAS[role] for role in roles])
    eras[np.flatnonzero(roles == "sampled")[-LATEST:]] = _ERAS["latest"]
    probes = stored_set(store, engine, line, version, "probes", approved.framing).features
    material = Material(
        pictures,
        anchors=torch.from_numpy(np.isin(roles, ["fitted", "approved"])) & good,
        confirmed=torch.from_numpy(roles == "confirmed") & good,
        sampled=torch.from_numpy(roles == "sampled"),
        good=good,
        eras=torch.from_numpy(eras),
        challenge=stored_set(store, engine, line, version, "challenge", approved.framing),
        # As they were, not through JPEG: other devices must be able to give these scores again.
        probes=replace(probes, pixels=standing.live_model.probes.to(engine.device)),
    )
    return material, latest


def _among(pictures: Features, defects: Features) -> Tensor:
    """By content, since the fit's pictures have no keys, and one picture may come under several ids."""
    centre = pictures.tokens[0].float().mean(0)
    distances = torch.cdist(defects.keys(centre), pictures.keys(centre))
    return (distances < _SAME * distances.median(1, keepdim=True).values).any(0).cpu()


def _to_store(material: Material, learned: Tensor) -> Examples:
    """A varied choice of the good pictures that are not the fit's own, so that each variant keeps some."""
    kept = material.pictures.only(
        learned | (material.good & (material.anchors | material.confirmed) & (material.eras > 0))
    )
    return (
        kept.only(most_varied(kept.features.own_keys(), _STORED))
        if kept.names
        else material.pictures.only(torch.arange(1))
    )


def _unchanged(reason: str) -> Result:
    return Result(outcome="unchanged", reason=reason)
