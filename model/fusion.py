"""From several energies to one score."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from normalworld.model.paper import EPSILON


class Fusion(BaseModel, ABC):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # For each energy that counts in the score, its branch: the location and scale that standardise it.
    branches: dict[str, tuple[float, float]]

    @classmethod
    @abstractmethod
    def fit(cls, energies: Mapping[str, Tensor], pictures: int) -> Self:
        """From energies that the statistics had not seen, of so many independent good pictures."""

    @abstractmethod
    def standardise(self, energies: Mapping[str, Tensor]) -> Tensor:
        """(batch, branch)"""

    @abstractmethod
    def combine(self, standardised: Tensor) -> Tensor: ...

    def __call__(self, energies: Mapping[str, Tensor]) -> Tensor:
        return self.combine(self.standardise(energies))


class Quotient(Fusion):
    """The paper's information quotient (equations 14 to 16), with equal weights."""

    kind: Literal["quotient"] = "quotient"

    @classmethod
    def fit(cls, energies: Mapping[str, Tensor], pictures: int) -> Self:
        exact = {name: energy.double() for name, energy in energies.items()}
        return cls(branches={n: (float(e.mean()), float(e.std(correction=0))) for n, e in exact.items()})

    def standardise(self, energies: Mapping[str, Tensor]) -> Tensor:
        return torch.stack([(energies[k] - m) / (s + EPSILON) for k, (m, s) in self.branches.items()], dim=1)

    def combine(self, standardised: Tensor) -> Tensor:
        return standardised.mean(1)


# For each branch: the usual scale of its logarithm, which steadies the estimate from few pictures, and a
# handicap in scales. `exemplar` has one because an unusual but harmless pose raises it more than `memory`.
_BRANCHES = {"exemplar": (0.1, 0.5), "memory": (0.1, 0.0), "area": (0.5, 0.0), "inventory": (0.6, 0.0)}
_PRIOR_PICTURES = 4
_NORMAL_90TH_PERCENTILE = 1.2816


def _log(energy: Tensor) -> Tensor:
    return (energy + 0.01).log()


class SoftMaximum(Fusion):
    """Log-sum-exp of the standardised logarithms, so that one sure branch is not outvoted by quiet ones."""

    kind: Literal["soft maximum"] = "soft maximum"

    @classmethod
    def fit(cls, energies: Mapping[str, Tensor], pictures: int) -> Self:
        branches = {}
        for name, (usual_scale, handicap) in _BRANCHES.items():
            if name in energies:
                # Only the upper half decides verdicts, and a few defects do not move its quantiles.
                median, upper = (float(_log(energies[name]).quantile(share)) for share in (0.5, 0.9))
                variance = ((upper - median) / _NORMAL_90TH_PERCENTILE) ** 2
                pooled = (pictures * variance + _PRIOR_PICTURES * usual_scale**2) / (
                    pictures + _PRIOR_PICTURES
                )
                branches[name] = (median + handicap * pooled**0.5, pooled**0.5)
        return cls(branches=branches)

    def standardise(self, energies: Mapping[str, Tensor]) -> Tensor:
        return torch.stack([(_log(energies[k]) - m) / s for k, (m, s) in self.branches.items()], dim=1)

    def combine(self, standardised: Tensor) -> Tensor:
        return standardised.logsumexp(1)


AnyFusion = Annotated[Quotient | SoftMaximum, Field(discriminator="kind")]
