"""How a line stands as a job begins: its models, its latest scores, its samples and its labels."""

import math
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from normalworld.errors import ModelError
from normalworld.jobs import feedback
from normalworld.jobs.pictures import card_of, features_of
from normalworld.model import archive
from normalworld.model.calibration import Scores, Tail
from normalworld.model.engine import Engine
from normalworld.model.fitting import Examples
from normalworld.model.model import MODEL_FILES, TENSORS_FILE, Model
from normalworld.model.yardstick import Yardstick
from normalworld.records import Label, Mark
from normalworld.store.samples import Kind, Sample
from normalworld.store.store import Store
from normalworld.store.views import literal

# "Now" on a line is this many of its latest pictures, and at least so many.
LATEST, LEAST_LATEST = 100, 20
_LABELS_USED = 100
_REFIT_TAKES = timedelta(minutes=10)
# The scores reach back until this many false rejects are expected among them.
_TAIL_SCORES, _SCORES = 60, (600, 200_000)
# Rejects beyond twice the false-reject rate and this share more are a burst, no basis for a threshold.
_BURST_SHARE = 0.1
# From one part to the next, the score changes by about a spread. Frames of one part differ far less.
_STILL = 0.25


class Pictures(NamedTuple):
    """Samples, named by their keys."""

    examples: Examples
    accepted: Tensor


class Standing:
    """Each part is read when it is first needed."""

    def __init__(self, store: Store, engine: Engine, line: str) -> None:
        store.models.check_known(line)
        activation = store.models.in_force(line)
        if activation is None:
            raise ModelError(f"line {line!r} has no live model: `approve` one, or `fit` it again")
        self.store, self.engine, self.line, self.activation = store, engine, line, activation
        self.live = card_of(store, line, activation.version)
        self.baseline = card_of(store, line, activation.baseline_version)
        self._fits: dict[int, int] = {}

    @cached_property
    def refitted(self) -> bool:
        """Whether the live statistics are other than those of the baseline."""
        versions = self.activation.version, self.activation.baseline_version
        return len({self._lender(version, TENSORS_FILE) for version in versions}) > 1

    @cached_property
    def baseline_model(self) -> Model:
        return self._model(self.activation.baseline_version)

    @cached_property
    def live_model(self) -> Model:
        if self.refitted:
            return self._model(self.activation.version)
        return replace(self.baseline_model, card=self.live)

    @cached_property
    def scores(self) -> Scores:
        """The latest scores by the live statistics, the newest last. A repeated frame counts once."""
        models, wanted = self.store.models, np.clip(_TAIL_SCORES / self.live.false_reject_rate, *_SCORES)
        first = self._lender(self.activation.version, TENSORS_FILE)
        later = (version for version in models.versions(self.line) if version >= first)
        versions = [version for version in later if self._lender(version, TENSORS_FILE) == first]
        now = datetime.now(UTC)
        # A short stretch is far quicker to search, and enough on a fast line.
        for since in (now - timedelta(hours=2), now - timedelta(days=3), datetime.fromtimestamp(0, UTC)):
            rows = self.store.query(
                f"SELECT key, content_hash, score FROM inspections WHERE line = {literal(self.line)} "
                f"AND model_version IN {versions} AND score IS NOT NULL AND decided_at >= '{since}' "
                f"ORDER BY decided_at DESC LIMIT {round(wanted)}"
            )
            if len(rows) >= round(wanted):
                break
        defective = set(self._labelled("defective"))
        columns = (column.to_pylist()[::-1] for column in rows.columns)
        by_content = {
            content: score for key, content, score in zip(*columns, strict=True) if key not in defective
        }
        return np.array(list(by_content.values()))

    @cached_property
    def calm_scores(self) -> Scores:
        """`scores` without the stretches in which rejects came in a burst, or the line stood still."""
        stretches = np.array_split(self.scores, max(len(self.scores) // LATEST, 1))
        most = 2 * self.live.false_reject_rate + _BURST_SHARE
        calm = (
            each
            for each in stretches
            if len(each) > 1
            and (each > self.live.threshold).mean() <= most
            and np.median(np.abs(np.diff(each))) > _STILL * self.live.spread
        )
        return np.concatenate([np.empty(0), *calm])

    @cached_property
    def false_reject_rate(self) -> float | None:
        """Of the live model, as far as its scores tell."""
        scores = self.calm_scores
        if len(scores) < LATEST:
            return None
        return Tail.of_stream(scores, self.live.false_reject_rate).rate(self.live.threshold)

    def shift(self, latest: int = LATEST, ceiling: float = math.inf) -> float:
        """How far the median of the latest scores, up to a ceiling, lies above the live model's usual one."""
        scores = self.scores[-latest:][self.scores[-latest:] <= ceiling]
        return float(np.median(scores)) - self.live.usual_score if len(scores) >= LEAST_LATEST else 0.0

    def samples(self, kind: Kind, keys: Iterable[str]) -> list[Sample]:
        """Those of the present `fit`: an earlier one may have had another product, or other tokens."""
        fit = self._fit_of(self.activation.version)
        found = self.store.samples.read(self.line, kind, list(keys))
        return [sample for sample in found if self._fit_of(sample.model_version) == fit]

    def pictures(self, kind: Kind, keys: Iterable[str]) -> Pictures | None:
        if not (samples := self.samples(kind, keys)):
            return None
        examples = Examples(
            [each.key for each in samples], self.live.framing, features_of(samples, self.engine)
        )
        return Pictures(examples, torch.tensor([sample.verdict == "accept" for sample in samples]))

    def latest(self, count: int) -> Pictures | None:
        return self.pictures("sample", self.keys("sample")[-count:])

    def keys(self, kind: Kind) -> list[str]:
        """Oldest first, and without confirmed defects."""
        defective = set(self._labelled("defective"))
        return [key for key in self.store.samples.keys(self.line, kind) if key not in defective]

    @cached_property
    def confirmed(self) -> Pictures | None:
        return self.pictures("labelled", self._labelled("good")[-_LABELS_USED:])

    @cached_property
    def defects(self) -> Pictures | None:
        return self.pictures("labelled", self._labelled("defective")[-_LABELS_USED:])

    @cached_property
    def labels(self) -> dict[str, Label]:
        return feedback.in_force(self.store, self.line)

    @cached_property
    def retracted(self) -> bool:
        """Whether a picture has lost the label `good` since the live statistics were fitted."""
        refitted = self._lender(self.activation.version, TENSORS_FILE)
        since, good = self.store.models.manifest(self.line, refitted).created_at - _REFIT_TAKES, set()
        for label in self.store.logs.labels.read(line=self.line):
            if label.label == "good":
                good.add(label.image_key)
            elif label.image_key in good and label.recorded_at > since:
                return True
        return False

    @cached_property
    def yardstick(self) -> Yardstick:
        confirmed = self.confirmed.examples.features if self.confirmed else None
        return Yardstick.of(self.baseline_model, confirmed)

    def _model(self, version: int) -> Model:
        model = Model.from_files(self.store.models.read(self.line, version, MODEL_FILES))
        return replace(model, terms=tuple(term.to(self.engine.device) for term in model.terms))

    def _labelled(self, mark: Mark) -> list[str]:
        return [key for key, label in self.labels.items() if label.label == mark]

    def _fit_of(self, version: int) -> int:
        if version not in self._fits:
            self._fits[version] = self._lender(version, archive.file_names("examples")[0])
        return self._fits[version]

    def _lender(self, version: int, name: str) -> int:
        return self.store.models.manifest(self.line, version).borrowed.get(name, version)
