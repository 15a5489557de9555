"""Candidates, labels and people's decisions, on a real model and store."""

import io
import shutil
import subprocess
import sys

import numpy as np
import pytest
from adaptation_support import PLATES, RATE, line, line_in, live_card, plates_store  # noqa: F401
from PIL import Image
from scenarios import Conditions

from normalworld.errors import ConflictError, ModelError, PictureError
from normalworld.images import to_jpeg
from normalworld.jobs import approval, feedback, promotion
from normalworld.jobs.promotion import Trial
from normalworld.jobs.standing import Standing
from normalworld.model.calibration import Tail, of_new_parts
from normalworld.model.encoder import Encoder
from normalworld.model.measures import SHARES
from normalworld.model.model import MODEL_FILES
from normalworld.recipe import Recipe
from normalworld.records import Feedback
from normalworld.settings import Settings
from normalworld.store.store import Store

# ruff: noqa: F811

BLUE, DIM = (60, 150, 220), Conditions(light=0.75)


def plates(first, count, conditions=None, *, defective=False, **look):
    return [
        PLATES.streamed(n, defective, conditions or Conditions(), **look) for n in range(first, first + count)
    ]


def send(line, first, count, *conditions, **kind):
    return line.decide(line.name, plates(first, count, *conditions, **kind), first)


def rejects(line, pictures):
    return sum(decision.verdict == "reject" for decision in line.decide(line.name, pictures))


def label(line, decisions, mark):
    for each in decisions:
        feedback.give(
            line.inspector.store, Feedback(line=line.name, image_id=each.image_id, label=mark, by="ann")
        )


@pytest.fixture(scope="module")
def stores(plates_store, tmp_path_factory):
    """Copies of the line after 240 parts, in the light of the fit and a little dimmer, with no job run."""
    made = {}
    for name, conditions in {"steady": Conditions(), "dimmed": DIM}.items():
        folder = tmp_path_factory.mktemp(name)
        made[name] = shutil.copytree(plates_store, folder / "store")
        running = line_in(folder)
        with running.inspector:
            send(running, 0, 240, conditions)
    return made


def resumed(store, folder):
    shutil.copytree(store, folder / "store")
    running = line_in(folder)
    with running.inspector:
        yield running


@pytest.fixture
def steady(stores, tmp_path):
    yield from resumed(stores["steady"], tmp_path)


@pytest.fixture
def dimmed(stores, tmp_path):
    yield from resumed(stores["dimmed"], tmp_path)


def trial_of(line, step):
    standing = Standing(line.inspector.store, line.inspector.engine, line.name)
    samples = standing.pictures("sample", standing.keys("sample")[-100:]).examples.features
    candidate = standing.live_model.remade(threshold=standing.live.threshold + step, made_by="recalibrate")
    return Trial(standing, candidate, standing.scores, standing.scores, standing.yardstick(samples))


def conclude(trial, **settings):
    return promotion.conclude(trial, Settings(**settings), "a test", trial.candidate.card.to_files)


@pytest.mark.parametrize("rate", [0.01, 0.05])
@pytest.mark.parametrize("draw", ["normal", "gumbel"])
def test_the_tail_of_a_stream_gives_the_rate_whatever_the_defects(rate, draw):
    rng = np.random.default_rng(0)
    good = getattr(rng, draw)(1, 0.6, 200_000)
    for share in (0, 0.02, 0.1):
        scores = np.concatenate([good[:6000], rng.uniform(5, 25, round(6000 * share))])
        assert (good > Tail.of_stream(scores, rate).threshold(rate)).mean() == pytest.approx(rate, rel=0.35)


def test_with_too_little_data_nothing_changes_and_the_jobs_say_so(line):
    send(line, 0, 10)
    for job in ("recalibrate", "refit", "drift"):
        run = line.job(job)
        assert (run.outcome, run.reason.partition(":")[0]) == ("unchanged", "too little data")
    assert line.inspector.store.models.versions(line.name) == [1]


def test_a_slightly_loosened_candidate_is_held_and_so_is_a_tightened_one(steady):
    assert trial_of(steady, 0).objections() == []
    assert any("held-out" in objection for objection in trial_of(steady, -1.5).objections())
    result = conclude(trial_of(steady, 0.45))
    assert result.outcome == "held"
    assert "looser than the approved model" in result.reason
    store = steady.inspector.store
    assert (store.models.live(steady.name), approval.waiting(store, steady.name)) == (1, result.version)
    assert steady.alerts() == ["held"]


def test_small_steps_cannot_add_up_to_a_loose_line(dimmed):
    outcomes = [conclude(trial_of(dimmed, 0.15)).outcome for _ in range(3)]
    assert outcomes == ["promoted", "promoted", "held"]


def test_a_candidate_that_passes_a_confirmed_defect_is_held(dimmed):
    decisions = send(dimmed, 1000, 120, DIM)
    faintest = min((each for each in decisions if each.score > each.threshold + 0.1), key=lambda d: d.score)
    step = 0.39
    assert trial_of(dimmed, step).objections() == []
    label(dimmed, [faintest], "defective")
    assert trial_of(dimmed, step).objections() == [f"it accepts the confirmed defect {faintest.image_id!r}"]
    label(dimmed, [faintest], "none")
    assert trial_of(dimmed, step).objections() == []


def test_a_refit_runs_no_encoder_and_the_next_job_does_not_undo_a_rollback(dimmed, monkeypatch):
    store, name = dimmed.inspector.store, dimmed.name
    with monkeypatch.context() as patch:
        patch.delattr(Encoder, "__call__")
        assert dimmed.job("refit").outcome == "promoted"
    assert approval.rollback(store, name, by="ann", reason="doubt").version == 1
    assert send(dimmed, 1000, 1, DIM)[0].model_version == 1
    held = dimmed.job("refit")
    assert (held.outcome, store.models.live(name)) == ("held", 1)
    assert "ann rolled the line back" in held.reason

    activation = approval.approve(store, name, None, by="bo", reason="looked at it")
    assert (activation.version, activation.baseline_version) == (held.version, held.version)
    assert not store.logs.alerts.current()
    undone = approval.rollback(store, name, by="bo", reason="a slip")
    assert (undone.version, undone.baseline_version) == (1, 1)
    assert approval.waiting(store, name) is None
    with pytest.raises(ModelError, match="no earlier version"):
        approval.rollback(store, name, by="bo", reason="again")


def test_a_rollback_undoes_the_approval_of_the_live_version(dimmed):
    store, name = dimmed.inspector.store, dimmed.name
    conclude(trial_of(dimmed, 0.1))
    assert approval.approve(store, name, 2, by="ann", reason="fine").baseline_version == 2
    undone = approval.rollback(store, name, by="ann", reason="a slip")
    assert (undone.version, undone.baseline_version) == (2, 1)


@pytest.mark.parametrize(("found", "moves"), [(0.65 * RATE, False), (2 * RATE, False), (0.3 * RATE, True)])
def test_the_threshold_falls_only_on_clear_proof_of_too_few_rejects(steady, monkeypatch, found, moves):
    before = live_card(steady)
    # These alone would lower the threshold.
    scores = np.random.default_rng(0).normal(before.threshold - 1.5, 0.7, 200)
    monkeypatch.setattr(Standing, "calm_scores", scores)
    monkeypatch.setattr(Standing, "false_reject_rate", found)
    run = steady.job("recalibrate")
    assert (run.outcome != "unchanged") == moves, run.reason


def test_a_line_at_rest_does_not_tighten_the_threshold(line):
    picture, rng = np.asarray(Image.open(io.BytesIO(plates(0, 1)[0]))), np.random.default_rng(0)
    frames = [to_jpeg((picture + rng.integers(2, size=picture.shape)).astype(np.uint8)) for _ in range(220)]
    line.decide(line.name, frames, first=0)
    assert "a line at rest" in line.job("recalibrate").reason
    assert line.job("refit").outcome == "unchanged"


@pytest.mark.parametrize("learned", [0, 0.3, 0.7])
def test_the_rate_is_that_of_new_parts_however_many_learned_ones_come_round_again(learned):
    rng = np.random.default_rng(0)
    new = rng.gumbel(0, 0.7, 20_000)
    scores = new - rng.uniform(2, 8, len(new)) * (rng.random(len(new)) < learned)
    kept = of_new_parts(scores, np.quantile(new, SHARES).tolist())
    assert (new > Tail.of_stream(kept, 0.01).threshold(0.01)).mean() == pytest.approx(0.01, rel=0.25)
    assert (len(kept) == len(scores)) == (not learned)


@pytest.mark.parametrize(
    ("gap", "width", "reason"), [(6.5, 1, "learned parts"), (5, 1, "learned parts"), (1.9, 2.5, "on target")]
)
def test_low_scores_neither_tighten_nor_loosen_the_threshold(steady, monkeypatch, gap, width, reason):
    card = live_card(steady)
    scores = card.threshold + width * card.spread * np.random.default_rng(0).normal(-gap, 1, 3000)
    monkeypatch.setattr(Standing, "scores", scores)
    run = steady.job("recalibrate")
    assert (run.outcome, reason in run.reason) == ("unchanged", True), run.reason


def test_the_fitted_parts_on_a_loop_do_not_tighten_the_threshold(line):
    rng, fitted = np.random.default_rng(0), [np.asarray(Image.open(io.BytesIO(p))) for p in PLATES.training()]
    again = (fitted[number % len(fitted)] for number in range(300))
    frames = [
        to_jpeg(picture // 2 * 2 + rng.integers(2, size=picture.shape, dtype=np.uint8)) for picture in again
    ]
    line.decide(line.name, frames, first=0)
    run = line.job("recalibrate")
    assert (run.outcome, "learned parts" in run.reason) == ("unchanged", True), run.reason


def test_a_line_can_be_set_to_wait_for_a_person_and_a_person_wins_a_race(dimmed):
    assert conclude(trial_of(dimmed, 0.1), lines={dimmed.name: {"promote": False}}).outcome == "held"
    trial = trial_of(dimmed, 0.1)
    approval.approve(dimmed.inspector.store, dimmed.name, 1, by="ann", reason="meanwhile")
    with pytest.raises(ConflictError):
        conclude(trial)


def test_labels_teach_a_variant_but_not_the_defect_marked_among_them_and_can_be_undone(steady):
    blue, broken = plates(2000, 30, cap=BLUE), plates(3000, 10, defective=True, cap=BLUE)
    assert rejects(steady, blue) == 30
    confirmed = [*send(steady, 1000, 40, cap=BLUE)[:6], *send(steady, 1100, 1, defective=True, cap=BLUE)]
    label(steady, confirmed, "good")
    run = steady.job("refit")
    assert run.outcome == "promoted", run.reason
    assert "once others like them are confirmed" in run.reason
    assert rejects(steady, blue) < 10
    assert rejects(steady, [*broken, *plates(1100, 1, defective=True, cap=BLUE)]) == 11

    send(steady, 4000, 240, DIM)
    label(steady, send(steady, 5000, 1), "defective")
    assert steady.job("refit").outcome == "promoted"
    # Other samples give 1 to 8, and a variant that is forgotten gives all 30.
    assert rejects(steady, blue) < 15, "the variant was forgotten"

    label(steady, confirmed, "none")
    assert steady.job("refit").outcome == "promoted"
    assert rejects(steady, blue) == 30


def test_one_mistaken_label_teaches_nothing_even_if_its_picture_comes_again_and_again(steady):
    picture = plates(1000, 1, defective=True)
    label(steady, steady.decide(steady.name, picture * 6, first=1000), "good")
    assert "confirmed good pictures that count: 0" in steady.job("refit").reason
    assert rejects(steady, [*picture, *plates(2000, 5, defective=True)]) == 6


def test_a_confirmed_defect_leaves_the_normal_set_also_under_another_id(steady):
    label(steady, steady.decide(steady.name, PLATES.training()[:1], first=1000), "defective")
    before = steady.decide(steady.name, PLATES.training()[:2])
    assert steady.job("refit").outcome == "promoted"
    after = steady.decide(steady.name, PLATES.training()[:2])
    assert after[0].score - before[0].score > after[1].score - before[1].score + 1


def test_a_new_fit_learns_nothing_from_the_samples_of_the_old_one(dimmed, tmp_path):
    for number, data in enumerate(plates(0, 12)):
        (tmp_path / f"{number}.jpg").write_bytes(data)
    dimmed.inspector.fit(
        dimmed.name, list(tmp_path.glob("*.jpg")), Recipe(preset="fast", resolution=140), replace=True
    )
    assert {dimmed.job(job).reason[:15] for job in ("refit", "recalibrate", "drift")} == {"too little data"}


@pytest.mark.parametrize(("count", "reason"), [(3, "every picture"), (1, "1 different")])
def test_labels_on_all_of_a_small_fit_change_nothing(line, tmp_path, count, reason):
    for number, data in enumerate(plates(0, count)):
        (tmp_path / f"{number}.jpg").write_bytes(data)
    recipe = Recipe(preset="fast", resolution=112)
    fitted = line.inspector.fit(line.name, list(tmp_path.glob("*.jpg")), recipe, replace=True)
    approval.approve(line.inspector.store, line.name, fitted.version, by="ann", reason="a start")
    label(line, line.decide(line.name, plates(0, count), first=1000), "defective")
    send(line, 100, 70 * (count > 1))
    run = line.job("refit")
    assert run.outcome == "unchanged"
    assert run.reason.startswith(f"too little data: {reason}")


def test_a_model_of_few_pictures_grows_sharper_with_the_lines_own(line, tmp_path):
    for number, data in enumerate(plates(10**4, 8)):
        (tmp_path / f"{number}.jpg").write_bytes(data)
    recipe = Recipe(preset="fast", resolution=112, false_reject_rate=RATE)
    fitted = line.inspector.fit(line.name, list(tmp_path.glob("*.jpg")), recipe, replace=True)
    approval.approve(line.inspector.store, line.name, fitted.version, by="ann", reason="a start")
    send(line, 0, 200)
    run = line.job("refit")
    assert run.outcome == "promoted", run.reason
    before, after = (
        np.median(card.challenge_scores) - card.threshold for card in (fitted.card, live_card(line))
    )
    assert after > before + 0.3


def test_only_a_scored_image_takes_a_label(line):
    line.decide(line.name, [b"no picture"], first=0)
    for image_id, cause in {"part-0": "could not be scored", "part-1": "has inspected no image"}.items():
        with pytest.raises(PictureError, match=cause):
            feedback.give(
                line.inspector.store, Feedback(line=line.name, image_id=image_id, label="good", by="a")
            )


# Each child is forked before torch starts any thread, and kills itself before its n-th change of the disk.
KILLED_JOBS = """
import os, shutil, signal, sys
from pathlib import Path
import normalworld.jobs.refit, scipy.cluster.hierarchy
from normalworld.images import to_jpeg
from normalworld.jobs import promotion
from normalworld.jobs.runs import Jobs
from normalworld.settings import Settings
from normalworld.store.store import Store

source, folder = map(Path, sys.argv[1:])
for step in range(100):
    root = shutil.copytree(source, folder / str(step), copy_function=os.link)
    if not os.fork():
        left = [step]
        def dying(call):
            def counted(*arguments):
                left[0] -= 1
                if left[0] < 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                return call(*arguments)
            return counted
        for name in ("fsync", "link", "rename"):
            setattr(os, name, dying(getattr(os, name)))
        with Store(root) as store:
            Jobs(Settings(store=root, device="cpu", precision="float32"), store).run("recalibrate", "line")
        os._exit(0)
    if os.waitstatus_to_exitcode(os.wait()[1]) != -signal.SIGKILL:
        break
"""


def test_a_job_killed_at_any_step_leaves_a_whole_model_live(steady, tmp_path):
    store = steady.inspector.store
    conclude(trial_of(steady, 1.5))
    approval.approve(store, steady.name, 2, by="ann", reason="too loose")
    subprocess.run([sys.executable, "-c", KILLED_JOBS, store.root, tmp_path / "killed"], check=True)
    lives = []
    for root in sorted((tmp_path / "killed").iterdir(), key=lambda path: int(path.name)):
        with Store(root) as killed:
            lives.append(killed.models.live(steady.name))
            for version in killed.models.versions(steady.name):
                assert killed.models.read(steady.name, version, MODEL_FILES)
            assert len(killed.query("FROM model_history")) >= 2
    assert lives == sorted(lives)
    assert lives.count(2) >= 5
    assert lives[-1] == 3
