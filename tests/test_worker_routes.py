"""Images that name no line, and pictures sent by reference."""

# ruff: noqa: F811

import os
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from worker_support import bench, tray  # noqa: F401

from normalworld.messages import Image, Reference, content_hash
from normalworld.settings import Settings
from normalworld.transport import references
from normalworld.workers import routes


@pytest.fixture
def shot(bench, tray):
    bench.copy_model("lids")
    return lambda image_id: replace(tray(image_id, line=None), tags={"camera": "left"})


def test_a_changeover_applies_to_what_is_sent_after_it_and_a_replay_keeps_its_verdict(bench, shot):
    store, settings = bench.inspector.store, {"routes": {"left": "trays"}}
    with bench.working(**settings) as decide:
        (first,) = decide([shot("a")])
        routes.change_over(store, "left", "lids", by="test")
        resent, after = decide([shot("a"), shot("b")])
    (backlog,) = bench.decide([shot("c")], age=timedelta(hours=1), **settings)
    assert (first.line, after.line, backlog.line) == ("trays", "lids", "trays")
    assert resent == first.model_copy(update={"replayed": True})
    assert len(bench.rows()) == 3
    assert routes.current(store, Settings(**settings)) == {"left": "lids"}


def test_a_changed_mapping_in_the_settings_is_recorded_once_and_ends_an_earlier_changeover(bench, shot):
    store = bench.inspector.store
    bench.decide([], routes={"left": "lids"})
    routes.change_over(store, "left", "lids", by="test")
    lines = [bench.decide([shot(name)], routes={"left": "trays"})[0].line for name in "ab"]
    assert lines == ["trays", "trays"]
    recorded = [(each.line, each.recorded_by) for each in store.logs.changeovers.read()]
    assert recorded == [("lids", "settings"), ("lids", "test"), ("trays", "settings")]


def test_an_image_that_had_no_line_is_judged_when_it_is_sent_again_with_a_route(bench, shot):
    (stray,) = bench.decide([shot("a")])
    (again,) = bench.decide([shot("a")], routes={"left": "trays"})
    assert (stray.verdict, again.verdict) == ("error", "accept")


def test_the_camera_goes_before_the_topic():
    known = routes.Routes(None, Settings(routes={"left": "trays", "hall.2": "lids"}))
    known.refresh()
    asked = [("left", "hall.2"), ("right", "hall.2"), (None, "hall.2"), ("right", "hall.3")]
    assert [known.resolve(*each, datetime.now(UTC)).line for each in asked] == ["trays", "lids", "lids", None]


def test_the_changeover_command(tray_store, normalworld):
    assert "No camera" in normalworld("changeover").out
    assert "no line 'lids'" in normalworld("changeover", "left", "lids").refusal
    assert "name the line" in normalworld("changeover", "left").refusal
    assert normalworld("changeover", "left", "trays", "--by", "Shift B").out == "'left' feeds line 'trays'\n"
    rows = normalworld("sql", "SELECT source, line, recorded_by FROM changeovers", "--json").rows
    assert rows == [{"source": "left", "line": "trays", "recorded_by": "Shift B"}]


def test_references_stay_under_their_root_and_must_match_their_hash(bench, tray, tmp_path, monkeypatch):
    root, data = tmp_path / "pictures", tray("a").data
    (root / "day").mkdir(parents=True)
    for path in (root / "day" / "a.jpg", tmp_path / "outside.jpg"):
        path.write_bytes(data)
    (root / "other.jpg").write_bytes(data + b" ")
    (root / "large.jpg").write_bytes(bytes(2**20 + 1))
    (root / "in.jpg").symlink_to("day/a.jpg")
    (root / "out.jpg").symlink_to(tmp_path / "outside.jpg")
    (root / "up").symlink_to(tmp_path)
    (root / "loop").symlink_to("loop")
    os.mkfifo(root / "pipe")
    monkeypatch.setattr(references, "_MOST_BYTES", 2**20)
    causes = {
        **dict.fromkeys(["day/a.jpg", "in.jpg", str(root / "day" / "a.jpg")]),
        **dict.fromkeys(
            ["../outside.jpg", str(tmp_path / "outside.jpg"), "out.jpg", "up/outside.jpg"], "outside"
        ),
        **dict.fromkeys(["pipe", "day", "."], "not a regular file"),
        **dict.fromkeys(["gone.jpg", "loop", "n" * 300], "cannot be read"),
        "other.jpg": "does not have the hash",
        "large.jpg": "the limit is 1,048,576",
        "nul\0": "not a path",
    }
    images = [Image("trays", path, b"", reference=Reference(path, content_hash(data))) for path in causes]
    decisions = bench.decide(images, picture_root=root, max_image_bytes=1000)
    for decision, cause in zip(decisions, causes.values(), strict=True):
        assert cause in decision.reason if cause else decision.verdict == "accept", decision
    (root / "day" / "a.jpg").unlink()
    replay, fresh = bench.decide([images[0], replace(images[0], image_id="new")])
    assert replay == decisions[0].model_copy(update={"replayed": True})
    assert "no picture_root" in fresh.reason
