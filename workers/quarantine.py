"""Pictures that may have killed a worker. They are decoded in a child process, where they can kill only that.

A crash does not tell which of the pictures in hand caused it, or whether any did, so none is blamed unseen.
"""

import logging
import math
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress

from normalworld.errors import PictureError
from normalworld.images import Framing, Pixels, decode
from normalworld.messages import Image
from normalworld.store.decoding import DecodingNotes

log = logging.getLogger(__name__)

_NOTES_SECONDS = 1.0
# A camera that sent one deadly picture may send more, so all of its line's are suspect for this long.
_WARY_SECONDS = 3600.0
_IDLE_SECONDS = 30.0
# One death may be another picture's doing, or an operator's.
_DEATHS = 2


def mark(image: Image) -> int:
    """Tells pictures apart before they are hashed. A clash only sends a harmless one to the child."""
    name = f"{image.line or image.tags.get('camera')} {image.image_id}"
    return zlib.crc32(name.encode(errors="surrogatepass")) << 32 | 2**31 | len(image.data) % 2**31


class Quarantine:
    def __init__(self, notes: DecodingNotes | None) -> None:
        self._notes = notes
        self._noted: list[int] = []
        self._noting = threading.Lock()
        self._suspects: set[int] = set()
        self._read_at = self._used_at = -math.inf
        self._wary_until: dict[str | None, float] = {}
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def note(self, marks: Iterable[int]) -> None:
        """Say which pictures are about to be decoded."""
        now = time.monotonic()
        if self._notes:
            with self._noting:
                if now - self._read_at > _NOTES_SECONDS:
                    self._suspects, self._read_at = self._notes.of_others(), now
                self._noted += marks
                self._notes.write(self._noted)
        if self._child and now - self._used_at > _IDLE_SECONDS and self._lock.acquire(blocking=False):
            self._dismiss()
            self._lock.release()

    def acquit(self, image_mark: int) -> None:
        """Say that a picture is past the decoder. Its note goes with the next one, or when none is left."""
        if self._notes:
            with self._noting:
                self._noted.remove(image_mark)
                if not self._noted:
                    self._notes.write([])

    def suspects(self, image_mark: int, line: str | None) -> bool:
        return image_mark in self._suspects or time.monotonic() < self._wary_until.get(line, -math.inf)

    def decode(self, data: bytes, framing: Framing, line: str | None) -> Pixels:
        """As `images.decode`."""
        with self._lock:
            for _ in range(_DEATHS):
                child = self._child = self._child or _start()
                assert child.stdin
                assert child.stdout
                try:
                    pickle.dump((data, framing), child.stdin)
                    child.stdin.flush()
                    answer: Pixels | Exception = pickle.load(child.stdout)
                except BrokenPipeError, EOFError, pickle.UnpicklingError:
                    code = child.wait()
                    self._dismiss()
                    continue
                self._used_at = time.monotonic()
                if isinstance(answer, Exception):
                    raise answer
                return answer
        self._wary_until[line] = time.monotonic() + _WARY_SECONDS
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        log.error("A picture of line %r crashes the decoder (%s)", line, cause)
        raise PictureError(f"the picture crashes the decoder ({cause})")

    def close(self) -> None:
        self._dismiss()
        if self._notes:
            self._notes.close()

    def _dismiss(self) -> None:
        child, self._child = self._child, None
        if child:
            with suppress(BrokenPipeError), child:
                child.kill()


def _start() -> subprocess.Popen[bytes]:
    """A child that is ready. One that cannot start is our fault, and no picture's."""
    try:
        # Ctrl-C reaches only the parent.
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise ChildProcessError(f"a process for decoding cannot be started: {error}") from error
    if child.stdout and child.stdout.read(1):
        return child
    child.communicate()
    raise ChildProcessError(f"a process for decoding ended as it started, with status {child.returncode}")


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # What a library prints must not get among the answers.
    with suppress(EOFError, BrokenPipeError), os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        answers.write(b"!")
        while True:
            answers.flush()
            request = pickle.load(sys.stdin.buffer)
            try:
                pickle.dump(decode(*request), answers)
            except (PictureError, MemoryError) as error:
                pickle.dump(error, answers)


if __name__ == "__main__":
    _serve()
