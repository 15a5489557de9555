"""Running a job, and the record of every run."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime

from prometheus_client import Counter, Histogram

from normalworld.errors import ConflictError, NormalworldError
from normalworld.jobs import upkeep
from normalworld.records import JobName, Result, Run
from normalworld.settings import Settings
from normalworld.store.store import Store
from normalworld.store.views import literal
lazy from normalworld.jobs.drift import check_drift
lazy from normalworld.jobs.recalibrate import recalibrate
lazy from normalworld.jobs.refit import refit
lazy from normalworld.model.engine import Engine

log = logging.getLogger(__name__)

FAILURES_BEFORE_ALERT = 3

_RUNS = Counter("normalworld_job_runs", "Runs of jobs that have ended.", ["job", "outcome"])
_SECONDS = Histogram(
    "normalworld_job_seconds", "How long a run took.", ["job"], buckets=(0.1, 1, 3, 10, 30, 100, 300, 1000)
)


class Jobs:
    """Threads may share it. Unless it is given an engine, it makes one when a job first needs it."""

    def __init__(self, settings: Settings, store: Store, engine: Engine | None = None) -> None:
        self._settings = settings
        self._store = store
        self._lock = threading.Lock()
        self._engine = engine

    def run(self, job: JobName, line: str | None = None) -> Run:
        return run_job(self._store, job, line, lambda: self._work(job, line))

    def _work(self, job: JobName, line: str | None) -> Result:
        if line is None:
            return {"compact": upkeep.compact, "expire": upkeep.expire}[job](self._store, self._settings)
        with self._lock:
            self._engine = self._engine or Engine(self._settings)
        work = {"recalibrate": recalibrate, "refit": refit, "drift": check_drift}[job]
        return work(self._store, self._engine, self._settings, line)


def run_job(store: Store, job: JobName, line: str | None, work: Callable[[], Result]) -> Run:
    """Do the work and record how it ended. Only a store that cannot take the record raises an error."""
    started_at, started = datetime.now(UTC), time.monotonic()
    result = _attempt(work)
    _RUNS.labels(job, result.outcome).inc()
    _SECONDS.labels(job).observe(time.monotonic() - started)
    reason = result.reason.encode(errors="backslashreplace").decode()
    run = Run(line=line, job=job, started_at=started_at, **vars(result) | {"reason": reason})
    store.logs.job_runs.add([run])
    if run.outcome != "failed":
        store.logs.alerts.clear(line, f"{job}_failing", f"{job} works again")
    elif _keeps_failing(store, run):
        message = f"{job} has failed {FAILURES_BEFORE_ALERT} times in a row: {run.reason}"
        store.logs.alerts.open(line, f"{job}_failing", message)
    return run


def describe(run: Run) -> str:
    of_line = "" if run.line is None else f" of line {run.line!r}"
    version = "" if run.version is None else f", version {run.version}"
    return f"{run.job}{of_line}: {run.outcome}{version}. {run.reason[:1].upper()}{run.reason[1:]}"


def _attempt(work: Callable[[], Result]) -> Result:
    try:
        return work()
    except ConflictError as error:
        return Result(outcome="unchanged", reason=f"another process acted first: {error}")
    except NormalworldError as error:
        return Result(outcome="failed", reason=str(error))
    except Exception as error:
        log.exception("A job met a fault")
        return Result(outcome="failed", reason=f"{type(error).__name__}: {error}")


def _keeps_failing(store: Store, run: Run) -> bool:
    line = "NULL" if run.line is None else literal(run.line)
    latest = store.query(
        f"SELECT outcome FROM job_runs WHERE job = {literal(run.job)} AND line IS NOT DISTINCT FROM {line} "
        f"ORDER BY recorded_at DESC LIMIT {FAILURES_BEFORE_ALERT}"
    )
    return bool(latest["outcome"].to_pylist() == ["failed"] * FAILURES_BEFORE_ALERT)
