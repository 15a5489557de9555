"""How often a line's pictures may be kept as samples."""

import threading
import time

from normalworld.settings import Settings
from normalworld.store.samples import Kind

# So many of a line's pictures are kept in a row before the pace applies: enough for a refit.
_BURST = 200


class Pace:
    """Tokens are 440 KB a picture, so it bounds the wear on the disk. It outlasts a worker's run."""

    def __init__(self, settings: Settings) -> None:
        self.seconds: dict[Kind, float] = {
            "flagged": settings.sample_seconds / 10,
            "sample": settings.sample_seconds,
        }
        # For each line and kind, the time by which all that has been taken is earned.
        self._earned_by: dict[tuple[str | None, Kind], float] = {}
        self._lock = threading.Lock()

    def take(self, line: str | None, kind: Kind) -> bool:
        with self._lock:
            now, seconds = time.monotonic(), self.seconds[kind]
            earned_by = max(self._earned_by.get((line, kind), now), now) + seconds
            if allowed := earned_by - now <= _BURST * seconds:
                self._earned_by[line, kind] = earned_by
        return allowed
