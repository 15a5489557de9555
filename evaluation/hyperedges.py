"""Tables 6 and 7: whether the hyperedges' places matter, and which hyperedges carry a score."""

import torch
from torch import Tensor

from normalworld.evaluation import plots
from normalworld.evaluation.bench import Bench
from normalworld.evaluation.study import Plot, Row, Study, auroc_columns, aurocs
from normalworld.evaluation.world import World
from normalworld.model.features import Features
from normalworld.model.hypergraph import HYPEREDGES, incidence
from normalworld.model.paper import PaperEnergies
from normalworld.progress import Progress, silent

SEEDS = 5


def random_hypergraph(grid: tuple[int, int], seed: int) -> Tensor:
    """(hyperedge, patch): each hyperedge of the fixed hypergraph, with as many patches from anywhere."""
    generator = torch.Generator().manual_seed(seed)
    return torch.stack([edge[torch.randperm(len(edge), generator=generator)] for edge in incidence(grid)])


def random_control(bench: Bench, progress: Progress = silent) -> Study:
    advance, rankings = progress("Random hypergraphs", SEEDS), []
    for seed in range(SEEDS):
        world = World.fit(bench.basis, random_hypergraph(bench.train.grid, seed))
        rankings.append(bench.rank(world.scores(bench.test)))
        advance(1)
    return Study(
        6,
        "Random hypergraphs",
        "Variant",
        auroc_columns(bench.kinds),
        [
            Row("Fixed hypergraph", aurocs(bench.rank(bench.scores))),
            Row(f"Random hypergraph, mean over {SEEDS} seeds", aurocs(*rankings)),
            *(Row(f"Random hypergraph, seed {seed}", aurocs(each)) for seed, each in enumerate(rankings)),
        ],
        "Each hyperedge keeps its size and takes its patches from anywhere, independently of the others. "
        "The model is fitted and standardised anew, with all six energies.",
    )


def contributions(term: PaperEnergies, features: Features) -> Tensor:
    """(picture, hyperedge): the mean squared z-score of its token, plus that of its relations."""
    count = len(term.hyperedges)
    # (pair, hyperedge): 1 at both ends, with the pairs in the order of `hrel`.
    ends = torch.eye(count)[torch.triu_indices(count, count, 1)].sum(0)
    scores = map(term.squared_scores, features.batches())
    return torch.cat(
        [each["hyper"].mean(2).cpu() + each["hrel"].cpu() @ ends / (count - 1) for each in scores]
    )


def attribution(bench: Bench) -> Study:
    each = contributions(bench.world.term, bench.test)
    top = each.topk(3)
    shares = top.values.sum(1) / each.sum(1)
    strongest = {label: float(top.values[members, 0].mean()) for label, members in bench.by_label.items()}
    rows = [
        Row(
            label,
            [
                int(members.sum()),
                strongest[label],
                float(shares[members].mean()),
                float(bench.scores[members].mean()),
                HYPEREDGES[int(top.indices[members, 0].mode().values)].name,
            ],
        )
        for label, members in bench.by_label.items()
    ]
    return Study(
        7,
        "Hyperedge attribution",
        "Group",
        ["N", "Top-1 contribution", "Top-3 share", "Mean Q", "Most often top"],
        rows,
        "A hyperedge's contribution is the mean squared z-score of its pooled token plus that of its "
        "relations to the others. The share is of the sum over all hyperedges. Both are means over pictures.",
        [
            Plot(
                10,
                "The largest contribution of a hyperedge.",
                plots.bars(strongest, "Mean top-1 contribution"),
            )
        ],
    )
