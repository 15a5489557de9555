"""A line's latest parts, and its scores over time."""

from datetime import UTC, datetime, timedelta
from typing import Any

from normalworld.console.charts import Chart, Series, model_changes
from normalworld.console.flow import COUNTS, Counts, moment, rows
from normalworld.store.samples import Kind, Sample
from normalworld.store.store import Store
from normalworld.store.views import literal

LATEST = "latest parts"
SPANS = {
    "hour": timedelta(hours=1),
    "8 hours": timedelta(hours=8),
    "day": timedelta(days=1),
    "week": timedelta(weeks=1),
}
_POINTS = 300


def latest_parts(store: Store, line: str, last: datetime | None) -> list[dict[str, Any]]:
    """As many as a chart shows, latest first, from at most a day. `last` is the latest's time, if known."""
    of_line = f"FROM inspections WHERE line = {literal(line)}"
    last = last or rows(store, f"SELECT max(decided_at) AS last {of_line}")[0]["last"]
    parts: list[dict[str, Any]] = []
    for seconds in (30, 600, 7200, 86_400):
        if last is None or len(parts) == _POINTS:
            break
        parts = rows(
            store,
            f"""SELECT decided_at, image_id, verdict, score, threshold, branch, regions[1].name AS region,
                       reason, late
                {of_line} AND decided_at > {moment(last - timedelta(seconds=seconds))}
                ORDER BY decided_at DESC LIMIT {_POINTS}""",
        )
    return parts


def latest_pictures(store: Store, line: str, count: int) -> list[Sample]:
    kinds: tuple[Kind, ...] = ("sample", "flagged")
    kept = {
        sample.key: sample
        for kind in kinds
        for sample in store.samples.read(line, kind, store.samples.keys(line, kind)[-count:])
    }
    return sorted(kept.values(), key=lambda sample: sample.decided_at, reverse=True)[:count]


def of_parts(store: Store, line: str, latest_first: list[dict[str, Any]]) -> tuple[Counts, Chart]:
    """A dot for each part."""
    parts = latest_first[::-1]
    times, verdicts = [part["decided_at"].timestamp() for part in parts], [part["verdict"] for part in parts]

    def scores(verdict: str) -> list[float | None]:
        return [part["score"] if part["verdict"] == verdict else None for part in parts]

    series = [
        Series(label="Accepted", style="dots", tone="good", values=scores("accept")),
        Series(label="Rejected", style="dots", tone="bad", values=scores("reject")),
        Series(label="Threshold", style="limit", tone="ink", values=[part["threshold"] for part in parts]),
    ]
    counts = Counts(len(parts), verdicts.count("accept"), verdicts.count("reject"))
    marks = model_changes(store, line, times[0])
    return counts, Chart(start=times[0], end=times[-1], times=times, series=series, marks=marks)


def over(store: Store, line: str, span: timedelta) -> tuple[Counts, Chart]:
    """A point for each equal step of a span that ends now."""
    end, step = datetime.now(UTC), span // _POINTS // timedelta(microseconds=1)
    steps = rows(
        store,
        f"""SELECT epoch_us(decided_at) // {step} AS step, {COUNTS}, min(threshold) AS threshold,
                   avg(score) FILTER (verdict = 'accept') AS accepted,
                   max(score) FILTER (verdict = 'reject') AS rejected
            FROM inspections WHERE line = {literal(line)} AND decided_at > {moment(end - span)}
            GROUP BY ALL ORDER BY step""",
    )

    def column(name: str) -> list[float | None]:
        return [each[name] for each in steps]

    start = (end - span).timestamp()
    return Counts.of(steps), Chart(
        start=start,
        end=end.timestamp(),
        times=[(each["step"] + 0.5) * step / 1e6 for each in steps],
        series=[
            Series(label="Mean of the accepted", style="dots", tone="good", values=column("accepted")),
            Series(label="Highest rejected", style="dots", tone="bad", values=column("rejected")),
            Series(label="Threshold", style="limit", tone="ink", values=column("threshold")),
        ],
        marks=model_changes(store, line, start),
    )
