import itertools
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from jobs_support import commission, open_alerts
from test_store_support import commit_each, compact, decision, rows

from normalworld.jobs import symptoms
from normalworld.jobs.lookout import Lookout, Now
from normalworld.records import Changeover, Run
from normalworld.settings import LineSettings, Settings
from normalworld.store import tail
from normalworld.store.store import Store


class Plant:
    """A line, two lookouts, and a clock that moves only when it is told to."""

    def __init__(self, store):
        self.store, self.settings = store, Settings()
        self.start, self.seconds, self.jump = datetime.now(UTC), 0.0, timedelta()
        self.numbers, self.chance = itertools.count(), np.random.default_rng(0)
        self.lookouts = [self.lookout(), self.lookout()]
        self.look()

    def now(self):
        return Now(self.start + timedelta(seconds=self.seconds) + self.jump, self.seconds)

    def lookout(self):
        return Lookout(self.settings, self.store, self.now)

    def send(self, count, noise=1.0, **changes):
        def part():
            measures = {name: self.chance.normal(0, noise) for name in ("score", "brightness", "sharpness")}
            return decision(next(self.numbers), decided_at=self.now().wall, **measures | changes)

        self.store.inspections.append([part() for _ in range(count)])

    def look(self, minutes=0.0):
        """The open alerts after so long, but for that of the jobs, which do not run here."""
        self.seconds += 60 * minutes
        for lookout in self.lookouts:
            lookout.look()
        return open_alerts(self.store) - {(None, "jobs_stopped")}

    def story(self, name):
        return [event.kind for event in self.store.logs.events.read(name=name)]


@pytest.fixture
def plant(tmp_path, caplog):
    with Store(tmp_path / "store") as store:
        commission(store)
        yield Plant(store)
    assert not caplog.get_records("call")


@pytest.mark.parametrize(("verdict", "name"), [("reject", "rejects"), ("error", "errors")])
def test_a_burst_is_reported_once_and_clears_when_it_is_over(plant, verdict, name):
    plant.send(50)
    plant.send(2, verdict=verdict)
    assert not plant.look(1)
    plant.send(8, verdict=verdict)
    assert plant.look(1) == {("caps", name)}
    plant.send(30)
    assert plant.look(10) == {("caps", name)}
    plant.send(100)
    assert not plant.look(20)
    assert plant.story(name) == ["alert", "cleared"]
    plant.send(10, verdict=verdict)
    assert plant.look(1) == {("caps", name)}


def test_a_burst_between_two_looks_at_a_fast_line_is_seen(plant):
    plant.send(1000)
    plant.send(60, verdict="reject")
    plant.send(1000)
    assert plant.look() == {("caps", "rejects")}
    assert plant.story("rejects") == ["alert"]


def test_a_burst_is_measured_against_the_lines_own_false_reject_rate(plant):
    commission(plant.store, "lids", false_reject_rate=0.1)
    for line, _ in itertools.product(["caps", "lids"], range(10)):
        plant.send(16, line=line)
        plant.send(4, line=line, verdict="reject")
    assert plant.look() == {("caps", "rejects")}


def findings(rate, per_look, looks):
    hits = np.random.default_rng(1).random(per_look * looks) < rate
    ends = range(per_look, len(hits) + 1, per_look)
    tolerated = symptoms.tolerated_reject_rate(0.01)
    found = (
        symptoms.burst(hits[max(end - per_look - 300, 0) : end], per_look, tolerated, "") for end in ends
    )
    return [finding.present for finding in found if finding]


@pytest.mark.parametrize("per_look", [1, 20, 1000])
def test_at_any_speed_a_sound_line_raises_no_alert_and_a_bad_one_does_not_flap(per_look):
    assert set(findings(0.035, per_look, 8640)) == {False}
    assert set(findings(0.3, per_look, 2000)) == {True}


def test_old_rejects_raise_no_alert_in_a_lookout_that_starts_later(plant):
    plant.send(40, verdict="reject")
    plant.seconds += 7200
    plant.lookouts = [plant.lookout()]
    assert not plant.look()
    plant.send(1)
    assert not plant.look()


def test_images_of_no_line_share_one_alert(plant):
    for number in range(5):
        plant.send(1, line=f"typo {number}" if number else None, verdict="error")
    assert plant.look() == plant.look(9) == {(None, "errors")}
    assert not plant.look(1)


def test_a_silent_camera_is_reported_until_a_picture_arrives(plant):
    commission(plant.store, "never used")
    plant.send(1)
    assert not plant.look() | plant.look(29)
    plant.start -= timedelta(days=1)  # So that the alert, which has the real time, is later than the picture.
    assert plant.look(1) == {("caps", "silent")}
    plant.lookouts.append(plant.lookout())
    plant.send(1, line="never used")
    assert plant.look(1) == {("caps", "silent")}
    plant.send(1)
    assert not plant.look(1)
    assert plant.story("silent") == ["alert", "cleared"]


@pytest.mark.parametrize("days", [-400, 400])
def test_a_jump_of_the_clock_neither_raises_nor_hides_an_alert(plant, days):
    plant.send(40)
    plant.look()
    plant.jump = timedelta(days=days)
    assert not plant.look(1)
    plant.send(10, verdict="reject")
    assert plant.look(1) == {("caps", "rejects")}


def test_silence_is_no_fault_after_a_changeover_or_where_it_is_allowed(plant):
    commission(plant.store, "lids")
    plant.settings = Settings(lines={"lids": LineSettings(silent_minutes=0)})
    plant.lookouts = [plant.lookout()]
    plant.send(1)
    plant.send(1, line="lids")
    changeovers = plant.store.logs.changeovers
    changeovers.add([Changeover(line=line, source="cam", recorded_by="ann") for line in ("caps", "lids")])
    assert not plant.look() | plant.look(600)
    changeovers.add([Changeover(line="caps", source="cam", recorded_by="ann")])
    assert not plant.look(1)
    assert plant.look(30) == {("caps", "silent")}


def test_the_same_picture_again_and_again_is_a_frozen_camera(plant):
    plant.send(9, noise=0, content_hash="same")
    assert not plant.look()
    plant.send(1, noise=0, content_hash="same")
    assert plant.look() == {("caps", "frozen")}
    plant.send(30)
    assert not plant.look()


def test_a_scene_that_stays_the_same_for_a_minute_is_a_frozen_camera(plant):
    plant.send(40, noise=0.05)
    assert not plant.look()
    plant.send(40)
    assert not plant.look(1)
    for minutes, expected in [(1, set()), (0.5, set()), (0.5, {("caps", "frozen")})]:
        plant.send(40, noise=0.05)
        assert plant.look(minutes) == expected
    plant.send(200, noise=0.3)
    assert plant.look(1) == {("caps", "frozen")}
    plant.send(40)
    assert not plant.look(1)


def test_jobs_that_stop_are_noticed_without_a_scheduler(plant):
    def run(*jobs):
        times = {"started_at": plant.now().wall, "recorded_at": plant.now().wall}
        line = {"compact": None, "expire": None}
        plant.store.logs.job_runs.add(
            [Run(line=line.get(job, "caps"), job=job, outcome="done", reason="", **times) for job in jobs]
        )

    def alert(minutes):
        plant.look(minutes)
        return plant.store.logs.alerts.current().get((None, "jobs_stopped"))

    run("drift", "recalibrate", "refit", "compact", "expire")
    assert alert(10) is alert(1) is alert(14) is None
    assert "not being run: drift." in alert(1).opened.message
    plant.lookouts.append(plant.lookout())
    run("compact")
    assert alert(1)
    run("drift")
    assert not alert(1)
    assert plant.story("jobs_stopped") == ["alert", "cleared"]


def test_a_tail_gives_each_row_once_across_merges(tmp_path, monkeypatch):
    with Store(tmp_path) as store:
        follower = store.tail("inspections", ["image_id"])
        assert follower.read() is None
        for numbers in (range(5), range(5, 40), range(40, 41)):
            commit_each(store, numbers)
            compact(store.root)
            assert follower.read()["image_id"].to_pylist() == list(map(str, numbers))
            assert follower.read() is None
        monkeypatch.setattr(tail, "MOST_ROWS", 3)
        assert store.tail("inspections", ["image_id"]).read()["image_id"].to_pylist() == ["38", "39", "40"]


def test_alerts_are_listed_and_acknowledged_by_command(normalworld):
    assert normalworld("alerts").out == "There are no alerts.\n"
    with Store(Settings().store) as store:
        commission(store)
        for line, name in [("caps", "drift"), (None, "jobs_stopped"), ("caps", "silent")]:
            store.logs.alerts.open(line, name, "look\x1b")
        store.logs.alerts.clear("caps", "silent", "back")
        assert "open          drift on line 'caps': look\\x1b\n" in normalworld("alerts").out
        assert "drift, jobs_stopped" in normalworld("alerts", "--acknowledge", "silent").refusal
        assert "no line 'cups'" in normalworld("alerts", "cups").refusal
        listed = normalworld("alerts", "caps", "--acknowledge", "drift", "--by", "bo", "--json").rows
        assert [(row["name"], row["acknowledged_by"]) for row in listed] == [("drift", "bo")]
        states = [row["state"] for row in normalworld("alerts", "--all", "--json").rows]
        assert states == ["acknowledged", "open", "cleared"]
        assert rows(store, "SELECT recorded_by FROM events WHERE kind = 'acknowledged'") == [("bo",)]
