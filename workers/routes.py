"""The line of an image that names none: that of its camera, or else its topic, at the time it was sent."""

from collections import defaultdict
from datetime import datetime
from typing import NamedTuple

from normalworld.errors import SettingsError
from normalworld.messages import key_of
from normalworld.records import Changeover
from normalworld.settings import Settings
from normalworld.store.store import Store

# Who made a changeover that comes from `routes` in the settings.
BY_SETTINGS = "settings"
_MOST_CHARACTERS = 2000


class Route(NamedTuple):
    line: str | None
    # The lines on either side of the nearest changeovers. The image may be stored under one of them.
    neighbours: tuple[str | None, ...] = ()


def current(store: Store, settings: Settings) -> dict[str, str]:
    """The line of each camera and topic that has one."""
    history = store.logs.changeovers.read()
    latest = {each.source: _line(each, settings) for each in [*history, *_unrecorded(history, settings)]}
    return {source: line for source, line in sorted(latest.items()) if line}


def change_over(store: Store, source: str, line: str, *, by: str, reason: str = "") -> Changeover:
    """Give `line` the images that this camera or topic sends from now on."""
    if not source or not all(text.isprintable() and len(text) <= _MOST_CHARACTERS for text in (source, by)):
        raise SettingsError(f"name the camera or topic, and yourself, in 1 to {_MOST_CHARACTERS} characters")
    if len(reason) > _MOST_CHARACTERS:
        raise SettingsError(f"the reason has {len(reason):,} characters, and the limit is {_MOST_CHARACTERS}")
    store.models.check_known(line)
    if store.models.live(line) is None:
        raise SettingsError(f"line {line!r} has no live model: approve one before changing over to it")
    while True:
        history = store.logs.changeovers.read()
        changeover = Changeover(line=line, source=source, recorded_by=by, reason=reason)
        if _record(store, changeover, len(history)):
            return changeover.model_copy(update={"key": _key(len(history))})


class Routes:
    """A worker's view of the changeovers."""

    def __init__(self, store: Store | None, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._commits: int | None = None
        self._by_source: dict[str, list[Changeover]] = {}

    def record_settings(self) -> None:
        """Record each mapping in the settings that differs from the one last taken from there."""
        while self._store and self._settings.routes:
            history = self._store.logs.changeovers.read()
            if not (unrecorded := _unrecorded(history, self._settings)):
                return
            _record(self._store, unrecorded[0], len(history))

    def refresh(self) -> None:
        """Take in new changeovers. While there are none, this costs the listing of a small folder."""
        commits = self._store.commits("changeovers") if self._store else 0
        if commits != self._commits:
            history = self._store.logs.changeovers.read() if self._store else _unrecorded([], self._settings)
            by_source = defaultdict(list)
            for changeover in history:
                by_source[changeover.source].append(changeover)
            self._by_source, self._commits = dict(by_source), commits

    def resolve(self, camera: str | None, topic: str | None, sent_at: datetime) -> Route:
        neighbours: list[str | None] = [None]
        line = None
        for source in (camera, topic):
            history = self._by_source.get(source or "", [])
            index = len(history) - 1
            while index >= 0 and not _covers(history[index], sent_at, first=index == 0):
                index -= 1
            neighbours += [each.line for each in history[max(index - 1, 0) : index + 2]]
            if index >= 0 and not line:
                line = _line(history[index], self._settings)
        return Route(line, tuple(dict.fromkeys(each for each in neighbours if each != line)))


def _covers(changeover: Changeover, sent_at: datetime, *, first: bool) -> bool:
    # A camera may start before the first worker that knows its route.
    return changeover.recorded_at <= sent_at or (first and changeover.recorded_by == BY_SETTINGS)


def _line(changeover: Changeover, settings: Settings) -> str | None:
    """A mapping from the settings ends for the processes whose settings no longer name its source."""
    ended = changeover.recorded_by == BY_SETTINGS and changeover.source not in settings.routes
    return None if ended else changeover.line


def _unrecorded(history: list[Changeover], settings: Settings) -> list[Changeover]:
    recorded = {each.source: each.line for each in history if each.recorded_by == BY_SETTINGS}
    return [
        Changeover(line=line, source=source, recorded_by=BY_SETTINGS, reason="`routes` in the settings")
        for source, line in settings.routes.items()
        if recorded.get(source) != line
    ]


def _key(number: int) -> str:
    return key_of("changeover", number)


def _record(store: Store, changeover: Changeover, number: int) -> bool:
    """Changeovers are numbered, so that of two processes which record one at once, one looks again."""
    return bool(store.logs.changeovers.add([changeover.model_copy(update={"key": _key(number)})]))
