"""How each line has been running in the last hour."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, Self

from normalworld.store.alerts import Alert
from normalworld.store.store import Store
from normalworld.store.views import literal

COUNTS = """count(*) AS parts, count(*) FILTER (verdict = 'accept') AS accepts,
            count(*) FILTER (verdict = 'reject') AS rejects"""
_RUNNING = timedelta(minutes=2)


def rows(store: Store, sql: str) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = store.query(sql).to_pylist(maps_as_pydicts="strict")
    return found


def moment(time: datetime) -> str:
    """As a constant, by which DuckDB skips the files and row groups of other times."""
    return f"TIMESTAMPTZ {literal(time.isoformat())}"


class Counts(NamedTuple):
    parts: int
    accepts: int
    rejects: int

    @classmethod
    def of(cls, groups: Sequence[dict[str, Any]]) -> Self:
        """From rows with the columns of `COUNTS`."""
        return cls(*(sum(group[name] for group in groups) for name in cls._fields))

    @property
    def errors(self) -> int:
        return self.parts - self.accepts - self.rejects


@dataclass(frozen=True)
class Flow:
    counts: Counts = field(default=Counts(0, 0, 0))
    # By how many minutes ago.
    minutes: dict[int, Counts] = field(default_factory=dict)
    last: datetime | None = None
    # In the last minute: parts a second, and the mean seconds from sending to decision.
    rate: float = 0.0
    lag: float | None = None


class State(NamedTuple):
    text: str
    tone: str


class Status(NamedTuple):
    line: str
    version: int | None
    state: State
    flow: Flow
    alerts: list[Alert]


def flows(store: Store, lines: Sequence[str], *, others: bool = False) -> dict[str | None, Flow]:
    """Of these lines and, with `others`, of all the rest together under `None`."""
    now, named = datetime.now(UTC), f"line IN ({', '.join(map(literal, lines)) or 'NULL'})"
    minutes = rows(
        store,
        f"""SELECT CASE WHEN {named} THEN line END AS known,
                   greatest(epoch_us({moment(now)}) - epoch_us(decided_at), 0) // 60_000_000 AS age, {COUNTS},
                   min(decided_at) AS first, max(decided_at) AS last,
                   avg(greatest(epoch_us(decided_at) - epoch_us(sent_at), 0)) / 1e6 AS lag
            FROM inspections WHERE decided_at > {moment(now - timedelta(hours=1))} AND ({others} OR {named})
            GROUP BY ALL ORDER BY age""",
    )
    by_line: dict[str | None, list[dict[str, Any]]] = {}
    for minute in minutes:
        by_line.setdefault(minute["known"], []).append(minute)
    return {line: _flow(found, now) for line, found in by_line.items()}


def _flow(minutes: list[dict[str, Any]], now: datetime) -> Flow:
    latest, rate, lag = minutes[0], 0.0, None
    if latest["age"] == 0:
        # A line that has only just started has not had the whole minute.
        seconds = 60 if len(minutes) > 1 else max((now - latest["first"]).total_seconds(), 1)
        rate, lag = latest["parts"] / seconds, latest["lag"]
    by_age = {minute["age"]: Counts.of([minute]) for minute in minutes}
    return Flow(Counts.of(minutes), by_age, latest["last"], rate, lag)


def status(store: Store, line: str, flow: Flow | None, alerts: Iterable[Alert]) -> Status:
    flow, version = flow or Flow(), store.models.live(line)
    own = [alert for alert in alerts if alert.opened.line == line]
    running = flow.last is not None and datetime.now(UTC) - flow.last < _RUNNING
    if version is None:
        state = State("No live model", "warn")
    elif any(not alert.acknowledged for alert in own):
        state = State("Needs attention", "bad")
    elif not running:
        state = State("Idle", "idle")
    elif (latest := flow.minutes[min(flow.minutes)]).errors == latest.parts:
        state = State("Not scoring", "bad")
    else:
        state = State("Running, with an alert", "warn") if own else State("Running", "good")
    return Status(line, version, state, flow, own)
