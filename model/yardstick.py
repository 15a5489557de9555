"""What people have vouched for: the approved model, and the pictures confirmed as good since."""

import statistics
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from normalworld.model.calibration import Scores
from normalworld.model.crossfit import energies, evidence_of
from normalworld.model.features import Encoded
from normalworld.model.hypergraph import CELLS, HYPEREDGES
from normalworld.model.measures import cell_heat
from normalworld.model.model import Model
from normalworld.model.near_copies import near_copies
from normalworld.model.term import FOLDS

# So many pictures of something new may score above the threshold and still bear each other out.
_LEAST_ALIKE = 3
# As a share of the way from the usual score to the threshold.
_HELPED = 0.08


class Reading(NamedTuple):
    scores: Scores
    # The same without what has risen all over the pictures, as it does with a change of light.
    local: Scores


@dataclass(frozen=True)
class Yardstick:
    approved: Model
    # The confirmed pictures that count, and which of all that were given they are.
    confirmed: Encoded | None
    borne_out: Tensor
    # A few examples leave more unexplained than many do. This is taken off the pictures that they explain.
    discount: float = 0.0

    @classmethod
    def of(cls, approved: Model, confirmed: Encoded | None) -> Self:
        """A confirmed picture counts only if it passes without itself, so one wrong label teaches nothing."""
        if confirmed is None:
            return cls(approved, None, torch.zeros(0, dtype=torch.bool))
        card, plain, discount = approved.card, _read(approved, None, confirmed), 0.0
        counted, groups = torch.ones(len(confirmed), dtype=torch.bool), near_copies(confirmed)
        while (doubted := counted & (plain[0] > card.threshold)).any():
            by_others, discount = plain.clone(), 0.0
            for fold in (groups[doubted] % FOLDS).unique():
                inside = groups % FOLDS == fold
                others = confirmed.some(counted & ~inside)
                by_others[:, doubted & inside] = _read(approved, others, confirmed.some(doubted & inside))
            explained = doubted & _explained(approved, plain, by_others)
            if len(groups[explained].unique()) >= _LEAST_ALIKE:
                discount = max(float(by_others[0, explained].median()) - card.usual_score - card.reach / 4, 0)
            passing = by_others[0] - discount * explained <= card.threshold
            if passing[doubted].all():
                break
            counted, discount = counted & passing, 0.0
        return cls(approved, confirmed.some(counted) if counted.any() else None, counted, discount)

    def explains(self, features: Encoded) -> Tensor:
        """Which pictures the confirmed ones account for."""
        if not (self.confirmed and features):
            return torch.zeros(len(features), dtype=torch.bool)
        return _explained(
            self.approved, *(_read(self.approved, each, features) for each in (None, self.confirmed))
        )

    def __call__(self, features: Encoded) -> Reading:
        taught = _read(self.approved, self.confirmed, features)
        if self.discount:
            taught -= self.discount * _explained(self.approved, _read(self.approved, None, features), taught)
        return Reading(*taught.double().numpy())


def _explained(model: Model, plain: Tensor, taught: Tensor) -> Tensor:
    """Confirmed pictures must lower the score. Much of the rest may be spread all over the picture."""
    drops = plain[0] - taught
    return (drops[0] > _HELPED * model.card.reach) & (drops[1] > model.card.reach / 2)


def _read(model: Model, taught: Encoded | None, features: Encoded) -> Tensor:
    """The two rows of a `Reading`."""
    card = model.card
    evidence = evidence_of([term.taught(taught) for term in model.terms] if taught else model.terms, features)
    usual = torch.tensor([statistics.median(card.usual[cell.name]) for cell in HYPEREDGES[CELLS]])
    rises = cell_heat(evidence, features[:1].grid) / usual[:, None].clamp(min=1e-9)
    even, whole = rises.median(0).values.clamp(min=1), energies(evidence)
    return torch.stack([card.fusion(whole), card.fusion({name: each / even for name, each in whole.items()})])
