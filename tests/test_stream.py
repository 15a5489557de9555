"""Files through a real broker to two worker processes, and on to decisions and SQL."""

import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import av
import httpx
import pytest
from command_support import wait_until
from kafka import TopicPartition
from kafka.errors import CoordinatorNotAvailableError
from transport_support import take

from normalworld.store.store import Store
from normalworld.transport import kafka_clients
from normalworld.transport.kafka import KafkaTransport
from normalworld.transport.local_broker import HOST, free_port


@pytest.fixture
def workers(use_kafka, kafka_settings, tray_store, start):
    """Two workers, each with its share of the partitions."""
    started = [start("worker"), start("worker")]
    with kafka_clients.admin(kafka_settings) as admin:

        def shared():
            try:
                (group,) = admin.describe_groups([kafka_settings.kafka.group]).values()
            except CoordinatorNotAvailableError:  # on a broker that has had no group yet
                return False
            return group["group_state"] == "Stable" and len(group["members"]) == 2

        wait_until(lambda: all("runs version 1" in worker.log for worker in started) and shared(), *started)
    return started


def produce(normalworld, trays, lot, copies):
    """Send copies of the five new trays, and return the verdict that each file must get."""
    for copy in range(copies):
        shutil.copytree(trays / "new", Path(lot, str(copy)))
    assert f"Sent {5 * copies} pictures" in normalworld("produce", "trays", lot).out
    return {
        str(path.resolve()): "accept" if path.name.startswith("good") else "reject"
        for path in Path(lot).rglob("*.jpg")
    }


def count_rows(folder):
    with Store(folder) as store:
        return store.query("SELECT key FROM inspections").num_rows


def published(start, settings):
    """All that the topic holds."""
    partitions = [TopicPartition(settings.kafka.decisions_topic, n) for n in range(settings.kafka.partitions)]
    with kafka_clients.consumer(settings) as consumer:
        count = sum(consumer.end_offsets(partitions).values())
    return start("decisions", "--from-start", "--count", count, "--json").finish().rows


def assert_each_stored_once(normalworld, expected, decisions):
    rows = normalworld("sql", "SELECT image_id, verdict, score FROM inspections", "--json").rows
    assert sorted((row["image_id"], row["verdict"]) for row in rows) == sorted(expected.items())
    said = {(each["image_id"], each["verdict"], each["score"]) for each in decisions}
    assert said == {tuple(row.values()) for row in rows}


def test_each_picture_gets_one_decision_and_one_row_though_a_worker_is_stopped(
    workers, normalworld, start, trays, tray_store, kafka_settings
):
    Path("lot").mkdir()
    Path("lot/corrupt.png").write_bytes(b"\x89PNG")
    expected = produce(normalworld, trays, "first", 16) | {str(Path("lot/corrupt.png").resolve()): "error"}
    assert normalworld("produce", "trays", "lot").code == 0
    wait_until(lambda: count_rows(tray_store) >= 5, *workers)
    workers[0].child.terminate()
    expected |= produce(normalworld, trays, "second", 4)
    assert workers[0].finish().code == 0
    wait_until(lambda: count_rows(tray_store) >= len(expected), workers[1])
    workers[1].child.terminate()
    assert workers[1].finish().code == 0

    decisions = published(start, kafka_settings)
    assert Counter(each["image_id"] for each in decisions) == Counter(list(expected))
    assert_each_stored_once(normalworld, expected, decisions)


def test_a_killed_worker_loses_and_doubles_nothing(
    workers, normalworld, start, trays, tray_store, kafka_settings
):
    expected = produce(normalworld, trays, "first", 16)
    wait_until(lambda: count_rows(tray_store) >= 5, *workers)
    workers[0].child.kill()
    # Some of these wait in the dead worker's partitions, behind whatever it had not committed.
    expected |= produce(normalworld, trays, "second", 8)
    wait_until(lambda: count_rows(tray_store) >= len(expected), workers[1])
    workers[1].child.terminate()
    assert workers[1].finish().code == 0

    decisions = published(start, kafka_settings)
    assert_each_stored_once(normalworld, expected, decisions)
    assert max(Counter(each["image_id"] for each in decisions if not each["replayed"]).values()) == 1


@pytest.fixture
def use_kafka(kafka_settings, workplace, monkeypatch):
    monkeypatch.setenv("NORMALWORLD_BROKER", kafka_settings.broker)
    monkeypatch.setenv("NORMALWORLD_KAFKA", kafka_settings.kafka.model_dump_json(exclude_defaults=True))


def test_the_manuals_client_gets_its_decision_from_a_worker_that_logs_in_and_keeps_its_password(
    use_kafka, own_broker, kafka_settings, tray_store, trays, start, normalworld, monkeypatch
):
    kafka, port = kafka_settings.kafka, free_port()
    monkeypatch.setenv("NORMALWORLD_BROKER", own_broker.address)
    # A topic for messages of 1 MB, and a picture that has more.
    with KafkaTransport(
        kafka_settings.model_copy(update={"broker": own_broker.address, "max_image_bytes": 1})
    ).sender():
        Path("large.jpg").write_bytes((trays / "new" / "good-0.jpg").read_bytes() + bytes(2**21))
    monkeypatch.setenv("NORMALWORLD_PICTURE_ROOT", ".")
    assert normalworld("produce", "trays", "large.jpg").code == 0
    worker = start(
        "worker",
        NORMALWORLD_BROKER=own_broker.secure_address,
        NORMALWORLD_METRICS_PORT=str(port),
        NORMALWORLD_KAFKA__SECURITY_PROTOCOL="SASL_SSL",
        NORMALWORLD_KAFKA__SASL_MECHANISM="PLAIN",
        NORMALWORLD_KAFKA__SASL_PLAIN_USERNAME=own_broker.username,
        NORMALWORLD_KAFKA__SASL_PLAIN_PASSWORD=own_broker.password,
        NORMALWORLD_KAFKA__SSL_CAFILE=str(own_broker.certificate),
    )
    wait_until(lambda: count_rows(tray_store) == 1, worker)

    page = (Path(__file__).parents[1] / "docs" / "messages.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    code = code.replace("localhost:9092", own_broker.address).replace("bottles", "trays")
    code = code.replace("normalworld.images", kafka.images_topic).replace(
        "normalworld.decisions", kafka.decisions_topic
    )
    shutil.copy(trays / "new" / "missing.jpg", "part.jpg")
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).startswith("reject")

    with httpx.Client(base_url=f"http://{HOST}:{port}", trust_env=False) as monitor:
        assert monitor.get("/readyz").is_success
        metrics = monitor.get("/metrics").text
    assert 'normalworld_verdicts_total{line="trays",verdict="accept"} 1.0' in metrics
    worker.child.terminate()
    assert worker.finish().code == 0
    written = [path.read_bytes() for path in tray_store.rglob("*") if path.is_file()]
    assert not any(
        own_broker.password.encode() in data for data in (*written, worker.log.encode(), metrics.encode())
    )


def test_produce_sends_the_frames_of_a_video_and_the_files_that_appear_in_a_folder(
    use_kafka, kafka_settings, trays, start, normalworld
):
    with av.open("belt.avi", "w") as video:
        stream = video.add_stream("mpeg4", rate=10, width=64, height=48)
        for frame in (*(av.VideoFrame(64, 48) for _ in range(4)), None):
            video.mux(stream.encode(frame))
    assert "Sent 2 pictures" in start("produce", "trays", "belt.avi", "--every", 0.2).finish().out
    assert "one folder" in normalworld("produce", "trays", "belt.avi", "--watch").refusal
    Path("camera").mkdir()
    watcher = start("produce", "trays", "camera", "--watch")
    wait_until(lambda: "Sending" in watcher.log, watcher)
    shutil.copy(trays / "new" / "good-0.jpg", "camera")
    with KafkaTransport(kafka_settings).channel() as channel:
        names = sorted(Path(each.image.image_id).name for each in take(channel, 3))
    assert names == ["belt.avi#1", "belt.avi#3", "good-0.jpg"]
    watcher.child.terminate()
    assert "Sent 1 picture " in watcher.finish().out
