import json
import threading
import traceback
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import confluent_kafka
import pytest
from command_support import wait_until
from jobs_support import add_version, commission, open_alerts, running
from test_store_support import decision, rows

from normalworld.errors import TransportError
from normalworld.jobs import watch
from normalworld.jobs.feedback_topic import take_feedback
from normalworld.jobs.herald import Herald, clear_removed, destinations
from normalworld.jobs.runs import Jobs
from normalworld.jobs.scheduler import run_scheduler
from normalworld.records import Changeover, Event, Result
from normalworld.settings import Settings
from normalworld.store.store import Store
from normalworld.transport import webhook
from normalworld.transport.kafka_records import open_events, open_feedback


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append((self.path, self.headers["Authorization"]))
        server.answering.wait()
        status = server.statuses.pop(0) if server.statuses else 204
        if status == 204:
            server.events.append(json.loads(body))
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 120)
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.requests, server.statuses, server.events, server.answering = [], [], [], threading.Event()
        server.answering.set()
        server.handle_error = lambda *_: None  # A client that gave up.
        server.settings = Settings(webhook=f"http://ann:s3cret@127.0.0.1:{server.server_port}/s3cret")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.answering.set()
        server.shutdown()


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "LOOK_SECONDS", 0.02)
    monkeypatch.setattr(watch, "DELIVER_SECONDS", 0.02)
    monkeypatch.setattr(watch, "_SHARE_OF_A_CORE", 1)
    with Store(tmp_path / "store", grace_seconds=600) as opened:
        commission(opened)
        yield opened


def herald(settings, store):
    (destination,) = destinations(settings)
    return Herald(store, destination, threading.Event())


def kinds(events):
    return [event["kind"] for event in events]


def test_every_kind_of_event_is_posted_in_order_and_not_again_by_another_process(hook, store):
    first = herald(hook.settings, store)
    first.deliver()
    store.models.activate("caps", add_version(store), by="job", reason="", kind="promotion")
    first.deliver()
    store.logs.changeovers.add([Changeover(line="caps", source="cam", recorded_by="bo")])
    first.deliver()
    assert kinds(hook.events) == ["fit", "promotion", "changeover"]
    store.models.rollback("caps", by="ann", reason="")
    store.models.activate("caps", 2, by="ann", reason="fine")
    store.logs.alerts.open("caps", "drift", "moved")
    store.logs.alerts.acknowledge("caps", "drift", "bo")
    store.logs.alerts.clear("caps", "drift", "back")
    herald(hook.settings, store).deliver()
    first.deliver()
    assert kinds(hook.events[3:]) == ["rollback", "approval", "alert", "acknowledged", "cleared"]
    stored = store.query("FROM events ORDER BY recorded_at").to_pylist()
    assert [Event(**event) for event in hook.events] == [Event(**row) for row in stored]
    assert set(hook.requests) == {("/s3cret", "Basic YW5uOnMzY3JldA==")}


def test_a_new_destination_gets_no_history_but_a_late_event_is_not_lost(hook, store):
    def event(message, **ago):
        moment = datetime.now(UTC) - timedelta(**ago)
        store.logs.events.add([Event(line=None, kind="refusal", message=message, recorded_at=moment)])

    event("months ago", days=90)
    event("yesterday", days=1)
    herald(hook.settings, store).deliver()
    event("from a host whose clock is behind", days=1)
    herald(hook.settings, store).deliver()
    assert [each["message"] for each in hook.events] == [
        "version 1 is live: fit",
        "from a host whose clock is behind",
    ]


def test_a_failed_post_is_repeated_raises_an_alert_and_never_shows_the_address(hook, store):
    store.logs.alerts.open("caps", "drift", "moved")
    hook.statuses += [204, 500, 302, 307]
    sender = herald(hook.settings, store)
    for status in (500, 302, 307):
        assert (None, "webhook_failing") not in open_alerts(store)
        with pytest.raises(TransportError, match=f"status {status}") as caught:
            sender.deliver()
        assert "s3cret" not in "".join(traceback.format_exception(caught.value))
    assert (None, "webhook_failing") in open_alerts(store)
    sender.deliver()
    sender.deliver()
    assert kinds(hook.events) == ["fit", "alert", "alert", "cleared"]
    assert {path for path, _ in hook.requests} == {"/s3cret"}
    store.close()
    assert not any(b"s3cret" in path.read_bytes() for path in store.root.rglob("*") if path.is_file())


def test_a_webhook_that_does_not_answer_is_given_up_for_now(hook, store, monkeypatch):
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 0.05)
    hook.answering.clear()
    with pytest.raises(TransportError, match=r"cannot be reached \(TimeoutError\)"):
        herald(hook.settings, store).deliver()


def test_the_alert_of_a_destination_goes_with_its_setting(hook, store):
    for name in ("webhook_failing", "topic_failing"):
        store.logs.alerts.open(None, name, "down")
    clear_removed(hook.settings, store)
    assert open_alerts(store) == {(None, "webhook_failing")}


def test_a_herald_leaves_the_work_to_one_that_is_at_it(hook, store):
    sender = herald(hook.settings, store)
    with store.notes.claim("webhook"):
        sender.deliver()
    assert not hook.events
    sender.deliver()
    assert kinds(hook.events) == ["fit"]


def test_watches_raise_alerts_while_the_webhook_hangs_and_deliver_them_later(hook, store):
    hook.answering.clear()
    with running(watch.keep_watch, hook.settings, store), running(watch.keep_watch, hook.settings, store):
        wait_until(lambda: hook.requests)
        store.inspections.append(
            [decision(n, verdict="reject", decided_at=datetime.now(UTC)) for n in range(20)]
        )
        wait_until(lambda: ("caps", "rejects") in open_alerts(store))
        hook.answering.set()
        wait_until(lambda: "alert" in kinds(hook.events))
    assert [event["name"] for event in hook.events] == [None, "rejects"]


@pytest.fixture
def topics(kafka_settings):
    name = kafka_settings.kafka.group
    own = {"events_topic": f"{name}.events", "feedback_topic": f"{name}.feedback"}
    settings = kafka_settings.model_copy(update={"kafka": kafka_settings.kafka.model_copy(update=own)})
    with open_events(settings), open_feedback(settings):
        return settings


def send_feedback(settings, *values):
    producer = confluent_kafka.Producer({"bootstrap.servers": settings.broker})
    for value in values:
        producer.produce(
            settings.kafka.feedback_topic, json.dumps(value) if isinstance(value, dict) else value
        )
    assert producer.flush(120) == 0


def feedback(**changes):
    return {"line": "caps", "image_id": "1", "label": "good", "by": "mes"} | changes


def test_the_scheduler_takes_feedback_skips_bad_messages_and_publishes_events(topics, store, monkeypatch):
    monkeypatch.setattr(Jobs, "_work", lambda *_: Result(outcome="done", reason=""))
    store.inspections.append([decision(1)])
    bad = {
        "Invalid JSON": b"\xff",
        "EOF": None,
        "label: Input should be": feedback(label="fine"),
        "no line 'cups'": feedback(line="cups"),
        "inspected no image": feedback(image_id="a\0'"),
        "70,000 bytes": b" " * 70_000,
    }
    send_feedback(topics, feedback(), *bad.values(), feedback(label="defective"))
    reader = confluent_kafka.Consumer({"bootstrap.servers": topics.broker, "group.id": "unused"})
    reader.assign([confluent_kafka.TopicPartition(topics.kafka.events_topic, 0, 0)])
    events = []

    def all_reported():
        events.extend(json.loads(message.value()) for message in reader.consume(9, 0.05))
        return all(any(cause in event["message"] for event in events) for cause in bad)

    with running(run_scheduler, topics, store):
        wait_until(all_reported)
        wait_until(lambda: len(store.logs.labels.read()) == 2)
    reader.close()
    assert set(kinds(events)) == {"fit", "refusal"}
    assert rows(store, "SELECT label, recorded_by FROM labels_in_force") == [("defective", "mes")]


def test_feedback_is_read_from_where_it_was_left_and_a_replay_changes_nothing(topics, store):
    def take(settings, count):
        with running(take_feedback, settings, store):
            wait_until(lambda: len(store.logs.labels.read()) >= count)

    store.inspections.append([decision(1)])
    send_feedback(topics, feedback(), feedback(label="none"))
    take(topics, 2)
    send_feedback(topics, feedback(label="defective"))
    with open_feedback(topics) as topic:
        polled = []
        wait_until(lambda: polled.extend(topic.poll()) or polled)
    assert [message.place for message in polled] == [f"{topics.kafka.feedback_topic}/0/2"]
    take(topics.model_copy(update={"kafka": topics.kafka.model_copy(update={"group": "afresh"})}), 3)
    assert [label.label for label in store.logs.labels.read()] == ["good", "none", "defective"]
