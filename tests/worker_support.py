"""A worker over the in-memory transport, with a real model and store."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import pytest
from command_support import wait_until
from transport_support import send

from normalworld.api.inspector import Inspector
from normalworld.messages import Image
from normalworld.model.model import MODEL_FILES
from normalworld.settings import Settings
from normalworld.transport.memory import MemoryTransport
from normalworld.workers.pace import Pace
from normalworld.workers.patience import Patience
from normalworld.workers.worker import Worker


class Run:
    """A worker's channel, which notes what passes and checks the commit order as it does."""

    def __init__(self, inspector, channel, age):
        self._inspector, self._channel, self._age = inspector, channel, age
        self.published, self.committed, self.polled = [], [], False

    def poll(self, limit, timeout):
        self.polled = True
        return [
            replace(each, sent_at=each.sent_at - self._age) for each in self._channel.poll(limit, timeout)
        ]

    def publish(self, decisions):
        keys = [decision.key for decision in decisions]
        assert self._inspector.store.inspections.stored(keys).keys() == set(keys)
        self.published += decisions

    def commit(self, deliveries):
        assert len(self.published) >= len(self.committed) + len(deliveries)
        self.committed += deliveries

    def backlog(self):
        return self._channel.backlog()


class Bench:
    def __init__(self, inspector):
        self.inspector = inspector
        self.last = None

    @contextmanager
    def working(self, *, patient=False, age=timedelta(), **settings):
        """Yields a function that sends images and waits for their decisions."""
        inspector, transport, stop = self.inspector, MemoryTransport(), threading.Event()
        # A wait longer than the settings allow, for a batch that must close on its size.
        unchecked = {name: settings.pop(name) for name in settings.keys() & {"batch_wait_ms"}}
        settings = Settings(**settings).model_copy(update=unchecked)
        worker = Worker(
            settings, inspector.lines, inspector.store, Patience(stop if patient else None), Pace(settings)
        )
        with transport.channel() as channel, ThreadPoolExecutor(1) as thread:
            self.last = run = Run(inspector, channel, age)
            working = thread.submit(worker.run, run, stop)

            def decide(images, count=None):
                before, count = len(run.committed), len(images) if count is None else count
                send(transport, images)
                wait_until(lambda: working.done() or len(run.committed) >= before + count)
                return run.published[before:]

            try:
                wait_until(lambda: run.polled or working.done())
                yield decide
            finally:
                stop.set()
            working.result()

    def decide(self, images, **options):
        with self.working(**options) as decide:
            return decide(images)

    def rows(self, view="inspections"):
        return self.inspector.store.query(f"FROM {view} ORDER BY image_id").to_pylist()

    def alerts(self):
        found = self.inspector.store.logs.alerts.current()
        return {place: alert.opened.message for place, alert in found.items()}

    def copy_model(self, line, kind="approval"):
        """Make the model of `trays` the next version of a line."""
        models = self.inspector.store.models
        version = models.add(line, models.read("trays", 1, MODEL_FILES))
        models.activate(line, version, by="test", reason="a copy", kind=kind)


@pytest.fixture
def bench(tray_store):
    with Inspector(Settings(store=tray_store, batch_size=4)) as inspector:
        yield Bench(inspector)


@pytest.fixture
def tray(trays):
    def image(image_id, scene="good-0", line="trays"):
        return Image(line, image_id, (trays / "new" / f"{scene}.jpg").read_bytes())

    return image
