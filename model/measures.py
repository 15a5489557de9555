"""The figures of a picture by which drift is followed."""

from collections.abc import Mapping

import torch
from torch import Tensor

from normalworld.model.crossfit import energies
from normalworld.model.exposure import exposure
from normalworld.model.features import Encoded
from normalworld.model.fusion import Fusion
from normalworld.model.hypergraph import CELLS, HYPEREDGES, incidence
from normalworld.model.term import Evidence

# The middle of each twentieth, so that each quantile stands for as many pictures.
SHARES = (torch.arange(20) + 0.5) / 20


def cell_heat(evidence: Mapping[str, Evidence], grid: tuple[int, int]) -> Tensor:
    """(cell, picture)"""
    members = incidence(grid)[CELLS]
    # Both of these compare each patch with what is usual in its place.
    heat = evidence["exemplar" if "exemplar" in evidence else "patch"].heat
    return (members / members.sum(1, keepdim=True)) @ heat.T


def measure(fusion: Fusion, evidence: Mapping[str, Evidence], features: Encoded) -> dict[str, Tensor]:
    """The score, the energies, the exposure, and the mean heat in each of the 4 x 4 cells."""
    cells = cell_heat(evidence, features[:1].grid)
    exposures = features.in_lanes(exposure)
    return {
        "score": fusion(energies(evidence)),
        **energies(evidence),
        **{name: torch.cat([each[name] for each in exposures]).cpu() for name in exposures[0]},
        **{edge.name: cell for edge, cell in zip(HYPEREDGES[CELLS], cells, strict=True)},
    }


def usual(measures: Mapping[str, Tensor], pictures: Tensor) -> dict[str, tuple[float, ...]]:
    return {
        name: tuple(float(f"{value:.5g}") for value in values[pictures].quantile(SHARES).tolist())
        for name, values in measures.items()
    }
