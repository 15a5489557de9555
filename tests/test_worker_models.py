"""How a worker changes models, and what it does with one that does not load."""

# ruff: noqa: F811

import errno
import threading
import weakref

import pytest
from command_support import wait_until
from prometheus_client import REGISTRY
from worker_support import bench, tray  # noqa: F401

from normalworld.errors import StoreError, WeightsError
from normalworld.messages import Image
from normalworld.model.model import TENSORS_FILE, Model
from normalworld.store.disk import line_folder
from normalworld.workers import decoders, intake, lines


class Gate:
    """Holds up the calls of a function until it is opened."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self._opened, sound = threading.Event(), threading.Event(), getattr(owner, name)
        self.open = self._opened.set

        def held(*arguments):
            self.reached.set()
            assert self._opened.wait(120)
            return sound(*arguments)

        monkeypatch.setattr(owner, name, held)


def versions(decisions):
    return [decision.model_version for decision in decisions]


def test_the_old_version_judges_while_a_promotion_loads(bench, tray, monkeypatch):
    bench.inspector.lines.load_all()
    loading = Gate(monkeypatch, lines.Lines, "_read")
    with bench.working(patient=True) as decide:
        bench.copy_model("trays", "promotion")
        assert versions(decide([tray("a")]) + decide([tray("b")])) == [1, 1]
        loading.open()
        wait_until(lambda: versions(decide([tray(str(len(bench.last.published)))])) == [2])


def test_a_line_that_is_loading_waits_for_its_approved_version_and_holds_up_no_other(
    bench, tray, monkeypatch
):
    bench.copy_model("other")
    bench.inspector.lines.load_all()
    bench.copy_model("trays")
    bench.copy_model("cold")
    loading = Gate(monkeypatch, lines.Lines, "_read")
    with bench.working(patient=True) as decide:
        held = [tray(f"{line} {number}", line=line) for line in ("trays", "cold") for number in range(8)]
        assert [each.line for each in decide([*held, tray("a", line="other")], 1)] == ["other"]
        loading.open()
        wait_until(lambda: len(bench.last.published) == 17)
    assert {(each.line, each.model_version) for each in bench.last.published[1:]} == {
        ("trays", 2),
        ("cold", 1),
    }


@pytest.mark.parametrize("patient", [False, True])
def test_a_rollback_also_applies_to_pictures_that_are_already_being_decoded(
    bench, tray, monkeypatch, patient
):
    bench.copy_model("trays")
    bench.inspector.lines.load_all()
    decoding = Gate(monkeypatch, decoders, "decode")
    with bench.working(patient=patient) as decide:
        decide([tray("a"), tray("b")], 0)
        assert decoding.reached.wait(120)
        bench.inspector.store.models.rollback("trays", by="test", reason="it was worse")
        decoding.open()
        wait_until(lambda: len(bench.last.published) == 2)
    assert versions(bench.last.published) == [1, 1]


def test_a_recalibration_does_not_read_its_parents_tensors_again(bench, monkeypatch):
    models, card = bench.inspector.store.models, bench.inspector.lines.live("trays").scorer.card
    version = models.add("trays", card.model_copy(update={"threshold": 99.0}).to_files(), parent=1)
    models.activate("trays", version, by="test", reason="recalibrated", kind="promotion")
    monkeypatch.delattr(Model, "from_files")
    assert bench.inspector.lines.live("trays").scorer.card.threshold == 99


@pytest.mark.parametrize(("harm", "cure"), [("spoil", "restore"), ("delete", "rollback")])
def test_a_damaged_version_gives_errors_and_an_alert_until_it_is_mended(bench, tray, monkeypatch, harm, cure):
    monkeypatch.setattr(lines, "RETRY_SECONDS", 0)
    bench.copy_model("trays")
    path = max(line_folder(bench.inspector.store.root / "models", "trays").rglob(TENSORS_FILE))
    sound = path.read_bytes()
    path.write_bytes(b"half a file") if harm == "spoil" else path.unlink()
    with bench.working(patient=True) as decide:
        (decision,) = decide([tray("a")])
        assert (decision.verdict, str(path) in decision.reason) == ("error", True)
        wait_until(lambda: str(path) in bench.alerts().get(("trays", "model"), ""))
        if cure == "restore":
            path.write_bytes(sound)
        else:
            bench.inspector.store.models.rollback("trays", by="test", reason="damaged")
        wait_until(lambda: decide([tray(str(len(bench.last.published)))])[0].verdict == "accept")
        wait_until(lambda: not bench.alerts())


def unreadable():
    error = StoreError("the disk failed")
    error.__cause__ = OSError(errno.EIO, "Input/output error")
    return error


@pytest.fixture(
    params=[("read", unreadable), ("live", unreadable), ("read", lambda: WeightsError("the hub failed"))]
)
def broken(request, bench, monkeypatch):
    """The lines that cannot load, at first `trays`."""
    (name, error), models, failing = request.param, bench.inspector.store.models, {"trays"}
    sound = getattr(models, name)

    def step(line, *arguments):
        if line in failing:
            raise error()
        return sound(line, *arguments)

    monkeypatch.setattr(models, name, step)
    monkeypatch.setattr(lines, "RETRY_SECONDS", 0)
    monkeypatch.setattr(intake, "_MOST_PARKED", 8)
    return failing


def test_a_line_that_cannot_load_stops_no_other_and_its_latest_pictures_wait(bench, tray, broken):
    broken.clear()
    bench.copy_model("other")
    broken.add("trays")
    bench.inspector.lines.load_all()
    with bench.working(patient=True) as decide:
        decisions = decide([*(tray(str(number)) for number in range(30)), tray("a", line="other")], 27)
        assert [each.verdict for each in decisions if each.line == "other"] == ["accept"]
        errors = [each.image_id for each in decisions if " failed" in (each.reason or "")]
        assert errors == [str(number) for number in range(26)]
        wait_until(lambda: " failed" in bench.alerts().get(("trays", "model"), ""))
        broken.clear()
        wait_until(lambda: len(bench.last.published) == 31 and not bench.alerts())
    assert [each.verdict for each in bench.last.published[27:]] == ["accept"] * 4


def test_with_no_other_line_to_hold_up_every_picture_waits(bench, tray, broken):
    bench.inspector.lines.load_all()
    with bench.working(patient=True) as decide:
        decide([tray(str(number)) for number in range(14)], 0)
        wait_until(lambda: bench.last.backlog().waiting < 14 and ("trays", "model") in bench.alerts())
        broken.clear()
        wait_until(lambda: len(bench.last.published) == 14)
    assert {each.verdict for each in bench.last.published} == {"accept"}


def test_a_worker_that_stops_leaves_the_pictures_of_a_line_that_cannot_load_uncommitted(bench, tray, broken):
    broken.clear()
    bench.copy_model("other")
    broken.add("trays")
    with bench.working(patient=True) as decide:
        decide([tray("a"), tray("b", line="other")], 1)
    assert [each.image.image_id for each in bench.last.committed] == ["b"]


def test_no_more_than_max_lines_stay_loaded_and_every_line_is_served(bench, tray):
    bench.inspector.lines = lines.Lines(bench.inspector.store.models, bench.inspector.engine, 1)
    first = weakref.ref(bench.inspector.lines.live("trays").scorer)
    for line in "abc":
        bench.copy_model(line)
    images = [tray(f"part {number}", line=line) for number in range(2) for line in "abc"]
    decisions = bench.decide(images, patient=True)
    assert [decision.verdict for decision in decisions] == ["accept"] * 6
    assert first() is None


def test_metrics_count_verdicts_and_a_flood_of_unknown_lines_adds_no_label(bench, tray):
    def count(line, verdict):
        return (
            REGISTRY.get_sample_value("normalworld_verdicts_total", {"line": line, "verdict": verdict}) or 0
        )

    before = count("trays", "reject"), count("", "error")
    flood = [Image(f"unknown {number}", "part", b"picture") for number in range(200)]
    bench.decide([tray("a", "missing"), tray("a", "missing"), *flood], patient=True)
    assert (count("trays", "reject"), count("", "error")) == (before[0] + 1, before[1] + 200)
    assert REGISTRY.get_sample_value("normalworld_model_version", {"line": "trays"}) == 1
    labels = {sample.labels.get("line", "") for family in REGISTRY.collect() for sample in family.samples}
    assert not any(label.startswith("unknown") for label in labels)
    assert list(bench.inspector.lines._loaded) == ["trays"]
