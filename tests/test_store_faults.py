import errno
import os
import random
import signal
import time

import pytest
from test_store_support import (
    alerts,
    churn_until_killed,
    commit_each,
    compact,
    decision,
    label,
    log_files,
    no_background_compaction,  # noqa: F401
    rows,
    sample,
    spawn,
    stored_numbers,
)

from normalworld.errors import StoreError
from normalworld.store.store import Store
from normalworld.store.verify import verify


def test_a_writer_killed_as_it_merges_and_expires_never_shows_a_query_a_row_twice_or_not_at_all(tmp_path):
    chance, store, acknowledged, seen = random.Random(6), Store(tmp_path), -1, []
    for _ in range(4):
        with spawn(churn_until_killed, tmp_path, chance.randint(80, 160)) as writer:
            running = True
            while running:
                running = writer.poll() is None
                before, seen = seen, stored_numbers(store)
                assert seen == list(range(max(len(seen), len(before))))
                kept = [number for (number,) in rows(store, "SELECT image_id::INT FROM tokens ORDER BY 1")]
                assert len(kept) == len(set(kept))
            acknowledged = max(acknowledged, *map(int, writer.stdout), -1)
        assert writer.returncode == -signal.SIGKILL
        assert len(seen) > acknowledged
        assert kept == list(range(kept[0], kept[-1] + 1))
        assert kept[-1] >= acknowledged
        assert 4 <= len(kept) <= 5
        labels = [int(each.image_id) for each in store.logs.labels.read()]
        assert labels == list(range(max(len(labels), acknowledged + 1)))
    assert (0, 15) in log_files(tmp_path)
    assert {finding.state for finding in verify(tmp_path)} == {"sound"}


@pytest.mark.usefixtures("no_background_compaction")
@pytest.mark.parametrize("seed", range(6))
def test_journals_and_samples_hold_under_random_failures_replays_and_restarts(tmp_path, monkeypatch, seed):
    chance, failing = random.Random(seed), True

    def unreliable(operation):
        def attempt(*arguments, **options):
            fate = chance.random() if failing else 1
            if fate < 0.02:
                raise OSError(chance.choice([errno.ENOSPC, errno.EROFS, errno.EIO]), "refused")
            operation(*arguments, **options)
            if fate < 0.04:
                raise OSError(errno.EIO, "done, but not confirmed")

        return attempt

    def until_done(action):
        while True:
            who = chance.randrange(2)
            try:
                return action(writers[who])
            except StoreError:
                writers[who] = chance.choice([writers[who], Store(tmp_path, grace_seconds=0)])

    monkeypatch.setattr(os, "fsync", unreliable(lambda _: None))
    for name in "link", "unlink":
        monkeypatch.setattr(os, name, unreliable(getattr(os, name)))
    writers, marks = [Store(tmp_path, grace_seconds=0) for _ in range(2)], {}
    for step in range(80):
        batch = [label(chance.randrange(120), chance.choice(["good", "defective"])) for _ in range(2)]
        until_done(lambda store, batch=batch: store.logs.labels.add(batch))
        for each in batch:
            marks.setdefault(each.image_id, each.label)
        until_done(lambda store, step=step: store.samples.add([sample(step)], keep=5))
        if chance.random() < 0.2:
            until_done(lambda store: store.logs.labels.log.compactor.compact())
            until_done(lambda store: store.samples.expire("caps", "sample", 5))
        assert writers[0].samples.keys("caps", "sample") == [sample(n).key for n in range(step + 1)][-5:]
    failing = False
    assert [(each.image_id, each.label) for each in writers[1].logs.labels.read()] == list(marks.items())
    assert sorted(rows(writers[0], "SELECT image_id, label FROM labels")) == sorted(marks.items())
    assert alerts(writers[0]) == []


@pytest.mark.usefixtures("no_background_compaction")
@pytest.mark.parametrize("days", [-400, 400])
def test_a_clock_that_jumps_neither_loses_a_row_nor_keeps_a_merged_file_for_good(tmp_path, days):
    store = Store(tmp_path)
    commit_each(store, range(17))
    compact(tmp_path, grace_seconds=600)
    for path in tmp_path.rglob("*"):
        os.utime(path, (time.time() + days * 86_400,) * 2)
    compact(tmp_path, grace_seconds=600)
    store.inspections.append([decision(3), decision(17)])
    assert (log_files(tmp_path), stored_numbers(store)) == ([(0, 15), (16, 16), (17, 17)], list(range(18)))
