"""Measuring sampled pictures with the approved model, which shows drift after the live one has adapted."""

import statistics
from collections.abc import Mapping, Sequence

from normalworld.jobs.pictures import features_of
from normalworld.jobs.promotion import LOCAL_BUDGET
from normalworld.jobs.standing import LATEST, Standing
from normalworld.messages import key_of
from normalworld.model.crossfit import evidence_of
from normalworld.model.engine import Engine
from normalworld.model.hypergraph import CELLS, HYPEREDGES
from normalworld.model.measures import measure
from normalworld.model.model import Card
from normalworld.records import Measurement, Result
from normalworld.settings import Settings
from normalworld.store.store import Store

DRIFT = "drift"
_MOST_AT_ONCE = 300
_LEAST_PICTURES = 50
# The median's rise, in spreads of the approved model's scores, that opens the alert and that lets it clear.
_OPENS, _CLEARS = 1.25, 0.6
# The share of all parts that an adapted version may pass where the approved one sees a local fault.
_PASSED = 0.1


def check_drift(store: Store, engine: Engine, settings: Settings, line: str) -> Result:
    standing = Standing(store, engine, line)
    version, card = standing.activation.baseline_version, standing.baseline
    keys = {key_of(key, version): key for key in store.samples.keys(line, "sample")[-_MOST_AT_ONCE:]}
    known = store.logs.measurements.log.stored(keys)
    fresh = _measure(standing, [image for key, image in keys.items() if key not in known])
    known |= {each.key: each for each in fresh}
    store.logs.measurements.add(fresh)

    latest = [known[key].measures for key in keys if key in known][-LATEST:]
    if len(latest) < _LEAST_PICTURES:
        reason = f"too little data: {len(latest)} samples since version {version}, not {_LEAST_PICTURES}"
        _clear_if_superseded(standing)
        return Result(outcome="unchanged", reason=reason)
    rise = (_median(latest, "score") - card.usual_score) / card.spread
    state = (
        f"the typical score by the approved version {version} has moved by {rise:+.1f} spreads; "
        + _where(latest, card)
    )
    if rise > _OPENS and _retreat(standing):
        state += f"; version {version} is live again, since the adapted one passed a growing fault"
        store.logs.alerts.clear(line, DRIFT, "the drift has grown")
    if rise > _OPENS:
        store.logs.alerts.open(line, DRIFT, f"The pictures have drifted: {state}.", version)
    elif rise < _CLEARS:
        store.logs.alerts.clear(line, DRIFT, state)
    return Result(outcome="done", reason=f"measured {len(fresh)} pictures; {state}", version=version)


def _measure(standing: Standing, keys: Sequence[str]) -> list[Measurement]:
    version = standing.activation.baseline_version
    # It may have been fitted on those that earlier versions judged.
    samples = [sample for sample in standing.samples("sample", keys) if sample.model_version >= version]
    if not samples:
        return []
    model, features = standing.baseline_model, features_of(samples, standing.engine)
    measures = measure(model.card.fusion, evidence_of(model.terms, features), features)
    return [
        Measurement(
            key=key_of(sample.key, version),
            line=sample.line,
            image_key=sample.key,
            image_id=sample.image_id,
            decided_at=sample.decided_at,
            tags=sample.tags,
            baseline_version=version,
            measures={name: float(values[index]) for name, values in measures.items()},
        )
        for index, sample in enumerate(samples)
    ]


def _retreat(standing: Standing) -> bool:
    """Go back to the approved version if the live one passes a local fault that has outgrown the budget.

    A model that has learned a faint mark also passes a plain one, so it is not enough to stop adapting.
    """
    activation, approved = standing.activation, standing.baseline
    if activation.kind == "rollback" or not standing.refitted:
        return False
    latest = standing.latest(_LEAST_PICTURES)
    if not latest:
        return False
    local = standing.yardstick(latest.examples.features).local
    passed = (local > approved.threshold) & latest.accepted.numpy()
    if (
        statistics.median(local) <= approved.usual_score + LOCAL_BUDGET * approved.reach
        or passed.mean() < _PASSED
    ):
        return False
    reason = "back to the approved version, since the adapted one passed a growing fault"
    standing.store.models.activate(
        standing.line,
        activation.baseline_version,
        by="drift",
        reason=reason,
        kind="promotion",
        expected=activation,
    )
    return True


def _clear_if_superseded(standing: Standing) -> None:
    alerts, version = standing.store.logs.alerts, standing.activation.baseline_version
    alert = alerts.current().get((standing.line, DRIFT))
    if alert and alert.opened.version != version:
        alerts.clear(standing.line, DRIFT, f"drift is now measured from version {version}")


def _median(latest: Sequence[Mapping[str, float]], name: str) -> float:
    return statistics.median(each[name] for each in latest)


def _where(latest: Sequence[Mapping[str, float]], card: Card) -> str:
    def change(name: str) -> float:
        return _median(latest, name) / max(statistics.median(card.usual[name]), 1e-9) - 1

    region = max((cell.name for cell in HYPEREDGES[CELLS]), key=change)
    exposure = ", ".join(f"{name} {change(name):+.0%}" for name in ("brightness", "sharpness"))
    return f"{exposure}, most change at {region}"
