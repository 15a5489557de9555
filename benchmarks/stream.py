"""A worker process behind a local Kafka broker: throughput, latency and memory."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from bench import Bench
from reporting import Targets, megabytes, table

from normalworld.images import decode
from normalworld.messages import Decision, Image
from normalworld.model.model import MODEL_FILES
from normalworld.settings import Settings
from normalworld.store.store import Store
from normalworld.transport.base import Reader, Sender

LINES = 20
_PATIENCE_SECONDS = 120


@contextmanager
def _worker(settings: Settings) -> Iterator[int]:
    variables = {"NORMALWORLD_BROKER": str(settings.broker), "NORMALWORLD_STORE": str(settings.store)}
    with subprocess.Popen(
        [sys.executable, "-m", "normalworld.cli", "worker"], env=os.environ | variables
    ) as worker:
        try:
            yield worker.pid
        finally:
            worker.terminate()


def _round_trip(sender: Sender, reader: Reader, images: list[Image]) -> float:
    start = time.perf_counter()
    decisions: list[Decision] = []
    for image in images:
        sender.send(image)
    while len(decisions) < len(images):
        decisions += reader.poll(1)
        if time.perf_counter() - start > _PATIENCE_SECONDS:
            raise SystemExit(f"only {len(decisions)} of {len(images)} decisions came")
    if any(decision.verdict == "error" for decision in decisions):
        raise SystemExit("some pictures got an error")
    return time.perf_counter() - start


def kafka(bench: Bench, targets: Targets) -> None:
    # Not at the top: the other timings also run where there is no Kafka client.
    from normalworld.transport.kafka import KafkaTransport
    from normalworld.transport.local_broker import local_broker

    line, count = bench.line("default"), 5000 if bench.on_gpu else 400
    scorer, data = bench.inspector.lines.live(line).scorer, bench.files(1)[0].read_bytes()
    models, copies = bench.inspector.store.models, [f"copy {number}" for number in range(LINES - 1)]
    with local_broker(bench.folder / "broker") as address:
        settings = bench.inspector.settings.model_copy(
            update={"broker": address, "store": bench.folder / "alone"}
        )
        own = Store(settings.store).models

        def copy(name: str) -> None:
            own.activate(
                name, own.add(name, models.read(line, 1, MODEL_FILES)), by="benchmark", reason="timing"
            )

        copy(line)
        transport = KafkaTransport(settings)
        with (
            _worker(settings) as pid,
            transport.sender() as sender,
            transport.reader(from_start=False) as reader,
        ):
            _round_trip(sender, reader, bench.images([line], 60))
            # In turns, since a shared machine's speed wanders.
            turns = [
                (
                    bench.inspect_rate(line, count),
                    count / _round_trip(sender, reader, bench.images([line], count)),
                )
                for _ in range(3)
            ]
            in_process, rate = np.median(turns, axis=0)
            latencies, alones = [], []
            for image in bench.images([line], 300):
                time.sleep(0.02)
                start = time.perf_counter()
                scorer.findings([decode(data, scorer.card.framing)])
                alones.append(1000 * (time.perf_counter() - start))
                time.sleep(0.02)
                latencies.append(1000 * _round_trip(sender, reader, [image]))
            one_line = megabytes(pid)
            for name in copies:
                copy(name)
            _round_trip(sender, reader, bench.images(copies, len(copies)))
            many_rate = count / _round_trip(sender, reader, bench.images([line, *copies], count))
            each_line = (megabytes(pid) - one_line) / len(copies)
    (alone, worst_alone), (median, worst) = (np.percentile(each, [50, 99]) for each in (alones, latencies))
    rows = {
        "`inspect`, pictures a second": in_process,
        "through Kafka, one line": rate,
        f"through Kafka, {LINES} lines": many_rate,
        "one picture's decode and inference, median, ms": alone,
        "their 99th percentile": worst_alone,
        "send to decision received, median, ms": median,
        "the same, 99th percentile": worst,
    }
    table(["`default`, 1 Mpx JPEG", ""], ([name, f"{value:,.1f}"] for name, value in rows.items()))
    targets.at_least("Kafka against `inspect`, %", 100 * rate / in_process, 90)
    targets.at_most("99th percentile of latency over decode and inference, ms", worst - alone, 25)
    targets.at_most("worker memory with one line, MB", one_line, 1500)
    targets.at_most("memory for each further line, MB", each_line, 50)
