"""The wording of longer results."""

from collections.abc import Iterator

from normalworld.cli.output import pictures
lazy from normalworld.evaluation.evaluate import Evaluation
lazy from normalworld.jobs.commission import Commissioned

_NAMED_OUTLIERS = 10


def commissioned(result: Commissioned) -> Iterator[str]:
    card = result.card
    copies = card.pictures - card.distinct_pictures
    yield (
        f"Fitted line {result.line!r}, version {result.version} ({card.preset}), on {pictures(card.pictures)}"
        + f", {copies} of them near copies" * bool(copies)
        + "."
    )
    yield f"Threshold {card.threshold:.2f}, set to reject {100 * card.false_reject_rate:g}% of good parts."
    if card.distinct_pictures == 1:
        yield "  One picture cannot show how good parts vary: fit on more, or expect most to be rejected."
    else:
        at_most = card.false_reject_rate_at_most
        yield f"  With 90% confidence it rejects at most {at_most:.1%} of parts like these."
        if card.distinct_pictures * card.false_reject_rate < 1:
            needed = round(1 / card.false_reject_rate)
            yield f"  That is extrapolated: it takes about {needed} different pictures to see this rate."
    caught = (f"{found} of {made} {grade}" for grade, (found, made) in card.artificial_defects.items())
    yield f"Artificial defects caught: {', '.join(caught)}."
    if card.outliers:
        yield "These pictures look unlike the rest. Check that they show good parts:"
    for outlier in card.outliers[:_NAMED_OUTLIERS]:
        yield (
            f"  {outlier.picture}  score {outlier.score:.2f}" + "  (left out of the model)" * outlier.left_out
        )


def evaluation(result: Evaluation) -> Iterator[str]:
    yield (
        f"{result.dataset}, preset {result.preset}: fitted on {pictures(result.train_pictures)}, "
        f"tested on {result.good_pictures} good and {result.defective_pictures} defective."
    )
    rows = {"all": (result.auroc, result.auprc, result.recall)} | {
        kind: (auroc, result.auprc_by_defect[kind], result.recall_by_defect[kind])
        for kind, auroc in result.auroc_by_defect.items()
    }
    width = max(map(len, rows))
    yield f"{'':{width}}   AUROC   AUPRC  recall"
    for kind, figures in rows.items():
        yield f"{kind:{width}}" + "".join(f"{100 * figure:8.1f}" for figure in figures)
    yield f"False rejects at the threshold: {result.false_reject_rate:.1%} of the good test pictures."
    if result.validation_false_reject_rate is not None:
        yield f"False rejects among the validation pictures: {result.validation_false_reject_rate:.1%}."
