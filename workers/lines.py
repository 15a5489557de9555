"""The live model of each line, loaded when it is first needed and again when it changes."""

import logging
import math
import threading
import time
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from normalworld.errors import DamageError, ModelError, StoreError
from normalworld.model.engine import Engine
from normalworld.model.model import CARD_FILE, MODEL_FILES, TENSORS_FILE, Card, Model
from normalworld.model.scorer import Scorer
from normalworld.store.models import Models
from normalworld.workers.patience import PASSING

log = logging.getLogger(__name__)

# A version that could not be loaded is tried again after this, or after ten times what the attempt took.
RETRY_SECONDS = 1.0


class Live(NamedTuple):
    version: int
    scorer: Scorer


class _Loaded(NamedTuple):
    """A version with its model and scorer, or with the reason why it has none."""

    version: int
    model: Model | None = None
    tensors_hash: str | None = None
    scorer: Scorer | None = None
    fault: str | None = None
    retry_at: float = math.inf

    def live(self) -> Live:
        if not self.scorer:
            raise ModelError(self.fault)
        return Live(self.version, self.scorer)


class Lines:
    """On a GPU, ask only from the thread that scores: capturing graphs must not overlap their replay."""

    def __init__(self, models: Models, engine: Engine, most: int) -> None:
        self.engine = engine
        # How many lines stay loaded. The one that was used longest ago goes first.
        self._most = most
        self._models = models
        self._loaded: OrderedDict[str, _Loaded] = OrderedDict()
        self._loader = ThreadPoolExecutor(1, "loader")
        self._loading: tuple[str, Future[_Loaded]] | None = None
        self._loading_took = 0.0
        # For each line that a passing fault keeps from loading: the cause, and when to try again.
        self._hindered: dict[str, tuple[str, float]] = {}
        self._news: dict[str, tuple[int | None, str | None]] = {}
        self._lock = threading.RLock()

    def live(self, line: str | None) -> Live:
        """Waits for the live version to load. Raises `ModelError` if the line's pictures cannot be scored."""
        line, version = self._in_force(line)
        with self._lock:
            loaded = self._current(line, version)
            before = self._loaded.get(line)
        return (loaded or self._install(line, self._read(line, version, before))).live()

    def ready(self, line: str | None) -> Live | None:
        """Like `live`, but loads on another thread. Meanwhile it gives a version that `stands`, or None.

        A passing fault leaves the line `hindered`. It is raised only if no line's live version can be told.
        """
        try:
            line, version = self._in_force(line)
        except StoreError as error:
            self._hinder(line or "", error, time.monotonic())
            if not self.any_unhindered():
                raise
            return None
        with self._lock:
            self._collect()
            if loaded := self._current(line, version):
                if self._hindered.pop(line, None):
                    self._news[line] = version, loaded.fault
                return loaded.live()
            before = self._loaded.get(line)
            if not self._loading and time.monotonic() >= self._hindered.get(line, ("", 0))[1]:
                self._loading = line, self._loader.submit(self._timed_read, line, version, before)
        # A refusal holds while its version is tried again, or the line's pictures could wait for ever.
        if before and (before.version == version or (before.scorer and self.stands(line, before.version))):
            return before.live()
        return None

    def attempt(self, line: str | None) -> Live | None:
        """Like `live`, but None if the line is `hindered`, or turns out to be."""
        started = time.monotonic()
        try:
            return self.ready(line) if line in self._hindered else self.live(line)
        except PASSING as error:
            self._hinder(line or "", error, started)
            return None

    def hindered(self) -> dict[str, str]:
        """The lines whose last load met a fault that may pass, each with the cause."""
        with self._lock:
            return {line: cause for line, (cause, _) in self._hindered.items()}

    def any_unhindered(self) -> bool:
        """Whether some line has a live model that is not known to be `hindered`."""
        with suppress(StoreError):
            for line in set(self._models.lines()) - self.hindered().keys():
                with suppress(StoreError):
                    if self._models.live(line) is not None:
                        return True
        return False

    def check_commissioned(self, line: str) -> None:
        """Raises `ModelError` for a line that has no live model, but not for one that fails to load."""
        with suppress(StoreError):
            if self._models.live(line) is None:
                raise _uncommissioned(line)

    def stands(self, line: str, version: int) -> bool:
        """Whether a version may still judge: it is live, or only a job's promotions have come since."""
        try:
            latest = self._models.in_force(line)
            if not latest or latest.version == version or latest.kind != "promotion":
                return latest is not None and latest.version == version
            if latest.previous_version == version:
                return True
            promotions = takewhile(
                lambda each: each.kind == "promotion", reversed(self._models.history(line))
            )
            return any(each.previous_version == version for each in promotions)
        except StoreError:
            return False

    def load_all(self) -> None:
        """Load ahead, so that no line's first picture waits."""
        for line in self._models.lines():
            if len(self._loaded) < self._most:
                with suppress(ModelError):
                    self.attempt(line)

    def news(self) -> dict[str, tuple[int | None, str | None]]:
        """For each line that was loaded since the last call: the version, and why it cannot run, if so."""
        with self._lock:
            news, self._news = self._news, {}
            return news

    def _in_force(self, line: str | None) -> tuple[str, int]:
        if not line:
            raise ModelError(
                "the image names no line: send it with a `line` header, or route its camera or topic to one"
            )
        try:
            version = self._models.live(line)
        except DamageError as error:
            with self._lock:
                self._loaded.pop(line, None)
                self._news[line] = None, str(error)
            raise ModelError(str(error)) from error
        if version is None:
            raise _uncommissioned(line)
        return line, version

    def _current(self, line: str, version: int) -> _Loaded | None:
        if not (loaded := self._loaded.get(line)):
            return None
        self._loaded.move_to_end(line)
        return loaded if loaded.version == version and time.monotonic() < loaded.retry_at else None

    def _collect(self) -> None:
        if self._loading and self._loading[1].done():
            (line, future), self._loading = self._loading, None
            try:
                self._install(line, future.result())
            except PASSING as error:
                self._hinder(line, error, time.monotonic() - self._loading_took)

    def _hinder(self, line: str, error: Exception, started: float) -> None:
        cause = f"the live version cannot be loaded: {error}"
        with self._lock:
            if self._hindered.get(line, ("", 0))[0] != cause:
                log.error("The pictures of line %r wait, since %s", line, cause)
                self._news[line] = None, cause
            self._hindered[line] = cause, _retry_at(started)

    def _timed_read(self, line: str, version: int, before: _Loaded | None) -> _Loaded:
        started = time.monotonic()
        try:
            return self._read(line, version, before)
        finally:
            self._loading_took = time.monotonic() - started

    def _read(self, line: str, version: int, before: _Loaded | None) -> _Loaded:
        started = time.monotonic()
        try:
            tensors_hash = self._models.manifest(line, version).sha256[TENSORS_FILE]
            if before and before.model and before.tensors_hash == tensors_hash:
                card = self._models.read(line, version, [CARD_FILE])[CARD_FILE]
                model = replace(before.model, card=Card.from_json(card))
            else:
                model = Model.from_files(self._models.read(line, version, MODEL_FILES))
                model = model.lean(self.engine.name, self.engine.dtype)
            self.engine.extractor(model.card.backbone, model.card.framing)  # reads the encoder's weights
            scorer = Scorer(self.engine, model) if self.engine.device.type == "cpu" else None
        except Exception as error:
            return _refusal(version, error, started)
        return _Loaded(version, model, tensors_hash, scorer)

    def _install(self, line: str, loaded: _Loaded) -> _Loaded:
        if loaded.model and not loaded.scorer:
            started = time.monotonic()
            try:
                loaded = loaded._replace(scorer=Scorer(self.engine, loaded.model))
            except ModelError as error:
                loaded = _refusal(loaded.version, error, started)
        with self._lock:
            before = self._loaded.pop(line, None)
            self._loaded[line] = loaded
            self._hindered.pop(line, None)
            self._news[line] = loaded.version, loaded.fault
            while len(self._loaded) > self._most:
                self._loaded.popitem(last=False)
        if not loaded.fault:
            log.info("Line %r runs version %d", line, loaded.version)
        elif not before or before.fault != loaded.fault:
            log.error("Line %r cannot run version %d: %s", line, loaded.version, loaded.fault)
        return loaded


def _refusal(version: int, error: Exception, started: float) -> _Loaded:
    """Raises the error again if it is a fault that passes. Files that are spoilt or missing do not."""
    cause = error.__cause__
    missing = isinstance(error, StoreError) and (cause is None or isinstance(cause, FileNotFoundError))
    # torch reports a failing device, and a lack of main memory, as a RuntimeError.
    if isinstance(error, (*PASSING, RuntimeError)) and not (missing or isinstance(error, DamageError)):
        raise error
    return _Loaded(version, fault=f"version {version} cannot be loaded: {error}", retry_at=_retry_at(started))


def _retry_at(started: float) -> float:
    now = time.monotonic()
    return now + max(RETRY_SECONDS, 10 * (now - started))


def _uncommissioned(line: str) -> ModelError:
    return ModelError(f"line {line[:100]!r} has no live model: commission it with `normalworld fit`")
