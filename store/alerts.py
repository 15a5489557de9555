"""Alerts: each is opened once, may be acknowledged, and is cleared when its cause has gone."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from normalworld.messages import key_of
from normalworld.records import Event
from normalworld.store.disk import store_errors
from normalworld.store.journal import Journal

# A line and the name of an alert.
Place = tuple[str | None, str | None]


@dataclass(frozen=True)
class Alert:
    opened: Event
    acknowledged: Event | None = None


class _State(NamedTuple):
    alerts: dict[Place, Alert]
    # The key of the event that last cleared each. All who open it again derive the same key from that.
    cleared: dict[Place, str]


class Alerts:
    """A line has at most one open alert of each name, however many processes notice the cause."""

    def __init__(self, events: Journal[Event]) -> None:
        self._events = events
        self._known: tuple[object, _State] = None, _State({}, {})

    def current(self) -> dict[Place, Alert]:
        """The open alerts by line and name, oldest first."""
        return dict(self._state().alerts)

    def open(self, line: str | None, name: str, message: str, version: int | None = None) -> None:
        """Does nothing while that alert is open."""
        alerts, cleared = self._state()
        if (line, name) in alerts:
            return
        key = key_of(line, name, cleared.get((line, name)))
        self._events.add(
            [Event(key=key, line=line, kind="alert", name=name, message=message, version=version)]
        )

    def acknowledge(self, line: str | None, name: str, by: str) -> None:
        self._follow(line, name, kind="acknowledged", message=f"acknowledged by {by}", recorded_by=by)

    def clear(self, line: str | None, name: str, message: str) -> None:
        """Does nothing unless that alert is open."""
        self._follow(line, name, kind="cleared", message=message)

    @store_errors()
    def _state(self) -> _State:
        """The journal is read again only if its files have changed."""
        files, (known, state) = self._events.log.state(), self._known
        if files == known:
            return state
        alerts, cleared = state = _State({}, {})
        for event in self._events.read():
            place = event.line, event.name
            if event.kind == "alert":
                alerts[place] = Alert(event)
            elif event.kind == "acknowledged" and place in alerts:
                alerts[place] = Alert(alerts[place].opened, event)
            elif event.kind == "cleared":
                alerts.pop(place, None)
                cleared[place] = event.key
        self._known = files, state
        return state

    def _follow(self, line: str | None, name: str, **what: Any) -> None:
        if alert := self.current().get((line, name)):
            self._events.add(
                [Event(key=key_of(alert.opened.key, what["kind"]), line=line, name=name, **what)]
            )
