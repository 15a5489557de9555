"""Fit on a data set's good pictures and score its test pictures, as a worker would."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from normalworld.errors import PictureError
from normalworld.evaluation.dataset import GOOD, Dataset
from normalworld.evaluation.metrics import Ranking, rank
from normalworld.images import decode
from normalworld.model.engine import Engine
from normalworld.model.examples import read_examples
from normalworld.model.fitting import fit
from normalworld.model.scorer import Finding, Scorer
from normalworld.progress import Progress, silent
from normalworld.recipe import Recipe

log = logging.getLogger(__name__)

# A picture that cannot be scored is diverted like a reject, so it ranks above all others.
_UNSCORED = float(np.finfo(np.float32).max)


class Evaluation(Ranking):
    dataset: str
    preset: str
    train_pictures: int
    good_pictures: int
    defective_pictures: int
    errors: int
    threshold: float
    # At the threshold, from 0 to 1.
    false_reject_rate: float
    recall: float
    recall_by_defect: dict[str, float]
    validation_false_reject_rate: float | None
    auroc_by_energy: dict[str, float]


def evaluate(engine: Engine, recipe: Recipe, dataset: Dataset, progress: Progress = silent) -> Evaluation:
    model = fit(engine, recipe, read_examples(engine, recipe, dataset.train, progress), progress).model
    findings = score_files(Scorer(engine, model), dataset.test + dataset.validation, progress)
    scores = np.array([finding.score if finding else _UNSCORED for finding in findings])
    rejected, rejected_validation = np.split(scores > model.card.threshold, [len(dataset.test)])
    tested, labels = findings[: len(dataset.test)], np.array(dataset.labels)
    ranking = rank(scores[: len(tested)], dataset.labels)
    return Evaluation(
        **ranking.model_dump(),
        dataset=dataset.name,
        preset=recipe.preset,
        train_pictures=model.card.pictures,
        good_pictures=int((labels == GOOD).sum()),
        defective_pictures=int((labels != GOOD).sum()),
        errors=findings.count(None),
        threshold=model.card.threshold,
        false_reject_rate=rejected[labels == GOOD].mean(),
        recall=rejected[labels != GOOD].mean(),
        recall_by_defect={kind: rejected[labels == kind].mean() for kind in ranking.auroc_by_defect},
        validation_false_reject_rate=rejected_validation.mean() if dataset.validation else None,
        auroc_by_energy={
            name: rank(
                [found.energies[name] if found else _UNSCORED for found in tested], dataset.labels
            ).auroc
            for name in next((finding.energies for finding in tested if finding), ())
        },
    )


def score_files(scorer: Scorer, paths: Sequence[Path], progress: Progress = silent) -> list[Finding | None]:
    """A finding for each file, or `None` where a worker would say `error`."""
    advance = progress("Scoring", len(paths))
    findings: dict[int, Finding] = {}
    for start in range(0, len(paths), scorer.batch_size):
        pictures = {}
        for index, path in enumerate(paths[start : start + scorer.batch_size], start):
            try:
                pictures[index] = decode(path.read_bytes(), scorer.card.framing)
            except (PictureError, OSError) as error:
                log.warning("%s counts as rejected: %s", path, error)
            advance(1)
        scored = zip(pictures, scorer.findings(list(pictures.values())), strict=True)
        findings |= {index: finding for index, finding in scored if finding.finite}
    return [findings.get(index) for index in range(len(paths))]
