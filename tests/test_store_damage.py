import errno
import io
import os
import random
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from test_store_support import (
    alerts,
    commit_each,
    compact,
    decision,
    label,
    log_files,
    no_background_compaction,  # noqa: F401
    replayed,
    rows,
    set_aside,
    stored_numbers,
)

from normalworld.errors import DamageError, StoreError
from normalworld.store import index, parquet, salvage
from normalworld.store.backup import back_up
from normalworld.store.spans import Span
from normalworld.store.store import Store
from normalworld.store.verify import verify

pytestmark = pytest.mark.usefixtures("no_background_compaction")

HARMS = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: os.truncate(path, 500),
    "overwritten": lambda path: spoil_group(path, 0),
    "renamed column": lambda path: path.write_bytes(path.read_bytes().replace(b"verdict", b"verdicu")),
    "missing": Path.unlink,
}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "GROUP_ROWS", 4)
    with Store(tmp_path / "store") as opened:
        yield opened


def file_of(store, first, last=None, log="inspections"):
    return store.root / log / Span(first, first if last is None else last).name


def spoil_group(path, group):
    keys = pq.read_metadata(path).row_group(group).column(0)
    data = bytearray(path.read_bytes())
    data[(keys.dictionary_page_offset or keys.data_page_offset) + keys.total_compressed_size - 1] ^= 1
    path.write_bytes(data)


def in_order(store):
    return [number for (number,) in rows(store, "SELECT image_id::INT FROM inspections")]


def troubles(root, **options):
    return [finding for finding in verify(root, **options) if finding.state != "sound"]


@pytest.mark.parametrize("place", [1, 2], ids=["inside", "last"])
@pytest.mark.parametrize("harm", HARMS)
def test_a_writer_sets_a_damaged_file_aside_raises_an_alert_and_carries_on(store, harm, place):
    commit_each(store, range(3))
    compact(store.root)
    HARMS[harm](path := file_of(store, place))
    harmed = path.exists() and path.read_bytes()
    assert [(each.path, each.state) for each in troubles(store.root)] == [(path, "damaged")]
    commit_each(Store(store.root), [3])
    assert stored_numbers(store) == sorted({0, 1, 2, 3} - {place})
    (message,) = alerts(store)
    assert str(path) in message
    assert ("1 rows are lost" if harm == "overwritten" else "an unknown number of rows are lost") in message
    assert harmed is False or harmed in set_aside(store.root)
    assert [(each.path, each.state) for each in troubles(store.root)] == [(path, "incomplete")]


def test_a_query_names_a_missing_file_and_a_writer_that_slept_does_not_fill_its_place(store, monkeypatch):
    commit_each(store, range(16))
    commit_each(Store(store.root), range(16, 33))
    compact(store.root)
    file_of(store, 16, 31).unlink()
    with pytest.raises(DamageError, match=file_of(store, 16, 31).name):
        store.query("FROM inspections")
    monkeypatch.setattr(index, "IDLE_SECONDS", 0)
    assert store.inspections.append([decision(32), decision(33)]) == [replayed(decision(32)), decision(33)]
    assert log_files(store.root) == [(0, 15), (16, 31), (32, 32), (33, 33)]
    assert len(alerts(store)) == 1


def test_a_merged_file_is_checked_before_its_parts_are_deleted_and_rebuilt_from_them(store):
    commit_each(store, range(17))
    compact(store.root, grace_seconds=600)
    os.truncate(file_of(store, 0, 15), 10)
    assert compact(store.root) == []
    assert (in_order(store), log_files(store.root)) == (list(range(17)), [(0, 15), (16, 16)])
    (message,) = alerts(store)
    assert "no rows are lost" in message


def test_sound_row_groups_and_the_parts_that_are_left_are_saved_each_row_once(store):
    commit_each(store, range(16))
    compact(store.root, grace_seconds=600)
    for number in range(10):
        file_of(store, number).unlink()
    spoil_group(file_of(store, 0, 15), 2)
    commit_each(Store(store.root), [16])
    assert stored_numbers(store) == [*range(8), *range(10, 17)]
    assert "2 rows are lost" in alerts(store)[0]


@pytest.mark.parametrize("backed_up_merged", [False, True])
@pytest.mark.parametrize("harm", HARMS)
def test_a_backup_brings_lost_rows_back_in_place_without_doubles(store, tmp_path, harm, backed_up_merged):
    commit_each(store, range(17))
    if backed_up_merged:
        compact(store.root)
    back_up(store.root, tmp_path / "backup")
    compact(store.root)
    HARMS[harm](file_of(store, 0, 15))
    with Store(store.root) as worker:
        resent = decision(2, score=99)
        assert worker.inspections.append([resent]) == [resent]
        with pytest.raises(StoreError, match=r"rows that .* lacks"):
            back_up(store.root, tmp_path / "backup")
        (finding,) = troubles(store.root, repair=True, backup=tmp_path / "backup")
        assert finding.state == "mended"
        assert in_order(store) == [0, 1, *range(3, 17), 2]
        again = worker.inspections.append([decision(1, score=99), decision(2), decision(9, score=99)])
        assert again == [replayed(decision(1)), replayed(resent), replayed(decision(9))]
    assert (alerts(store), troubles(store.root)) == ([], [])
    back_up(store.root, tmp_path / "backup")
    assert in_order(Store(tmp_path / "backup")) == in_order(store)


def test_an_image_that_is_resent_during_the_restore_has_one_row(store, tmp_path, monkeypatch):
    commit_each(store, range(3))
    back_up(store.root, tmp_path / "backup")
    file_of(store, 1).unlink()
    troubles(store.root, repair=True)
    write = salvage._write
    monkeypatch.setattr(
        salvage, "_write", lambda *given: (commit_each(Store(store.root), [1]), write(*given))
    )
    troubles(store.root, repair=True, backup=tmp_path / "backup")
    assert in_order(store) == [0, 2, 1]


def test_a_file_with_lost_rows_is_not_merged_until_they_are_back(store, tmp_path):
    commit_each(store, range(32))
    back_up(store.root, tmp_path / "backup")
    os.truncate(file_of(store, 5), 0)
    assert compact(store.root) == []
    assert log_files(store.root) == [*((n, n) for n in range(16)), (16, 31)]
    troubles(store.root, repair=True, backup=tmp_path / "backup")
    compact(store.root)
    assert (log_files(store.root), in_order(store)) == ([(0, 15), (16, 31)], list(range(32)))


@pytest.mark.parametrize("log", ["labels", "events"])
def test_a_journal_is_mended_too_even_the_one_that_takes_the_alert(store, log):
    for number in range(3):
        store.logs.labels.add([label(number)])
        store.logs.alerts.open("caps", str(number), "trouble")
    os.truncate(path := file_of(store, 1, log=log), 100)
    with Store(store.root) as fresh:
        assert len(getattr(fresh.logs, log).read(line="caps")) == 2
    assert sum(str(path) in message for message in alerts(store)) == 1


@pytest.mark.parametrize("fault", ["error", "garbage"])
def test_a_read_that_fails_for_a_while_is_not_taken_for_damage(store, monkeypatch, fault):
    commit_each(store, range(3))
    path, real_open, failures = file_of(store, 1), Path.open, iter(range(20 if fault == "error" else 2))

    class Failing(io.BytesIO):
        def read(self, *_):
            raise OSError(errno.EIO, "Input/output error")

    def flaky(self, *arguments, **options):
        if self == path and next(failures, None) is not None:
            return (Failing if fault == "error" else io.BytesIO)(bytes(100))
        return real_open(self, *arguments, **options)

    monkeypatch.setattr(Path, "open", flaky)
    writer = Store(store.root)
    for _ in range(20 if fault == "error" else 0):
        with pytest.raises(StoreError, match=f"Input/output error.*{re.escape(path.name)}"):
            writer.inspections.append([decision(3)])
    assert writer.inspections.append([decision(1)]) == [replayed(decision(1))]
    assert not (store.root / "damaged").exists()


def test_damage_on_a_disk_that_takes_no_writes_changes_nothing_until_it_does(store, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    commit_each(store, range(3))
    os.truncate(path := file_of(store, 1), 100)
    writer = Store(store.root)
    with monkeypatch.context() as patch:
        patch.setattr(os, "link", refuse)
        with pytest.raises(StoreError, match="Read-only"):
            writer.inspections.append([decision(3)])
    assert path.stat().st_size == 100
    commit_each(writer, [3])
    assert (stored_numbers(store), len(alerts(store))) == ([0, 2, 3], 1)


@pytest.mark.parametrize("merged", [False, True])
def test_a_wrong_bit_anywhere_is_found_or_changes_no_row(store, tmp_path, merged):
    commit_each(store, range(16))
    compact(store.root, grace_seconds=600)
    path = Path(shutil.copy(file_of(store, 0, 15 * merged), tmp_path))
    data, expected, chance, found = path.read_bytes(), list(parquet.row_groups(path)), random.Random(1), 0
    for _ in range(500):
        spoiled = bytearray(data)
        spoiled[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        path.write_bytes(spoiled)
        try:
            assert list(parquet.row_groups(path)) == expected
        except DamageError:
            found += 1
    assert found > 250


def test_a_key_of_another_form_is_refused_before_it_can_spoil_a_journal(store):
    with pytest.raises(StoreError, match="not a key"):
        store.logs.labels.add([label(1).model_copy(update={"key": "short"})])
    assert store.logs.labels.read() == []
