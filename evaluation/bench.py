"""What all studies share: a data set, encoded once as the paper does, and the model fitted on it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from normalworld.evaluation.dataset import GOOD, Dataset
from normalworld.evaluation.metrics import Ranking, rank
from normalworld.evaluation.world import Basis, World
from normalworld.model.crossfit import padded
from normalworld.model.engine import Engine
from normalworld.model.examples import read_examples, read_features
from normalworld.model.features import Features
from normalworld.model.near_copies import near_copies
from normalworld.model.presets import PRESETS
from normalworld.progress import Progress, silent
from normalworld.recipe import Recipe

RECIPE = Recipe(preset="paper")


@dataclass(frozen=True)
class Bench:
    train: Features
    validation: Features | None
    test: Features
    labels: list[str]
    encode: Callable[[Tensor], Features]

    @classmethod
    def read(cls, engine: Engine, dataset: Dataset, progress: Progress = silent) -> Self:
        _, framing, train = read_examples(engine, RECIPE, dataset.train, progress)
        read = partial(read_features, engine, RECIPE, framing, progress=progress)
        extractor = engine.extractor(engine.backbone(PRESETS[RECIPE.preset]), framing)
        # One picture has no spread to standardise by.
        validation = read(dataset.validation) if len(dataset.validation) > 1 else None
        return cls(
            train[:], validation, read(dataset.test), dataset.labels, partial(engine.encode, extractor)
        )

    def basis_of(self, good: Features) -> Basis:
        """Cross-fitting needs pictures to hold out, so too few get jittered copies, as in `fit`."""
        if self.validation is not None:
            return Basis(good, torch.arange(len(good)), self.validation)
        enough, groups, _ = padded(good, near_copies(good), self.encode)
        return Basis(enough[:], groups, None)

    @cached_property
    def basis(self) -> Basis:
        return self.basis_of(self.train)

    @cached_property
    def world(self) -> World:
        return World.fit(self.basis)

    @cached_property
    def energies(self) -> dict[str, Tensor]:
        """Of the test pictures."""
        return self.world.energies(self.test)

    @cached_property
    def scores(self) -> Tensor:
        """The quotient of each test picture."""
        return self.world.quotient()(self.energies)

    @cached_property
    def kinds(self) -> list[str]:
        return sorted(set(self.labels) - {GOOD})

    @cached_property
    def by_label(self) -> dict[str, Tensor]:
        """Which test pictures have each label, `good` first."""
        return {name: torch.tensor([label == name for label in self.labels]) for name in (GOOD, *self.kinds)}

    def rank(self, scores: Tensor) -> Ranking:
        return rank(scores.numpy(), self.labels)
