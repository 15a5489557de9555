"""Energies of good pictures under statistics that have seen neither them nor their near copies."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from normalworld.model.alterations import jittered
from normalworld.model.features import Features
from normalworld.model.lanes import piece_size, side_by_side
from normalworld.model.term import Term

FOLDS = 5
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


def energies_of(terms: Iterable[Term], features: Features) -> dict[str, Tensor]:
    device = features.tokens.device
    pieces = list(features.batches(piece_size(device, features.tokens.shape[1])))
    scored = [side_by_side(term, pieces, device) for term in terms]
    return {
        name: torch.cat([part[name].energy for part in parts]).cpu() for parts in scored for name in parts[0]
    }


def cross_fit(
    kinds: Sequence[type[Term]],
    good: Features,
    groups: Tensor,
    scored: Features,
    scored_groups: Tensor,
    advance: Callable[[int], None],
) -> dict[str, Tensor]:
    """The energies of `scored`, each from statistics fitted on the folds of `good` that lack its group."""
    energies: dict[str, Tensor] = {}
    # Dealing the groups in turn puts each variant in each fold.
    for fold in (scored_groups % FOLDS).unique():
        seen, unseen = groups % FOLDS != fold, scored_groups % FOLDS == fold
        others = good[seen]
        terms = [kind.fit(others, groups[seen]) for kind in kinds]
        for name, energy in energies_of(terms, scored[unseen]).items():
            energies.setdefault(name, torch.zeros(len(scored)))[unseen] = energy
        advance(1)
    return energies


def select(energies: Mapping[str, Tensor], pictures: Tensor | slice) -> dict[str, Tensor]:
    return {name: energy[pictures] for name, energy in energies.items()}
