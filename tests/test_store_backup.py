import json
import os
import shutil

import pytest
from test_store_support import (
    MODEL,
    alerts,
    commit_each,
    compact,
    decision,
    label,
    log_files,
    replayed,
    rows,
    sample,
    spawn,
    stored_numbers,
    write_overlapping,
)

from normalworld.errors import StoreError
from normalworld.store.backup import back_up
from normalworld.store.store import Store
from normalworld.store.verify import verify


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "store", grace_seconds=0) as opened:
        opened.models.activate("caps", opened.models.add("caps", MODEL), by="me", reason="fit")
        opened.models.add("caps", {"model.json": b"{}"}, parent=1)
        opened.samples.add([sample(number) for number in range(3)], keep=3)
        opened.logs.labels.add([label(1)])
        commit_each(opened, range(3))
        yield opened


def content(store):
    views = "inspections", "labels", "tokens", "models", "activations"
    return [sorted(map(str, rows(store, f"FROM {view}"))) for view in views]


def states(root, **options):
    return sorted(finding.state for finding in verify(root, **options) if finding.state != "sound")


def test_a_backup_takes_only_what_is_new_and_a_store_restored_from_it_goes_on(store, tmp_path):
    backup = tmp_path / "backup"
    back_up(store.root, backup)
    assert back_up(store.root, backup) == 0
    commit_each(store, range(3, 17))
    compact(store.root)
    store.samples.add([sample(3)], keep=3)
    assert back_up(store.root, backup) == 3
    assert log_files(backup) == [(0, 15), (16, 16)]
    assert len(list((backup / "samples").rglob("*.parquet"))) == 3
    expected = content(store)
    shutil.rmtree(store.root)

    back_up(backup, store.root)
    with Store(store.root) as restored:
        assert (content(restored), states(restored.root)) == (expected, [])
        assert restored.inspections.append([decision(5), decision(17)]) == [
            replayed(decision(5)),
            decision(17),
        ]


def test_each_backup_made_while_writers_race_is_a_sound_store_with_all_that_came_before(tmp_path):
    root, backup = tmp_path / "store", tmp_path / "backup"
    with Store(root) as store:
        commit_each(store, [0])
        writers = [spawn(write_overlapping, root, seed) for seed in (1, 2)]
        running = True
        while running:
            running = any(writer.poll() is None for writer in writers)
            before = stored_numbers(store)
            back_up(root, backup)
            copied = stored_numbers(Store(backup))
            assert len(copied) == len(set(copied))
            assert set(before) <= set(copied)
            assert states(backup) == []
        assert [(writer.communicate(), writer.returncode)[1] for writer in writers] == [0, 0]
        assert content(Store(backup)) == content(store)


def test_a_backup_is_never_spoiled_by_another_store_an_older_state_or_damage(store, tmp_path):
    backup = tmp_path / "backup"
    older = shutil.copytree(store.root, tmp_path / "older")
    commit_each(store, [3])
    back_up(store.root, backup)
    expected = content(store)
    with Store(tmp_path / "other") as other:
        other.models.add("caps", MODEL)
    commit_each(store, [4])
    os.truncate(max((store.root / "inspections").iterdir()), 10)
    for source, cause in (other.root, "not that store's"), (older, "1 rows that"), (store.root, "is damaged"):
        with pytest.raises(StoreError, match=cause):
            back_up(source, backup)
    with pytest.raises(StoreError, match="one lies in the other"):
        back_up(store.root, store.root / "backup")
    assert content(Store(backup)) == expected


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 3)], ids=["missing", "damaged"])
def test_models_and_samples_are_checked_and_come_back_from_a_backup(store, tmp_path, harm):
    back_up(store.root, backup := tmp_path / "backup")
    expected = content(store)
    harm(weights := next(store.root.rglob("weights.safetensors")))
    harm(store.samples.files()[1])
    assert (states(store.root), alerts(store)) == (["damaged"] * 3, [])
    assert states(store.root, repair=True) == ["damaged", "damaged", "mended"]
    assert sum(str(weights) in message for message in alerts(store)) == 1
    with pytest.raises(StoreError, match=weights.name):
        store.models.read("caps", 2, [weights.name])
    assert states(store.root, repair=True, backup=backup) == ["mended"] * 2
    assert (content(store), states(store.root), alerts(store)) == (expected, [], [])


def test_a_lost_version_comes_back_and_an_expired_candidate_leaves_the_backup(store, tmp_path):
    store.models.add("caps", MODEL)
    back_up(store.root, backup := tmp_path / "backup")
    store.models.discard("caps", 2)
    back_up(store.root, backup)
    assert Store(backup).models.versions("caps") == [1, 3]
    shutil.rmtree(next(store.root.rglob("000001")))
    assert states(store.root) == ["damaged"]
    with pytest.raises(StoreError, match="it was live"):
        back_up(store.root, backup)
    assert states(store.root, repair=True, backup=backup) == ["mended"]
    assert store.models.read("caps", 1, MODEL) == MODEL


def test_the_commands_back_up_report_and_repair(store, tmp_path, normalworld):
    where = "--store", store.root
    assert "up to date" in normalworld("backup", tmp_path / "backup", *where).out
    os.truncate(path := min((store.root / "inspections").iterdir()), 10)
    code, out, _ = normalworld("verify", "--json", *where)
    assert (code, json.loads(out)["path"], json.loads(out)["state"]) == (1, str(path), "damaged")
    code, out, _ = normalworld("verify", "--repair", "--from", tmp_path / "backup", *where)
    assert (code, "1 mended" in out, stored_numbers(store)) == (0, True, [0, 1, 2])
