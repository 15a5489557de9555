"""All the logs of a store."""

from typing import Any

from normalworld.records import Changeover, Event, Label, Measurement, Run
from normalworld.store.alerts import Alerts
from normalworld.store.disk import Disk
from normalworld.store.inspections import Inspections
from normalworld.store.journal import Journal
from normalworld.store.log import Log


class Logs:
    def __init__(self, disk: Disk) -> None:
        self.inspections = Inspections(disk)
        self.events = Journal(disk, "events", Event)
        self.labels = Journal(disk, "labels", Label)
        self.job_runs = Journal(disk, "job_runs", Run)
        self.measurements = Journal(disk, "measurements", Measurement)
        self.changeovers = Journal(disk, "changeovers", Changeover)
        self.alerts = Alerts(self.events)

    def all(self) -> list[Log[Any]]:
        journals = self.events, self.labels, self.job_runs, self.measurements, self.changeovers
        return [self.inspections.log, *(journal.log for journal in journals)]

    def close(self) -> None:
        for log in self.all():
            log.compactor.close()
