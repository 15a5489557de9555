"""How well scores separate defects from good parts."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel
from sklearn.metrics import average_precision_score, roc_auc_score

from normalworld.evaluation.dataset import GOOD


class Ranking(BaseModel):
    """From 0 to 1. Each kind of defect is set against all the good pictures."""

    auroc: float
    auprc: float
    auroc_by_defect: dict[str, float]
    auprc_by_defect: dict[str, float]


def rank(scores: ArrayLike, labels: Sequence[str]) -> Ranking:
    values, kinds = np.asarray(scores, dtype=float), np.asarray(labels)
    defective = kinds != GOOD
    against_good = {kind: ~defective | (kinds == kind) for kind in sorted(set(labels) - {GOOD})}
    return Ranking(
        auroc=roc_auc_score(defective, values),
        auprc=average_precision_score(defective, values),
        auroc_by_defect={k: roc_auc_score(defective[some], values[some]) for k, some in against_good.items()},
        auprc_by_defect={
            k: average_precision_score(defective[some], values[some]) for k, some in against_good.items()
        },
    )
