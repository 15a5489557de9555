"""A worker under faults of its device, its clock and its load, and with pictures that kill it."""

# ruff: noqa: F811

import errno
import io
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import PIL.Image
import pytest
import torch
from command_support import wait_until
from prometheus_client import REGISTRY
from worker_support import Run, bench, tray  # noqa: F401

from normalworld.model.scorer import Scorer
from normalworld.transport.base import Backlog
from normalworld.workers import metrics, reporter
from normalworld.workers.allowance import Allowance, bytes_to_decode

# Opening a picture with one of these endings ends the process: always, or only if it is told to.
_DECODER_WITH_FAULTS = """
import ctypes, os, resource, signal
import PIL.Image

def open(file, *rest, _open=PIL.Image.open, **options):
    data = file.getvalue() if hasattr(file, "getvalue") else b""
    if data.endswith(b"deadly"):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    if data.endswith(b"unlucky") and "KILL" in os.environ:
        if os.getsid(0) == os.getpid():
            os.kill(os.getppid(), signal.SIGKILL)
        signal.raise_signal(signal.SIGKILL)
    return _open(file, *rest, **options)

PIL.Image.open = open
"""


def encoded(picture, kind, **options):
    picture.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


@pytest.fixture
def inspect_lot(tray_store, trays, start):
    """Inspects a good tray with this ending, and a defective one, in a process of their own."""
    Path("lot").mkdir()
    Path("sitecustomize.py").write_text(_DECODER_WITH_FAULTS)
    Path("lot/b.jpg").write_bytes((trays / "new" / "missing.jpg").read_bytes())

    def inspect(ending, **variables):
        with PIL.Image.open(trays / "new" / "good-0.jpg") as picture:
            Path("lot/a.png").write_bytes(encoded(picture, "PNG") + ending)
        return start("inspect", "trays", "lot", "--json", PYTHONPATH=str(Path.cwd()), **variables).finish()

    return inspect


def test_a_picture_that_kills_the_process_does_so_once_and_then_gets_an_error(inspect_lot):
    assert inspect_lot(b"deadly").code == -signal.SIGSEGV
    deadly, innocent = inspect_lot(b"deadly").rows
    assert (deadly["verdict"], innocent["verdict"]) == ("error", "reject")
    assert "crashes the decoder (Segmentation fault" in deadly["reason"]


def test_a_picture_in_hand_at_several_kills_is_not_blamed(inspect_lot):
    assert [inspect_lot(b"unlucky", KILL="1").code for _ in range(2)] == [-signal.SIGKILL] * 2
    lines = inspect_lot(b"unlucky").out.splitlines()
    assert [json.loads(line)["verdict"] for line in lines] == ["accept", "reject"]


def test_a_batch_that_does_not_fit_the_device_is_scored_in_smaller_pieces(bench, tray, monkeypatch):
    score, sizes = Scorer.__call__, []

    def one_at_most(scorer, pictures):
        sizes.append(len(pictures))
        if len(pictures) > 1:
            raise torch.OutOfMemoryError("the device is full")
        return score(scorer, pictures)

    bench.inspector.lines.load_all()
    monkeypatch.setattr(Scorer, "__call__", one_at_most)
    monkeypatch.setattr(Scorer, "pieces", lambda scorer, items: [items])
    scenes = ["good-0", "missing", "good-1", "extra"]
    decisions = bench.decide([tray(scene, scene) for scene in scenes], batch_wait_ms=10_000)
    assert [decision.verdict for decision in decisions] == ["accept", "reject"] * 2
    assert sizes == [4, 2, 1, 1, 2, 1, 1]


def test_on_a_read_only_disk_a_worker_is_not_ready_and_publishes_nothing_until_it_is_mended(
    bench, tray, monkeypatch
):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    with bench.working(patient=True) as decide:
        wait_until(metrics.ready)
        with monkeypatch.context() as broken:
            broken.setattr(os, "link", refuse)
            decide([tray("a")], 0)
            wait_until(lambda: not metrics.ready())
            assert bench.last.published == []
        wait_until(lambda: bench.last.committed and metrics.ready())
    assert [row["verdict"] for row in bench.rows()] == ["accept"]


def test_a_clock_that_is_behind_the_brokers_does_not_hide_lateness(bench, tray):
    settings = {"lines": {"trays": {"deadline_ms": 1}}, "batch_wait_ms": 5}
    assert bench.decide([tray("a")], age=timedelta(days=-1), **settings)[0].late


def test_lag_and_lost_images_are_reported(bench, monkeypatch):
    monkeypatch.setattr(reporter, "TURN_SECONDS", 0.02)
    monkeypatch.setattr(reporter, "LAG_SECONDS", 0.1)
    monkeypatch.setattr(Run, "backlog", lambda run: Backlog(waiting=1234, lost=56))
    with bench.working(patient=True):
        wait_until(lambda: "1,234 images waiting" in bench.alerts().get((None, "lag"), ""))
        assert REGISTRY.get_sample_value("normalworld_lag_images") == 1234
        monkeypatch.setattr(Run, "backlog", lambda run: Backlog(waiting=0, lost=56))
        wait_until(lambda: (None, "lag") not in bench.alerts())
    assert "deleted 56 images" in bench.alerts()[None, "lost images"]


def test_the_memory_that_a_picture_needs_is_told_from_its_header():
    picture = PIL.Image.new("RGB", (2000, 1500))
    files = [encoded(picture, "JPEG"), encoded(picture, "JPEG", progressive=True), encoded(picture, "PNG")]
    assert [bytes_to_decode(data) / 3e6 for data in (*files, b"no picture")] == [4, 10, 10, 0]


def test_threads_never_hold_more_than_the_allowance_and_the_largest_gets_its_turn():
    allowance, held, peaks, pair = Allowance(100), [], [], threading.Barrier(2)

    def use(size):
        with allowance.taking(size):
            held.append(size)
            if size == 50:
                pair.wait(120)
            peaks.append(sum(held.copy()))
            held.remove(size)

    with ThreadPoolExecutor(64) as pool:
        list(pool.map(use, [50] * 64))
        assert max(peaks) == 100
        list(pool.map(use, [30, 30, 1000] * 20))
    assert set(peaks) - {30, 50, 60, 90, 100} == {1000}
