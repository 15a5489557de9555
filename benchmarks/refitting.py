"""The command `refit` over 2,000 stored pictures with loose parts: its time and its memory."""

import json
import subprocess
import sys
import time
from dataclasses import replace
from itertools import cycle

from bench import Bench
from reporting import Targets, megabytes
from scenarios import Conditions, Line, Trays

from normalworld.jobs.feedback import give
from normalworld.messages import key_of
from normalworld.recipe import Recipe
from normalworld.records import Feedback

STORED, _OLDER, _NEWER = 2000, 80, 220


def refitting(bench: Bench, targets: Targets) -> None:
    trays = Trays(0)
    line = Line(bench.folder / "refit", trays, STORED // 2)
    (bench.folder / "refit").mkdir()
    pictures = [trays.streamed(number, False, Conditions(light=0.7)) for number in range(_OLDER + _NEWER)]
    with line.inspector as inspector:
        line.commission(Recipe())
        samples = inspector.store.samples
        line.decide(line.name, pictures[:_OLDER], first=0)
        # Copies stand in for most of the older pictures, of which a refit reads only a few.
        older = cycle(samples.read(line.name, "sample", samples.keys(line.name, "sample")))
        copies = [replace(next(older), key=key_of(number)) for number in range(STORED - len(pictures))]
        samples.add(copies, keep=STORED)
        accepted = next(d for d in line.decide(line.name, pictures[_OLDER:], _OLDER) if d.verdict == "accept")
        give(
            inspector.store,
            Feedback(line=line.name, image_id=accepted.image_id, label="defective", by="benchmark"),
        )
    command = [
        sys.executable,
        "-m",
        "normalworld.cli",
        "refit",
        line.name,
        "--json",
        "--store",
        str(inspector.store.root),
    ]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        run = json.loads(process.stdout.readline())
        # Read while it still runs: a child's own count of its peak starts from its parent's memory.
        peak = megabytes(process.pid, "VmHWM")
    if not run["reason"].startswith("refitted"):
        raise SystemExit(f"there was no refit: {run['reason']}")
    targets.at_most(f"`refit` from {STORED:,} stored pictures, s", time.perf_counter() - start, 20)
    targets.at_most("its peak memory, MB", peak, 2000)
