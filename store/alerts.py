"""Alerts: each is opened once, may be acknowledged, and is cleared when its cause has gone."""

from dataclasses import dataclass
from typing import Any

from normalworld.messages import key_of
from normalworld.records import Event
from normalworld.store.journal import Journal


@dataclass(frozen=True)
class Alert:
    opened: Event
    acknowledged: Event | None = None


class Alerts:
    """A line has at most one open alert of each name, however many processes notice the cause."""

    def __init__(self, events: Journal[Event]) -> None:
        self._events = events

    def current(self) -> dict[tuple[str | None, str | None], Alert]:
        """The open alerts by line and name, oldest first."""
        alerts: dict[tuple[str | None, str | None], Alert] = {}
        for event in self._events.read():
            place = event.line, event.name
            if event.kind == "alert":
                alerts[place] = Alert(event)
            elif event.kind == "acknowledged" and place in alerts:
                alerts[place] = Alert(alerts[place].opened, event)
            elif event.kind == "cleared":
                alerts.pop(place, None)
        return alerts

    def open(self, line: str | None, name: str, message: str, version: int | None = None) -> None:
        """Does nothing while that alert is open."""
        episode = sum(event.line == line for event in self._events.read(name=name, kind="cleared"))
        key = key_of(line, name, episode)
        self._events.add(
            [Event(key=key, line=line, kind="alert", name=name, message=message, version=version)]
        )

    def acknowledge(self, line: str | None, name: str, by: str) -> None:
        self._follow(line, name, kind="acknowledged", message=f"acknowledged by {by}", recorded_by=by)

    def clear(self, line: str | None, name: str, message: str) -> None:
        """Does nothing unless that alert is open."""
        self._follow(line, name, kind="cleared", message=message)

    def _follow(self, line: str | None, name: str, **what: Any) -> None:
        if alert := self.current().get((line, name)):
            self._events.add(
                [Event(key=key_of(alert.opened.key, what["kind"]), line=line, name=name, **what)]
            )
