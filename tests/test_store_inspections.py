import errno
import os
import shutil
import signal
import tempfile
import threading
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_store_support import (
    commit_each,
    compact,
    compact_until_killed,
    decision,
    log_files,
    no_background_compaction,  # noqa: F401
    replayed,
    rows,
    spawn,
    stored_numbers,
    write_overlapping,
)

from normalworld import messages
from normalworld.errors import StoreError
from normalworld.messages import Decision
from normalworld.store import columns, compaction, index, log, parquet, spans
from normalworld.store.store import Store


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path) as opened:
        yield opened


def test_every_field_of_a_decision_has_a_column():
    assert set(columns.DECISION) == set(Decision.model_fields) - {"replayed", "energies"} | {"key"}
    assert not set(columns.DECISION) & set(messages.ENERGIES)


def test_a_replay_equals_the_first_decision_in_every_field(store):
    captured_at = datetime(2026, 3, 1, 9, 0, 0, 123457, timezone(timedelta(hours=5.5)))
    unscored = {"score": None, "threshold": None, "model_version": None, "energies": {}, "regions": ()}
    sent = [
        decision(1, captured_at=captured_at, source="é.png", branch="cls", brightness=0.1, sharpness=1e-300),
        decision(2, line=None, verdict="error", reason="no line", tags={}, late=True, **unscored),
        decision(3, energies={messages.ENERGIES[0]: 0.0}, tags={"": "", "a\0'": "日本"}),
    ]
    assert store.inspections.append(sent) == sent
    for reader in store, Store(store.root):
        found = reader.inspections.stored([each.key for each in sent] + [decision(4).key])
        assert found == {each.key: replayed(each) for each in sent}


def test_a_replay_cut_into_other_batches_keeps_the_first_verdicts(store):
    store.inspections.append([decision(number) for number in range(4)])
    again = [decision(number, verdict="reject") for number in (5, 3, 0)] + [decision(5)]
    expected = [again[0], replayed(decision(3)), replayed(decision(0)), replayed(again[0])]
    assert store.inspections.append(again) == expected
    assert stored_numbers(store) == [0, 1, 2, 3, 5]


def test_new_content_under_an_old_id_is_a_new_image(store):
    sent = [decision(1), decision(1, content_hash="other"), decision(1, line="lids")]
    assert [store.inspections.append([each])[0] for each in sent] == sent


def test_keys_with_one_fingerprint_are_told_apart(store, monkeypatch):
    monkeypatch.setattr(index, "_MIXERS", np.zeros(4, np.uint64))
    commit_each(store, range(3))
    found = Store(store.root).inspections.stored([decision(1).key, decision(9).key])
    assert found == {decision(1).key: replayed(decision(1))}


def test_the_index_keeps_the_window_and_forgets_what_lies_before_it(store, monkeypatch):
    monkeypatch.setattr(index, "WINDOW_ROWS", 10)
    monkeypatch.setattr(index, "NEW_KEYS", 3)
    monkeypatch.setattr(parquet, "GROUP_ROWS", 4)
    commit_each(store, range(40))
    for reader in store, Store(store.root):
        found = reader.inspections.stored([decision(number).key for number in range(40)])
        assert set(range(30, 40)) <= {int(each.image_id) for each in found.values()} <= set(range(23, 40))


def test_looking_up_does_not_wait_for_a_write(store, monkeypatch):
    commit_each(store, [0])
    write_synced, found = log.write_synced, []

    def look_up_meanwhile(*arguments):
        thread = threading.Thread(target=lambda: found.extend(store.inspections.stored([decision(0).key])))
        thread.start()
        thread.join(30)
        assert found == [decision(0).key]
        write_synced(*arguments)

    monkeypatch.setattr(log, "write_synced", look_up_meanwhile)
    assert store.inspections.append([decision(1)]) == [decision(1)]


def test_processes_that_race_agree_on_every_image_while_a_reader_sees_each_once(tmp_path):
    seeds = 1, 2, 3
    store = Store(tmp_path)
    writers = [spawn(write_overlapping, tmp_path, seed) for seed in seeds]
    seen = []
    while any(writer.poll() is None for writer in writers):
        before, seen = seen, stored_numbers(store)
        assert len(seen) == len(set(seen))
        assert set(before) <= set(seen)
    answers = [line.split() for writer in writers for line in writer.communicate()[0].splitlines()]

    assert [writer.returncode for writer in writers] == [0, 0, 0]
    held = rows(store, "SELECT image_id, score FROM inspections ORDER BY image_id::INT")
    assert [int(image_id) for image_id, _ in held] == list(range(150))
    assert {(image_id, float(score)) for image_id, score, _ in answers} == set(held)
    assert sum(was_replayed == "False" for *_, was_replayed in answers) == 150
    assert store.models.versions("caps") == list(range(1, 16))
    history = store.models.history("caps")
    assert sorted(each.version for each in history) == list(range(1, 16))
    assert [each.previous_version for each in history[1:]] == [each.version for each in history[:-1]]
    assert rows(store, "SELECT count(*) = count(DISTINCT key), count(*) <= 13 FROM tokens") == [(True, True)]


@pytest.mark.usefixtures("no_background_compaction")
@pytest.mark.parametrize(("module", "step"), [(log, "write_synced"), (os, "link")])
def test_a_writer_that_wakes_after_its_number_was_merged_away_takes_a_new_one(
    store, monkeypatch, module, step
):
    commit_each(store, range(3))
    resume = getattr(module, step)

    def sleep_through_a_merge(*arguments):
        monkeypatch.setattr(module, step, resume)
        commit_each(Store(store.root), range(3, 16))
        compact(store.root)
        assert log_files(store.root) == [(0, 15)]
        resume(*arguments)

    monkeypatch.setattr(module, step, sleep_through_a_merge)
    assert store.inspections.append([decision(99), decision(7, score=0)]) == [
        decision(99),
        replayed(decision(7)),
    ]
    assert log_files(store.root) == [(0, 15), (16, 16)]
    assert stored_numbers(store) == [*range(16), 99]


def test_writers_that_each_commit_once_keep_the_files_few(tmp_path):
    for number in range(34):
        commit_each(Store(tmp_path, grace_seconds=0), [number])
    assert log_files(tmp_path) == [(0, 15), (16, 31), (32, 32), (33, 33)]
    assert stored_numbers(Store(tmp_path)) == list(range(34))


@pytest.mark.usefixtures("no_background_compaction")
def test_merges_climb_in_order_and_superseded_files_outlive_the_grace_period(store):
    commit_each(store, range(257))
    compact(store.root, grace_seconds=600)
    assert len(log_files(store.root)) == 257 + 16 + 1
    assert stored_numbers(store) == list(range(257))
    compact(store.root)
    assert log_files(store.root) == [(0, 255), (256, 256)]
    assert rows(store, "SELECT image_id::INT FROM inspections") == [(number,) for number in range(257)]
    assert store.inspections.append([decision(5, score=0)]) == [replayed(decision(5))]


def test_files_that_would_be_too_large_together_stay_apart(store, monkeypatch):
    monkeypatch.setattr(compaction, "MAX_FILE_ROWS", 15)
    commit_each(store, range(16))
    assert len(log_files(store.root)) == 16


@pytest.mark.usefixtures("no_background_compaction")
@pytest.mark.parametrize(("event", "count"), [("os.link", 1), ("os.remove", 1), ("os.remove", 9)])
def test_a_later_writer_finishes_a_compaction_that_was_killed(store, event, count):
    commit_each(store, range(17))
    with spawn(compact_until_killed, store.root, event, count) as process:
        assert process.wait() == -signal.SIGKILL
    assert stored_numbers(store) == list(range(17))
    for draft in (store.root / "tmp").iterdir():
        os.utime(draft, (0, 0))
    compact(store.root)
    assert log_files(store.root) == [(0, 15), (16, 16)]
    assert stored_numbers(store) == list(range(17))
    assert not list((store.root / "tmp").iterdir())


BATCHES = st.lists(st.lists(st.integers(0, 200), min_size=1, max_size=3), min_size=5, max_size=12)
STEPS = st.tuples(
    st.integers(0, 1), BATCHES, st.sampled_from(["go on", "reopen", "compact"]), st.integers(0, 40)
)


@pytest.mark.usefixtures("no_background_compaction")
def test_random_appends_replays_and_crashes_leave_the_first_decision_on_each_image(monkeypatch):
    syncs_left = -1

    def fail_when_due(_):
        nonlocal syncs_left
        syncs_left -= 1
        if syncs_left == 0:
            raise OSError(errno.EIO, "the disk failed")

    monkeypatch.setattr(os, "fsync", fail_when_due)
    monkeypatch.setattr(index, "NEW_KEYS", 20)
    monkeypatch.setattr(parquet, "GROUP_ROWS", 7)

    @settings(derandomize=True, database=None, deadline=None, max_examples=15)
    @given(st.lists(STEPS, min_size=4, max_size=8))
    def check(steps):
        nonlocal syncs_left
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            writers = [Store(root), Store(root)]
            scores, attempt = {}, 0
            for who, batches, then, syncs in steps:
                syncs_left = syncs
                for numbers in batches:
                    attempt += 1
                    batch = [decision(number, score=attempt) for number in numbers]
                    try:
                        held = writers[who].inspections.append(batch)
                    except StoreError:
                        writers[who] = Store(root)
                        held = writers[who].inspections.append(batch)
                    assert [each.score for each in held] == [scores.setdefault(n, attempt) for n in numbers]
                if then == "reopen":
                    writers[who] = Store(root)
                if then == "compact":
                    syncs_left = syncs % 4
                    try:
                        compact(root)
                    except StoreError:
                        continue
            found = rows(Store(root), "SELECT image_id::INT, score FROM inspections ORDER BY 1")
            assert found == sorted(scores.items())

    check()


def test_a_full_disk_is_a_store_error_and_the_retry_succeeds(store, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    commit_each(store, [0])
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", refuse)
        with pytest.raises(StoreError, match="No space left"):
            store.inspections.append([decision(1)])
    assert not list((store.root / "tmp").iterdir())
    assert store.inspections.append([decision(1)]) == [decision(1)]


@pytest.mark.parametrize(
    ("changes", "cause"), [({"energies": {"unheard": 1}}, "unheard"), ({"source": "\udcff"}, "Unicode")]
)
def test_a_decision_that_would_not_come_back_whole_is_refused(store, changes, cause):
    with pytest.raises(StoreError, match=cause):
        store.inspections.append([decision(1, **changes)])


def test_files_with_and_without_an_energy_are_read_and_merged_together(store, monkeypatch):
    commit_each(store, range(8))
    old = decision(1)
    with monkeypatch.context() as patch:
        patch.setattr(messages, "ENERGIES", (*messages.ENERGIES, "colour"))
        commit_each(store, range(8, 12))
        new = decision(9)
        assert rows(store, "SELECT count(*), count(colour) FROM inspections") == [(12, 4)]
    commit_each(store, range(12, 16))
    compact(store.root)
    assert log_files(store.root) == [(0, 15)]
    monkeypatch.setattr(messages, "ENERGIES", (*messages.ENERGIES, "colour"))
    assert rows(store, "SELECT count(*), count(energies.colour) FROM inspections") == [(16, 4)]
    assert store.inspections.append([old, new]) == [replayed(old), replayed(new)]


@pytest.mark.usefixtures("no_background_compaction")
def test_files_that_a_listing_misses_are_found_by_name(store, monkeypatch):
    commit_each(store, range(19))
    compact(store.root, grace_seconds=600)
    monkeypatch.setattr(spans, "list_spans", lambda _: [spans.Span(n, n) for n in (0, 1, 5, 18)])
    assert stored_numbers(store) == list(range(19))


def test_a_log_that_is_removed_under_a_writer_is_an_error(store):
    commit_each(store, [0])
    shutil.rmtree(store.root / "inspections")
    with pytest.raises(StoreError, match="No such file"):
        store.inspections.append([decision(1)])
