"""What a study hands to the report."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from normalworld.evaluation.metrics import Ranking

# `None` is a figure that so few pictures do not define.
Cell = float | int | str | None


class Row(NamedTuple):
    name: str
    cells: Sequence[Cell]


class Plot(NamedTuple):
    number: int
    caption: str
    svg: bytes


class Study(NamedTuple):
    """One table of the paper, by its number there, and its figures."""

    number: int
    title: str
    # What the rows are, and then the heading of each cell.
    subject: str
    columns: Sequence[str]
    rows: Sequence[Row]
    # What was done, with each choice that the paper leaves open.
    method: str
    plots: Sequence[Plot] = ()


def auroc_columns(kinds: Sequence[str]) -> list[str]:
    return [f"{kind} AUROC" for kind in ("All", *kinds)]


def aurocs(*rankings: Ranking) -> list[float]:
    """The cells under `auroc_columns`, as the mean over the rankings."""
    table = [[ranking.auroc, *ranking.auroc_by_defect.values()] for ranking in rankings]
    return [float(mean) for mean in np.mean(table, axis=0)]
