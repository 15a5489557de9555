"""Waiting out a fault of ours: disk, broker, hub or device. Such a fault is never a picture's verdict."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from normalworld.errors import StoreError, TransportError, WeightsError

log = logging.getLogger(__name__)

_PASSING = (StoreError, TransportError, WeightsError, MemoryError, torch.OutOfMemoryError)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0

T = TypeVar("T")


@dataclass(frozen=True)
class Patience:
    """Retries until `stop` is set. Without one, the first fault is raised."""

    stop: threading.Event | None = None

    def __call__(self, step: Callable[[], T]) -> T:
        pause = _FIRST_PAUSE
        while True:
            try:
                return step()
            except _PASSING as error:
                if self.stop is None or self.stop.is_set():
                    raise
                log.warning("Trying again in %g s: %s", pause, error)
                self.stop.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
