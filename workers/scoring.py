"""Batches between the intake and the committer. The next starts before the last ends, so no core idles."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from normalworld.messages import Decision
from normalworld.workers import metrics
from normalworld.workers.committer import Batch, Committer
from normalworld.workers.decoders import Arrival

# A commit costs a core 4 ms. So in a backlog, verdicts wait for others to share one: for this share of the
# time that their pictures have been in the worker, and at most for so many seconds.
_HOLD_SHARE, _MOST_HOLD = 0.1, 0.2

# Waits for a batch that has begun, and gives its decisions in order.
Finish = Callable[[], list[Decision]]


class Scoring:
    """Batches reach the committer in the order that they started in, and none after one that failed."""

    def __init__(self, committer: Committer, batch_size: int) -> None:
        self._committer = committer
        self._batch_size = batch_size
        self._running: deque[tuple[int, Future[None]]] = deque()
        self._collector = ThreadPoolExecutor(1, "collector")
        self._failed = False

    def make_room(self) -> None:
        """Wait until less than a batch is queued behind the oldest. Raises what has stopped any batch."""
        while self._running:
            size, oldest = self._running[0]
            if not oldest.done() and self._pictures() - size < self._batch_size:
                break
            self._running.popleft()
            oldest.result()
        self._committer.check()

    def start(self, batch: Sequence[Arrival], begin: Callable[[int], Finish], *, urgent: bool) -> None:
        """`begin` is told how many pictures are being scored already. An urgent batch is never held."""
        started = time.monotonic()
        finish = begin(self._pictures())
        collected = self._collector.submit(self._collect, batch, finish, started, urgent)
        self._running.append((len(batch), collected))

    def close(self) -> None:
        """Finish all that was started."""
        self._collector.shutdown()
        self.make_room()

    def _pictures(self) -> int:
        return sum(size for size, future in self._running if not future.done())

    def _collect(self, batch: Sequence[Arrival], finish: Finish, started: float, urgent: bool) -> None:
        try:
            decisions = finish()
            deliveries, now = [each.delivery for each in batch], time.monotonic()
            metrics.SCORE.observe(now - started)
            hold = 0 if urgent else min(_HOLD_SHARE * (now - deliveries[-1].fetched), _MOST_HOLD)
            if not self._failed:
                self._committer.submit(Batch(deliveries, decisions, now + hold))
        except BaseException:
            self._failed = True
            raise
