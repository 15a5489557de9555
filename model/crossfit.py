"""Energies of good pictures under statistics that have seen neither them nor their near copies."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from normalworld.model.alterations import jittered
from normalworld.model.features import Features
from normalworld.model.lanes import piece_size, side_by_side
from normalworld.model.term import FOLDS, Evidence, Judge, Term

# Fewer pictures than this are made up to it with jittered copies: a spread needs more than one or two.
LEAST_PICTURES = 20


def padded(
    good: Features, groups: Tensor, encode: Callable[[Tensor], Features]
) -> tuple[Features, Tensor, Tensor]:
    """Enough pictures to cross-fit, their groups, and the picture of `good` that each comes from."""
    count, alike = len(good), len(groups.unique()) == 1
    origins = torch.arange(count + LEAST_PICTURES if alike else max(count, LEAST_PICTURES)) % count
    if len(origins) > count:
        good = Features.join([good, encode(jittered(good.pixels[origins[count:]]))])
    groups = groups[origins]
    if alike:
        # Nothing else can be held out, so the copies stand in for other parts.
        groups[count:] = torch.arange(1, LEAST_PICTURES + 1)
    return good, groups, origins


def evidence_of(terms: Iterable[Term], features: Features) -> dict[str, Evidence]:
    return _in_pieces([term.judge for term in terms], features, torch.zeros(len(features)))


def energies_of(terms: Iterable[Term], features: Features) -> dict[str, Tensor]:
    return energies(evidence_of(terms, features))


def energies(evidence: Mapping[str, Evidence]) -> dict[str, Tensor]:
    return {name: found.energy for name, found in evidence.items()}


def select(energies: Mapping[str, Tensor], pictures: Tensor | slice) -> dict[str, Tensor]:
    return {name: energy[pictures] for name, energy in energies.items()}


class Crossed:
    """Terms fitted on all good pictures, and the evidence that they would give without a picture's group."""

    def __init__(self, fits: Iterable[tuple[Term, list[Judge]]]) -> None:
        self.terms, self._judges = zip(*fits, strict=True)

    @classmethod
    def fit(
        cls, kinds: Iterable[type[Term]], good: Features, groups: Tensor, eras: Tensor | None = None
    ) -> Self:
        eras = torch.zeros_like(groups) if eras is None else eras
        return cls(kind.cross_fit(good, groups, eras) for kind in kinds)

    def __call__(self, scored: Features, groups: Tensor) -> dict[str, Evidence]:
        folds = {int(fold): (groups % FOLDS == fold).nonzero()[:, 0] for fold in (groups % FOLDS).unique()}
        parts = [
            _in_pieces([judges[fold] for judges in self._judges], scored[pictures], groups[pictures])
            for fold, pictures in folds.items()
        ]
        return _join(parts, torch.cat(list(folds.values())).argsort())


def _in_pieces(judges: Sequence[Judge], features: Features, groups: Tensor) -> dict[str, Evidence]:
    def work(piece: tuple[Features, Tensor]) -> dict[str, Evidence]:
        with torch.inference_mode():
            return {name: found for judge in judges for name, found in judge(*piece).items()}

    device = features.tokens.device
    size = piece_size(device, features.tokens.shape[1])
    pieces = list(zip(features.batches(size), groups.split(size), strict=True))
    return _join(side_by_side(work, pieces, device), slice(None))


def _join(parts: Sequence[dict[str, Evidence]], order: Tensor | slice) -> dict[str, Evidence]:
    return {
        name: found._replace(
            energy=torch.cat([part[name].energy for part in parts]).cpu()[order],
            heat=torch.cat([part[name].heat for part in parts]).cpu()[order],
        )
        for name, found in parts[0].items()
    }
