"""Table 4: the quotient of good pictures and of each kind of defect."""

from sklearn.manifold import TSNE

from normalworld.evaluation import plots
from normalworld.evaluation.bench import Bench
from normalworld.evaluation.study import Plot, Row, Study

_PERPLEXITY = 30


def separation(bench: Bench) -> Study:
    rows, means, errors = [], {}, []
    for label, members in bench.by_label.items():
        scores = bench.scores[members].double()
        means[label] = float(scores.mean())
        deviation = float(scores.std()) if len(scores) > 1 else None
        error = None if deviation is None else deviation / len(scores) ** 0.5
        errors.append(error or 0.0)
        rows.append(Row(label, [len(scores), means[label], deviation, error]))

    signatures = bench.world.quotient().standardise(bench.energies).asinh().numpy()
    perplexity = min(_PERPLEXITY, max((len(signatures) - 1) / 3, 1))
    points = TSNE(perplexity=perplexity, init="random", random_state=0).fit_transform(signatures)
    groups = {label: points[members.numpy()] for label, members in bench.by_label.items()}
    return Study(
        4,
        "Quotient by group",
        "Group",
        ["N", "Mean Q", "Std.", "SEM"],
        rows,
        "Std. is the sample standard deviation. t-SNE embeds the inverse hyperbolic sine of the six "
        "standardised energies, so that a few huge values do not decide the layout; "
        f"its perplexity is {perplexity:.3g}.",
        [
            Plot(4, "Mean quotient by group, with its standard error.", plots.bars(means, "Mean Q", errors)),
            Plot(5, "t-SNE of the six energies. Each point is a test picture.", plots.scatter(groups)),
        ],
    )
