"""Waiting out a fault of ours: disk, broker, hub or device. Such a fault is never a picture's verdict."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch

from normalworld.errors import StoreError, TransportError, WeightsError
from normalworld.workers import metrics

log = logging.getLogger(__name__)

PASSING = (StoreError, TransportError, WeightsError, ChildProcessError, MemoryError, torch.OutOfMemoryError)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0


@dataclass(frozen=True)
class Patience:
    """Retries until `stop` is set. Without one, the first fault is raised."""

    stop: threading.Event | None = None

    def __call__[T](self, step: Callable[[], T]) -> T:
        pause = 0.0
        try:
            while True:
                try:
                    return step()
                except PASSING as error:
                    if self.stop is None or self.stop.is_set():
                        raise
                    if not pause:
                        metrics.STALLED.inc()
                    pause = min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
                    log.warning("Trying again in %g s: %s", pause, str(error))
                # Out here, the error no longer holds the memory of the step that failed.
                self.stop.wait(pause)
        finally:
            if pause:
                metrics.STALLED.dec()
