"""What the workers of this process tell Prometheus. Only a line that has a model is ever a label."""

from collections import Counter as Tally
from collections.abc import Sequence

from prometheus_client import Counter, Gauge, Histogram

from normalworld.messages import Decision

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)

VERDICTS = Counter("normalworld_verdicts", "Verdicts given, replays apart.", ["line", "verdict"])
LATE = Counter("normalworld_late", "Verdicts given after their line's deadline.", ["line"])
REPLAYS = Counter("normalworld_replays", "Stored verdicts that were published again.")
LOST = Counter("normalworld_lost_images", "Images that the broker deleted before a worker took them.")
LAG_IMAGES = Gauge("normalworld_lag_images", "Images in this worker's partitions that are not yet done.")
LAG_SECONDS = Gauge("normalworld_lag_seconds", "From sending to verdict, for the latest image.", ["line"])
MODEL_VERSION = Gauge("normalworld_model_version", "The version that gave the latest verdict.", ["line"])
RUNNING = Gauge("normalworld_workers_running", "Workers that are taking images.")
STALLED = Gauge("normalworld_steps_stalled", "Steps that are waiting out a fault of disk, broker or device.")

_STAGES = Histogram(
    "normalworld_stage_seconds", "The time of each stage for a batch.", ["stage"], buckets=_SECONDS
)
DECODE, SCORE, STORE, PUBLISH = map(_STAGES.labels, ("decode", "score", "store", "publish"))


def count(decisions: Sequence[Decision]) -> None:
    fresh = [decision for decision in decisions if not decision.replayed]
    REPLAYS.inc(len(decisions) - len(fresh))
    outcomes = Tally((each.line if each.model_version else "", each.verdict, each.late) for each in fresh)
    for (line, verdict, late), number in outcomes.items():
        VERDICTS.labels(line, verdict).inc(number)
        LATE.labels(line).inc(number * late)
    for line, latest in {each.line: each for each in fresh if each.model_version}.items():
        MODEL_VERSION.labels(line).set(latest.model_version or 0)
        if latest.sent_at:
            LAG_SECONDS.labels(line).set(max((latest.decided_at - latest.sent_at).total_seconds(), 0))


def ready() -> bool:
    """Whether a worker is taking images, and none is waiting out a fault."""
    running, stalled = (next(iter(gauge.collect())).samples[0].value for gauge in (RUNNING, STALLED))
    return running > 0 and not stalled
