"""Which jobs are due, as the store tells it."""

import threading
from datetime import datetime, timedelta
from typing import NamedTuple

from normalworld.records import JobName
from normalworld.settings import Settings
from normalworld.store.store import Store

LINE_JOBS: tuple[JobName, ...] = ("drift", "recalibrate", "refit")
STORE_JOBS: tuple[JobName, ...] = ("compact", "expire")
# A job that failed is due again this soon, if its interval is longer.
RETRY = timedelta(minutes=10)


class Task(NamedTuple):
    job: JobName
    line: str | None


class Timetable:
    """Threads may share it."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._runs = store.tail("job_runs", ["job", "line", "recorded_at", "outcome"])
        self._lock = threading.Lock()
        self._latest: dict[Task, tuple[datetime, str]] = {}

    def interval(self, job: JobName) -> timedelta:
        return timedelta(minutes=getattr(self._settings.jobs, f"{job}_minutes"))

    def due(self, now: datetime) -> list[Task]:
        """A run that lies in the future is one from before the clock was set back, and ages the same way."""
        latest = self._catch_up()

        def is_due(task: Task) -> bool:
            if task not in latest:
                return True
            (ended, outcome), interval = latest[task], self.interval(task.job)
            return abs(now - ended) >= (min(interval, RETRY) if outcome == "failed" else interval)

        return list(filter(is_due, self._tasks()))

    def overdue(self, now: datetime) -> list[JobName]:
        """The jobs that have not run, for any line, within two intervals."""
        recent = {
            task.job
            for task, (ended, _) in self._catch_up().items()
            if abs(now - ended) <= 2 * self.interval(task.job)
        }
        return sorted({task.job for task in self._tasks()} - recent)

    def _tasks(self) -> list[Task]:
        lines = self._store.models.running_lines()
        return [Task(job, line) for job in LINE_JOBS for line in lines] + [
            Task(job, None) for job in STORE_JOBS
        ]

    def _catch_up(self) -> dict[Task, tuple[datetime, str]]:
        with self._lock:
            if rows := self._runs.read():
                last = [("recorded_at", "last"), ("outcome", "last")]
                for row in rows.group_by(["job", "line"], use_threads=False).aggregate(last).to_pylist():
                    self._latest[Task(row["job"], row["line"])] = row["recorded_at_last"], row["outcome_last"]
            return dict(self._latest)
