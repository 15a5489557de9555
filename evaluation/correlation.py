"""Table 9: whether the quotient and patch-kNN measure the same thing."""

import torch
from scipy.stats import pearsonr, spearmanr
from torch import Tensor

from normalworld.evaluation.bench import Bench
from normalworld.evaluation.patch_knn import patch_knn_scores
from normalworld.evaluation.study import Row, Study
from normalworld.model.features import Features
from normalworld.progress import Progress, silent


def correlation_row(name: str, first: Tensor, second: Tensor) -> Row:
    """Two points always lie on a line, and a constant has no correlation."""
    if len(first) < 3 or any(len(values.unique()) == 1 for values in (first, second)):
        return Row(name, [len(first), None, None])
    pair = first.double().numpy(), second.double().numpy()
    return Row(name, [len(first), float(pearsonr(*pair).statistic), float(spearmanr(*pair).statistic)])


def correlation(bench: Bench, memory: Features, knn: Tensor, progress: Progress = silent) -> Study:
    """`knn` is the distance of each test picture from `memory`."""
    quotients, distances = [bench.scores, bench.world.scores(memory)], [knn, torch.zeros(len(memory))]
    if bench.validation is not None:
        quotients.append(bench.world.quotient()(bench.world.calibration))
        distances.append(patch_knn_scores(memory, bench.validation, progress))
    return Study(
        9,
        "Correlation with patch-kNN",
        "Scope",
        ["N", "Pearson", "Spearman"],
        [
            correlation_row("All samples", torch.cat(quotients), torch.cat(distances)),
            correlation_row("All test pictures", bench.scores, knn),
            *(
                correlation_row(label, bench.scores[some], knn[some])
                for label, some in bench.by_label.items()
            ),
        ],
        "The paper's N for “All samples” is that of the training, validation and test pictures together, so "
        "that row has them all. Training pictures are in the memory and at distance 0, which distorts the "
        "correlation: “All test pictures” is the fair figure. A correlation needs three pictures.",
    )
