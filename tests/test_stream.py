"""Files through a real broker to two worker processes, and on to decisions and SQL."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
from command_support import wait_until
from kafka.errors import CoordinatorNotAvailableError

from normalworld.store.store import Store
from normalworld.transport import kafka_clients


@pytest.fixture
def workers(kafka_settings, tray_store, start, monkeypatch):
    """Two workers, each with its share of the partitions."""
    monkeypatch.setenv("NORMALWORLD_BROKER", kafka_settings.broker)
    monkeypatch.setenv("NORMALWORLD_KAFKA", kafka_settings.kafka.model_dump_json(exclude_defaults=True))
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


def published(start):
    return start("decisions", "--from-start", "--idle", 1.5, "--json").finish().rows


def assert_each_stored_once(normalworld, expected, decisions):
    rows = normalworld("sql", "SELECT image_id, verdict, score FROM inspections", "--json").rows
    assert sorted((row["image_id"], row["verdict"]) for row in rows) == sorted(expected.items())
    said = {(each["image_id"], each["verdict"], each["score"]) for each in decisions}
    assert said == {tuple(row.values()) for row in rows}


def test_each_picture_gets_one_decision_and_one_row_though_a_worker_is_stopped(
    workers, normalworld, start, trays, tray_store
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

    decisions = published(start)
    assert Counter(each["image_id"] for each in decisions) == Counter(list(expected))
    assert_each_stored_once(normalworld, expected, decisions)


def test_a_killed_worker_loses_and_doubles_nothing(workers, normalworld, start, trays, tray_store):
    expected = produce(normalworld, trays, "first", 16)
    wait_until(lambda: count_rows(tray_store) >= 5, *workers)
    workers[0].child.kill()
    # Some of these wait in the dead worker's partitions, behind whatever it had not committed.
    expected |= produce(normalworld, trays, "second", 8)
    wait_until(lambda: count_rows(tray_store) >= len(expected), workers[1])
    workers[1].child.terminate()
    assert workers[1].finish().code == 0

    decisions = published(start)
    assert_each_stored_once(normalworld, expected, decisions)
    assert max(Counter(each["image_id"] for each in decisions if not each["replayed"]).values()) == 1
