"""Why a picture got its score."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from normalworld.api.inspector import Inspector
from normalworld.errors import PictureError
from normalworld.images import Framing, Pixels, decode, from_jpeg
from normalworld.messages import Region
from normalworld.model import archive
from normalworld.model.features import Features
from normalworld.model.model import MODEL_FILES, Model
from normalworld.model.scorer import Scored, Scorer
from normalworld.settings import WHOLE, Box
from normalworld.store.samples import Sample
from normalworld.store.views import literal

_SHOWN_PIXELS = 800
_MEANINGS = {
    "exemplar": "a region differs from that region in the most similar good pictures",
    "memory": "a spot is unlike anything in the most similar good pictures",
    "area": "the loose parts cover an unusual area, by colour or thickness",
    "inventory": "the loose parts differ in number, shape or length",
    "cls": "the picture as a whole is unusual",
    "patch": "patches are unusual for their places",
    "rel": "pairs of patches are related unusually",
    "hist": "the mix of relations between patches is unusual",
    "hyper": "regions are unusual for their places",
    "hrel": "regions are related unusually",
}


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
    regions: tuple[Region, ...]
    nearest: Pixels
    nearest_name: str


def explain(inspector: Inspector, line: str, picture: str) -> Explanation:
    """Of a file, by the live model; or of the latest image with this id, by the model that judged it."""
    engine = inspector.engine
    try:
        data = Path(picture).read_bytes()
    except OSError as error:
        sample = _find_sample(inspector, line, picture, error)
        version = sample.model_version
        scorer = Scorer(engine, Model.from_files(inspector.store.models.read(line, version, MODEL_FILES)))
        shown, shown_box = from_jpeg(sample.picture), scorer.card.framing.roi
        pixels = torch.tensor(shown[None], device=engine.device)
        tokens = torch.tensor(np.frombuffer(sample.tokens, np.float16)).to(engine.device, engine.dtype)
        tokens = tokens.view(1, -1, sample.dim)
        scored = scorer.rescore(Features(pixels, tokens[:, 1:], tokens[:, 0]))
    else:
        version, scorer = inspector.lines.live(line)
        scored = scorer([decode(data, scorer.card.framing)])
        shown, shown_box = decode(data, _whole(scorer.card.framing)), WHOLE
    return _assemble(inspector, line, version, scorer, scored, picture, shown, shown_box)


def _assemble(
    inspector: Inspector,
    line: str,
    version: int,
    scorer: Scorer,
    scored: Scored,
    name: str,
    shown: Pixels,
    box: Box,
) -> Explanation:
    card, (finding,), features = scorer.card, scored.findings, scored.features
    if not finding.finite:
        raise PictureError("the picture's score is not a finite number")
    files = inspector.store.models.read(line, version, archive.EXAMPLE_FILES)
    examples = archive.unpack(files, card.framing, inspector.engine)
    centre = features.tokens[0].float().mean(0)
    distances = (examples.features.keys(centre) - features.keys(centre)).norm(dim=1)
    doubted = {outlier.picture for outlier in card.outliers}
    nearest = next(index for index in distances.argsort().tolist() if examples.names[index] not in doubted)
    why = f"{_MEANINGS[finding.branch]} ({finding.branch}), at {finding.regions[0].name}"
    figures = f"score {finding.score:.2f}, threshold {card.threshold:.2f}, version {version}"
    return Explanation(
        name=name,
        summary=(f"accept ({figures})" if finding.score <= card.threshold else f"reject ({figures}): {why}"),
        score=finding.score,
        threshold=card.threshold,
        picture=shown,
        picture_box=box,
        heat=scored.heat.view(features.grid).cpu().numpy(),
        roi=card.framing.roi,
        regions=finding.regions,
        nearest=examples.features.pixels[nearest].cpu().numpy(),
        nearest_name=examples.names[nearest],
    )


def _find_sample(inspector: Inspector, line: str, image_id: str, as_file: OSError) -> Sample:
    rows = inspector.store.query(
        f"SELECT key FROM inspections WHERE line = {literal(line)} AND image_id = {literal(image_id)} "
        "ORDER BY decided_at DESC LIMIT 1"
    ).to_pylist()
    if not rows:
        raise PictureError(
            f"{image_id!r} is neither a file ({as_file.strerror}) nor an image of line {line!r}"
        )
    sample = inspector.store.samples.find(line, rows[0]["key"])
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
