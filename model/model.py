"""A fitted model, and its two files."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import safetensors.torch
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import Tensor

from normalworld.errors import ModelError
from normalworld.images import Framing
from normalworld.model.exemplars import Exemplars
from normalworld.model.fusion import AnyFusion
from normalworld.model.loose_parts import LooseParts
from normalworld.model.paper import PaperEnergies
from normalworld.model.term import Term
from normalworld.recipe import PresetName
from normalworld.settings import describe

CARD_FILE, TENSORS_FILE = MODEL_FILES = ("model.json", "model.safetensors")
# By the names that they are stored under.
_TERMS: dict[str, type[Term]] = {"paper": PaperEnergies, "exemplars": Exemplars, "loose_parts": LooseParts}
_PROBES = "probes"
# A model that catches less than this share of the artificial defects is all but blind.
_BLIND_BELOW = 0.1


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

    def to_files(self) -> dict[str, bytes]:
        names = {kind: name for name, kind in _TERMS.items()}
        tensors = {
            f"{names[type(term)]}.{field}": tensor
            for term in self.terms
            for field, tensor in term.tensors().items()
        }
        tensors = {
            name: tensor.cpu().contiguous() for name, tensor in {**tensors, _PROBES: self.probes}.items()
        }
        return {
            CARD_FILE: self.card.model_dump_json(indent=2).encode(),
            TENSORS_FILE: safetensors.torch.save(tensors),
        }

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        try:
            card = Card.model_validate_json(files[CARD_FILE])
        except ValidationError as error:
            raise ModelError(f"the model needs a later release of normalworld ({describe(error)})") from None
        tensors = safetensors.torch.load(files[TENSORS_FILE])
        probes = tensors.pop(_PROBES)
        by_term: dict[str, dict[str, Tensor]] = {}
        for name, tensor in sorted(tensors.items()):
            term, field = name.split(".")
            by_term.setdefault(term, {})[field] = tensor
        if unknown := by_term.keys() - _TERMS.keys():
            raise ModelError(f"the model needs a later release of normalworld (for {', '.join(unknown)})")
        return cls(
            card, tuple(kind(**by_term[name]) for name, kind in _TERMS.items() if name in by_term), probes
        )
