"""Keeping the tokens of a bounded sample of pictures, off the path of the verdicts."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from normalworld.errors import StoreError
from normalworld.images import Pixels, to_jpeg
from normalworld.messages import Decision
from normalworld.model.encoder import PATCH
from normalworld.model.features import Features
from normalworld.store.samples import Kind, Sample, Samples

log = logging.getLogger(__name__)

# An accepted picture this close under the threshold is a near miss.
NEAR_MISS = 0.5
_MOST_WAITING = 64


class _Allowance(NamedTuple):
    burst: int
    per_second: float
    # Its share of the setting `token_sample`.
    share: float


# Tokens are 440 KB a picture, so these rates also bound the wear on the disk.
_ALLOWANCES: dict[Kind, _Allowance] = {
    "flagged": _Allowance(200, 1.0, 0.25),
    "sample": _Allowance(16, 0.1, 1.0),
}


class Sampler:
    def __init__(self, samples: Samples, keep: int) -> None:
        self._samples = samples
        self._keep = keep
        # For each line and kind, the time by which all that has been taken is earned.
        self._earned_by: dict[tuple[str | None, Kind], float] = {}
        self._room = threading.Semaphore(_MOST_WAITING)
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1, "sampler")

    def offer(self, decision: Decision, pixels: Pixels, batch: Features, index: int) -> None:
        """Keep a scored picture if its line has an allowance left and the disk keeps up."""
        assert decision.score is not None
        assert decision.threshold is not None
        flagged = decision.score > decision.threshold - NEAR_MISS
        for kind in _ALLOWANCES if self._keep else ():
            if (flagged or kind == "sample") and self._take(decision.line, kind):
                tokens = torch.cat([batch.class_token[index, None], batch.tokens[index]])
                self._writer.submit(self._write, decision, kind, pixels, tokens.half().cpu())

    def close(self) -> None:
        self._writer.shutdown()

    def _take(self, line: str | None, kind: Kind) -> bool:
        now, (burst, per_second, _) = time.monotonic(), _ALLOWANCES[kind]
        with self._lock:
            earned_by = max(self._earned_by.get((line, kind), now), now) + 1 / per_second
            if earned_by - now > burst / per_second or not self._room.acquire(blocking=False):
                return False
            self._earned_by[line, kind] = earned_by
        return True

    def _write(self, decision: Decision, kind: Kind, pixels: Pixels, tokens: Tensor) -> None:
        try:
            sample = Sample(
                **decision.model_dump(include={"line", "image_id", "model_version", "verdict", "decided_at"}),
                key=decision.key,
                kind=kind,
                rows=pixels.shape[0] // PATCH,
                columns=pixels.shape[1] // PATCH,
                dim=tokens.shape[1],
                tokens=tokens.numpy().tobytes(),
                picture=to_jpeg(pixels),
            )
            self._samples.add([sample], keep=max(round(self._keep * _ALLOWANCES[kind].share), 1))
        except StoreError as error:
            log.warning("The tokens of %r were not kept: %s", decision.image_id, error)
        finally:
            self._room.release()
