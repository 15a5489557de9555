"""A fitted model, and its two files."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import Tensor

from normalworld.errors import ModelError
from normalworld.images import Framing
from normalworld.model.calibration import Scores
from normalworld.model.crossfit import energies_of
from normalworld.model.exemplars import Exemplars
from normalworld.model.features import Encoded
from normalworld.model.fusion import AnyFusion
from normalworld.model.loose_parts import LooseParts
from normalworld.model.paper import PaperEnergies
from normalworld.model.tensor_files import Chunks, Parts, safetensors_file
from normalworld.model.term import Term
from normalworld.recipe import PresetName
from normalworld.settings import describe

CARD_FILE, TENSORS_FILE = MODEL_FILES = ("model.json", "model.safetensors")
# By the names that they are stored under.
_TERMS: dict[str, type[Term]] = {"paper": PaperEnergies, "exemplars": Exemplars, "loose_parts": LooseParts}
_PROBES = "probes"
# A model that catches less than this share of the artificial defects is all but blind.
_BLIND_BELOW = 0.1
_LEAST_SPREAD = 0.3


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Backbone(_Record):
    encoder: str
    layers: tuple[int, ...]
    digest: str


class Outlier(_Record):
    picture: str
    score: float
    # It is so far out that the model was fitted and calibrated without it.
    left_out: bool


class Card(_Record):
    """All about a model but its tensors."""

    preset: PresetName
    backbone: Backbone
    framing: Framing
    fusion: AnyFusion
    threshold: float
    false_reject_rate: float
    # With 90% confidence, as long as new good parts are like those fitted.
    false_reject_rate_at_most: float
    pictures: int
    # Near copies count once.
    distinct_pictures: int
    outliers: tuple[Outlier, ...]
    # By grade, how many artificial defects the threshold catches, and how many were made.
    artificial_defects: dict[str, tuple[int, int]]
    # The device and precision of the fit, and the scores that they gave the probes.
    fitted_on: str
    probe_scores: tuple[float, ...]
    # The score of each defect of the line's challenge set, by statistics that had not seen its source.
    challenge_scores: tuple[float, ...]
    # For each measure, its `SHARES` quantiles among good pictures that the statistics had not seen.
    usual: dict[str, tuple[float, ...]]
    # A lower threshold would reject too many of the pictures that people gave as good.
    tightest_threshold: float
    made_by: Literal["fit", "recalibrate", "refit"] = "fit"
    parent_version: int | None = None
    # Stands for the labels that were in force at the refit.
    labels: str | None = None

    @classmethod
    def from_json(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            raise ModelError(f"the model needs a later release of normalworld ({describe(error)})") from None

    def to_files(self) -> dict[str, Chunks]:
        return {CARD_FILE: [self.model_dump_json().encode()]}

    @property
    def usual_score(self) -> float:
        return statistics.median(self.usual["score"])

    @property
    def spread(self) -> float:
        """Of good parts' scores. Their middle 65% span 1.87 standard deviations, if they are normal."""
        return max((self.usual["score"][-4] - self.usual["score"][3]) / 1.87, _LEAST_SPREAD)

    @property
    def reach(self) -> float:
        """From the typical good part's score to the threshold."""
        return self.threshold - self.usual_score

    @property
    def blind(self) -> bool:
        caught, made = (sum(counts) for counts in zip(*self.artificial_defects.values(), strict=True))
        return caught < _BLIND_BELOW * made


@dataclass(frozen=True)
class Model:
    card: Card
    terms: tuple[Term, ...]
    # Pictures that another device or precision must score alike before it may use the model.
    probes: Tensor

    def scores(self, features: Encoded) -> Scores:
        """Of stored features, on the device of the terms."""
        if not features:
            return np.empty(0)
        return self.card.fusion(energies_of(self.terms, features)).double().numpy()

    def remade(self, **changes: object) -> Self:
        """With other values on its card."""
        return replace(self, card=self.card.model_copy(update=changes))

    def lean(self, here: str, dtype: torch.dtype) -> Self:
        """In less memory, for scoring only. The device and precision of the fit need no probes."""
        probes = self.probes[:0].clone() if here == self.card.fitted_on else self.probes
        return replace(self, terms=tuple(term.lean(dtype) for term in self.terms), probes=probes)

    def to_files(self) -> dict[str, Chunks]:
        names = {kind: name for name, kind in _TERMS.items()}
        tensors = {
            f"{names[type(term)]}.{field}": tensor
            for term in self.terms
            for field, tensor in term.tensors().items()
        }
        parts = {name: Parts.of(tensor) for name, tensor in {**tensors, _PROBES: self.probes}.items()}
        return {**self.card.to_files(), TENSORS_FILE: safetensors_file(parts)}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        card = Card.from_json(files[CARD_FILE])
        tensors = safetensors.torch.load(files[TENSORS_FILE])
        probes = tensors.pop(_PROBES)
        by_term: dict[str, dict[str, Tensor]] = {}
        for name, tensor in sorted(tensors.items()):
            # In int8 a NaN would be rounded to a level like any other, and give a finite score.
            if tensor.is_floating_point() and tensor.sum().isnan():
                raise ModelError(f"the model's {name} holds what is not a number: fit the line again")
            term, field = name.split(".")
            by_term.setdefault(term, {})[field] = tensor
        if unknown := by_term.keys() - _TERMS.keys():
            raise ModelError(f"the model needs a later release of normalworld (for {', '.join(unknown)})")
        return cls(
            card, tuple(kind(**by_term[name]) for name, kind in _TERMS.items() if name in by_term), probes
        )
