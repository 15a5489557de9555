"""The unit that the detector is built from: normal statistics, and the energies that they give."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

from torch import Tensor

from normalworld.model.features import Features


class Evidence(NamedTuple):
    energy: Tensor  # batch; float32, never negative
    heat: Tensor  # batch, patch: where the energy comes from, on any scale
    # Whether the heat points at the fault, and not merely at all that was measured.
    pinpoints: bool = True


@dataclass(frozen=True)
class Term(ABC):
    """A frozen dataclass of tensors, which are all that is stored of it.

    `__call__` is captured in a CUDA graph: it may not branch on values or take shapes from them.
    """

    @classmethod
    def applies(cls, good: Features, groups: Tensor) -> bool:
        """Whether this term can tell anything about the product in these pictures."""
        return True

    @classmethod
    @abstractmethod
    def fit(cls, good: Features, groups: Tensor) -> Self:
        """Pictures with the same number in `groups` are near copies of each other."""

    @abstractmethod
    def __call__(self, features: Features) -> dict[str, Evidence]:
        """Evidence by the name of its energy, for each picture on its own."""

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
