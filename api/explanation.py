"""Why a picture got its score."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from normalworld.api.inspector import Inspector
from normalworld.api.reasons import in_words
from normalworld.errors import PictureError
from normalworld.images import Framing, Pixels, decode, from_jpeg, to_jpeg
from normalworld.jobs.pictures import examples_of, features_of
from normalworld.messages import Region
from normalworld.model.engine import Engine
from normalworld.model.features import Encoded
from normalworld.model.model import MODEL_FILES, Model
from normalworld.model.scorer import Scored, Scorer
from normalworld.settings import WHOLE, Box
from normalworld.store.samples import Sample
from normalworld.store.store import Store
from normalworld.store.views import literal

_SHOWN_PIXELS = 800
_LOADED_VERSIONS = 4
# A hyperedge with less of the anomaly than this is not outlined, unless it leads.
_LEAST_SHARE = 0.2


@dataclass(frozen=True)
class Explanation:
    """Boxes are in fractions of the whole picture."""

    name: str
    summary: str
    score: float
    threshold: float
    picture: Pixels
    # What `picture` shows: all of a file, or the region of interest of a stored sample.
    picture_box: Box
    heat: NDArray[np.float32]  # rows, columns
    roi: Box
    # The most responsible first.
    regions: tuple[Region, ...]
    nearest: Pixels
    nearest_name: str

    def overlay(self) -> NDArray[np.float32]:
        """The heat as colours to lay over the region of interest: (rows, columns, RGBA), from 0 to 1."""
        floor = np.median(self.heat)
        heat = ((self.heat - floor) / (self.heat.max() - floor + 1e-12)).clip(0, 1)
        # Every picture has a hottest spot. That of a good part is drawn faintly.
        strength = 0.7 if self.score > self.threshold else 0.35
        channels = [np.ones_like(heat), 0.9 * (1 - heat), np.zeros_like(heat), strength * heat**1.5]
        return np.stack(channels, axis=2, dtype=np.float32)


class _Version(NamedTuple):
    number: int
    scorer: Scorer
    # Of the good examples that the fit did not doubt.
    keys: Tensor
    names: list[str]
    jpegs: list[bytes]


class Explainer:
    """Keeps a few versions loaded. It may work beside a worker on the same engine."""

    def __init__(self, store: Store, engine: Engine) -> None:
        self._store = store
        self._engine = engine
        self._version = lru_cache(_LOADED_VERSIONS)(self._load)

    def of_sample(self, sample: Sample) -> Explanation:
        """By the version that judged it."""
        version = self._version(sample.line, sample.model_version)
        scored = version.scorer.rescore(features_of([sample], self._engine))
        roi = version.scorer.card.framing.roi
        return _assemble(version, scored, sample.image_id, from_jpeg(sample.picture), roi)

    def of_picture(self, line: str, number: int, name: str, data: bytes) -> Explanation:
        version = self._version(line, number)
        framing = version.scorer.card.framing
        scored = version.scorer([decode(data, framing)])
        return _assemble(version, scored, name, decode(data, _whole(framing)), WHOLE)

    def _load(self, line: str, number: int) -> _Version:
        model = Model.from_files(self._store.models.read(line, number, MODEL_FILES))
        examples = examples_of(self._store, self._engine, line, number)
        doubted = {outlier.picture for outlier in model.card.outliers}
        names, _, trusted = examples.only(torch.tensor([name not in doubted for name in examples.names]))
        return _Version(
            number,
            Scorer(self._engine, model, graphs=False),
            _keys(trusted),
            list(names),
            [to_jpeg(each.pixels[0].cpu().numpy()) for each in trusted.one_by_one()],
        )


def explain(inspector: Inspector, line: str, picture: str) -> Explanation:
    """Of a file, by the live model; or of the latest image with this id, by the model that judged it."""
    explainer = Explainer(inspector.store, inspector.engine)
    try:
        data = Path(picture).read_bytes()
    except OSError as error:
        return explainer.of_sample(_find_sample(inspector.store, line, picture, error))
    return explainer.of_picture(line, inspector.lines.live(line).version, picture, data)


def _keys(features: Encoded) -> Tensor:
    """Only distances between keys are used, and those do not depend on the centre."""
    return features.keys(torch.zeros((), device=features[:1].tokens.device))


def _assemble(version: _Version, scored: Scored, name: str, shown: Pixels, box: Box) -> Explanation:
    card, (finding,), features = version.scorer.card, scored.findings, scored.features
    if not finding.finite:
        raise PictureError("the picture's score is not a finite number")
    nearest = int((version.keys - _keys(features)).norm(dim=1).argmin())
    leading, *others = finding.regions
    figures = f"score {finding.score:.2f}, threshold {card.threshold:.2f}, version {version.number}"
    why = in_words(finding.branch, leading.name)
    return Explanation(
        name=name,
        summary=(f"accept ({figures})" if finding.score <= card.threshold else f"reject ({figures}): {why}"),
        score=finding.score,
        threshold=card.threshold,
        picture=shown,
        picture_box=box,
        heat=scored.heat.view(features.grid).float().cpu().numpy(),
        roi=card.framing.roi,
        regions=(leading, *(region for region in others if region.share >= _LEAST_SHARE)),
        nearest=from_jpeg(version.jpegs[nearest]),
        nearest_name=version.names[nearest],
    )


def _find_sample(store: Store, line: str, image_id: str, as_file: OSError) -> Sample:
    rows = store.query(
        f"SELECT key FROM inspections WHERE line = {literal(line)} AND image_id = {literal(image_id)} "
        "ORDER BY decided_at DESC LIMIT 1"
    ).to_pylist()
    if not rows:
        raise PictureError(
            f"{image_id!r} is neither a file ({as_file.strerror}) nor an image of line {line!r}"
        )
    sample = store.samples.find(line, rows[0]["key"])
    if not sample:
        raise PictureError(
            f"the picture of {image_id!r} was not kept; only recent rejects, near misses and a sample are. "
            "Give its file instead"
        )
    return sample


def _whole(framing: Framing) -> Framing:
    aspect = sum(framing.aspects) / 2
    width, height = (max(round(_SHOWN_PIXELS * min(ratio, 1)), 1) for ratio in (aspect, 1 / aspect))
    return framing.model_copy(update={"width": width, "height": height, "roi": WHOLE})
