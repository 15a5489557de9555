"""A model at work on a device: pixels in, scores and their reasons out."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from normalworld.errors import ModelError
from normalworld.images import Pixels
from normalworld.messages import ENERGIES, Region
from normalworld.model.engine import Engine
from normalworld.model.exposure import exposure
from normalworld.model.features import Features
from normalworld.model.graphs import Graphed, Together, in_turn
from normalworld.model.hypergraph import HYPEREDGES, incidence
from normalworld.model.kernels import PATCH
from normalworld.model.lanes import lane_count, piece_size, side_by_side
from normalworld.model.model import Model
from normalworld.model.term import Evidence

log = logging.getLogger(__name__)

REGIONS = 3
# More than any standardised energy, so that a branch given it comes first.
_PRECEDENCE = 1000.0
# How far another device may move the probes' scores on average. Scores are standardised: near a threshold
# for 1%, this shift changes the false-reject rate by about a third of itself.
_PROBE_TOLERANCE = 0.2


@dataclass(frozen=True, slots=True)
class Finding:
    """What the model makes of one picture. Unless `finite`, none of it means anything."""

    finite: bool
    score: float
    energies: dict[str, float]
    branch: str
    regions: tuple[Region, ...]
    brightness: float
    sharpness: float


@dataclass(frozen=True)
class Scored:
    findings: list[Finding]
    # On the device, and overwritten by the next batch that any scorer of the engine takes.
    features: Features
    heat: Tensor  # batch, patch


class Scorer:
    def __init__(self, engine: Engine, model: Model, *, graphs: bool = True) -> None:
        """Without CUDA graphs it is slower, and may work beside the engine's other scorers."""
        self.card = card = model.card
        self._extractor = engine.extractor(card.backbone, card.framing)
        self._terms = [term.to(engine.device) for term in model.terms]
        self._members = incidence((card.framing.height // PATCH, card.framing.width // PATCH)).to(
            engine.device
        )
        self._boxes = [
            tuple(round(side, 4) for side in card.framing.in_picture(edge.box)) for edge in HYPEREDGES
        ]
        self._branches = list(card.fusion.branches)
        self._energies: list[str] = []
        self.batch_size, self._device = engine.batch_size, engine.device
        self._piece_size = min(engine.batch_size, piece_size(engine.device, self._members.shape[1]))
        shape, cuda = (card.framing.height, card.framing.width, 3), graphs and engine.device.type == "cuda"
        self.graphs = Graphed(self._forward, shape, self._piece_size, engine.device) if cuda else None
        if engine.name != card.fitted_on:
            self._agree(model.probes, engine)

    def __call__(self, pictures: Sequence[Pixels]) -> Scored:
        """Score one of `pieces`."""
        table, heat, pixels, tokens, class_token = (
            self.graphs(pictures) if self.graphs else self._run_plainly(pictures)
        )
        features = Features(pixels, tokens, class_token, self._extractor.encoder.in_bytes)
        return Scored([self._finding(row) for row in table.tolist()], features, heat)

    def rescore(self, features: Features) -> Scored:
        """Score stored features, with no pass of the encoder."""
        table, heat = self._judge(features)
        return Scored([self._finding(row) for row in table.tolist()], features, heat)

    def findings(self, pictures: Sequence[Pixels]) -> list[Finding]:
        """Score any number of pictures."""
        found = side_by_side(lambda piece: self(piece).findings, self.pieces(pictures), self._device)
        return [*each for each in found]

    def pieces[Item](self, items: Sequence[Item]) -> list[Sequence[Item]]:
        """Pictures, or what holds them, in as many at a time as this scorer takes and leave no core idle."""
        size = min(self._piece_size, max(math.ceil(len(items) / lane_count(self._device)), 1))
        return [items[start : start + size] for start in range(0, len(items), size)]

    def _run_plainly(self, pictures: Sequence[Pixels]) -> tuple[Tensor, ...]:
        with torch.inference_mode():
            return self._forward(torch.from_numpy(np.stack(pictures)).to(self._device))

    def _forward(self, pixels: Tensor, together: Together = in_turn) -> tuple[Tensor, ...]:
        features = self._extractor(pixels)
        return *self._judge(features, together), features.pixels, features.tokens, features.class_token

    def _judge(self, features: Features, together: Together = in_turn) -> tuple[Tensor, Tensor]:
        """A row of numbers for each picture, so that a batch leaves the device in one copy; and its heat."""
        *by_term, light = together(
            [*(partial(term, features) for term in self._terms), partial(exposure, features)]
        )
        evidence: dict[str, Evidence] = {name: found for each in by_term for name, found in each.items()}
        self._energies = [name for name in ENERGIES if name in evidence]
        standardised = self.card.fusion.standardise({name: found.energy for name, found in evidence.items()})
        leading = standardised.argmax(1)
        heats = torch.stack([evidence[name].heat for name in self._branches], dim=1)
        # A branch that pinpoints, and would reject on its own, shows the place better than one that does not.
        claims = [
            column + (column > self.card.threshold) * _PRECEDENCE * evidence[name].pinpoints
            for name, column in zip(self._branches, standardised.unbind(1), strict=True)
        ]
        heat = heats.take_along_dim(torch.stack(claims, dim=1).argmax(1)[:, None, None], dim=1)[:, 0]

        # Squaring the excess over the mean lets a small defect stand out from the noise of many patches.
        excess = (heat - heat.mean(1, keepdim=True)).clamp(min=0).square()
        shares = excess @ self._members.T / (excess.sum(1, keepdim=True) + 1e-12)
        # Over the root of its size, a cell wins if it holds the defect, and a band if the defect fills it.
        responsible = (shares / self._members.sum(1).sqrt()).topk(REGIONS).indices

        columns = [
            self.card.fusion.combine(standardised),
            leading.float(),
            *light.values(),
        ]
        columns += [evidence[name].energy for name in self._energies]
        return torch.cat(
            [responsible.float(), shares.gather(1, responsible), torch.stack(columns, 1)], 1
        ), heat

    def _finding(self, row: list[float]) -> Finding:
        score, leading, brightness, sharpness, *energies = row[2 * REGIONS :]
        finite = math.isfinite(sum(row))
        regions = tuple(
            Region(name=HYPEREDGES[int(edge)].name, box=self._boxes[int(edge)], share=round(share, 3))
            for edge, share in zip(row[:REGIONS], row[REGIONS : 2 * REGIONS], strict=True)
            if finite
        )
        named = dict(zip(self._energies, energies, strict=True))
        return Finding(finite, score, named, self._branches[int(leading)], regions, brightness, sharpness)

    def _agree(self, probes: Tensor, engine: Engine) -> None:
        scores = [finding.score for finding in self.findings(list(probes.cpu().numpy()))]
        shift = float(np.mean(scores) - np.mean(self.card.probe_scores))
        if abs(shift) <= _PROBE_TOLERANCE:
            return
        moved = (
            f"the model was fitted on {self.card.fitted_on}; {engine.name} moves its scores by {shift:+.2f}"
        )
        if not engine.unrounded:
            raise ModelError(
                f"{moved}, which would change its false-reject rate: "
                "use the fit's precision, or fit the line here"
            )
        log.warning("A line is slower than it could be until it is fitted here: %s", moved)
        self._extractor = engine.unrounded.extractor(self.card.backbone, self.card.framing)
        self._agree(probes, engine.unrounded)
