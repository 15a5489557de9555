"""Keeping the tokens of a bounded sample of pictures, off the path of the verdicts."""

import logging
import queue
import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor

from normalworld.images import Pixels, to_jpeg
from normalworld.messages import Decision
from normalworld.model.calibration import NEAR_MISS
from normalworld.model.features import Features
from normalworld.model.kernels import PATCH
from normalworld.settings import Settings
from normalworld.store.samples import Kind, Sample, Samples, limits
from normalworld.workers.pace import Pace

log = logging.getLogger(__name__)

_MOST_WAITING = 64
# Each write lists thousands of files, so those that follow one closely are gathered for this long.
_GATHER_SECONDS = 0.5


class Offer(NamedTuple):
    decision: Decision
    kind: Kind
    pixels: Pixels
    tokens: Tensor


class Sampler:
    def __init__(self, samples: Samples, settings: Settings, pace: Pace) -> None:
        self._samples = samples
        self._pace = pace
        self._keep = limits(settings.token_sample)
        self._lock = threading.Lock()
        self._hurry = threading.Event()
        self._offers: queue.Queue[Offer | None] = queue.Queue(_MOST_WAITING)
        self._writer = threading.Thread(target=self._run, name="sampler", daemon=True)

    def offers(self, decision: Decision, pixels: Pixels, batch: Features, index: int) -> list[Offer]:
        """What to `keep` of a scored picture, by its line's allowance. The batch may then be overwritten."""
        assert decision.score is not None
        assert decision.threshold is not None
        flagged = decision.score > decision.threshold - NEAR_MISS
        kinds = (
            kind
            for kind in self._pace.seconds
            if (flagged or kind == "sample") and self._take(decision.line, kind)
        )
        return [Offer(decision, kind, pixels, batch.packed(index)) for kind in kinds]

    def keep(self, offers: Iterable[Offer]) -> None:
        """It waits for the disk only if there is no pace."""
        for offer in offers:
            with suppress(queue.Full):
                self._offers.put(offer, block=not self._pace.seconds[offer.kind])
            # Somebody may be about to look at a reject.
            if offer.kind == "flagged" or self._offers.qsize() >= _MOST_WAITING // 2:
                self._hurry.set()

    def close(self) -> None:
        if self._writer.is_alive():
            self._offers.put(None)
            self._hurry.set()
            self._writer.join()

    def _take(self, line: str | None, kind: Kind) -> bool:
        crowded = self._pace.seconds[kind] and self._offers.full()
        if not self._keep[kind] or crowded or not self._pace.take(line, kind):
            return False
        with self._lock:
            if self._writer.ident is None:
                self._writer.start()
        return True

    def _run(self) -> None:
        while True:
            offers = [self._offers.get(), *(self._offers.get() for _ in range(self._offers.qsize()))]
            by_kind = defaultdict(list)
            for offer in filter(None, offers):
                by_kind[offer.kind].append(offer)
            for kind, samples in by_kind.items():
                try:
                    self._samples.add([*map(_sample, samples)], keep=self._keep[kind])
                except Exception as error:  # Verdicts go on, and may be waiting for this thread.
                    log.warning("The tokens of %d pictures were not kept: %s", len(samples), error)
            if any(offer is None for offer in offers):
                return
            self._hurry.wait(_GATHER_SECONDS)
            self._hurry.clear()


def _sample(offer: Offer) -> Sample:
    decision, kind, pixels, tokens = offer
    return Sample(
        **decision.model_dump(include={"line", "image_id", "model_version", "verdict", "decided_at", "tags"}),
        key=decision.key,
        kind=kind,
        rows=pixels.shape[0] // PATCH,
        columns=pixels.shape[1] // PATCH,
        dim=tokens.shape[1],
        tokens=tokens.numpy().tobytes(),
        picture=to_jpeg(pixels),
    )
