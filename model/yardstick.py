"""What people have vouched for: the approved model, and the pictures confirmed as good since."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from normalworld.model.crossfit import energies_of
from normalworld.model.features import Features
from normalworld.model.model import Model
from normalworld.model.near_copies import near_copies
from normalworld.model.term import FOLDS

# So many pictures of something new may score above the threshold and still bear each other out.
_LEAST_ALIKE = 3


@dataclass(frozen=True)
class Yardstick:
    approved: Model
    # The confirmed pictures that count, and which of all that were given they are.
    confirmed: Features | None
    borne_out: Tensor

    @classmethod
    def of(cls, approved: Model, confirmed: Features | None) -> Self:
        """A confirmed picture counts only if it passes without itself, so one wrong label teaches nothing."""
        if confirmed is None:
            return cls(approved, None, torch.zeros(0, dtype=torch.bool))
        card, plain = approved.card, _scores(approved, None, confirmed)
        counted, groups = torch.ones(len(confirmed), dtype=torch.bool), near_copies(confirmed)
        while (doubted := counted & (plain > card.threshold)).any():
            by_others = plain.clone()
            for fold in (groups[doubted] % FOLDS).unique():
                inside = groups % FOLDS == fold
                others = confirmed[counted & ~inside]
                by_others[doubted & inside] = _scores(approved, others, confirmed[doubted & inside])
            passing = by_others <= card.threshold
            # A few examples leave more unexplained than many do, but alike for each of them.
            explained = doubted & (plain - by_others > (plain - card.usual_score) / 2)
            if len(groups[explained].unique()) >= _LEAST_ALIKE:
                passing |= explained & (by_others <= by_others[explained].median() + card.reach / 2)
            if passing[doubted].all():
                break
            counted &= passing
        return cls(approved, confirmed[counted] if counted.any() else None, counted)

    def __call__(self, features: Features) -> Tensor:
        return _scores(self.approved, self.confirmed, features)


def _scores(model: Model, taught: Features | None, features: Features) -> Tensor:
    terms = [term.taught(taught) for term in model.terms] if taught else model.terms
    return model.card.fusion(energies_of(terms, features))
