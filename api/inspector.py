"""Fit lines and inspect pictures from Python."""

import getpass
import threading
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import Self
from weakref import WeakSet

from normalworld.api.in_process import decide
from normalworld.errors import SettingsError
from normalworld.files import find_pictures
from normalworld.jobs.commission import Commissioned, commission
from normalworld.messages import Decision, Image
from normalworld.model.engine import Engine
from normalworld.producers.folder import folder_images
from normalworld.progress import Progress, silent
from normalworld.recipe import Recipe
from normalworld.settings import Settings
from normalworld.store.store import Store
from normalworld.transport.base import Transport
from normalworld.workers.lines import Lines
from normalworld.workers.pace import Pace
from normalworld.workers.patience import Patience
from normalworld.workers.worker import Worker


class Inspector:
    """A store and a device. Use it as a context manager, and for one piece of work at a time."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.store = Store(settings.store)
        self.engine = Engine(settings)
        self.lines = Lines(self.store.models, self.engine, settings.max_lines)
        self._pace = Pace(settings)
        self._runs: WeakSet[Generator[list[Decision]]] = WeakSet()

    def fit(
        self,
        line: str,
        paths: Iterable[Path],
        recipe: Recipe | None = None,
        *,
        replace: bool = False,
        progress: Progress = silent,
    ) -> Commissioned:
        """Commission a line from the good pictures in files and folders."""
        pictures, by = find_pictures(paths), getpass.getuser()
        return commission(
            self.store,
            self.engine,
            line,
            pictures,
            recipe or Recipe(),
            by=by,
            replace=replace,
            progress=progress,
        )

    def inspect(
        self,
        line: str,
        paths: Iterable[Path],
        *,
        tags: Mapping[str, str] | None = None,
        dry_run: bool = False,
    ) -> Generator[list[Decision]]:
        """Decide on files and folders. A line with no model is an error here, and not a verdict to store."""
        pictures = find_pictures(paths)
        if not pictures:
            raise SettingsError("there are no pictures to inspect in the folders given")
        self.lines.live(line)
        images = folder_images(line, pictures, tags=tags or {}, max_bytes=self.settings.max_image_bytes)
        return self.decide(images, dry_run=dry_run)

    def decide(self, images: Iterable[Image], *, dry_run: bool = False) -> Generator[list[Decision]]:
        """Decide on images of any lines, in their order, a batch at a time. A dry run stores nothing."""
        store = None if dry_run else self.store
        run = decide(Worker(self.settings, self.lines, store, Patience(), self._pace), images)
        self._runs.add(run)
        return run

    def serve(self, transport: Transport, stop: threading.Event) -> None:
        """Be one of a transport's workers until `stop` is set, waiting out faults of disk and broker."""
        self.lines.load_all()
        self.store.inspections.stored([])  # reads the keys of recent images
        with transport.channel() as channel:
            Worker(self.settings, self.lines, self.store, Patience(stop), self._pace).run(channel, stop)

    def close(self) -> None:
        for run in list(self._runs):
            run.close()
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
