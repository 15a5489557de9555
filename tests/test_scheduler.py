import os
import signal
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest
from command_support import wait_until
from jobs_support import add_version, commission, open_alerts, running
from prometheus_client import REGISTRY
from test_store_support import decision, rows, sample

from normalworld.errors import ConflictError, ModelError
from normalworld.jobs import scheduler
from normalworld.jobs.runs import Jobs, run_job
from normalworld.jobs.scheduler import run_scheduler
from normalworld.jobs.timetable import Task, Timetable
from normalworld.records import Result, Run
from normalworld.settings import JobSettings, Settings
from normalworld.store.compaction import Compactor
from normalworld.store.store import Store

DONE = Result(outcome="done", reason="fine")
JOBS = {"drift", "recalibrate", "refit", "compact", "expire"}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "TICK_SECONDS", 0.02)
    with Store(tmp_path / "store", grace_seconds=0) as opened:
        commission(opened)
        yield opened


def raising(error):
    def work():
        raise error

    return work


def ran(store, line="caps"):
    return [run.job for run in store.logs.job_runs.read() if run.line in (line, None)]


def test_every_run_is_a_row_and_a_job_that_keeps_failing_raises_an_alert(store):
    def failures():
        return (
            REGISTRY.get_sample_value("normalworld_job_runs_total", {"job": "refit", "outcome": "failed"})
            or 0
        )

    before = failures()
    for error in (ModelError("no"), ConflictError("late"), ModelError("no"), ZeroDivisionError("odd")):
        run_job(store, "refit", "caps", raising(error))
        assert not open_alerts(store)
    run_job(store, "refit", "caps", raising(ModelError("still \udc80")))
    assert open_alerts(store) == {("caps", "refit_failing")}
    run_job(store, "refit", "caps", lambda: Result(outcome="held", reason="too loose", version=2))
    assert not open_alerts(store)
    assert failures() == before + 4
    assert rows(store, "SELECT outcome, reason, version FROM job_runs ORDER BY recorded_at") == [
        ("failed", "no", None),
        ("unchanged", "another process acted first: late", None),
        ("failed", "no", None),
        ("failed", "ZeroDivisionError: odd", None),
        ("failed", "still \\udc80", None),
        ("held", "too loose", 2),
    ]


def test_what_is_due_follows_from_the_store_whichever_way_the_clock_jumps(store):
    def due(minutes):
        return {task.job for task in Timetable(Settings(), store).due(now + timedelta(minutes=minutes))}

    def record(job, outcome, minutes=0):
        moment, line = now + timedelta(minutes=minutes), None if job in ("compact", "expire") else "caps"
        store.logs.job_runs.add(
            [Run(line=line, job=job, outcome=outcome, reason="", started_at=moment, recorded_at=moment)]
        )

    now = datetime.now(UTC)
    add_version(store, "never live")
    assert due(0) == JOBS
    for job in JOBS:
        record(job, "failed" if job == "expire" else "done")
    assert [due(4), due(5), due(10), due(60)] == [set(), {"drift"}, {"drift", "expire"}, JOBS - {"refit"}]
    assert due(-100_000) == due(100_000) == JOBS
    record("refit", "done", -100_000)
    assert due(-100_000) == JOBS - {"refit"}


def test_a_slow_line_and_a_failing_line_hold_up_no_other(store, monkeypatch):
    def work(self, job, line):
        if line == "a slow one":
            release.wait()
        if line == "broken":
            raise ModelError("broken")
        return DONE

    release = threading.Event()
    monkeypatch.setattr(Jobs, "_work", work)
    commission(store, "a slow one")
    commission(store, "broken")
    with running(run_scheduler, Settings(jobs=JobSettings(drift_minutes=0.001)), store):
        try:
            wait_until(lambda: set(ran(store)) == JOBS and ran(store).count("drift") > 2)
            wait_until(lambda: ("broken", "drift_failing") in open_alerts(store))
            assert not store.logs.job_runs.read(line="a slow one")
        finally:
            release.set()
        wait_until(lambda: set(ran(store, "a slow one")) == JOBS)
    assert ran(store).count("refit") == 1


def test_a_restart_or_a_second_scheduler_repeats_nothing_and_takes_up_a_new_line(store, monkeypatch):
    monkeypatch.setattr(Jobs, "_work", lambda *_: DONE)
    settings = Settings(jobs=JobSettings(drift_minutes=600))
    with running(run_scheduler, settings, store):
        wait_until(lambda: set(ran(store)) == JOBS)
    with running(run_scheduler, settings, store), running(run_scheduler, settings, store):
        commission(store, "lids")
        wait_until(lambda: set(ran(store, "lids")) == JOBS)
    assert sorted(ran(store)) == sorted(JOBS)
    assert Task("refit", "lids") not in Timetable(settings, store).due(datetime.now(UTC))


def test_compact_merges_what_writers_left_and_names_damage(store, monkeypatch):
    monkeypatch.setattr(Compactor, "wake", lambda self: None)
    for number in range(16):
        store.inspections.append([decision(number)])
    jobs = Jobs(Settings(), store)
    assert jobs.run("compact").outcome == jobs.run("compact").outcome == "done"
    assert len(list((store.root / "inspections").iterdir())) == 1
    assert rows(store, "SELECT count(*) FROM inspections") == [(16,)]
    (store.root / "models/line-caps/versions/000001/model.json").write_text("{}")
    run = jobs.run("compact")
    assert (run.outcome, "model.json is damaged" in run.reason) == ("failed", True)


def test_expire_takes_only_what_is_bulky_and_replaced(store):
    add_version(store, made_by="refit")
    add_version(store, made_by="fit")
    store.models.activate("caps", add_version(store, made_by="refit"), by="job", reason="", kind="promotion")
    store.models.rollback("caps", by="ann", reason="")
    lender = add_version(store, made_by="refit")
    add_version(store, made_by="recalibrate")
    store.models.add("caps", {"more": b""}, parent=lender)
    store.inspections.append([decision(1)])
    for start, kind in [(0, "sample"), (10, "flagged"), (20, "labelled")]:
        store.samples.add([sample(start + number, kind=kind) for number in range(6)], keep=6)
    store.close()
    stale, fresh = (store.root / "tmp" / f"file.{name}.draft" for name in ("stale", "fresh"))
    stale.touch()
    fresh.touch()
    os.utime(stale, (0, 0))
    run = Jobs(Settings(token_sample=4), store).run("expire")
    assert run.reason == "expired samples: 7, replaced candidates: 2, stale drafts: 1"
    assert store.models.versions("caps") == [1, 3, 4, 5, 7]
    kept = rows(store, "SELECT kind, count(*) FROM tokens GROUP BY 1 ORDER BY 1")
    assert kept == [("flagged", 1), ("labelled", 6), ("sample", 4)]
    assert (stale.exists(), fresh.exists(), rows(store, "SELECT count(*) FROM inspections")) == (
        False,
        True,
        [(1,)],
    )


def test_each_command_says_what_it_decided(normalworld, tray_store):
    for job in ("recalibrate", "refit", "drift"):
        (run,) = normalworld(job, "trays", "--json").rows
        assert (run["job"], run["line"], run["outcome"]) == (job, "trays", "unchanged")
        assert "no line 'tray'" in normalworld(job, "tray").refusal
    assert normalworld("expire").out.startswith("expire: done. Expired samples: 0")
    assert normalworld("compact", "--json").rows[0]["outcome"] == "done"
    assert "no store" in normalworld("compact", "--store", "typo").refusal
    (tray_store / "models/line-trays/versions/000001/model.json").write_text("{}")
    assert "compact: failed" in normalworld("compact").refusal
    assert len(normalworld("sql", "FROM job_runs", "--json").rows) == 6


def test_what_the_drift_job_measures_shows_in_sql(normalworld, tray_store, trays):
    assert len(normalworld("inspect", "trays", trays / "new", "--json").rows) == 5
    assert normalworld("drift", "trays").code == 0
    sql = "SELECT measure, sum(pictures)::INT AS pictures FROM drift() GROUP BY measure"
    found = {row["measure"]: row["pictures"] for row in normalworld("sql", sql, "--json").rows}
    assert {"score", "brightness", "sharpness", "row 4, column 4"} <= found.keys()
    assert set(found.values()) == {5}


def test_the_scheduler_runs_the_real_jobs_and_ends_on_sigterm(start, tray_store):
    process = start("scheduler")
    with Store(tray_store) as store:
        wait_until(lambda: set(ran(store, "trays")) == JOBS, process)
        assert {run.outcome for run in store.logs.job_runs.read()} == {"unchanged", "done"}
    process.child.send_signal(signal.SIGTERM)
    assert process.finish().code == 0


def test_the_watch_and_an_idle_scheduler_need_no_torch():
    script = "import sys, normalworld.jobs.scheduler, normalworld.jobs.watch; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
