"""Builders for the store's tests, and the writer that they run as a process."""

import os
import random
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from normalworld import messages
from normalworld.errors import QueryError
from normalworld.messages import Decision, Region, content_hash
from normalworld.records import Label
from normalworld.store.compaction import Compactor
from normalworld.store.disk import Disk
from normalworld.store.samples import Sample
from normalworld.store.store import Store

START = datetime(2026, 3, 1, 8, tzinfo=UTC)
MODEL = {
    "model.json": b'{"preset": "fast", "threshold": 2.5, "false_reject_rate": 0.01, "pictures": 40}',
    "weights.safetensors": b"weights",
}


def decision(number, **changes):
    fields = {
        "image_id": str(number),
        "line": "caps",
        "content_hash": content_hash(str(number).encode()),
        "verdict": "accept",
        "score": number / 7,
        "threshold": 0.1 + 0.2,
        "model_version": 1,
        "energies": {name: number / 3 + place for place, name in enumerate(messages.ENERGIES)},
        "regions": (Region(name="centre", box=(0.25, 1 / 3, 0.75, 2 / 3), share=0.1),),
        "tags": {"lot": "7"},
        "received_at": START,
        "decided_at": START + timedelta(microseconds=number),
    }
    return Decision(**fields | changes)


def replayed(original):
    return original.model_copy(update={"replayed": True})


def sample(number, **changes):
    fields = {
        "key": f"{number:032x}",
        "line": "caps",
        "image_id": str(number),
        "model_version": 1,
        "verdict": "accept",
        "decided_at": START,
        "kind": "sample",
        "rows": 2,
        "columns": 3,
        "dim": 4,
        "tokens": bytes(range(48)),
        "picture": b"picture",
    }
    return Sample(**fields | changes)


def label(number, mark="good"):
    words = {"image_key": "", "image_id": str(number), "recorded_by": "", "reason": ""}
    return Label(key=f"{number:032x}", line="caps", label=mark, kept=False, **words)


def rows(store, sql):
    while True:
        try:
            return [tuple(row.values()) for row in store.query(sql).to_pylist()]
        except QueryError as error:
            # Writers that grant no grace can outrun a query for as long as they run.
            if "under the query" not in str(error):
                raise


@pytest.fixture
def no_background_compaction(monkeypatch):
    monkeypatch.setattr(Compactor, "wake", lambda _: None)


def alerts(store):
    """The messages of the open alerts, as a new reader finds them."""
    with Store(store.root) as fresh:
        return [alert.opened.message for alert in fresh.logs.alerts.current().values()]


def set_aside(root):
    return [path.read_bytes() for path in (root / "damaged").rglob("*") if path.is_file()]


def stored_numbers(store):
    return [number for (number,) in rows(store, "SELECT image_id::INT FROM inspections ORDER BY 1")]


def commit_each(store, numbers):
    for number in numbers:
        store.inspections.append([decision(number)])
    store.close()


def compact(root, grace_seconds=0):
    """Merge what is due; then, in a second round, delete what that superseded."""
    compactor = Compactor(Disk(root, grace_seconds), root / "inspections")
    return compactor.compact() or compactor.compact()


def log_files(root):
    """The first and last commit of each file."""
    return sorted(tuple(map(int, path.stem.split("-"))) for path in (root / "inspections").glob("*.parquet"))


def spawn(task, *arguments):
    command = [sys.executable, __file__, task.__name__, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def write_overlapping(root, seed):
    """Send the same 150 images as every other seed, with its own score, and print what the store holds."""
    chance = random.Random(seed)
    numbers = sorted(range(150), key=lambda number: number + chance.uniform(0, 40))
    with Store(Path(root), grace_seconds=0) as store:
        while numbers:
            size = chance.randint(1, 3)
            batch, numbers = numbers[:size], numbers[size:]
            for held in store.inspections.append([decision(number, score=int(seed)) for number in batch]):
                print(held.image_id, held.score, held.replayed)
        for number in range(5):
            version = store.models.add("caps", MODEL)
            store.models.activate("caps", version, by=seed, reason="race")
            store.samples.add([sample(number), sample(100 * int(seed) + number)], keep=8)


def kill_at(events, count):
    """Die at the `count`th audit event with one of these names, just before the operation."""
    remaining = int(count)

    def watch(name, _):
        nonlocal remaining
        remaining -= name in events
        if not remaining:
            remaining = -1
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def compact_until_killed(root, event, count):
    kill_at([event], count)
    compact(Path(root))


def churn_until_killed(root, count):
    """Add, merge and expire, and print each number once its row, label and sample are stored."""
    Compactor.wake = lambda _: None  # Merges come in their turn below, so each count is one fixed step.
    kill_at(["os.link", "os.remove", "os.rename", "os.utime"], count)
    with Store(Path(root), grace_seconds=0) as store:
        for number in range(len(store.logs.labels.read()), 10**4):
            store.inspections.append([decision(number)])
            store.samples.add([sample(number)], keep=4)
            store.logs.labels.add([label(number)])
            print(number, flush=True)
            for log in store.logs.all() if number % 8 == 0 else ():
                log.compactor.compact()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
