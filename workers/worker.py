"""A worker: takes images from a channel until told to stop, and gives each a verdict."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from normalworld.messages import Decision
from normalworld.model.lanes import side_by_side
from normalworld.model.scorer import Finding, Scorer
from normalworld.settings import Settings
from normalworld.store.store import Store
from normalworld.transport.base import Channel
from normalworld.workers.committer import Committer
from normalworld.workers.intake import Arrival, Intake
from normalworld.workers.lines import Lines, Live
from normalworld.workers.patience import Patience
from normalworld.workers.sampler import Sampler


class Worker:
    def __init__(self, settings: Settings, lines: Lines, store: Store | None, patience: Patience) -> None:
        """Without a store, every image is scored afresh and nothing is kept."""
        self._settings = settings
        self._lines = lines
        self._store = store
        self._patience = patience
        self._deadlines = {
            name: timedelta(milliseconds=line.deadline_ms)
            for name, line in settings.lines.items()
            if line.deadline_ms
        }
        self._sampler = Sampler(store.samples, settings) if store else None

    def run(self, channel: Channel, stop: threading.Event) -> None:
        """Once `stop` is set, finish the images in hand and return."""
        record = self._store.inspections.append if self._store else list
        try:
            with (
                closing(Intake(channel, self._lines, self._settings, self._patience)) as intake,
                closing(Committer(record, channel, self._patience)) as committer,
            ):
                while not stop.is_set() or len(intake):
                    committer.check()
                    if batch := intake.next_batch(take_more=not stop.is_set()):
                        decisions = self._patience(partial(self._decide, batch))
                        committer.submit(([arrival.delivery for arrival in batch], decisions))
        finally:
            if self._sampler:
                self._sampler.close()

    def _decide(self, batch: Sequence[Arrival]) -> list[Decision]:
        decided = self._store.inspections.stored([arrival.key for arrival in batch]) if self._store else {}
        by_model: dict[Live, dict[str, Arrival]] = defaultdict(dict)
        for arrival in batch:
            if arrival.key in decided:
                continue
            if arrival.live and not arrival.fault:
                by_model[arrival.live][arrival.key] = arrival
            else:
                decided[arrival.key] = self._decision(arrival, verdict="error", reason=arrival.fault)
        # On a CPU each picture is a piece, so that pictures of different lines also run side by side.
        pieces = [
            (live.scorer, piece)
            for live, by_key in by_model.items()
            for piece in live.scorer.pieces(list(by_key.values()))
        ]
        for scored in side_by_side(lambda piece: self._score(*piece), pieces, self._lines.engine.device):
            decided |= scored
        return [decided[arrival.key] for arrival in batch]

    def _score(self, scorer: Scorer, arrivals: Sequence[Arrival]) -> dict[str, Decision]:
        pictures = [arrival.pixels for arrival in arrivals if arrival.pixels is not None]
        scored, decided = scorer(pictures), {}
        for index, (arrival, finding) in enumerate(zip(arrivals, scored.findings, strict=True)):
            decided[arrival.key] = decision = self._judge(arrival, finding, scorer.card.threshold)
            if self._sampler and finding.finite:
                self._sampler.offer(decision, pictures[index], scored.features, index)
        return decided

    def _judge(self, arrival: Arrival, finding: Finding, threshold: float) -> Decision:
        if not finding.finite:
            return self._decision(
                arrival, verdict="error", reason="the picture's score is not a finite number"
            )
        return self._decision(
            arrival,
            verdict="accept" if finding.score <= threshold else "reject",
            score=finding.score,
            energies=finding.energies,
            branch=finding.branch,
            regions=finding.regions,
            brightness=finding.brightness,
            sharpness=finding.sharpness,
        )

    def _decision(self, arrival: Arrival, **outcome: Any) -> Decision:
        image, live, now = arrival.delivery.image, arrival.live, datetime.now(UTC)
        deadline = self._deadlines.get(image.line or "")
        return Decision(
            image_id=image.image_id,
            line=image.line,
            source=image.source,
            content_hash=arrival.content_hash,
            threshold=live.scorer.card.threshold if live else None,
            model_version=live.version if live else None,
            tags=dict(image.tags),
            captured_at=image.captured_at,
            sent_at=arrival.delivery.sent_at,
            received_at=arrival.received_at,
            decided_at=now,
            late=deadline is not None and now - arrival.delivery.sent_at > deadline,
            **outcome,
        )
