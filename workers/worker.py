"""A worker: takes images from a channel until told to stop, and gives each a verdict."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import torch

from normalworld.messages import Decision, image_key
from normalworld.model.lanes import begin
from normalworld.model.scorer import Finding, Scorer
from normalworld.settings import Settings
from normalworld.store.store import Store
from normalworld.transport.base import Channel
from normalworld.workers import metrics
from normalworld.workers.committer import Committer
from normalworld.workers.decoders import Arrival
from normalworld.workers.intake import Intake
from normalworld.workers.lines import Lines, Live
from normalworld.workers.pace import Pace
from normalworld.workers.patience import Patience
from normalworld.workers.reporter import Reporter
from normalworld.workers.sampler import Offer, Sampler
from normalworld.workers.scoring import Finish, Scoring


class _Outcome(NamedTuple):
    arrival: Arrival
    decision: Decision
    offers: list[Offer]


class Worker:
    def __init__(
        self, settings: Settings, lines: Lines, store: Store | None, patience: Patience, pace: Pace
    ) -> None:
        """Without a store, every image is scored afresh and nothing is kept."""
        self._settings = settings
        self._lines = lines
        self._store = store
        self._patience = patience
        self._deadlines = {
            name: line.deadline_ms / 1000 for name, line in settings.lines.items() if line.deadline_ms
        }
        self._sampler = Sampler(store.samples, settings, pace) if store else None

    def run(self, channel: Channel, stop: threading.Event) -> None:
        """Once `stop` is set, finish the images in hand and return."""
        store, lines, patience = self._store, self._lines, self._patience
        with ExitStack() as stack:
            if self._sampler:
                stack.callback(self._sampler.close)
            reporter = None
            if store:
                reporter = Reporter(store, lines, channel, serving=patience.stop is not None)
                stack.callback(reporter.close)
            intake = stack.enter_context(closing(Intake(channel, lines, store, self._settings, patience)))
            record = store.inspections.append if store else list
            committer = stack.enter_context(closing(Committer(record, channel, patience)))
            scoring = stack.enter_context(closing(Scoring(committer, lines.engine.batch_size)))
            stack.enter_context(metrics.RUNNING.track_inprogress())
            while not stop.is_set() or len(intake):
                scoring.make_room()
                if batch := intake.next_batch(take_more=not stop.is_set()):
                    urgent = not intake.behind or any(each.route.line in self._deadlines for each in batch)
                    scoring.start(batch, partial(self._begin, batch), urgent=urgent)
                    if reporter:
                        reporter.done += len(batch)

    def _stored(self, batch: Sequence[Arrival]) -> dict[str, Decision]:
        """The verdicts that these images have already, also from the other side of a changeover."""
        if not self._store:
            return {}
        elsewhere = [
            (image_key(line, arrival.delivery.image.image_id, arrival.content_hash), arrival)
            for arrival in batch
            for line in arrival.route.neighbours
        ]
        stored = self._store.inspections.stored([each.key for each in batch] + [key for key, _ in elsewhere])
        for key, arrival in elsewhere:
            # An image that had no line is judged if it is sent again once it has one.
            if (found := stored.get(key)) and (found.line or found.sent_at == arrival.delivery.sent_at):
                stored.setdefault(arrival.key, found)
        return stored

    def _begin(self, batch: Sequence[Arrival], ahead: int) -> Finish:
        decided = self._patience(partial(self._stored, batch))
        by_model: dict[Live, dict[str, Arrival]] = defaultdict(dict)
        for arrival in batch:
            if arrival.key in decided:
                continue
            if arrival.live and not arrival.fault:
                by_model[arrival.live][arrival.key] = arrival
            else:
                decided[arrival.key] = self._decision(arrival, verdict="error", reason=arrival.fault)
        # On a CPU the pieces of all lines run side by side.
        pieces = [
            partial(self._score, live.scorer, piece)
            for live, by_key in by_model.items()
            for piece in live.scorer.pieces(list(by_key.values()))
        ]
        scored = begin(self._patience, pieces, self._lines.engine.device, ahead, "worker")
        return partial(self._finish, batch, decided, scored)

    def _finish(
        self, batch: Sequence[Arrival], decided: dict[str, Decision], scored: Iterable[list[_Outcome]]
    ) -> list[Decision]:
        """Wait for the scores. Samples are kept from here, so that they have the order of their pictures."""
        for arrival, decision, offers in [*piece for piece in scored]:
            if self._sampler:
                self._sampler.keep(offers)
            # It may have waited for the rest of its batch.
            overdue = not decision.late and self._late(arrival, datetime.now(UTC))
            decided[arrival.key] = decision.model_copy(update={"late": True}) if overdue else decision
        return [decided[arrival.key] for arrival in batch]

    def _score(self, scorer: Scorer, arrivals: Sequence[Arrival]) -> list[_Outcome]:
        """In halves, if the device's memory does not hold them all."""
        try:
            return self._score_together(scorer, arrivals)
        except torch.OutOfMemoryError:
            if len(arrivals) == 1:
                raise
        half = len(arrivals) // 2
        return self._score(scorer, arrivals[:half]) + self._score(scorer, arrivals[half:])

    def _score_together(self, scorer: Scorer, arrivals: Sequence[Arrival]) -> list[_Outcome]:
        pictures = [arrival.pixels for arrival in arrivals if arrival.pixels is not None]
        scored, outcomes = scorer(pictures), []
        for index, (arrival, finding) in enumerate(zip(arrivals, scored.findings, strict=True)):
            decision, offers = self._judge(arrival, finding, scorer.card.threshold), []
            if self._sampler and finding.finite:
                offers = self._sampler.offers(decision, pictures[index], scored.features, index)
            outcomes.append(_Outcome(arrival, decision, offers))
        return outcomes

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

    def _late(self, arrival: Arrival, now: datetime) -> bool:
        delivery, deadline = arrival.delivery, self._deadlines.get(arrival.route.line or "")
        # A clock that is behind the broker's, or was set back, cannot hide the time spent in this worker.
        return deadline is not None and deadline < max(
            (now - delivery.sent_at).total_seconds(), time.monotonic() - delivery.fetched
        )

    def _decision(self, arrival: Arrival, **outcome: Any) -> Decision:
        delivery, live, now = arrival.delivery, arrival.live, datetime.now(UTC)
        image = delivery.image
        return Decision(
            image_id=image.image_id,
            line=arrival.route.line,
            source=image.source,
            content_hash=arrival.content_hash,
            threshold=live.scorer.card.threshold if live else None,
            model_version=live.version if live else None,
            tags=dict(image.tags),
            captured_at=image.captured_at,
            sent_at=delivery.sent_at,
            received_at=arrival.received_at,
            decided_at=now,
            late=self._late(arrival, now),
            **outcome,
        )
