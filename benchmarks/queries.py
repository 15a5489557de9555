"""Times the drift queries over a large store while a writer adds to it.

    python benchmarks/queries.py [--rows 50000000] [--store FOLDER]

The store has four lines and a million rows a day, and the files are those that compaction leaves.
With --store it is kept, and built only if the folder does not exist. 50 million rows need 9 GB.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from multiprocessing.synchronize import Event
from pathlib import Path

import duckdb
import pyarrow as pa
from reporting import Targets, table

from normalworld import messages
from normalworld.messages import Decision, content_hash
from normalworld.store import columns, parquet
from normalworld.store.disk import Disk
from normalworld.store.parquet import GROUP_ROWS
from normalworld.store.spans import WIDTHS, Span
from normalworld.store.store import Store

ROWS_A_DAY = 1_000_000
LINES = 4
ROWS_A_COMMIT = 2
# One picture in 10 s of each line is measured.
MEASURED_A_DAY = LINES * 8640
MODEL_LINES, VERSIONS = 20, 1000
CELLS = [f"row {row}, column {column}" for row in range(1, 5) for column in range(1, 5)]
MEASURES = ["score", *messages.ENERGIES, "brightness", "sharpness", *CELLS]
REPEATS = 5

# Each takes the bucket and the bound on time.
QUERIES = {
    "yield": "FROM yields({})",
    "yield by lot": "FROM yields({}, tag := 'lot')",
    "score quantiles": "FROM quantiles('score', {})",
    "energy quantiles": "FROM quantiles('patch', {})",
    "brightness and sharpness": "FROM lighting({})",
    "another threshold": "FROM at_threshold(2.5, {})",
    "PSI and Wasserstein": "FROM drift({})",
    "which region moved": "FROM region_drift({}) WHERE place = 1",
}
_NORMAL = "(sqrt(-2 * ln(1 - random())) * cos(2 * pi() * random()))"


def files_of(commits: int) -> Iterator[Span]:
    first = 0
    for width in reversed(WIDTHS):
        while first + width <= commits:
            yield Span(first, first + width - 1)
            first += width


def write_log(folder: Path, rows: int, per_commit: int, per_day: int, select: str) -> None:
    """`select` makes row number `i`, whose time is `t`. The last row is from this moment."""
    step = 86_400e6 / per_day
    start = time.time() * 1e6 - rows * step
    with duckdb.connect() as connection:
        connection.execute("SET TimeZone = 'UTC'")
        for span in files_of(rows // per_commit):
            batches = connection.sql(
                f"SELECT {select} FROM (SELECT i, make_timestamptz(({start} + i * {step})::BIGINT) AS t, "
                f"'line-' || hash(i) % {LINES} AS line, {_NORMAL} AS z, md5(i::VARCHAR) AS key "
                f"FROM range({span.first * per_commit}, {(span.last + 1) * per_commit}) AS numbers(i))"
            ).to_arrow_reader(GROUP_ROWS)
            with parquet.writer(folder / span.name, batches.schema, compression="zstd") as file:
                for batch in batches:
                    file.write_table(pa.Table.from_batches([batch]))


def build(root: Path, rows: int) -> None:
    Disk(root, 0).prepare()
    shared = "key, line, 'part-' || i AS image_id, t AS decided_at, "
    shared += "MAP {'lot': 'L' || i // 100000, 'shift': (i // 333333 % 3)::VARCHAR} AS tags"
    energies = ", ".join(f"exp({_NORMAL} / 5)::FLOAT::DOUBLE AS {name}" for name in messages.ENERGIES)
    region = (
        "{'name': 'row ' || i % 4, 'box': [0, 0.25, 0.5, 0.75]::DOUBLE[], 'share': random()::FLOAT::DOUBLE}"
    )
    write_log(
        root / "inspections",
        rows,
        ROWS_A_COMMIT,
        ROWS_A_DAY,
        f"""{shared}, sha256(key) AS content_hash, z::FLOAT::DOUBLE AS score, 2.33::DOUBLE AS threshold,
        CASE WHEN z > 2.33 THEN 'reject' WHEN z < -3 THEN 'error' ELSE 'accept' END AS verdict,
        i // 40000 + 1 AS model_version, 'memory' AS branch, [{region}] AS regions, {energies},
        (0.5 + random() / 50)::FLOAT::DOUBLE AS brightness, (random() / 9)::FLOAT::DOUBLE AS sharpness,
        t AS sent_at, t AS received_at, false AS late""",
    )
    measures = ", ".join(f"'{name}': {_NORMAL}::FLOAT::DOUBLE" for name in MEASURES)
    write_log(
        root / "measurements",
        rows * MEASURED_A_DAY // ROWS_A_DAY,
        30,
        MEASURED_A_DAY,
        f"{shared}, key AS image_key, t AS recorded_at, 1::BIGINT AS baseline_version, "
        f"MAP {{{measures}}} AS measures",
    )
    for number in range(MODEL_LINES):
        write_versions(root, f"line-{number}")


def write_versions(root: Path, line: str) -> None:
    """The first through the store, and the others without the syncs that would take minutes."""
    usual = [round(statistics.NormalDist().inv_cdf((rank + 0.5) / 20), 5) for rank in range(20)]
    card = dict.fromkeys(columns.MODEL) | {"threshold": 2.33, "false_reject_rate": 0.01}
    data = json.dumps(card | {"usual": dict.fromkeys(MEASURES, usual)}, indent=2).encode()
    with Store(root) as store:
        store.models.add(line, {"model.json": data})
        first = store.models.activate(line, 1, by="benchmark", reason="fit", kind="fit")
        folder = root / "models" / f"line-{line}"
        for version in range(2, VERSIONS + 1):
            (folder / f"versions/{version:06}").mkdir()
            for source in (folder / "versions/000001").iterdir():
                (folder / f"versions/{version:06}" / source.name).hardlink_to(source)
            moment = first.activated_at - timedelta(hours=VERSIONS - version)
            change = {"number": version, "version": version, "kind": "promotion", "activated_at": moment}
            text = first.model_copy(update=change).model_dump_json()
            (folder / f"activations/{version:06}.json").write_text(text)
            # The compact job last ran a few versions ago.
            if version == VERSIONS - 3:
                store.model_rows.digest(line)


def write_until(root: Path, writing: Event, stop: Event) -> None:
    """Commit as a worker does at this store's rate."""
    with Store(root) as store:
        while not stop.wait(86_400 * ROWS_A_COMMIT / ROWS_A_DAY):
            now = datetime.now(UTC)
            store.inspections.append(
                [
                    Decision(
                        image_id=f"{now}/{number}",
                        line="line-0",
                        content_hash=content_hash(b""),
                        verdict="accept",
                        score=0.0,
                        received_at=now,
                        decided_at=now,
                    )
                    for number in range(ROWS_A_COMMIT)
                ]
            )
            writing.set()


def seconds(work: Callable[[], object]) -> tuple[float, float]:
    """The median time on the clock, and on this process's CPUs."""
    times = []
    for _ in range(REPEATS):
        wall, cpu = time.perf_counter(), time.process_time()
        work()
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    return statistics.median(wall for wall, _ in times), statistics.median(cpu for _, cpu in times)


def measure(root: Path, targets: Targets) -> None:
    store, rows = Store(root), []
    # The store may have been built days ago.
    (latest,) = store.query("SELECT max(decided_at)::VARCHAR FROM measurements").column(0).to_pylist()
    spans = {
        "one day": (f"'1 hour', since := TIMESTAMPTZ '{latest}' - INTERVAL 1 DAY", 0.2),
        "all": ("'1 day'", 3.0),
    }
    for name, sql in QUERIES.items():
        cells = [name]
        for span, (arguments, target) in spans.items():
            wall, cpu = seconds(partial(store.query, sql.format(arguments)))
            cells += [f"{wall:.2f}", f"{cpu:.2f}"]
            targets.at_most(f"{name}, {span}, s", wall, target)
        rows.append(cells)
    print(f"{store.query('SELECT count(*) FROM inspections')[0][0].as_py():,} rows\n")
    table(["query", "one day, s", "CPU s", "all, s", "CPU s"], rows)
    for view in ("model_history", "events"):
        wall, _ = seconds(partial(store.query, f"FROM {view}"))
        targets.at_most(f"{view} of {MODEL_LINES} lines with {VERSIONS:,} versions each, s", wall, 3)
    command = [sys.executable, "-m", "normalworld.cli", "sql", "FROM inspections LIMIT 1", "--store", root]
    wall, _ = seconds(partial(subprocess.check_output, command))
    targets.at_most("`sql`, from start to end, s", wall, 0.7)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--store", type=Path)
    arguments, targets = parser.parse_args(), Targets()
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.store or Path(scratch, "store")
        if not root.exists():
            build(root, arguments.rows)
        context = multiprocessing.get_context("spawn")
        writing, stop = context.Event(), context.Event()
        writer = context.Process(target=write_until, args=(root, writing, stop))
        writer.start()
        try:
            if not writing.wait(120):
                sys.exit("the writer did not start")
            measure(root, targets)
        finally:
            stop.set()
            writer.join()
    targets.conclude()


if __name__ == "__main__":
    main()
