"""`run`, `demo` and `console` as whole processes."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading

import av
import pytest
from command_support import wait_until
from console_support import address_of, client_of, copy_version, inspect
from PIL import Image as Picture

from normalworld.api.inspector import Inspector
from normalworld.api.sources import images_from
from normalworld.api.system import System
from normalworld.errors import PictureError
from normalworld.messages import Image
from normalworld.producers.arrivals import Arrivals
from normalworld.settings import Settings
from normalworld.store.store import Store


def verdicts(store, line="trays"):
    rows = store.query(f"SELECT verdict FROM inspections WHERE line = '{line}' ORDER BY verdict")
    return rows["verdict"].to_pylist()


def test_run_judges_a_folder_a_video_and_http_and_ends_on_sigterm(tray_store, trays, workplace, start):
    store, incoming = Store(tray_store), workplace / "incoming"
    copy_version(store, "filmed")
    incoming.mkdir()
    with av.open("belt.mkv", "w") as video, Picture.open(trays / "new/extra.jpg") as picture:
        stream = video.add_stream("ffv1", rate=1, width=picture.width, height=picture.height)
        for frame in (av.VideoFrame.from_image(picture), av.VideoFrame.from_image(picture), None):
            video.mux(stream.encode(frame))

    process = start(
        "run", "trays", incoming, "filmed", "belt.mkv", "--port", 0, NORMALWORLD_LOG_FORMAT="json"
    )
    with client_of(address_of(process)) as client:
        wait_until(lambda: client.get("/readyz").status_code == 200, process)
        shutil.copy(trays / "new/missing.jpg", incoming)
        data, about = (
            (trays / "new/good-0.jpg").read_bytes(),
            {"line": "trays", "image_id": "7", "tag": "a=b=c"},
        )
        first, again = inspect(client, data, **about), inspect(client, data, **about)
        assert (first["verdict"], first["tags"], first["replayed"]) == ("accept", {"a": "b=c"}, False)
        assert again == first | {"replayed": True}
        wait_until(lambda: len(verdicts(store)) == len(verdicts(store, "filmed")) == 2, process)
        assert 'verdict="reject"' in client.get("/metrics").text
    wait_until(lambda: store.logs.job_runs.read(), process)

    process.child.terminate()
    ended = process.finish()
    assert (ended.code, verdicts(store), verdicts(store, "filmed")) == (
        0,
        ["accept", "reject"],
        ["reject"] * 2,
    )
    log = [json.loads(line) for line in ended.err.splitlines()]
    assert {"time", "level", "logger", "message"} <= log[0].keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trays"], "each line with its source"),
        (["tray", "."], "no live model"),
        (["trays", "nowhere"], "nowhere cannot be watched"),
        (["--host", "0.0.0.0"], "needs a token"),
    ],
)
def test_run_refuses_a_mistake_before_it_stores_anything(
    tray_store, normalworld, monkeypatch, arguments, message
):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert message in normalworld("run", *arguments, "--port", 0).refusal
    assert Store(tray_store).query("FROM inspections").num_rows == 0


@pytest.mark.parametrize("command", [["run", "--port", 0], ["produce"], ["produce", "--watch"]])
@pytest.mark.parametrize(
    "address", ["rtsp:/admin:horse@camera", "rtsp//admin:horse@camera", "admin:horse@camera"]
)
def test_a_mistyped_camera_address_is_refused_without_its_password(
    normalworld, monkeypatch, command, address
):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    ended = normalworld(*command, "trays", address)
    assert "video" in ended.refusal
    assert "horse" not in ended.err


def test_pictures_that_the_watcher_has_read_ahead_are_judged_after_a_stop(
    tray_store, trays, workplace, monkeypatch
):
    stop, read, consider = threading.Event(), [], Arrivals.consider
    monkeypatch.setattr(
        Arrivals, "consider", lambda *given: (consider(*given), read.append(given[-1].data))[0]
    )
    (workplace / "camera").mkdir()

    def busy_until_the_stop(images):
        for image in images:
            stop.wait()
            yield image

    with Inspector(Settings(store=tray_store)) as inspector, System.running(inspector, stop) as system:
        images = images_from(inspector.settings, "trays", "camera", tags={}, every_seconds=None, stop=stop)
        system.feed(busy_until_the_stop(images), heeds_stop=True)
        for path in (trays / "new").iterdir():
            shutil.copy(path, "camera/next.tmp")
            (workplace / "camera/next.tmp").replace("camera/latest.jpg")
            wait_until(lambda path=path: path.read_bytes() in read)
    assert verdicts(Store(tray_store)) == ["accept"] * 3 + ["reject"] * 2


def test_the_console_starts_without_torch():
    code = "import sys, normalworld.console.server; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], timeout=120) == b"False\n"


def test_a_signal_that_reaches_another_thread_still_ends_the_wait():
    code = """
import signal, threading
from normalworld.cli.options import stop_on_signal
stop = stop_on_signal()
threading.Timer(0.1, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)).start()
print(stop.wait())"""
    assert subprocess.check_output([sys.executable, "-c", code], timeout=120) == b"True\n"


def test_a_port_in_use_is_named(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in start("console", "--port", taken.getsockname()[1]).finish().refusal


def test_a_failing_feed_stops_the_system_once_its_pictures_have_verdicts(tray_store, trays):
    def camera():
        yield from (
            Image("trays", str(number), (trays / "new/extra.jpg").read_bytes()) for number in range(9)
        )
        raise PictureError("the camera broke")

    def run():
        with System.running(inspector, stop) as system:
            system.feed(camera())
            stop.wait()

    stop = threading.Event()
    with Inspector(Settings(store=tray_store)) as inspector, pytest.raises(PictureError, match="broke"):
        run()
    assert verdicts(Store(tray_store)) == ["reject"] * 9


def test_a_dying_worker_stops_the_system(tray_store, monkeypatch):
    def die(*_):
        raise RuntimeError("the device has gone")

    monkeypatch.setattr(Inspector, "serve", die)
    stop = threading.Event()
    with (
        Inspector(Settings(store=tray_store)) as inspector,
        pytest.raises(RuntimeError, match="has gone"),
        System.running(inspector, stop),
    ):
        stop.wait()


def test_a_demo_that_stays_keeps_the_line_and_the_console_running_until_ctrl_c(start, workplace):
    scratch = workplace / "scratch"
    scratch.mkdir()
    process = start("demo", "--stay", "--good", 8, "--parts", 2, "--preset", "fast", TMPDIR=str(scratch))
    with client_of(address_of(process)) as client:
        # Any tray after those of the summary: each is on the page for a few seconds only.
        wait_until(lambda: re.search(r"tray-(?!000[012])\d{4}", client.get("/line?line=demo").text), process)
    process.child.send_signal(signal.SIGINT)
    ended = process.finish()
    assert (ended.code, "Caught" in ended.out) == (0, True), ended.err
    assert list(scratch.rglob("*.parquet")) == []
