"""Energies of good pictures under statistics that have seen neither them nor their near copies."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from normalworld.model.alterations import jittered
from normalworld.model.features import Encoded, Features, Selection
from normalworld.model.lanes import piece_size, side_by_side
from normalworld.model.term import FOLDS, Evidence, Judge, Term

# Fewer pictures than this are made up to it with jittered copies: a spread needs more than one or two.
LEAST_PICTURES = 20


def padded(
    good: Encoded, groups: Tensor, encode: Callable[[Tensor], Features]
) -> tuple[Encoded, Tensor, Tensor]:
    """Enough pictures to cross-fit, their groups, and the picture of `good` that each comes from."""
    count, alike = len(good), len(groups.unique()) == 1
    origins = torch.arange(count + LEAST_PICTURES if alike else max(count, LEAST_PICTURES)) % count
    if len(origins) > count:
        good = Selection.of(good, encode(jittered(good[origins[count:]].pixels)))
    groups = groups[origins]
    if alike:
        # Nothing else can be held out, so the copies stand in for other parts.
        groups[count:] = torch.arange(1, LEAST_PICTURES + 1)
    return good, groups, origins


def evidence_of(terms: Iterable[Term], features: Encoded) -> dict[str, Evidence]:
    panel = [term.judge for term in terms], torch.arange(len(features))
    return _in_pieces([panel], features, torch.zeros(len(features)))


def energies_of(terms: Iterable[Term], features: Encoded) -> dict[str, Tensor]:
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
        cls, kinds: Iterable[type[Term]], good: Encoded, groups: Tensor, eras: Tensor | None = None
    ) -> Self:
        eras = torch.zeros_like(groups) if eras is None else eras
        return cls(kind.cross_fit(good, groups, eras) for kind in kinds)

    def __call__(self, scored: Encoded, groups: Tensor) -> dict[str, Evidence]:
        numbers, folds = torch.arange(len(scored)), groups % FOLDS
        panels = [([each[fold] for each in self._judges], numbers[folds == fold]) for fold in range(FOLDS)]
        return _in_pieces(panels, scored, groups)


def _in_pieces(
    panels: Sequence[tuple[Sequence[Judge], Tensor]], features: Encoded, groups: Tensor
) -> dict[str, Evidence]:
    """Each panel of judges takes the pictures of its numbers. The evidence is in the order of the numbers."""

    def work(piece: tuple[Sequence[Judge], Tensor]) -> dict[str, Evidence]:
        judges, numbers = piece
        with torch.inference_mode():
            pictures = features[numbers], groups[numbers]
            return {name: found for judge in judges for name, found in judge(*pictures).items()}

    like = features[:1].tokens
    # Judges make many small calls of torch, so on a CPU they take twice the encoder's pictures at a time.
    device, size = like.device, piece_size(like.device, like.shape[1]) * (2 if like.is_cpu else 1)
    pieces = [(judges, some) for judges, numbers in panels if len(numbers) for some in numbers.split(size)]
    parts, order = side_by_side(work, pieces, device), torch.cat([some for _, some in pieces]).argsort()
    return {
        name: found._replace(
            energy=torch.cat([part[name].energy for part in parts]).cpu()[order],
            heat=torch.cat([part[name].heat for part in parts]).cpu()[order],
        )
        for name, found in parts[0].items()
    }
