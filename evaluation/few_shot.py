"""Table 3: how many good pictures the paper's model needs."""

import itertools

import torch

from normalworld.evaluation import plots
from normalworld.evaluation.bench import Bench
from normalworld.evaluation.metrics import Ranking
from normalworld.evaluation.study import Plot, Row, Study, auroc_columns, aurocs
from normalworld.evaluation.world import World
from normalworld.progress import Progress, silent

SHOTS = (1, 2, 4, 8, 16)
SEEDS = 3


def few_shot(bench: Bench, progress: Progress = silent) -> Study:
    count = len(bench.train)
    rankings: dict[int, list[Ranking]] = {shots: [] for shots in SHOTS if shots < count}
    advance = progress("Few-shot fits", len(rankings) * SEEDS)
    for shots, seed in itertools.product(rankings, range(SEEDS)):
        drawn = torch.randperm(count, generator=torch.Generator().manual_seed(seed))[:shots]
        world = World.fit(bench.basis_of(bench.train[drawn]))
        rankings[shots].append(bench.rank(world.scores(bench.test)))
        advance(1)
    rankings[count] = [bench.rank(bench.scores)]

    means = {str(shots): aurocs(*ranked) for shots, ranked in rankings.items()}
    series = list(zip(["All", *bench.kinds], zip(*means.values(), strict=True), strict=True))
    subject = "Training pictures"
    chart = plots.auroc_bars(list(means), subject, series if len(bench.kinds) > 1 else series[1:])
    standardised = (
        "Each fit is standardised on all validation pictures, which come on top of the number shown."
        if bench.validation is not None
        else "Each fit sees only the pictures drawn and jittered copies of them."
    )
    return Study(
        3,
        "Few-shot fitting",
        subject,
        auroc_columns(bench.kinds),
        [Row(shots, cells) for shots, cells in means.items()],
        f"The mean over {SEEDS} random draws; the last row is one fit on all pictures. {standardised}",
        [Plot(3, "AUROC by the number of training pictures.", chart)],
    )
