"""Raises and clears the alerts that need no model: bursts, silent and frozen cameras, and stopped jobs."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from normalworld.errors import StoreError
from normalworld.jobs import symptoms
from normalworld.jobs.loops import attempt
from normalworld.jobs.symptoms import SAME_PICTURES, STILL_PARTS, WINDOWS, Finding
from normalworld.jobs.timetable import Timetable
from normalworld.settings import Settings
from normalworld.store.model_rows import spread
from normalworld.store.store import Store

_MEASURES = ("score", "brightness", "sharpness")
# Parts from before the lookout began count if they are this recent.
_MEMORY = timedelta(hours=1)
# Longer than the time between two looks, so that all who see one burst report it once.
_SHORTEST_BURST = timedelta(minutes=2)
# A part may rest before a fast camera for a while.
_STILL_SECONDS = 60.0
# Time for a scheduler to start and work through what is due.
_OVERDUE_SECONDS = 15 * 60.0
# A stray image that names no line is not worth an alert.
_STRAYS_BEFORE_ALERT, _STRAY_SECONDS = 5, 10 * 60.0


class Now(NamedTuple):
    # Waits are measured on the steady clock, so a jump of the other raises no alert.
    wall: datetime
    steady: float


class _Baseline(NamedTuple):
    version: int
    false_reject_rate: float
    spreads: dict[str, float]


@dataclass
class _Trace:
    """A line's latest parts, of which the last `fresh` have not been looked at."""

    parts: pa.Table
    last_at: datetime
    heard: float
    fresh: int = 0
    # Whether they all date from before the lookout began.
    inherited: bool = False
    still_since: float | None = None
    baseline: _Baseline | None = None


def _now() -> Now:
    return Now(datetime.now(UTC), time.monotonic())


def _copy_of_latest(parts: pa.Table) -> pa.Table:
    """A slice would keep alive the whole row group that it was cut from."""
    return parts.take(np.arange(max(len(parts) - WINDOWS[-1], 0), len(parts)))


class Lookout:
    """Any number may watch one store: each opens or clears an alert only on evidence that all can see."""

    def __init__(self, settings: Settings, store: Store, clock: Callable[[], Now] = _now) -> None:
        self._settings = settings
        self._store = store
        self._clock = clock
        self._alerts = store.logs.alerts
        self._rows = store.tail("inspections", ["line", "decided_at", "verdict", "content_hash", *_MEASURES])
        self._timetable = Timetable(settings, store)
        self._traces: dict[str, _Trace] = {}
        self._begun = False
        self._strays, self._stray_heard = 0, clock().steady
        self._overdue_since: float | None = None

    def look(self) -> None:
        now = self._clock()
        attempt("Checking that jobs run", lambda: self._report(None, "jobs_stopped", self._jobs(now), now))
        self._take_in(now)
        self._report(None, "errors", self._stray_images(now), now)
        for line, trace in self._traces.items():
            attempt(f"Checking line {line!r}", partial(self._check, line, trace, now))
            trace.parts, trace.fresh = _copy_of_latest(trace.parts), 0

    def _take_in(self, now: Now) -> None:
        rows, first, self._begun = self._rows.read(), not self._begun, True
        if rows is None:
            return
        lines = self._store.models.running_lines()
        for line in set(lines) & set(rows["line"].unique().to_pylist()):
            own = rows.filter(pc.equal(rows["line"], line))
            trace = self._traces.setdefault(line, _Trace(own.schema.empty_table(), now.wall, now.steady))
            trace.last_at, trace.heard, trace.inherited = own["decided_at"][-1].as_py(), now.steady, first
            if first:
                own = own[-WINDOWS[-1] :]
                own = own.filter(pc.greater_equal(own["decided_at"], now.wall - _MEMORY))
            trace.parts = pa.concat_tables([trace.parts, own], promote_options="default")
            trace.fresh += len(own)
        # All names that are no line's share one alert, since a sender can make up any number of them.
        strays = len(rows) - pc.is_in(rows["line"], pa.array(lines, pa.string())).to_numpy().sum()
        if strays and not first:
            self._strays, self._stray_heard = self._strays + int(strays), now.steady

    def _check(self, line: str, trace: _Trace, now: Now) -> None:
        self._report(line, "silent", self._silence(line, trace, now), now)
        if trace.fresh:
            for name, finding in self._symptoms(line, trace, now):
                self._report(line, name, finding, now)

    def _symptoms(self, line: str, trace: _Trace, now: Now) -> Iterator[tuple[str, Finding | None]]:
        def burst(verdict: str, tolerated: float, what: str) -> Finding | None:
            hits = pc.equal(trace.parts["verdict"], verdict).to_numpy()
            return symptoms.burst(hits, trace.fresh, tolerated, what)

        yield "errors", burst("error", symptoms.TOLERATED_ERROR_RATE, "could not be scored")
        baseline = self._baseline(line, trace)
        tolerated = symptoms.tolerated_reject_rate(baseline.false_reject_rate)
        yield "rejects", burst("reject", tolerated, "were rejected")
        yield "frozen", self._frozen(trace, baseline, now)

    def _baseline(self, line: str, trace: _Trace) -> _Baseline:
        activation = self._store.models.in_force(line)
        assert activation is not None
        if trace.baseline is None or trace.baseline.version != activation.baseline_version:
            card = self._store.model_rows.card(line, activation.baseline_version)
            spreads = {name: spread(usual) for name, usual in card.get("usual", {}).items()}
            trace.baseline = _Baseline(activation.baseline_version, card["false_reject_rate"], spreads)
        return trace.baseline

    def _frozen(self, trace: _Trace, baseline: _Baseline, now: Now) -> Finding | None:
        scored = (
            trace.parts[-max(trace.fresh, STILL_PARTS) :].select(["content_hash", *_MEASURES]).drop_null()
        )
        if len(scored) < SAME_PICTURES:
            return None
        if len(scored["content_hash"][-SAME_PICTURES:].unique()) == 1:
            return Finding(True, f"the last {SAME_PICTURES} pictures are the same, byte for byte")
        still = symptoms.stillness({name: scored[name].to_numpy() for name in _MEASURES}, baseline.spreads)
        if not still:
            trace.still_since = None
            return Finding(False, "the pictures change again") if still is False else None
        trace.still_since = now.steady if trace.still_since is None else trace.still_since
        if now.steady - trace.still_since < _STILL_SECONDS:
            return None
        return Finding(True, "the scene no longer changes: pictures differ far less than good parts do")

    def _silence(self, line: str, trace: _Trace, now: Now) -> Finding | None:
        minutes, alert = (
            self._settings.of_line(line).silent_minutes,
            self._alerts.current().get((line, "silent")),
        )
        if not minutes:
            return Finding(False, "silent_minutes is 0")
        quiet = now.steady - trace.heard >= 60 * minutes
        if (
            alert
            and not quiet
            and (trace.last_at > alert.opened.recorded_at if trace.inherited else trace.fresh)
        ):
            return Finding(False, "pictures arrive again")
        if (quiet or alert) and self._changed_over(line, trace):
            trace.heard = now.steady
            return Finding(False, "its camera now feeds another line")
        if quiet:
            since = f"{trace.last_at:%Y-%m-%d %H:%M} UTC"
            return Finding(
                True, f"no picture has been inspected since {since}: check the camera and the workers"
            )
        return None

    def _changed_over(self, line: str, trace: _Trace) -> bool:
        """Whether the line has lost its last camera or topic to another, and has had no pictures since."""
        feeds: dict[str, str | None] = {}
        left_at = None
        for change in self._store.logs.changeovers.read():
            left_at = change.recorded_at if feeds.get(change.source) == line else left_at
            feeds[change.source] = change.line
        return left_at is not None and line not in feeds.values() and trace.last_at < left_at + _MEMORY

    def _stray_images(self, now: Now) -> Finding | None:
        if now.steady - self._stray_heard >= _STRAY_SECONDS:
            self._strays = 0
            return Finding(False, "every image has named a line with a live model for ten minutes")
        if self._strays >= _STRAYS_BEFORE_ALERT:
            return Finding(True, f"{self._strays:,} images named no line, or one that has no live model")
        return None

    def _jobs(self, now: Now) -> Finding | None:
        try:
            cause = ", ".join(self._timetable.overdue(now.wall))
            cause = cause and f"these jobs are not being run: {cause}. Is a scheduler running?"
        except StoreError as error:
            cause = f"no scheduler can tell which jobs are due: {error}"
        if not cause:
            self._overdue_since = None
            return Finding(False, "all jobs run again")
        self._overdue_since = now.steady if self._overdue_since is None else self._overdue_since
        if now.steady - self._overdue_since < _OVERDUE_SECONDS:
            return None
        return Finding(True, cause)

    def _report(self, line: str | None, name: str, finding: Finding | None, now: Now) -> None:
        if finding is None:
            return
        if finding.present:
            self._alerts.open(line, name, finding.message)
        elif alert := self._alerts.current().get((line, name)):
            young = abs(now.wall - alert.opened.recorded_at) < _SHORTEST_BURST
            if not (young and name in ("rejects", "errors")):
                self._alerts.clear(line, name, finding.message)
