"""Turning a worker's troubles into alerts, on a thread of its own."""

import logging
import math
import threading
import time
from collections import deque
from datetime import UTC, datetime

from normalworld.errors import StoreError
from normalworld.store.store import Store
from normalworld.transport.base import Channel
from normalworld.workers import metrics
from normalworld.workers.lines import Lines

log = logging.getLogger(__name__)

TURN_SECONDS = 1.0
# A worker lags when the images that were waiting this long ago outnumber those that it has done since.
LAG_SECONDS = 30.0
_LOSS_SECONDS = 60.0
_TIDY_SECONDS = 600.0
LAG, LOST, MODEL = "lag", "lost images", "model"


class Reporter:
    """What cannot be written to the store is kept for the next turn."""

    def __init__(self, store: Store, lines: Lines, channel: Channel, *, serving: bool) -> None:
        # The worker adds to this.
        self.done = 0
        self._store = store
        self._lines = lines
        self._channel = channel
        self._serving = serving
        self._models: dict[str, tuple[int | None, str | None]] = {}
        self._lost_seen = self._lost_told = 0
        # Times, each with what `done` will be once the images then waiting are done.
        self._goals: deque[tuple[float, int]] = deque()
        self._lagging: bool | None = None
        self._lag_told_at = self._loss_told_at = -math.inf
        self._tidied_at = time.monotonic()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="reporter", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        stopping = False
        while not stopping:
            stopping = self._stop.wait(TURN_SECONDS)
            try:
                if self._serving:
                    self._report_backlog()
                self._report_models()
            except StoreError as error:
                log.debug("An alert was not stored: %s", error)

    def _report_backlog(self) -> None:
        waiting, lost = self._channel.backlog()
        metrics.LAG_IMAGES.set(waiting)
        if lost > self._lost_seen:
            metrics.LOST.inc(lost - self._lost_seen)
            log.error("The broker deleted %d images before any worker saw them", lost - self._lost_seen)
            self._lost_seen = lost
        now, goal = time.monotonic(), None
        if lost > self._lost_told and (now - self._loss_told_at > _LOSS_SECONDS or self._stop.is_set()):
            self._tell_loss(lost - self._lost_told)
            self._lost_told, self._loss_told_at = lost, now
        if now - self._tidied_at > _TIDY_SECONDS:
            self._clear_old_loss()
            self._tidied_at = now
        self._goals.append((now, self.done + waiting))
        while self._goals and now - self._goals[0][0] >= LAG_SECONDS:
            goal = self._goals.popleft()[1]
        if goal is not None:
            self._tell_lag(waiting if self.done < goal else 0, now)

    def _tell_loss(self, count: int) -> None:
        """Each loss is an alert of its own, which replaces the one before."""
        alerts = self._store.logs.alerts
        alerts.clear(None, LOST, "more images were lost")
        alerts.open(
            None,
            LOST,
            f"The broker deleted {count:,} images before any worker saw them, so they have no verdict "
            f"({self._lost_seen:,} in all since this worker started, by {datetime.now(UTC):%F %T} UTC). "
            "Add workers, or raise the topic's retention.",
        )

    def _clear_old_loss(self) -> None:
        alerts = self._store.logs.alerts
        alert = alerts.current().get((None, LOST))
        if alert and alert.acknowledged:
            alerts.clear(None, LOST, "the loss was acknowledged, and there has been none since")

    def _tell_lag(self, waiting: int, now: float) -> None:
        alerts = self._store.logs.alerts
        # Another worker, which has caught up, may have cleared the alert.
        if waiting and (not self._lagging or now - self._lag_told_at > LAG_SECONDS):
            message = f"A worker is over {LAG_SECONDS:g} s behind, with {waiting:,} images waiting."
            alerts.open(None, LAG, f"{message} Look at its log, or add workers.")
            self._lag_told_at = now
        elif not waiting and self._lagging is not False:
            alerts.clear(None, LAG, "the worker has caught up")
        self._lagging = bool(waiting)

    def _report_models(self) -> None:
        self._models |= self._lines.news()
        if self._models:
            alerts = self._store.logs.alerts
            current = alerts.current()
            for line, (version, fault) in self._models.items():
                if fault and (line, MODEL) not in current:
                    advice = "Mend that or roll back; until then its pictures wait or get an error."
                    alerts.open(line, MODEL, f"The line's model does not run: {fault}. {advice}", version)
                elif not fault and (line, MODEL) in current:
                    alerts.clear(line, MODEL, f"version {version} runs")
            self._models.clear()
