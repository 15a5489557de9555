"""All that a script needs. Each method imports what it needs, so that a query does not wait for torch."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Self

lazy import pyarrow as pa

from normalworld.api.following import follow
from normalworld.api.sources import files_to_send
from normalworld.jobs.feedback import give_with_file
from normalworld.messages import Decision, Image
from normalworld.recipe import Recipe
from normalworld.records import Label, Mark
from normalworld.settings import Settings, load_settings
from normalworld.store.store import Store
from normalworld.transport.base import Transport
lazy from normalworld.api.inspector import Inspector
lazy from normalworld.jobs.commission import Commissioned
lazy from normalworld.transport.kafka import KafkaTransport

AnyPath = str | os.PathLike[str]
# A picture, a folder of them, or several of either.
Pictures = AnyPath | Iterable[AnyPath]


class Plant:
    """A store and, for `send` and `decisions`, a broker. Use it as a context manager, from one thread."""

    def __init__(
        self, store: AnyPath | None = None, *, broker: str | None = None, settings: Settings | None = None
    ) -> None:
        """What is not given comes from `settings`, or else from the variables and the settings file."""
        given = {"store": None if store is None else Path(store).expanduser(), "broker": broker}
        changes = {name: value for name, value in given.items() if value is not None}
        self.settings = (settings or load_settings()).model_copy(update=changes)
        self._opened = ExitStack()
        self._store = self._opened.enter_context(Store(self.settings.store))

    def fit(
        self, line: str, pictures: Pictures, recipe: Recipe | None = None, *, replace: bool = False
    ) -> Commissioned:
        """Commission a line from pictures of good parts."""
        return self._inspector.fit(line, _paths(pictures), recipe, replace=replace)

    def inspect(
        self, line: str, pictures: Pictures, *, tags: Mapping[str, str] | None = None, dry_run: bool = False
    ) -> list[Decision]:
        """Judge files in this process, and store the decisions. They are in the files' order."""
        return list(chain(*self._inspector.inspect(line, _paths(pictures), tags=tags, dry_run=dry_run)))

    def decide(self, images: Iterable[Image], *, dry_run: bool = False) -> Iterator[Decision]:
        """The same for pictures in memory, of any lines. Work starts when you iterate."""
        return chain.from_iterable(self._inspector.decide(images, dry_run=dry_run))

    def send(self, line: str, pictures: Pictures, *, tags: Mapping[str, str] | None = None) -> int:
        """Hand files to the workers. Returns how many, once the broker holds them all."""
        images, count = files_to_send(self.settings, line, _paths(pictures), tags=tags or {})
        self.send_images(images)
        return count

    def send_images(self, images: Iterable[Image]) -> None:
        """The same for pictures in memory."""
        with self._transport.sender() as sender:
            for image in images:
                sender.send(image)

    @contextmanager
    def decisions(self, *, from_start: bool = False, idle: float = math.inf) -> Iterator[Iterator[Decision]]:
        """What workers publish once the context is entered. It ends after `idle` seconds without any."""
        with self._transport.reader(from_start=from_start) as reader:
            yield chain.from_iterable(follow(reader, idle))

    def query(self, sql: str) -> pa.Table:
        """The answer to one SELECT over the store's views."""
        return self._store.query(sql)

    def feedback(self, line: str, image: AnyPath, label: Mark, *, by: str = "", reason: str = "") -> Label:
        """Mark an inspected part, named by its id or its file. `by` is your login name unless given."""
        return give_with_file(self._store, self.settings, line, os.fspath(image), label, by=by, reason=reason)

    def close(self) -> None:
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _inspector(self) -> Inspector:
        return self._opened.enter_context(Inspector(self.settings))

    @cached_property
    def _transport(self) -> Transport:
        return KafkaTransport(self.settings)


def _paths(pictures: Pictures) -> list[Path]:
    return [Path(each) for each in ([pictures] if isinstance(pictures, str | os.PathLike) else pictures)]
