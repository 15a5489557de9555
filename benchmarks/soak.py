"""Three workers and a real broker under seeded faults, and an audit of the result.

    python benchmarks/soak.py [--pictures 100000] [--faults 210] [--seed 0]

It needs Linux and Java. The seed fixes the pictures and the faults; their timing is the machine's.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

import tiny
from reporting import table
from soak_audit import Witness
from soak_processes import DEADLY, SITE_CUSTOMISATION, STEPS, UPKEEP_STEPS, Trap, run_jobs, work

from normalworld.errors import ConflictError, TransportError
from normalworld.messages import Image
from normalworld.settings import KafkaSettings, LineSettings
from normalworld.store.store import Store
from normalworld.transport import kafka_clients
from normalworld.transport.kafka import KafkaTransport
from normalworld.transport.local_broker import free_port, local_broker
from normalworld.workers import routes

LINES, CAMERA, WORKERS = ["busy", "steady", "quiet"], "camera 4", 3
_MOST_BEHIND = 2000
_PATIENCE_SECONDS = 300
# A worker gives up if it starts in an outage, or is told to stop while it waits out a fault.
_EXCUSE = re.compile(r"Error: (cannot (connect|set up|find)|.*(No space|Read-only|filled the device))")
_PROCESSES = multiprocessing.get_context("forkserver")
# Imported once, so that a worker starts in a fraction of a second.
_PRELOADED = (
    "api.inspector",
    "cli.main",
    "console.monitor",
    "jobs.runs",
    "jobs.watch",
    "store.logs",
    "transport.kafka",
)
_PROCESSES.set_forkserver_preload([f"normalworld.{name}" for name in _PRELOADED])


class Plant:
    """The broker, the workers, the jobs and the cameras, and all that can happen to them."""

    def __init__(self, folder: Path, seed: int, broken: str | None) -> None:
        self.sent: dict[str, str | None] = {}
        self._folder, self._broken, self._rng = folder, broken, random.Random(seed)
        self._images: list[Image] = []
        self._scenes = [tiny.picture(1000 + number) for number in range(200)]
        self._trap, self._port = Trap(folder / "traps"), free_port()
        self._workers: list[BaseProcess] = []
        self._jobs: BaseProcess | None = None
        self._broker, self._closing = ExitStack(), ExitStack()
        self._numbers = itertools.count()

    def open(self) -> None:
        self._closing.enter_context(self._broker)
        changes = {
            "broker": self._start_broker(),
            "kafka": KafkaSettings(partitions=6),
            "lines": {line: LineSettings(deadline_ms=1000) for line in LINES},
            "routes": {CAMERA: LINES[1]},
            "batch_size": 16,
            "token_sample": 100,
        }
        settings = self.settings = tiny.commission_lines(self._folder, LINES).model_copy(update=changes)
        (self._folder / "sitecustomize.py").write_text(SITE_CUSTOMISATION)
        path = os.pathsep.join(filter(None, [str(self._folder), os.environ.get("PYTHONPATH")]))
        self._variables = tiny.variables(settings) | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
        enter, transport = self._closing.enter_context, KafkaTransport(settings)
        self.store = enter(Store(settings.store))
        self._sender = enter(transport.sender())
        self._offsets = enter(kafka_clients.consumer(settings, group_id=settings.kafka.group))
        self.witness = Witness(self.store, enter(transport.reader(from_start=True)))
        self._closing.callback(self.witness.stop)
        self._closing.callback(self._kill_all)
        self._tend()

    def close(self) -> None:
        self._closing.close()

    def faults(self) -> dict[str, Callable[[], object]]:
        """Each returns once it has struck."""
        spring = self._spring
        return {
            **{f"SIGKILL {step}": partial(spring, step, "kill") for step in (*STEPS, *UPKEEP_STEPS)},
            "SIGSTOP past the session, across a model change": self._pause,
            "full disk": partial(spring, "before linking rows", "full disk"),
            "read-only disk": partial(spring, "before syncing the folder", "read-only disk"),
            "out of device memory": partial(spring, "while scoring", "out of memory"),
            "clock jump": partial(spring, "while scoring", "clock jump"),
            "worker leaves on SIGTERM": self._leave,
            "worker joins": self._join,
            "pictures sent twice": self._send_again,
            "changeover": self._change_over,
            "rollback": self._roll_back,
            "deadly picture": self._send_deadly,
            "broker restart": self._restart_broker,
        }

    def send(self, count: int) -> None:
        """Mostly of one line. Some name only their camera, some are spoilt, and all have a wrong clock."""
        rng = self._rng
        for _ in range(count):
            line = rng.choices([*LINES, None], [70, 15, 5, 10])[0]
            data, cause = rng.choices([(rng.choice(self._scenes), None), (b"", "empty")], [99, 1])[0]
            clock = datetime.now(UTC) + timedelta(days=rng.uniform(-9999, 9999))
            self._send(Image(line, f"part-{len(self.sent)}", data, clock, tags={"camera": CAMERA}), cause)
        self._sender.flush()

    def catch_up(self, behind: int = _MOST_BEHIND) -> None:
        self._wait("the workers to catch up", lambda: self._uncommitted() <= behind)

    def finish(self) -> Counter[str]:
        self.catch_up(0)
        while self._workers:
            self._leave()
        self._kill_all()
        topic = kafka_clients.wait_for_partitions(self._offsets, self.settings.kafka.decisions_topic)
        return self.witness.audit(self.sent, sum(self._offsets.end_offsets(topic).values()))

    def _send(self, image: Image, cause: str | None) -> None:
        self._sender.send(image)
        self._images.append(image)
        self.sent[image.image_id] = cause

    def _spring(self, step: str, action: str) -> None:
        armed = self._trap.arm(step, action)

        def sprung() -> bool:
            # A trap needs traffic.
            if armed.exists() and self._uncommitted() < 50:
                self.send(20)
            return not armed.exists()

        self._wait(f"a process to be {step}", sprung)

    def _pause(self) -> None:
        """A worker sleeps on verdicts of the old versions, until the others have judged the same pictures."""
        self._spring(self._rng.choice(STEPS[:5]), "pause")
        for line in LINES:
            tiny.change_threshold(self.store, line, self._rng.uniform(-0.5, 0.5), "approval")
        self.catch_up(0)
        for process in self._workers:
            with suppress(ProcessLookupError):
                os.kill(process.pid or 0, signal.SIGCONT)

    def _join(self) -> None:
        if len(self._workers) > WORKERS:
            self._leave()
        self._start_worker()

    def _leave(self) -> None:
        process = self._workers.pop(0)
        process.terminate()
        process.join(_PATIENCE_SECONDS)
        # One that is only starting does not yet handle the signal.
        self._check_end(process, 0, -signal.SIGTERM)

    def _send_again(self) -> None:
        for image in [*self._images[-40:], *self._rng.choices(self._images, k=40)]:
            # A routed picture is known again across one changeover, not across any number of them.
            if image.line:
                self._sender.send(image)

    def _change_over(self) -> None:
        routes.change_over(self.store, CAMERA, self._rng.choice(LINES), by="soak")

    def _roll_back(self) -> None:
        line = self._rng.choice(LINES)
        tiny.change_threshold(self.store, line, 0.0, "approval")
        while True:
            with suppress(ConflictError):
                self.store.models.rollback(line, by="soak", reason="a fault")
                return

    def _send_deadly(self) -> None:
        data = tiny.picture(0, "PNG") + DEADLY
        self._send(Image(LINES[2], f"part-{len(self.sent)}", data), "crashes the decoder")

    def _restart_broker(self) -> None:
        """The cameras go on meanwhile."""
        self._broker.close()
        for image in self._images[-20:]:
            if image.line:
                self._sender.send(image)
        self._start_broker()
        self._sender.flush()

    def _start_broker(self) -> str:
        properties = {"group.min.session.timeout.ms": 1000}
        return self._broker.enter_context(
            local_broker(self._folder / "broker", self._port, properties=properties)
        )

    def _start_worker(self) -> None:
        self._workers.append(self._start(work, self._broken))

    def _start(self, target: Callable[..., None], *arguments: object) -> BaseProcess:
        name = f"{target.__name__}-{next(self._numbers)}"
        log = self._folder / f"{name}.log"
        log.touch()
        process = _PROCESSES.Process(
            target=target, args=(self._variables, log, self._trap, *arguments), name=name
        )
        process.start()
        return process

    def _tend(self) -> None:
        """Start again what has died, as a supervisor would."""
        for process in [each for each in self._workers if not each.is_alive()]:
            self._workers.remove(process)
            self._check_end(process)
        while len(self._workers) < WORKERS:
            self._start_worker()
        if self._jobs and not self._jobs.is_alive():
            self._check_end(self._jobs)
        if not (self._jobs and self._jobs.is_alive()):
            self._jobs = self._start(run_jobs, self.settings, LINES)

    def _check_end(self, process: BaseProcess, *expected: int) -> None:
        log = (self._folder / f"{process.name}.log").read_text() if process.exitcode in (1, None) else ""
        if process.exitcode not in (*expected, -signal.SIGKILL, -signal.SIGABRT) and not _EXCUSE.search(log):
            raise SystemExit(f"{process.name} ended with {process.exitcode}:\n{log[-3000:]}")

    def _kill_all(self) -> None:
        for process in filter(None, [*self._workers, self._jobs]):
            process.kill()
            process.join()

    def _uncommitted(self) -> int:
        try:
            with kafka_clients.failing_as("read the offsets"):
                partitions = kafka_clients.wait_for_partitions(
                    self._offsets, self.settings.kafka.images_topic
                )
                ends = self._offsets.end_offsets(partitions).items()
                return sum(end - (self._offsets.committed(partition) or 0) for partition, end in ends)
        except TransportError:
            return sys.maxsize

    def _wait(self, what: str, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        self._tend()
        while not condition():
            if time.monotonic() > deadline:
                raise SystemExit(f"waited {_PATIENCE_SECONDS} s for {what}")
            time.sleep(0.2)
            self._tend()


def plan(kinds: list[str], count: int, seed: int) -> list[str]:
    """Every kind in each round, but for the two slow ones, which come in every third."""
    rng, planned = random.Random(seed), list[str]()
    for number in range(count):
        chosen = [
            kind for kind in kinds if number % 3 == 0 or kind not in ("deadly picture", "broker restart")
        ]
        planned += rng.sample(chosen, len(chosen))
    return planned[:count]


def soak(folder: Path, arguments: argparse.Namespace) -> bool:
    started, struck = time.monotonic(), Counter[str]()
    with closing(Plant(folder, arguments.seed, arguments.broken)) as plant:
        plant.open()
        faults = plant.faults()
        planned = plan([kind for kind in faults if arguments.only in kind], arguments.faults, arguments.seed)
        for number, kind in enumerate(planned, 1):
            plant.send(max(arguments.pictures * number // len(planned) - len(plant.sent), 1))
            print(
                f"{time.monotonic() - started:4.0f} s, {len(plant.sent):,} pictures: {kind}", file=sys.stderr
            )
            faults[kind]()
            struck[kind] += 1
            plant.catch_up()
        broken = plant.finish()
        rows = plant.store.query("SELECT count(DISTINCT (line, model_version)) AS versions FROM inspections")
        figures = {
            "pictures": len(plant.sent),
            "faults": struck.total(),
            "decisions": plant.witness.decisions,
            "queries meanwhile": plant.witness.queries,
            "model versions in the rows": rows["versions"][0].as_py(),
            "seconds": round(time.monotonic() - started),
            "broken promises": broken.total(),
        }
    for header, counts in {"fault": struck, "the run": figures, "broken promise": broken}.items():
        if counts:
            table([header, "count"], ([name, f"{count:,}"] for name, count in counts.items()))
    return not broken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pictures", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=210)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="only the faults whose names hold this text")
    parser.add_argument(
        "--broken", choices=["publish-first", "commit-first"], help="break the order, to see the audit fail"
    )
    parser.add_argument("--folder", type=Path, help="a new folder to work in; by default a temporary one")
    arguments = parser.parse_args()
    folder = arguments.folder or Path(tempfile.mkdtemp(prefix="soak-"), "run")
    folder.mkdir()
    print(f"Logs are in {folder}, which is removed if the audit is clean.", file=sys.stderr)
    if not soak(folder.absolute(), arguments):
        sys.exit(1)
    shutil.rmtree(arguments.folder or folder.parent)


if __name__ == "__main__":
    main()
