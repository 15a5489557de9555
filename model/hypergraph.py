"""The paper's fixed hypergraph over the grid of patches (section 3.4)."""

from typing import NamedTuple

import torch
from torch import Tensor

from normalworld.settings import WHOLE, Box


class Hyperedge(NamedTuple):
    name: str
    box: Box
    # Patches in this box do not belong to the hyperedge.
    hole: Box | None = None


def _tile(row: int, rows: int, column: int, columns: int) -> Box:
    return column / columns, row / rows, (column + 1) / columns, (row + 1) / rows


_CENTRE: Box = (0.25, 0.25, 0.75, 0.75)
HYPEREDGES = (
    *(
        Hyperedge(f"{upper} {side} quadrant", _tile(row, 2, column, 2))
        for row, upper in enumerate(("top", "bottom"))
        for column, side in enumerate(("left", "right"))
    ),
    Hyperedge("centre", _CENTRE),
    Hyperedge("border", WHOLE, hole=_CENTRE),
    *(Hyperedge(f"row {row + 1}", _tile(row, 4, 0, 1)) for row in range(4)),
    *(Hyperedge(f"column {column + 1}", _tile(0, 1, column, 4)) for column in range(4)),
    *(
        Hyperedge(f"row {row + 1}, column {column + 1}", _tile(row, 4, column, 4))
        for row in range(4)
        for column in range(4)
    ),
)
CELLS = slice(-16, None)


def incidence(grid: tuple[int, int]) -> Tensor:
    """(hyperedge, patch): 1 where the patch's centre lies in the hyperedge. Needs a grid of 4 x 4 or more."""
    y, x = torch.cartesian_prod(*((torch.arange(size) + 0.5) / size for size in grid)).T

    def inside(box: Box | None) -> Tensor:
        left, top, right, bottom = box or (0, 0, 0, 0)
        return torch.stack([left <= x, x < right, top <= y, y < bottom]).all(0)

    return torch.stack([inside(edge.box) & ~inside(edge.hole) for edge in HYPEREDGES]).float()
