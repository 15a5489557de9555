"""Images from a folder that a camera writes to."""

import itertools
import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, PriorityQueue

from normalworld.errors import SettingsError
from normalworld.messages import Image
from normalworld.producers.arrivals import Arrivals, Unfinished
from normalworld.producers.folder import read_image
from normalworld.producers.tree import Tree, signature

log = logging.getLogger(__name__)

_ROUND_SECONDS = 0.01
_AWAY_SECONDS = 0.2
# How many files one round may take up, and how many others it checks for having been overwritten.
_FILES_A_ROUND = 64
# More names than this at once were moved or mounted there, and wait like those that were there at the start.
_MOST_NEW_AT_ONCE = 1000
# New files are read ahead of a slow reader, as the camera may overwrite them. Old ones are not.
_NEW_BYTES_AHEAD = 256 * 2**20
_OLD_BYTES_AHEAD = 16 * 2**20
# An image counts as at least so many bytes.
_LEAST_BYTES = 2**16


def watched_images(
    line: str, folder: Path, *, tags: Mapping[str, str], max_bytes: int, stop: threading.Event
) -> Iterator[Image]:
    """The pictures under `folder`, each when it is whole, until `stop` is set. New ones go before old.

    Those that have been read by then still come, since the camera may have overwritten their files.
    """
    try:
        os.scandir(folder).close()
    except OSError as error:
        raise SettingsError(f"{folder} cannot be watched: {error.strerror}") from None
    arrivals = Arrivals(partial(read_image, line, tags=tags, max_bytes=max_bytes))
    return _Watch(os.path.realpath(folder), arrivals).images(stop)


class _Watch:
    def __init__(self, root: str, arrivals: Arrivals) -> None:
        self._root = root
        self._tree = Tree(root)
        self._arrivals = arrivals
        self._old = OrderedDict.fromkeys(self._tree.new_files())
        self._new: OrderedDict[str, None] = OrderedDict()
        self._unfinished: OrderedDict[str, Unfinished] = OrderedDict()
        self._ready: PriorityQueue[tuple[bool, int, Image]] = PriorityQueue()
        self._numbers = itertools.count()
        self._turn = 0
        # One thread adds to each.
        self._bytes_read = self._bytes_taken = 0
        self._troubles: Mapping[str, str] = {}

    def images(self, stop: threading.Event) -> Iterator[Image]:
        closed = threading.Event()
        with ThreadPoolExecutor(1, "watch") as thread:
            watching = thread.submit(self._watch, stop, closed)
            try:
                while not (watching.done() and self._ready.empty()):
                    with suppress(Empty):
                        image = self._ready.get(timeout=0.1)[-1]
                        self._bytes_taken += len(image.data) + _LEAST_BYTES
                        yield image
            finally:
                closed.set()
            watching.result()

    def _watch(self, stop: threading.Event, closed: threading.Event) -> None:
        # Python waits for this thread at exit, also if the iterator was never closed.
        while not (stop.is_set() or closed.wait(_ROUND_SECONDS)) and threading.main_thread().is_alive():
            try:
                self._tree.check()
            except OSError as error:
                self._report({self._root: str(error.strerror)})
                closed.wait(_AWAY_SECONDS)
                continue
            self._look_again()
            self._notice()
            self._report(self._tree.troubles)
            self._take_up(self._new, _NEW_BYTES_AHEAD)
            self._take_up(self._old, _OLD_BYTES_AHEAD)

    def _notice(self) -> None:
        found = self._tree.new_files()
        (self._old if len(found) > _MOST_NEW_AT_ONCE else self._new).update(dict.fromkeys(found))
        for path in [*self._arrivals.recent, *self._tree.next_to_visit(_FILES_A_ROUND)]:
            with suppress(OSError):
                if path not in self._unfinished and self._tree.note(path, signature(path)):
                    self._old.pop(path, None)
                    self._new[path] = None

    def _take_up(self, paths: OrderedDict[str, None], bytes_ahead: int) -> None:
        for _ in range(min(len(paths), _FILES_A_ROUND)):
            if self._bytes_read - self._bytes_taken >= bytes_ahead:
                return
            path, old = paths.popitem(last=False)[0], paths is self._old
            if path not in self._unfinished:
                self._unfinished[path] = Unfinished()
                self._look(path, old)
                if old and path in self._unfinished:
                    self._look(path, old)

    def _look_again(self) -> None:
        """The latest files, and the others in turn: many that stay unfinished must not slow the rounds."""
        paths = list(self._unfinished)
        earlier, latest = paths[: -2 * _FILES_A_ROUND], paths[-2 * _FILES_A_ROUND :]
        start = self._turn = self._turn + _FILES_A_ROUND if self._turn + _FILES_A_ROUND < len(earlier) else 0
        for path in [*earlier[start : start + _FILES_A_ROUND], *latest]:
            if self._bytes_read - self._bytes_taken < _NEW_BYTES_AHEAD:
                self._look(path, old=False)

    def _look(self, path: str, old: bool) -> None:
        """Read a file if it is as it was at the last look, and still is afterwards."""
        file = self._unfinished[path]
        before, file.signature = file.signature, _signature(path)
        if file.signature is None:
            del self._unfinished[path]
            self._arrivals.release(file)
            self._tree.forget(path)
        elif file.signature != before:
            file.reread_at = 0.0
        elif time.monotonic() >= file.reread_at:
            image = self._arrivals.read(path)
            if _signature(path) != before:
                return
            images, done = self._arrivals.consider(path, file, image)
            for each in images:
                self._bytes_read += len(each.data) + _LEAST_BYTES
                self._ready.put((old, next(self._numbers), each))
            if done:
                del self._unfinished[path]
                self._tree.note(path, file.signature)

    def _report(self, troubles: Mapping[str, str]) -> None:
        for folder in troubles.keys() - self._troubles.keys():
            log.warning("Waiting for %s, which cannot be read: %s", folder, troubles[folder])
        for folder in self._troubles.keys() - troubles.keys():
            log.info("No longer waiting for %s", folder)
        self._troubles = troubles


def _signature(path: str) -> int | None:
    """`None` if the name has gone. Any other failure is for the read to report."""
    try:
        return signature(path)
    except OSError as error:
        return None if isinstance(error, FileNotFoundError) and not os.path.lexists(path) else 0
