"""The console's guards, limits and figures, over a real socket."""

import html
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from command_support import wait_until
from console_support import ODD_NAME, TOKEN, client_of, console_over, copy_version, inspect
from opentelemetry import trace

from normalworld.api.exchange import Exchange
from normalworld.console import flow, inspection, monitor, queries
from normalworld.console.server import listen
from normalworld.errors import SettingsError
from normalworld.messages import Decision, content_hash
from normalworld.settings import ConsoleSettings, Settings
from normalworld.store.store import Store
from normalworld.transport.local_broker import free_port
from normalworld.transport.memory import MemoryTransport

SELECT = {"sql": "SELECT 1 AS one"}


@pytest.fixture
def store(tray_store):
    with Store(tray_store) as opened:
        yield opened


@pytest.fixture
def client(tray_store):
    with console_over(Settings(store=tray_store)) as client:
        yield client


def decided(image_id, seconds_ago=0, data=b"", **fields):
    time = datetime.now(UTC) - timedelta(seconds=seconds_ago)
    usual = {"line": "trays", "verdict": "accept", "score": 1, "threshold": 3, "decided_at": time}
    times = {"received_at": time, "sent_at": time - timedelta(seconds=2)}
    return Decision(image_id=image_id, content_hash=content_hash(data), **times, **(usual | fields))


def test_an_empty_store_shows_what_to_do_and_stays_empty(tmp_path):
    with console_over(Settings(store=tmp_path / "store")) as client:
        assert "No lines yet" in client.get("/").text
        missing = client.get("/review", params={"line": ODD_NAME})
        assert (missing.status_code, "<b>" in missing.text) == (404, False)
        assert client.post("/api/sql", json={"sql": "FROM inspections"}).json()["rows"] == []
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"host": host}, "needs a token") for host in ("0.0.0.0", "::", "")] + [({"token": "short"}, "16 char")],
)
def test_the_console_does_not_listen_beyond_loopback_without_a_good_token(settings, message):
    with pytest.raises(SettingsError, match=message):
        listen(ConsoleSettings(port=0, **settings))


def test_a_token_guards_all_but_the_health_checks(tmp_path):
    with console_over(Settings(store=tmp_path, console={"token": TOKEN})) as client:
        paths = client.get("/api/openapi.json", headers={"Authorization": f"Bearer {TOKEN}"}).json()["paths"]
        assert {"/api/inspect", "/api/approve", "/metrics"} < paths.keys()
        for path, methods in paths.items():
            for headers in ({}, {"Authorization": f"Bearer {TOKEN}é".encode()}, {"Cookie": "a=b"}):
                status = client.request(*methods, path, headers=headers).status_code
                assert status == (200 if path in ("/healthz", "/readyz") else 401), path
        assert client.get("/line?line=a").headers["location"] == "/login?then=%2Fline%3Fline%3Da"
        assert TOKEN not in client.post("/api/login", json={"token": [TOKEN]}).text

        cookie = client.post("/api/login", json={"token": TOKEN}).headers["set-cookie"]
        assert ("HttpOnly" in cookie, TOKEN in cookie) == (True, False)
        assert client.get("/").status_code == 200
        for then in ("//elsewhere.example", "/\\elsewhere.example", "javascript:1"):
            assert client.get("/login", params={"then": then}).headers["location"] == "/"


def test_only_the_consoles_own_names_and_pages_reach_it(tmp_path):
    with console_over(Settings(store=tmp_path, console={"allowed_hosts": ["Plant.example"]})) as client:
        hosts = {"localhost:1": 200, "[::1]:80": 200, "plant.example": 200, "[": 400, "": 400}
        hosts |= {"elsewhere.example": 400, "localhost.elsewhere.example": 400, "192.0.2.1": 400}
        assert {host: client.get("/", headers={"Host": host}).status_code for host in hosts} == hosts

        own = str(client.base_url).rstrip("/")
        for header, status in [
            ({"Origin": own}, 204),
            ({"Sec-Fetch-Site": "same-origin"}, 204),
            ({"Origin": "http://127.0.0.1:1"}, 403),
            ({"Origin": "null"}, 403),
            ({"Sec-Fetch-Site": "same-site"}, 403),
            ({"Sec-Fetch-Site": "cross-site", "Origin": own}, 403),
        ]:
            assert client.post("/api/logout", headers=header).status_code == status, header
        assert "default-src 'none'" in client.get("/").headers["content-security-policy"]
        assert client.get("/docs").status_code == client.get("/static/%2e%2e/app.py").status_code == 404


def test_no_request_is_traced(tmp_path, monkeypatch):
    asked = []

    class Provider(trace.TracerProvider):
        def get_tracer(self, name, *_, **__):
            asked.append(name)
            return trace.NoOpTracer()

    monkeypatch.setattr(trace, "_TRACER_PROVIDER", Provider())
    monkeypatch.setenv("FASTAPI_OTEL_AUTO_CONFIGURE", "true")
    with console_over(Settings(store=tmp_path)) as client:
        assert client.get("/").status_code == 200
    assert asked == []


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("approve", {"line": "trays", "by": "me"}, 400, "is held"),
        ("approve", {"line": "trays", "by": "me", "version": 7}, 404, "no version 7"),
        ("approve", {"line": "trays", "by": "", "version": 1}, 422, "body.by"),
        ("approve", {"line": "\ud800", "by": "me"}, 422, "body.line"),
        ("rollback", {"line": "trays", "by": "me"}, 400, "no earlier version"),
        ("rollback", {"line": "trays", "by": "me", "version": 2}, 409, "not live"),
        ("feedback", {"line": "trays", "image_id": "it's", "label": "good", "by": "me"}, 400, "no image"),
        ("feedback", {"line": "trays", "image_id": "\0\ud800", "label": "good", "by": "me"}, 400, "NUL"),
        ("acknowledge", {"line": None, "name": "drift", "by": "me"}, 404, "no alert"),
        ("changeover", {"source": "north", "line": "lids", "by": "me"}, 400, "no line 'lids'"),
        ("sql", {"sql": "SELECT 1; SELECT 2"}, 400, ""),
        ("sql", {"sql": "FROM read_text('normalworld.toml')"}, 400, "cannot be used here"),
        ("sql.csv", {"sql": "FROM range(100001)"}, 400, "more than 100,000 rows"),
        ("sql", {"sql": " " * 200_000}, 413, "Too Large"),
        ("inspect?line=trays", {}, 503, "normalworld run"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_name_and_changes_nothing(client, store, path, body, status, message):
    refusal = client.post(
        f"/api/{path}", content=json.dumps(body), headers={"Content-Type": "application/json"}
    )
    assert (refusal.status_code, message in refusal.text) == (status, True), refusal.text
    assert len(store.models.history("trays")) == 1
    assert store.logs.labels.read() == store.logs.changeovers.read() == []


def test_the_sql_box_shows_exact_integers_and_says_when_there_is_more(client):
    sql = "SELECT (2::HUGEINT << 70) + 1 AS big, 1 / 3 AS third, NULL AS none, 'a\u2028b' AS text "
    sql += "FROM range(5000)"
    table = client.post("/api/sql", json={"sql": sql}).json()
    assert table["rows"] == [[str(2**71 + 1), "0.333333", None, "a\u2028b"]] * queries.SHOWN_ROWS
    assert (table["columns"], table["more"]) == (["big", "third", "none", "text"], True)


def test_one_query_too_many_is_refused_while_pages_still_load(client, monkeypatch):
    begun, release, export = [], threading.Event(), Store.export

    def held_up(*arguments, **options):
        begun.append(None)
        release.wait()
        export(*arguments, **options)

    monkeypatch.setattr(Store, "export", held_up)
    with ThreadPoolExecutor(queries.AT_ONCE) as pool:
        try:
            running = [pool.submit(client.post, "/api/sql", json=SELECT) for _ in range(queries.AT_ONCE)]
            wait_until(lambda: len(begun) == queries.AT_ONCE)
            assert client.post("/api/sql.csv", json=SELECT).status_code == 429
            assert client.get("/").status_code == 200
        finally:
            release.set()
    assert [each.result().json()["rows"] for each in running] == [[["1"]]] * queries.AT_ONCE
    assert client.post("/api/sql", json=SELECT).status_code == 200


@contextmanager
def with_no_worker(settings):
    """Yields a client, and the channel through which the test can play the worker."""
    transport = MemoryTransport()
    with (
        transport.channel() as channel,
        Exchange.over(transport, threading.Event()) as exchange,
        console_over(settings, exchange) as client,
    ):
        yield client, channel


def test_each_waiting_picture_gets_its_own_decision_and_one_more_is_refused(tmp_path, monkeypatch):
    sent = [("a", b"one"), ("a", b"two"), ("b", b"one"), ("b", b"one")]
    monkeypatch.setattr(inspection, "MOST_PICTURES", len(sent))
    with ThreadPoolExecutor(len(sent)) as pool, with_no_worker(Settings(store=tmp_path)) as (client, channel):
        answers = [pool.submit(inspect, client, data, line=line, image_id="same") for line, data in sent]
        wait_until(lambda: channel.backlog().waiting == len(sent))
        refusal = client.post("/api/inspect?line=a", content=b"three")
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")

        channel.publish([decided("same", line=line, data=data) for line, data in reversed(sent)])
        found = [(each.result()["line"], each.result()["content_hash"]) for each in answers]
        assert found == [(line, content_hash(data)) for line, data in sent]
        assert client.post("/api/inspect?line=a&timeout=0.05", content=b"three").status_code == 504


def test_a_picture_may_be_as_large_as_max_image_bytes_and_no_larger(tmp_path):
    with with_no_worker(Settings(store=tmp_path, max_image_bytes=300_000)) as (client, _):

        def status(content, query="line=a", timeout=120):
            return client.post(f"/api/inspect?timeout={timeout}&{query}", content=content).status_code

        assert status(bytes(300_000), timeout=0.5) == 504
        assert status(bytes(300_001)) == 413
        for query in ("tag=lot", "captured_at=2026-01-01T00:00:00", "lot=7"):
            assert status(b"", query) == 422
        assert status(b"", "line=%20a") == 400


def test_a_lines_figures_and_state_come_from_its_last_hour(store):
    copy_version(store, "broken")
    copy_version(store, "unapproved", live=False)
    store.inspections.append(
        [
            decided("old", 4000),
            decided("earlier", 1000, verdict="reject"),
            *(decided(f"part-{number}", -3600) for number in range(3)),
            decided("black", -3600, line="broken", verdict="error"),
            decided("stray", line="lids", verdict="error"),
        ]
    )
    lines = store.models.lines()
    flows = flow.flows(store, lines, others=True)
    assert flows["trays"].counts == (4, 3, 1)
    assert (flows["trays"].rate, flows["trays"].lag, flows[None].counts.errors) == (3 / 60, 2, 1)
    states = {line: flow.status(store, line, flows.get(line), []).state.text for line in lines}
    assert states == {"trays": "Running", "broken": "Not scoring", "unapproved": "No live model"}


def test_the_chart_has_the_latest_parts_however_old_and_marks_changes_of_model(client, store):
    store.inspections.append(
        [decided(f"part-{number}", 10**7 - number, score=number) for number in range(400)]
    )
    copy_version(store, "trays")
    page = client.get("/line?line=trays").text
    chart = json.loads(html.unescape(re.search(r'data-chart="(.*?)"', page)[1]))
    assert chart["series"][0]["values"] == list(range(100, 400))
    assert [text for _, text in chart["marks"]] == ["v1", "v2"]
    assert "No scores in this time" in client.get("/line?line=trays&span=week").text


def test_a_process_without_a_console_serves_its_metrics_and_health():
    ready, settings = threading.Event(), Settings(metrics_port=free_port())
    with (
        monitor.serving(settings, ready.is_set),
        client_of(f"http://127.0.0.1:{settings.metrics_port}") as client,
    ):
        assert [client.get(path).status_code for path in ("/healthz", "/readyz", "/")] == [200, 503, 404]
        ready.set()
        assert client.get("/readyz").status_code == 200
        assert "python_info" in client.get("/metrics").text
        with pytest.raises(SettingsError, match="in use"), monitor.serving(settings, ready.is_set):
            pass
