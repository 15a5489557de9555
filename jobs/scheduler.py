"""Runs each job when it is due."""

import logging
import math
import threading
import time
from datetime import UTC, datetime
from functools import partial

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler

from normalworld.errors import NormalworldError
from normalworld.jobs.feedback_topic import take_feedback
from normalworld.jobs.herald import clear_removed
from normalworld.jobs.loops import attempt, beside, repeat
from normalworld.jobs.runs import Jobs, describe
from normalworld.jobs.timetable import RETRY, Task, Timetable
from normalworld.jobs.watch import watch_loops
from normalworld.records import JobName
from normalworld.settings import Settings
from normalworld.store.store import Store
lazy from normalworld.model.engine import Engine

log = logging.getLogger(__name__)

TICK_SECONDS = 2.0
# A line has one job in a pool at a time, so with two threads a slow line holds up no other. The jobs that
# make candidates share a pool, since two at once for one line would only conflict.
_POOLS: dict[JobName, str] = {
    "recalibrate": "adaptation",
    "refit": "adaptation",
    "drift": "drift",
    "compact": "upkeep",
    "expire": "upkeep",
}
_THREADS = 2
_LEVELS = {"promoted": logging.INFO, "held": logging.WARNING, "failed": logging.ERROR}
# APScheduler waits by the wall clock, which may jump. So it is only given work whose time has long come.
_AT_ONCE = datetime.fromtimestamp(0, UTC)


def run_scheduler(
    settings: Settings, store: Store, stop: threading.Event, engine: Engine | None = None
) -> None:
    """Run jobs, keep watch and take feedback until `stop` is set. Jobs that have begun are finished."""
    dispatcher = _Dispatcher(Jobs(settings, store, engine), Timetable(settings, store), stop)
    feedback = [partial(take_feedback, settings, store, stop)] if settings.broker else []
    with beside(stop, *watch_loops(settings, store, stop), *feedback):
        attempt("Clearing old alerts", partial(clear_removed, settings, store))
        dispatcher.scheduler.start()
        try:
            repeat("Scheduling jobs", dispatcher.tick, TICK_SECONDS, stop)
        finally:
            stop.set()
            # This waits for APScheduler's own thread, which fails if it is stopped while it hands out a job.
            dispatcher.scheduler.remove_all_jobs()
            dispatcher.scheduler.shutdown()


class _Dispatcher:
    def __init__(self, jobs: Jobs, timetable: Timetable, stop: threading.Event) -> None:
        self._jobs = jobs
        self._timetable = timetable
        self._stop = stop
        self._busy: set[tuple[str, str | None]] = set()
        self._started: dict[Task, float] = {}
        self.scheduler = BackgroundScheduler(
            executors={pool: ThreadPoolExecutor(_THREADS) for pool in set(_POOLS.values())}, timezone=UTC
        )

    def tick(self) -> None:
        now, due = time.monotonic(), self._timetable.due(datetime.now(UTC))
        for task in sorted(due, key=lambda task: self._started.get(task, -math.inf)):
            seat = _POOLS[task.job], task.line
            # A run that could not be recorded is still due, and so is one that a wrong clock recorded.
            pause = min(self._timetable.interval(task.job), RETRY).total_seconds()
            if seat not in self._busy and now - self._started.get(task, -math.inf) >= pause:
                self._busy.add(seat)
                self._started[task] = now
                self.scheduler.add_job(
                    self._run, "date", [task], run_date=_AT_ONCE, misfire_grace_time=None, executor=seat[0]
                )

    def _run(self, task: Task) -> None:
        try:
            # Another scheduler may have run it while it waited for a thread.
            if not self._stop.is_set() and task in self._timetable.due(datetime.now(UTC)):
                run = self._jobs.run(*task)
                log.log(_LEVELS.get(run.outcome, logging.DEBUG), "%s", describe(run))
        except NormalworldError as error:
            log.error("A run of %s was not recorded: %s", task.job, error)
        finally:
            self._busy.discard((_POOLS[task.job], task.line))
