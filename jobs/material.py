"""Which stored pictures a refit learns from, and which of them it keeps."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from normalworld.jobs.pictures import recent_set, stored_set
from normalworld.jobs.promotion import leapt
from normalworld.jobs.standing import LATEST, Standing
from normalworld.model.calibration import NEAR_MISS
from normalworld.model.features import Encoded, Selection, evenly, most_varied, pairwise
from normalworld.model.fitting import Examples
from normalworld.model.refitting import Material
from normalworld.model.yardstick import Reading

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
# So many of the learned pictures are stored for the next refit. An approval makes anchors of them.
_STORED = 48
# Pictures this much nearer to each other than to the typical other one are the same picture.
_SAME = 0.1


def gather(standing: Standing, keys: list[str], *, relabelled: bool) -> tuple[Material, Reading]:
    """The pictures for a refit, and what the yardstick makes of the latest.

    A picture from the line is taken for good if the yardstick finds it no odder than a good part among the
    latest ones. It must also have been accepted, unless confirmed pictures explain it, or it is one of the
    latest after a leap.
    """
    store, engine, line, approved = standing.store, standing.engine, standing.line, standing.baseline
    version, yardstick, earlier = standing.activation.baseline_version, standing.yardstick, keys[:-_NEWEST]
    keys = [*(earlier[index] for index in evenly(len(earlier), _EARLIER)), *keys[-_NEWEST:]]
    parts: list[tuple[str, Examples, Tensor]] = []

    def take(role: str, examples: Examples, good: Tensor | None = None) -> None:
        parts.append(
            (role, examples, torch.ones(len(examples.names), dtype=torch.bool) if good is None else good)
        )

    def passing(examples: Examples) -> Examples:
        return examples.only(torch.from_numpy(yardstick(examples.features).scores <= limit))

    take("fitted", stored_set(store, engine, line, version, "examples", approved.framing))
    if carried := recent_set(store, engine, line, version):
        take("approved", carried)
    if standing.confirmed:
        take("confirmed", standing.confirmed.examples.only(yardstick.borne_out))
    latest, limit = Reading(np.empty(0), np.empty(0)), approved.threshold - NEAR_MISS
    if sampled := standing.pictures("sample", keys):
        scores, local = yardstick(sampled.examples.features)
        latest = Reading(scores[-LATEST:], local[-LATEST:])
        limit += max(float(np.median(latest.scores)) - approved.usual_score, 0)
        trusted = sampled.accepted.clone()
        trusted[~sampled.accepted] = yardstick.explains(sampled.examples.features.some(~sampled.accepted))
        trusted[-LATEST:] |= leapt(standing)
        take("sampled", sampled.examples, torch.from_numpy(scores <= limit) & trusted)
    flagged = [key for key in standing.keys("flagged")[-_FLAGGED:] if relabelled and key not in keys]
    if rejects := standing.pictures("flagged", flagged):
        explained = rejects.examples.only(yardstick.explains(rejects.examples.features))
        take("flagged", passing(explained) if explained.names else explained)
    before = standing.refitted and recent_set(store, engine, line, standing.activation.version)
    if before:
        # They were tested when they were learned, perhaps by labels whose pictures have since expired.
        take("learned before", passing(before) if standing.retracted else before)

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
        probes=replace(probes[:], pixels=standing.live_model.probes.to(engine.device)),
    )
    return material, latest


def _among(pictures: Encoded, defects: Encoded) -> Tensor:
    """By content, since the fit's pictures have no keys, and one picture may come under several ids."""
    keys = Selection.of(defects, pictures).own_keys()
    distances = torch.cdist(keys[: len(defects)], keys[len(defects) :])
    return (distances < _SAME * distances.median(1, keepdim=True).values).any(0).cpu()


def to_store(material: Material, learned: Tensor) -> Examples:
    """The good pictures that add most to the fit's own, so that each variant keeps some."""
    good = learned | material.anchors | material.confirmed
    fitted = material.eras[good] == _ERAS["fitted"]
    chosen = most_varied(pairwise(material.pictures.features.some(good).own_keys()), _STORED, fitted)
    return material.pictures.only(good.nonzero()[:, 0][chosen if len(chosen) else torch.arange(1)])
