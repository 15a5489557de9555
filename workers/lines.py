"""The live model of each line, loaded when it is first needed and again when it changes."""

import logging
from typing import NamedTuple

from normalworld.errors import DamageError, ModelError
from normalworld.model.engine import Engine
from normalworld.model.model import MODEL_FILES, Model
from normalworld.model.scorer import Scorer
from normalworld.store.models import Models

log = logging.getLogger(__name__)


class Live(NamedTuple):
    version: int
    scorer: Scorer


class Lines:
    def __init__(self, models: Models, engine: Engine) -> None:
        self.engine = engine
        self._models = models
        # For each line, the version last tried, and its scorer or why it has none.
        self._loaded: dict[str, tuple[int, Scorer | str]] = {}

    def live(self, line: str | None) -> Live:
        """Raises `ModelError` if the line's pictures cannot be scored."""
        if not line:
            raise ModelError("the image names no line: send it with a `line` header")
        version = self._models.live(line)
        if version is None:
            raise ModelError(f"line {line!r} has no live model: commission it with `normalworld fit`")
        if line not in self._loaded or self._loaded[line][0] != version:
            self._loaded[line] = version, self._load(line, version)
        scorer = self._loaded[line][1]
        if isinstance(scorer, str):
            raise ModelError(scorer)
        return Live(version, scorer)

    def load_all(self) -> None:
        """Load ahead, so that no line's first picture waits."""
        for line in self._models.lines():
            if (version := self._models.live(line)) is not None:
                self._loaded[line] = version, self._load(line, version)

    def _load(self, line: str, version: int) -> Scorer | str:
        try:
            scorer = Scorer(self.engine, Model.from_files(self._models.read(line, version, MODEL_FILES)))
        except (ModelError, DamageError) as error:
            log.error("Line %r cannot run version %d: %s", line, version, error)
            return str(error)
        log.info("Line %r runs version %d", line, version)
        return scorer
