"""Batches that overlap on their way to the committer, with made-up decisions."""

import threading
from concurrent.futures import Future
from contextlib import closing
from datetime import UTC, datetime

import pytest

from normalworld.messages import Decision, Image
from normalworld.transport.base import Delivery
from normalworld.workers import scoring
from normalworld.workers.committer import Committer
from normalworld.workers.decoders import Arrival
from normalworld.workers.patience import Patience
from normalworld.workers.routes import Route
from normalworld.workers.scoring import Scoring

PATIENCE = 60


class Pipeline:
    """It is also the committer's store and channel."""

    def __init__(self):
        self.commits, self.committed = [], threading.Semaphore(0)
        self.committer = Committer(list, self, Patience())
        self.scoring = Scoring(self.committer, 2)

    def start(self, name, *, urgent=True, waited=0.0):
        """A batch of one picture, which is scored once the returned future is done."""
        now, scored = datetime.now(UTC), Future()
        delivery = Delivery(Image("line", name, b""), now, 0, 0)
        delivery = Delivery(delivery.image, now, 0, 0, fetched=delivery.fetched - waited)
        decision = Decision(
            image_id=name, line="line", content_hash="0", verdict="accept", received_at=now, decided_at=now
        )

        def finish():
            scored.result(PATIENCE)
            return [decision]

        self.scoring.start([Arrival(delivery, now, Route("line"), 0)], lambda _ahead: finish, urgent=urgent)
        return scored

    def publish(self, decisions):
        self.commits.append([decision.image_id for decision in decisions])

    def commit(self, _deliveries):
        self.committed.release()

    def close(self):
        with closing(self.committer):
            self.scoring.close()


def test_a_batch_starts_before_the_last_ends_and_is_committed_after_it():
    with closing(Pipeline()) as pipeline:
        first = pipeline.start("first")
        pipeline.scoring.make_room()
        pipeline.start("second").set_result(None)
        assert pipeline.commits == []
        first.set_result(None)
    assert [name for commit in pipeline.commits for name in commit] == ["first", "second"]


def test_nothing_is_committed_after_a_batch_that_failed():
    pipeline = Pipeline()
    before, failing, after = map(pipeline.start, ("before", "failing", "after"))
    before.set_result(None)
    after.set_result(None)
    failing.set_exception(MemoryError("full"))
    with pytest.raises(MemoryError, match="full"):
        pipeline.close()
    assert pipeline.commits == [["before"]]


def test_a_backlog_shares_one_commit_which_an_urgent_batch_sets_off(monkeypatch):
    monkeypatch.setattr(scoring, "_MOST_HOLD", 3600)
    with closing(Pipeline()) as pipeline:
        for name in "abc":
            pipeline.start(name, urgent=name == "c", waited=36_000).set_result(None)
        assert pipeline.committed.acquire(timeout=PATIENCE)
        assert pipeline.commits == [["a", "b", "c"]]


def test_a_held_batch_is_committed_though_no_other_follows():
    with closing(Pipeline()) as pipeline:
        pipeline.start("a", urgent=False, waited=36_000).set_result(None)
        assert pipeline.committed.acquire(timeout=PATIENCE)
