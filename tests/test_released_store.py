"""A store as format 1 wrote it must open, whole, in every later release. Never make the fixture anew."""

import shutil
from pathlib import Path

import pytest

from normalworld.api.explanation import explain
from normalworld.api.inspector import Inspector
from normalworld.jobs import feedback
from normalworld.jobs.refit import refit
from normalworld.messages import Image
from normalworld.records import Feedback
from normalworld.settings import Settings


@pytest.fixture
def inspector(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("fixtures") / "format-1.zip", tmp_path)
    with Inspector(Settings(store=tmp_path / "store", precision="float32")) as opened:
        yield opened


def test_every_view_shows_its_rows(inspector):
    def rows(query):
        return [tuple(row.values()) for row in inspector.store.query(query).to_pylist()]

    assert rows("SELECT image_id, verdict, tags['lot'] FROM inspections ORDER BY image_id") == [
        ("empty", "error", None),
        ("good", "accept", "A17"),
        ("misplaced", "reject", None),
    ]
    assert rows("SELECT image_id FROM tokens ORDER BY image_id") == [("good",), ("misplaced",)]
    assert rows("SELECT version, live, pictures FROM models ORDER BY 1") == [(1, False, 12), (2, True, 12)]
    assert rows("SELECT kind, baseline_version FROM activations ORDER BY number") == [
        ("fit", 1),
        ("approval", 2),
    ]
    assert rows("SELECT image_id, label, reason FROM labels_in_force") == [
        ("misplaced", "defective", "no cap")
    ]
    assert rows("SELECT job, outcome FROM job_runs") == [("drift", "unchanged")]
    assert rows("SELECT count(measures['score']) FROM measurements") == [(2,)]
    assert rows("SELECT kind FROM events ORDER BY kind") == [
        (kind,) for kind in ("alert", "approval", "changeover", "cleared", "fit")
    ]


def test_a_refit_can_start_from_what_it_holds(inspector):
    feedback.give(inspector.store, Feedback(line="trays", image_id="good", label="defective", by="test"))
    result = refit(inspector.store, inspector.engine, inspector.settings, "trays")
    assert result.reason.startswith("refitted on 12 pictures")


@pytest.mark.parametrize("name", ["good", "misplaced"])
def test_its_model_scores_as_it_did_and_its_verdicts_replay(inspector, tmp_path, name):
    image = Image("trays", name, (tmp_path / f"{name}.jpg").read_bytes())
    ((stored,),), ((fresh,),) = (list(inspector.decide([image], dry_run=dry)) for dry in (False, True))
    assert stored.replayed
    assert fresh.verdict == stored.verdict
    assert fresh.score == pytest.approx(stored.score, abs=0.1)


def test_its_samples_and_examples_explain_a_reject(inspector):
    explanation = explain(inspector, "trays", "misplaced")
    assert explanation.summary.startswith("reject")
    assert explanation.nearest_name.startswith("good-")
