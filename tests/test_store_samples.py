import re
from datetime import timedelta

import pytest
from test_store_support import MODEL, START, alerts, decision, rows, sample, set_aside

from normalworld.errors import StoreError
from normalworld.store.store import Store


def test_a_sample_comes_back_whole_and_shows_once_however_often_it_is_added(tmp_path):
    store = Store(tmp_path)
    store.samples.add([sample(1), sample(1), sample(2), sample(2, kind="flagged")], keep=5)
    store.samples.add([sample(1)], keep=5)
    assert store.samples.find("caps", sample(1).key) == sample(1)
    assert store.samples.find("lids", sample(1).key) is None
    assert rows(store, "SELECT image_id, kind, rows * columns * dim, tokens FROM tokens ORDER BY 1") == [
        ("1", "sample", 24, sample(1).tokens),
        ("2", "flagged", 24, sample(2).tokens),
    ]


def test_each_line_and_kind_keeps_its_latest_arrivals_whatever_the_clock_says(tmp_path):
    writers = [Store(tmp_path, grace_seconds=0) for _ in range(2)]
    samples = writers[0].samples
    samples.add([sample(50, kind="flagged"), sample(60, line="lids")], keep=3)
    for number in range(10):
        writers[number % 2].samples.add([sample(number, decided_at=START - timedelta(days=number))], keep=3)
    assert samples.keys("caps", "sample") == [sample(number).key for number in (7, 8, 9)]
    assert rows(writers[0], "SELECT list(image_id::INT ORDER BY image_id::INT) FROM tokens") == [
        ([7, 8, 9, 50, 60],)
    ]
    assert samples.expire("caps", "sample", keep=3) == 0
    assert len(list(tmp_path.rglob("*.parquet*"))) == 5 + 1
    samples.add([sample(11)], keep=0)
    assert samples.keys("caps", "sample") == []


def test_expired_files_stay_for_queries_that_listed_them(tmp_path):
    samples = Store(tmp_path).samples
    samples.add([sample(1)], keep=1)
    (listed,) = samples.files()
    samples.add([sample(2)], keep=1)
    samples.add([sample(3)], keep=1)
    assert listed.exists()
    assert samples.find("caps", sample(1).key) is None


def test_a_slow_reader_skips_what_expires_meanwhile(tmp_path):
    samples = Store(tmp_path, grace_seconds=0).samples
    samples.add([sample(1), sample(2), sample(3)], keep=3)
    reader = samples.read("caps", "sample", reversed(samples.keys("caps", "sample")))
    assert next(reader) == sample(3)
    samples.add([sample(4)], keep=3)
    samples.expire("caps", "sample", keep=3)
    assert list(reader) == [sample(2)]


def test_a_damaged_sample_is_set_aside_with_an_alert_and_the_others_are_read(tmp_path):
    with Store(tmp_path) as store:
        store.samples.add([sample(1), sample(2)], keep=5)
        path, _ = store.samples.files()
        path.write_bytes(b"rubbish")
        with pytest.raises(StoreError, match=re.escape(f"{path} is damaged")):
            store.query("FROM tokens")
        assert list(store.samples.read("caps", "sample", store.samples.keys("caps", "sample"))) == [sample(2)]
        assert rows(store, "SELECT image_id FROM tokens") == [("2",)]
        (message,) = alerts(store)
        assert str(path) in message
        assert b"rubbish" in set_aside(tmp_path)


def test_a_missing_sample_is_named_once_and_an_expired_one_is_not_missed(tmp_path):
    with Store(tmp_path, grace_seconds=0) as store:
        for number in range(8):
            store.samples.add([sample(number)], keep=3)
        assert len(store.samples.keys("caps", "sample")) == 3
        assert alerts(store) == []
        store.samples.files()[0].unlink()
        for _ in range(2):
            assert store.samples.keys("caps", "sample") == [sample(6).key, sample(7).key]
        (message,) = alerts(store)
        assert re.search(r"/000000000005-0+\.parquet is missing", message)
        assert len(list((tmp_path / "damaged").rglob("*.txt"))) == 1


@pytest.mark.parametrize("line", ["../../x", "/etc", "..", "a/b\\c", "CON", "*", "%2E%2E", "A", "ж'"])
def test_no_name_id_or_tag_reaches_a_path(tmp_path, line):
    with Store(tmp_path / "a" / "store") as store:
        sent = sample(1, line=line, image_id=line, tags={line: line})
        store.samples.add([sent], keep=1)
        store.models.activate(line, store.models.add(line, MODEL), by=line, reason=line)
        store.inspections.append([decision(1, line=line, image_id=line, tags={line: line})])
        store.logs.alerts.open(line, line, line)
        assert (store.samples.find(line, sent.key), store.models.lines()) == (sent, [line])
    for path in set(tmp_path.rglob("*")) - {store.root.parent}:
        assert re.fullmatch(r"a/store(/[a-z0-9][a-z0-9A-F%._-]*)*", str(path.relative_to(tmp_path)))


def test_a_key_cannot_be_a_path(tmp_path):
    with pytest.raises(StoreError, match="not the key of an image"):
        Store(tmp_path).samples.add([sample(1, key="../x")], keep=1)
