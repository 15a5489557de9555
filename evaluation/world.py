"""The paper's model as the studies use it: with any hypergraph and any of its energies."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import Tensor

from normalworld.model.crossfit import Crossed, energies, energies_of
from normalworld.model.features import Features
from normalworld.model.fusion import Quotient
from normalworld.model.paper import PaperEnergies


class Basis(NamedTuple):
    """The good pictures that a world is fitted and standardised on."""

    good: Features
    # Pictures with the same number are near copies.
    groups: Tensor
    validation: Features | None


@dataclass(frozen=True)
class World:
    term: PaperEnergies
    # Energies of good pictures that the statistics had not seen.
    calibration: dict[str, Tensor]

    @classmethod
    def fit(cls, basis: Basis, hypergraph: Tensor | None = None) -> Self:
        good, groups, validation = basis
        term, judges = PaperEnergies.cross_fit(good, groups, groups, hypergraph)
        if validation is not None:
            return cls(term, energies_of([term], validation))
        return cls(term, energies(Crossed([(term, judges)])(good, groups)))

    def energies(self, features: Features) -> dict[str, Tensor]:
        return energies_of([self.term], features)

    def quotient(self, names: Iterable[str] | None = None) -> Quotient:
        """The quotient of the energies named, or of all six."""
        chosen = {name: self.calibration[name] for name in names or self.calibration}
        return Quotient.fit(chosen, len(self.calibration["cls"]))

    def scores(self, features: Features) -> Tensor:
        return self.quotient()(self.energies(features))
