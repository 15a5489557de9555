"""Decides when a file in a watched folder is finished."""

import re
import statistics
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from normalworld.messages import Image
from normalworld.producers.endings import ending_of
from normalworld.producers.tree import TIME_STEP_SECONDS

# A file that does not look finished is judged once it has not changed for this long.
PATIENCE_SECONDS = 30.0
# So many of the files sent last are remembered, and looked at in every round.
RECENT_FILES = 64
_LEAST_DOUBTFUL_BYTES = 16
_MOST_HELD_BYTES = 128 * 2**20
_REREAD_SECONDS = 0.05
# A file under any other name may yet be renamed.
_FINAL_NAME = re.compile(r"(?!te?mp).*\.(jpe?g|png|bmp|tiff?|webp|p[gpn]m)", re.I | re.S)


@dataclass(slots=True)
class Unfinished:
    """A file that has been seen to change, and what it held when it was last read."""

    signature: int | None = None
    digest: int | None = None
    changed_at: float = 0.0
    reread_at: float = 0.0
    # Its content, if all that is in doubt is whether its last zeros are black pixels.
    held: Image | None = None


class Arrivals:
    def __init__(self, read: Callable[[Path], Image]) -> None:
        self._read = read
        # The digest of what was last sent, by path.
        self.recent: OrderedDict[str, int] = OrderedDict()
        self._renamable: deque[tuple[str, int, object]] = deque(maxlen=RECENT_FILES)
        self._doubtful: deque[int] = deque([0], maxlen=5)
        self._held_bytes = 0

    def read(self, path: str) -> Image:
        return self._read(Path(path))

    def consider(self, path: str, file: Unfinished, image: Image) -> tuple[list[Image], bool]:
        """What to send, now that the file has been read, and whether it is done with."""
        now, digest, send = time.monotonic(), _digest(image), []
        if digest != file.digest:
            file.digest, file.changed_at = digest, now
            held = self.release(file)
            if held and not image.data.startswith(held.data.rstrip(b"\0")):
                # The camera has gone on to its next picture, so the last one was whole.
                self._doubtful.append(ending_of(held.data).doubtful)
                send += self._unless_sent(path, held)
        quiet = now - file.changed_at
        # Writes through a share or a memory map need not change a file's times.
        file.reread_at = now + min(max(quiet / 2, _REREAD_SECONDS), max(PATIENCE_SECONDS - quiet, 0))
        ending = ending_of(image.data)
        # Cameras that pad their files, or whose pictures end in black, do so every time.
        usual = ending.doubtful <= _LEAST_DOUBTFUL_BYTES + 1.25 * statistics.median_high(self._doubtful)
        if not (ending.reached and usual) and quiet < PATIENCE_SECONDS:
            if ending.reached and not file.held and self._held_bytes < _MOST_HELD_BYTES:
                file.held = image
                self._held_bytes += len(image.data)
            return send, False
        self.release(file)
        if ending.reached:
            self._doubtful.append(ending.doubtful)
        # Where times are whole seconds, the next picture under this name may come with the same time.
        coarse = path in self.recent and image.captured_at and not image.captured_at.microsecond
        return send + self._unless_sent(path, image), not coarse or quiet > TIME_STEP_SECONDS

    def release(self, file: Unfinished) -> Image | None:
        held, file.held = file.held, None
        self._held_bytes -= len(held.data) if held else 0
        return held

    def _unless_sent(self, path: str, image: Image) -> list[Image]:
        digest = _digest(image)
        sent = self.recent.pop(path, None) == digest
        self.recent[path] = digest
        if len(self.recent) > RECENT_FILES:
            self.recent.popitem(last=False)
        if not _FINAL_NAME.fullmatch(Path(path).name):
            self._renamable.append((path, digest, image.captured_at))
        elif any(each[1:] == (digest, image.captured_at) for each in self._renamable):
            sent = True
        return [] if sent else [image]


def _digest(image: Image) -> int:
    return hash((image.data, image.fault))
