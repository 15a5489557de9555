"""A worker with decoding and scoring left out: its rate, its latency, and its memory over a long run.

    python benchmarks/plumbing.py [--pictures 100000]

It needs Linux, Java and about 4 GB of disk.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import tiny
from prometheus_client.parser import text_string_to_metric_families
from reporting import Targets, megabytes, table

from normalworld.cli.main import main as run_command
from normalworld.images import Framing, Pixels, decode
from normalworld.messages import Image
from normalworld.model.lanes import GPU_BATCH
from normalworld.model.scorer import Scored, Scorer
from normalworld.settings import KafkaSettings, Settings
from normalworld.store.store import Store
from normalworld.transport.kafka import KafkaTransport
from normalworld.transport.local_broker import HOST, free_port, local_broker
from normalworld.workers import decoders

LINE = "plumbing"
PICTURE_BYTES = 100_000
_BACKLOG = 10_000
_STEP = 2000
_PATIENCE_SECONDS = 300
_PROMPT_DELETION = {"log.retention.check.interval.ms": 1000, "log.segment.delete.delay.ms": 0}


def work_without_model() -> None:
    """The `worker` command, which decodes and scores its first picture and gives all others the same."""
    pixels: list[Pixels] = []
    scored: list[Scored] = []
    score = Scorer.__call__

    def decode_once(data: bytes, framing: Framing) -> Pixels:
        if not pixels:
            pixels.append(decode(data, framing))
        return pixels[0]

    def score_once(scorer: Scorer, pictures: Sequence[Pixels]) -> Scored:
        if not scored:
            scored.append(score(scorer, pictures[:1]))
        return replace(scored[0], findings=scored[0].findings * len(pictures))

    vars(decoders)["decode"] = decode_once
    for name, method in {"__call__": score_once, "pieces": lambda scorer, items: [items]}.items():
        setattr(Scorer, name, method)
    sys.argv[1:] = ["worker"]
    run_command()


class Watched:
    """A worker process, seen through its metrics and /proc."""

    def __init__(self, process: subprocess.Popen[bytes], port: int) -> None:
        self._process = process
        self._address = f"http://{HOST}:{port}/metrics"

    def verdicts(self) -> int:
        try:
            with build_opener(ProxyHandler({})).open(self._address) as page:
                families = list(text_string_to_metric_families(page.read().decode()))
        except OSError:
            return 0
        samples = [
            each for family in families if family.name == "normalworld_verdicts" for each in family.samples
        ]
        if any(sample.labels["verdict"] == "error" for sample in samples):
            raise SystemExit("some pictures got an error")
        return int(sum(sample.value for sample in samples))

    def wait_for(self, count: int) -> int:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (done := self.verdicts()) < count:
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"only {done} of {count} pictures got a verdict")
            time.sleep(0.25)
        return done

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def megabytes(self) -> float:
        return megabytes(self._process.pid)


@contextmanager
def _worker(settings: Settings) -> Iterator[Watched]:
    with subprocess.Popen([sys.executable, __file__, "--work"], env=tiny.variables(settings)) as process:
        try:
            yield Watched(process, settings.metrics_port or 0)
        finally:
            process.terminate()


def measure(settings: Settings, pictures: int, targets: Targets) -> None:
    transport, data = KafkaTransport(settings), tiny.picture(0).ljust(PICTURE_BYTES, b"\0")
    backlog = min(_BACKLOG, pictures)

    def send(numbers: range) -> None:
        for number in numbers:
            sender.send(Image(LINE, f"part-{number}", data))
        sender.flush()

    with transport.sender() as sender:
        send(range(backlog))
        with _worker(settings) as worker:
            first, cpu = worker.wait_for(1), worker.cpu_seconds()
            worker.wait_for(backlog)
            cpu = (worker.cpu_seconds() - cpu) / max(backlog - first, 1)
            span = "SELECT epoch(max(decided_at) - min(received_at)) AS seconds FROM inspections"
            rate = backlog / Store(settings.store).query(span)["seconds"][0].as_py()
            memory = [worker.megabytes()]
            for start in range(backlog, pictures, _STEP):
                send(range(start, min(start + _STEP, pictures)))
                worker.wait_for(start)
                memory.append(worker.megabytes())
            worker.wait_for(pictures)
            latencies = []
            with transport.reader(from_start=False) as reader:
                for number, pause in enumerate(np.random.default_rng(0).uniform(0.01, 0.07, 500)):
                    reader.poll(pause)
                    sent = time.perf_counter()
                    sender.send(Image(LINE, f"alone-{number}", data))
                    if not reader.poll(_PATIENCE_SECONDS):
                        raise SystemExit("a decision did not come")
                    latencies.append(1000 * (time.perf_counter() - sent))
    quarter = max(len(memory) // 4, 1)
    early, late = max(memory[:quarter]), max(memory[-quarter:])
    median, worst = np.percentile(latencies, [50, 99])
    rows = {
        f"pictures a second, through a backlog of {backlog:,}": rate,
        "the worker's CPU time for each, microseconds": 1e6 * cpu,
        "send to decision received, median, ms": median,
        "the same, 99th percentile": worst,
        "most memory in the first quarter of the run, MB": early,
        f"in the last quarter of {pictures:,} pictures": late,
    }
    table(
        ["100 KB pictures, no decoding or scoring", ""],
        ([name, f"{value:,.1f}"] for name, value in rows.items()),
    )
    targets.at_least("pictures a second", rate, 1500)
    targets.at_most("99th percentile of latency, ms", worst, 25)
    targets.at_most("growth of memory, %", 100 * (late / early - 1), 10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pictures", type=int, default=100_000)
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    arguments, targets = parser.parse_args(), Targets()
    if arguments.work:
        return work_without_model()
    with (
        tempfile.TemporaryDirectory() as folder,
        local_broker(Path(folder, "broker"), properties=_PROMPT_DELETION) as broker,
    ):
        changes = {
            "broker": broker,
            "kafka": KafkaSettings(images_retention_bytes=2 * 2**30),
            "batch_size": GPU_BATCH,
            "token_sample": 0,
            "metrics_port": free_port(),
        }
        settings = tiny.commission_lines(Path(folder), [LINE]).model_copy(update=changes)
        measure(settings, arguments.pictures, targets)
    return targets.conclude()


if __name__ == "__main__":
    main()
