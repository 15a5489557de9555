"""How far a line's pictures have moved from those of its baseline, in the baseline's own spreads."""

from collections import defaultdict
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from normalworld.console.charts import Chart, Series, model_changes
from normalworld.console.flow import moment, rows
from normalworld.messages import ENERGIES
from normalworld.store.store import Store
from normalworld.store.views import literal

# Each with the seconds that one point stands for.
SPANS = {
    "hour": (timedelta(hours=1), 120),
    "day": (timedelta(days=1), 1800),
    "week": (timedelta(weeks=1), 21_600),
    "month": (timedelta(days=30), 86_400),
}
# The present state is that of the latest periods which together have this many pictures.
_ENOUGH = 50
_PICTURES_A_PERIOD = 60
_CHARTED = ("score", "brightness", "sharpness")


class Drift(NamedTuple):
    baseline: int
    # The present state: on how many pictures it rests, and the shift of each measure.
    pictures: int
    shifts: dict[str, float]
    charts: dict[str, Chart]

    @property
    def energies(self) -> dict[str, float]:
        return {name: self.shifts[name] for name in ENERGIES if name in self.shifts}

    @property
    def cells(self) -> list[tuple[int, int, float]]:
        """Row, column and shift of the 4 x 4 regions, the most moved first."""
        names = {
            f"row {row}, column {column}": (row, column) for row in range(1, 5) for column in range(1, 5)
        }
        found = [(*place, self.shifts[name]) for name, place in names.items() if name in self.shifts]
        return sorted(found, key=lambda cell: -abs(cell[2]))


def usual_span(store: Store, line: str) -> str:
    """The hour for a line that is younger than that, and otherwise the day."""
    first = store.models.manifest(line, store.models.versions(line)[0])
    return "hour" if datetime.now(UTC) - first.created_at < SPANS["hour"][0] else "day"


def drift(store: Store, line: str, span: str) -> Drift | None:
    """Since the baseline that is in force. `None` if nothing has been measured against it in the span."""
    if not (in_force := store.models.in_force(line)):
        return None
    (length, seconds), end = SPANS[span], datetime.now(UTC)
    found = rows(
        store,
        f"""SELECT epoch(period) AS time, measure, pictures, shift
            FROM drift('{seconds} seconds', since := {moment(end - length)}, sample := {_PICTURES_A_PERIOD})
            WHERE line = {literal(line)} AND baseline_version = {in_force.baseline_version}
            ORDER BY time""",
    )
    by_measure: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for row in found:
        by_measure[row["measure"]].append(row)
    if "score" not in by_measure:
        return None
    since = pictures = 0
    for row in reversed(by_measure["score"]):
        if pictures < _ENOUGH:
            since, pictures = row["time"], pictures + row["pictures"]
    shifts = {
        measure: sum(row["shift"] * row["pictures"] for row in recent)
        / sum(row["pictures"] for row in recent)
        for measure, periods in by_measure.items()
        if (recent := [row for row in periods if row["time"] >= since and row["shift"] is not None])
    }
    start, now = found[0]["time"], end.timestamp()
    marks = model_changes(store, line, start)

    def chart(periods: list[dict[str, Any]]) -> Chart:
        # Each point is in the middle of what has passed of its period. The limits run from edge to edge.
        times = [start, *((row["time"] + min(row["time"] + seconds, now)) / 2 for row in periods), now]
        shift = [None, *(row["shift"] for row in periods), None]
        series = [
            Series(label="Shift", style="line", tone="accent", values=shift),
            Series(label="Usual spread", style="limit", tone="faint", values=[1] * len(times)),
            Series(label="", style="limit", tone="faint", values=[-1] * len(times)),
        ]
        return Chart(start=start, end=now, times=times, series=series, marks=marks)

    charts = {measure: chart(by_measure[measure]) for measure in _CHARTED if measure in by_measure}
    return Drift(in_force.baseline_version, pictures, shifts, charts)
