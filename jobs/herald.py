"""Delivers each event at least once to the events topic and the webhook."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import NamedTuple

from normalworld.errors import NormalworldError
from normalworld.messages import key_of
from normalworld.records import Event
from normalworld.settings import Settings
from normalworld.store.store import Store
from normalworld.transport.webhook import open_webhook
lazy from normalworld.transport.kafka_records import open_events

# An event is given up when it is this old.
HORIZON = timedelta(days=7)
# A new destination gets the events of this much of the past.
BACKLOG = timedelta(hours=1)
FAILURES_BEFORE_ALERT = 3
TOPIC_FAILING, WEBHOOK_FAILING = "topic_failing", "webhook_failing"


class Destination(NamedTuple):
    title: str
    # Names the note of what it has been given. A webhook's address is a secret, and may be corrected.
    name: str
    alert: str
    # Gives a function that returns once the destination has the event.
    connect: Callable[[], AbstractContextManager[Callable[[Event], None]]]


def destinations(settings: Settings) -> Iterator[Destination]:
    if settings.broker:
        name = f"topic-{key_of(settings.kafka.events_topic)}"
        yield Destination("events topic", name, TOPIC_FAILING, partial(open_events, settings))
    if settings.webhook:
        yield Destination("webhook", "webhook", WEBHOOK_FAILING, partial(open_webhook, settings.webhook))


def clear_removed(settings: Settings, store: Store) -> None:
    for alert in {TOPIC_FAILING, WEBHOOK_FAILING} - {each.alert for each in destinations(settings)}:
        store.logs.alerts.clear(None, alert, "that destination is no longer set")


class Herald:
    """An event is noted after it has been delivered, so a crash or a race can only repeat it."""

    def __init__(self, store: Store, destination: Destination, stop: threading.Event) -> None:
        self._store = store
        self._destination = destination
        self._stop = stop
        self._note = f"delivered-{destination.name}"
        self._alert = destination.alert
        self._done_with: str | None = None
        self._failures = 0

    def deliver(self) -> None:
        if (state := self._state()) == self._done_with:
            return
        with self._store.notes.claim(self._destination.name) as claim:
            if not claim.alone:
                return
            try:
                self._deliver(state, claim.renew)
            except NormalworldError as error:
                self._failures += 1
                if self._failures >= FAILURES_BEFORE_ALERT:
                    self._store.logs.alerts.open(None, self._alert, f"events are not delivered: {error}")
                raise
        self._done_with, self._failures = state, 0

    def _state(self) -> str:
        """Changes whenever there is a new event, and costs far less than a query."""
        store = self._store
        latest = [(line, store.models.in_force(line)) for line in store.models.running_lines()]
        numbers = [f"{line}/{activation.number}" for line, activation in latest if activation]
        return key_of(store.commits("events"), store.commits("changeovers"), *numbers)

    def _deliver(self, state: str, renew: Callable[[], None]) -> None:
        notes, now = self._store.notes, datetime.now(UTC)
        note = notes.read(self._note)
        if note and note["state"] == state:
            return
        rows = self._store.query(f"FROM events WHERE recorded_at > '{now - HORIZON}' ORDER BY recorded_at")
        events = [Event(**row) for row in rows.to_pylist()]
        known = set(
            note["keys"] if note else (each.key for each in events if each.recorded_at < now - BACKLOG)
        )
        keys = [event.key for event in events if event.key in known]
        if pending := [event for event in events if event.key not in known]:
            # So that the backlog of a new destination is kept however long it takes to answer.
            notes.write(self._note, {"state": None, "keys": keys})
            with self._destination.connect() as send:
                for event in pending:
                    if self._stop.is_set():
                        return
                    renew()
                    send(event)
                    keys.append(event.key)
                    notes.write(self._note, {"state": None, "keys": keys})
            self._store.logs.alerts.clear(None, self._alert, "events are delivered again")
        notes.write(self._note, {"state": state, "keys": keys})
