"""The worker over the in-memory transport, with a real model and store."""

# ruff: noqa: F811

import errno
import threading
import time
import weakref
from datetime import datetime, timedelta
from itertools import chain, count

import numpy as np
import pytest
import torch
from worker_support import Run, bench, tray  # noqa: F401

from normalworld.api.inspector import Inspector
from normalworld.errors import StoreError, TransportError
from normalworld.messages import Image
from normalworld.model import engine
from normalworld.model.scorer import Scorer
from normalworld.store import log
from normalworld.store.disk import line_folder
from normalworld.workers import decoders
from normalworld.workers.intake import Intake
from normalworld.workers.scoring import Scoring
from normalworld.workers.worker import Worker


def test_lines_share_one_encoder_and_keep_their_order(bench, tray, monkeypatch):
    loads, load = [], engine.load_weights
    monkeypatch.setattr(engine, "load_weights", lambda *given: loads.append(given) or load(*given))
    bench.copy_model("second")
    bench.copy_model("third")
    cases = [(line, scene) for scene in ("good-0", "missing") for line in ("trays", "second", "third")]
    decisions = bench.decide([tray(scene, scene, line) for line, scene in cases])
    assert [(decision.line, decision.image_id) for decision in decisions] == cases
    assert [decision.verdict for decision in decisions] == ["accept"] * 3 + ["reject"] * 3
    assert len(loads) == 1


def test_what_cannot_be_scored_gets_its_cause_and_stops_no_other_image(bench, tray):
    causes = {
        "names no line": tray("a", line=None),
        "has no live model": tray("b", line="lids"),
        "the file is empty": Image("trays", "c", b""),
        "the camera is unplugged": Image("trays", "d", b"", fault="the camera is unplugged"),
        "max_image_bytes": Image("trays", "e", bytes(2**20 + 1)),
    }
    *errors, good = bench.decide([*causes.values(), tray("f")], max_image_bytes=2**20)
    for cause, decision in zip(causes, errors, strict=True):
        assert (decision.verdict, decision.score) == ("error", None)
        assert cause in decision.reason
    assert good.verdict == "accept"
    assert len(bench.rows()) == 6


def test_small_pictures_share_a_decoder_and_a_broken_one_spoils_no_other(bench, tray, monkeypatch):
    monkeypatch.setattr(decoders, "_MOST_THREADS", 1)
    monkeypatch.setattr(Run, "poll", lambda run, *given, poll=Run.poll: time.sleep(0.1) or poll(run, *given))
    sizes, prepare = [], decoders.Decoders._prepare_all
    monkeypatch.setattr(
        decoders.Decoders, "_prepare_all", lambda own, some: sizes.append(len(some)) or prepare(own, some)
    )
    images = [tray(f"{number}", ("good-0", "missing")[number % 2]) for number in range(12)]
    images[0::3] = [Image("trays", image.image_id, image.data[:2000]) for image in images[0::3]]
    verdicts = [decision.verdict for decision in bench.decide(images)]
    assert verdicts == ["error", "reject", "accept", "error", "accept", "reject"] * 2
    assert max(sizes) > 1


def test_a_new_version_takes_over_between_batches_and_a_resend_keeps_its_verdict(bench, tray):
    with bench.working() as decide:
        (before,) = decide([tray("a")])
        bench.copy_model("trays")
        resent, after = decide([tray("a"), tray("b")])
    assert (before.model_version, after.model_version) == (1, 2)
    assert resent == before.model_copy(update={"replayed": True})


def test_an_image_sent_twice_in_one_batch_has_one_row(bench, tray):
    first, second = bench.decide([tray("a"), tray("a")], batch_wait_ms=100)
    assert second == first.model_copy(update={"replayed": True})
    assert len(bench.rows()) == 1


def test_a_batch_closes_on_its_size_and_else_on_its_deadline(bench, tray, monkeypatch):
    sizes, begin = [], Worker._begin
    bench.inspector.lines.load_all()
    monkeypatch.setattr(
        Worker, "_begin", lambda self, batch, ahead: sizes.append(len(batch)) or begin(self, batch, ahead)
    )
    full = bench.decide([tray(str(number)) for number in range(8)], batch_wait_ms=600_000)
    (alone,) = bench.decide([tray("alone")], batch_wait_ms=10)
    assert sizes == [4, 4, 1]
    assert alone.score == pytest.approx(full[0].score, abs=0.1)


@pytest.mark.parametrize(
    ("time", "kept"),
    [
        ("0001-01-01T00:00:00+01:00", False),
        ("9999-12-31T23:59:59-05:00", False),
        ("0001-01-01T00:00:00+00:00", True),
        ("9999-12-31T23:59:59+00:00", True),
    ],
)
def test_a_wrong_camera_clock_costs_no_verdict_and_a_resend_is_replayed(bench, tray, time, kept):
    time = datetime.fromisoformat(time)
    image = Image("trays", "a", tray("a").data, time)
    first, again = bench.decide([image]) + bench.decide([image])
    assert (first.verdict, first.captured_at) == ("accept", time if kept else None)
    assert again == first.model_copy(update={"replayed": True})


@pytest.mark.parametrize(("hours", "late"), [(0, False), (2, True)])
def test_a_decision_past_its_lines_deadline_is_late(bench, tray, hours, late):
    bench.copy_model("unhurried")
    images, lines = [tray("a"), tray("b", line="unhurried")], {"trays": {"deadline_ms": 3_600_000}}
    decisions = bench.decide(images, age=timedelta(hours=hours), lines=lines)
    assert [(decision.verdict, decision.late) for decision in decisions] == [
        ("accept", late),
        ("accept", False),
    ]
    assert [row["late"] for row in bench.rows()] == [late, False]


FAULTS = {
    "scoring": (Scorer, "__call__", torch.OutOfMemoryError("the device is full")),
    "storing": (log, "write_synced", OSError(errno.ENOSPC, "No space left on device")),
    "publishing": (Run, "publish", TransportError("the broker is away")),
    "committing": (Run, "commit", TransportError("the broker is away")),
}


@pytest.fixture
def fail_once(bench, monkeypatch):
    bench.inspector.lines.load_all()

    def arrange(step):
        owner, name, error = FAULTS[step]
        sound, faults = getattr(owner, name), [error]

        def failing(*arguments):
            if faults:
                raise faults.pop()
            return sound(*arguments)

        monkeypatch.setattr(owner, name, failing)

    return arrange


def crash_and_redeliver(bench, image, error):
    """The counts of rows, decisions and commits that the fault left, and the next worker's decision."""
    with pytest.raises(error):
        bench.decide([image])
    left = len(bench.rows()), len(bench.last.published), len(bench.last.committed)
    (decision,) = bench.decide([image])
    assert [(row["verdict"], row["score"]) for row in bench.rows()] == [("accept", decision.score)]
    return left, decision


def test_scoring_fails_so_nothing_is_left_and_the_image_is_scored_again(bench, tray, fail_once):
    fail_once("scoring")
    left, decision = crash_and_redeliver(bench, tray("a"), torch.OutOfMemoryError)
    assert (left, decision.replayed) == ((0, 0, 0), False)


def test_storing_fails_so_nothing_is_published_and_the_image_is_scored_again(bench, tray, fail_once):
    fail_once("storing")
    left, decision = crash_and_redeliver(bench, tray("a"), StoreError)
    assert (left, decision.replayed) == ((0, 0, 0), False)


def test_publishing_fails_so_nothing_is_committed_and_the_stored_verdict_is_published(bench, tray, fail_once):
    fail_once("publishing")
    left, decision = crash_and_redeliver(bench, tray("a"), TransportError)
    assert (left, decision.replayed) == ((1, 0, 0), True)


def test_committing_fails_so_the_stored_verdict_is_published_a_second_time(bench, tray, fail_once):
    fail_once("committing")
    left, decision = crash_and_redeliver(bench, tray("a"), TransportError)
    assert (left, decision.replayed) == ((1, 1, 0), True)


@pytest.mark.parametrize("step", ["scoring", "storing", "publishing"])
def test_a_passing_fault_is_waited_out_and_is_no_verdict(bench, tray, fail_once, caplog, step):
    fail_once(step)
    (decision,) = bench.decide([tray("a")], patient=True)
    assert (decision.verdict, len(bench.rows())) == ("accept", 1)
    assert "Trying again" in caplog.text


def test_sampled_tokens_are_in_sql_and_bounded(bench, tray, monkeypatch):
    # However near the threshold a good tray comes.
    monkeypatch.setattr("normalworld.workers.sampler.NEAR_MISS", 0)
    rejects = [tray(f"bad-{number}", "missing") for number in range(3)]
    with bench.working(token_sample=4) as decide:
        # One at a time: the pictures of a batch run side by side, and end in any order.
        for image in (*rejects, *(tray(f"good-{number}") for number in range(6))):
            decide([image])
    rows = bench.rows("tokens")
    kept = [("bad-2", "flagged"), *((f"good-{number}", "sample") for number in range(2, 6))]
    assert [(row["image_id"], row["kind"]) for row in rows] == kept
    for row in rows:
        tokens = np.frombuffer(row["tokens"], np.float16)
        assert tokens.size == (1 + row["rows"] * row["columns"]) * row["dim"]
        assert np.isfinite(tokens).all()


def test_the_pace_of_samples_holds_over_many_small_calls(bench, tray, monkeypatch):
    monkeypatch.setattr("normalworld.workers.pace._BURST", 2)
    with Inspector(bench.inspector.settings.model_copy(update={"sample_seconds": 1000})) as inspector:
        for number in range(5):
            list(inspector.decide([tray(f"good-{number}")]))
        assert len(inspector.store.samples.keys(tray("any").line, "sample")) == 2


def test_a_token_sample_of_0_keeps_no_picture(bench, tray):
    bench.decide([tray("a", "missing")], token_sample=0)
    assert (len(bench.rows()), bench.rows("tokens")) == (1, [])


def test_a_damaged_model_is_named_and_does_not_stop_other_lines(bench, tray):
    bench.copy_model("spoilt")
    folder = line_folder(bench.inspector.store.root / "models", "spoilt")
    next(folder.rglob("model.safetensors")).write_bytes(b"half a file")
    bench.inspector.lines.load_all()
    decisions = bench.decide([tray("a", line="spoilt"), tray("b")], patient=True)
    spoilt, sound = sorted(decisions, key=lambda decision: decision.image_id)
    assert (spoilt.verdict, sound.verdict) == ("error", "accept")
    assert "model.safetensors is damaged" in spoilt.reason


def test_a_replaced_model_leaves_memory_at_once(bench):
    replaced = weakref.ref(bench.inspector.lines.live("trays").scorer)
    bench.copy_model("trays")
    bench.inspector.lines.live("trays")
    assert replaced() is None


def test_decisions_made_before_the_camera_fails_come_before_its_error(bench, tray):
    def camera():
        yield from (tray("a"), tray("b"))
        raise OSError("unplugged")

    decided = []
    with pytest.raises(OSError, match="unplugged"):
        decided.extend(chain.from_iterable(bench.inspector.decide(camera())))
    assert [decision.image_id for decision in decided] == ["a", "b"]


def test_closing_the_inspector_ends_a_run_that_was_not_read_to_its_end(bench, tray):
    run = bench.inspector.decide(tray(str(number)) for number in count())
    next(run)
    bench.inspector.close()
    assert "committer" not in {thread.name for thread in threading.enumerate()}


@pytest.mark.parametrize(("lines", "held"), [({}, True), ({"trays": {"deadline_ms": 3_600_000}}, False)])
def test_only_a_line_without_a_deadline_has_verdicts_held_in_a_backlog(bench, tray, monkeypatch, lines, held):
    urgencies, start = [], Scoring.start
    monkeypatch.setattr(
        Scoring, "start", lambda *given, urgent: urgencies.append(urgent) or start(*given, urgent=urgent)
    )
    monkeypatch.setattr(Intake, "behind", True)
    bench.decide([tray("a")], lines=lines)
    assert urgencies == [not held]
