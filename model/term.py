"""The unit that the detector is built from: normal statistics, and the energies that they give."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import torch
from torch import Tensor

from normalworld.model.features import Encoded, Features

FOLDS = 5


class Evidence(NamedTuple):
    energy: Tensor  # batch; float32, never negative
    heat: Tensor  # batch, patch: where the energy comes from, on any scale
    # Whether the heat points at the fault, and not merely at all that was measured.
    pinpoints: bool = True


# Scores pictures, given with their groups, by statistics that have seen nothing of those groups.
Judge = Callable[[Features, Tensor], dict[str, Evidence]]


@dataclass(frozen=True)
class Term(ABC):
    """A frozen dataclass of tensors, which are all that is stored of it.

    `__call__` is captured in a CUDA graph: it may not branch on values or take shapes from them.
    """

    @classmethod
    def applies(cls, good: Encoded, groups: Tensor) -> bool:
        """Whether this term can tell anything about the product in these pictures."""
        return True

    @classmethod
    @abstractmethod
    def fit(cls, good: Encoded, groups: Tensor) -> Self:
        """Pictures with the same number in `groups` are near copies of each other."""

    @classmethod
    def cross_fit(cls, good: Encoded, groups: Tensor, eras: Tensor) -> tuple[Self, list[Judge]]:
        """The term, and a judge for each fold. A group's fold is its number modulo `FOLDS`.

        Pictures with different numbers in `eras` may be of different light, or of other variants.
        """
        folds = (cls.fit(good.some(seen), groups[seen]) for seen in outside_folds(groups))
        return cls.fit(good, groups), [fold.judge for fold in folds]

    def judge(self, features: Features, groups: Tensor) -> dict[str, Evidence]:
        return self(features)

    def taught(self, good: Encoded) -> Self:
        """The same statistics, which also take these pictures for normal if they can without a new fit."""
        return self

    def lean(self, dtype: torch.dtype) -> Self:
        """The same in less memory, only for scoring tokens of this precision."""
        return self

    @abstractmethod
    def __call__(self, features: Features) -> dict[str, Evidence]:
        """Evidence by the name of its energy, for each picture on its own."""

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def to(self, device: torch.device) -> Self:
        return type(self)(**{name: tensor.to(device) for name, tensor in self.tensors().items()})


def outside_folds(groups: Tensor) -> list[Tensor]:
    """For each fold, which pictures lie outside it. Dealing groups in turn puts each variant in each fold."""
    outside = (groups % FOLDS != fold for fold in range(FOLDS))
    return [seen if seen.any() else ~seen for seen in outside]
