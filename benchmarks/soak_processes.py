"""The soak's workers and jobs: the product's own code, wrapped so that the harness can arm a fault in it."""

import errno
import logging
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta, tzinfo
from pathlib import Path
from typing import Any, Self

import tiny
import torch

from normalworld.cli.main import main as run_command
from normalworld.jobs.runs import Jobs
from normalworld.messages import Decision
from normalworld.model.scorer import Scorer
from normalworld.settings import Settings
from normalworld.store.inspections import Inspections
from normalworld.store.store import Store
from normalworld.transport import kafka, kafka_member, ledger
from normalworld.transport.base import Delivery
from normalworld.workers import intake, worker
from normalworld.workers.committer import Committer

SESSION_SECONDS = 2
# In the order that a batch passes them.
STEPS = (
    "while scoring",
    "before storing",
    "before linking rows",
    "before syncing the folder",
    "before publishing",
    "while publishing",
    "before committing",
    "after committing",
)
UPKEEP_STEPS = ("while merging files", "while deleting files", "while activating a version")
# A picture that ends so aborts any process that opens it.
DEADLY = b"deadly"
SITE_CUSTOMISATION = f"""
import os, resource
import PIL.Image

def open(file, *rest, _open=PIL.Image.open, **options):
    if hasattr(file, "getvalue") and file.getvalue().endswith({DEADLY!r}):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    return _open(file, *rest, **options)

PIL.Image.open = open
"""


class Trap:
    """A fault that the harness arms and a process springs, by way of a file that one of them removes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def arm(self, step: str, action: str) -> Path:
        """The file is there until a process has sprung the trap."""
        (path := self._folder / step).with_suffix(".new").write_text(action)
        return path.with_suffix(".new").rename(path)

    def reach(self, step: str, before: Callable[[], None] = lambda: None) -> None:
        try:
            action = (self._folder / step).read_text()
            before()
            (self._folder / step).unlink()
        except FileNotFoundError:
            return
        if action in ("kill", "pause"):
            signal.raise_signal(signal.SIGKILL if action == "kill" else signal.SIGSTOP)
        elif action == "clock jump":
            _JumpingClock.error = timedelta(days=-1 if _JumpingClock.error >= timedelta() else 1)
        elif action == "out of memory":
            raise torch.OutOfMemoryError("the soak has filled the device")
        else:
            code = errno.ENOSPC if action == "full disk" else errno.EROFS
            raise OSError(code, os.strerror(code))


class _JumpingClock(datetime):
    error = timedelta()

    @classmethod
    def now(cls, tz: tzinfo | None = None) -> Self:
        return super().now(tz) + cls.error


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    sound = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: around(sound, *arguments, **options))


def _enter(variables: dict[str, str], log: Path, trap: Trap) -> None:
    def link(sound: Callable[..., None], draft: Path, target: Path, **options: Any) -> None:
        committing, folders = threading.current_thread().name == "committer", Path(target).parts
        if committing or "activations" in folders:
            trap.reach("before linking rows" if committing else "while activating a version")
        sound(draft, target, **options)
        if "inspections" in folders:
            trap.reach("before syncing the folder" if committing else "while merging files")

    def unlink(sound: Callable[..., None], path: Path, **options: Any) -> None:
        sound(path, **options)
        if Path(path).suffix == ".parquet":
            trap.reach("while deleting files")

    _wrap(os, "link", link)
    _wrap(os, "unlink", unlink)
    os.environ.clear()
    os.environ.update(variables)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 2)
    torch.set_num_threads(1)
    parent = os.getppid()

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def work(variables: dict[str, str], log: Path, trap: Trap, broken: str | None) -> None:
    _enter(variables, log, trap)
    exec(SITE_CUSTOMISATION, {})  # A forked process has missed the one on its path.
    # Shorter than the product's, so that a fault costs seconds, and a small backlog is left in the topic.
    vars(kafka_member).update(SESSION_SECONDS=SESSION_SECONDS, HANDOVER_SECONDS=1.0)
    vars(ledger).update(_AHEAD_BYTES=2 * 2**20, _SLOW_SECONDS=0.1)
    for module in (intake, worker):
        vars(module)["datetime"] = _JumpingClock

    def score(sound: Callable[..., Any], *arguments: Any) -> Any:
        trap.reach("while scoring")
        return sound(*arguments)

    def append(sound: Callable[..., Any], inspections: Inspections, decisions: Sequence[Decision]) -> Any:
        if not all(decision.replayed for decision in decisions):
            # With offsets committed first, the harm is done once the broker has them.
            trap.reach("before storing", lambda: time.sleep(2 * (broken == "commit-first")))
        return sound(inspections, decisions)

    def publish(sound: Callable[..., None], channel: Any, decisions: Sequence[Decision]) -> None:
        trap.reach("before publishing")
        trap.reach("while publishing", lambda: sound(channel, decisions[: len(decisions) // 2]))
        sound(channel, decisions)

    def commit(sound: Callable[..., None], *arguments: Any) -> None:
        trap.reach("before committing")
        sound(*arguments)
        trap.reach("after committing")

    def out_of_order(self: Committer, deliveries: Sequence[Delivery], decisions: Sequence[Decision]) -> None:
        if broken == "commit-first":
            self._channel.commit(deliveries)
            self._channel.publish(self._record(decisions))
        else:
            self._channel.publish(decisions)
            self._record(decisions)
            self._channel.commit(deliveries)

    _wrap(Scorer, "__call__", score)
    _wrap(Inspections, "append", append)
    _wrap(kafka._Channel, "publish", publish)
    _wrap(kafka._Channel, "commit", commit)
    if broken:
        _wrap(Committer, "_commit", lambda sound, *arguments: out_of_order(*arguments))
    sys.argv[1:] = ["worker"]
    run_command()


def run_jobs(variables: dict[str, str], log: Path, trap: Trap, settings: Settings, lines: list[str]) -> None:
    """Compact, expire, recalibrate and promote without end."""
    _enter(variables, log, trap)
    logging.basicConfig(level=logging.INFO)
    rng = random.Random(log.name)

    with Store(settings.store, grace_seconds=5) as store:
        jobs = Jobs(settings.model_copy(update={"token_sample": 50}), store)
        while True:
            for line in rng.choices(lines, k=5):
                jobs.run("compact")
                tiny.change_threshold(store, line, rng.uniform(-0.5, 0.5), "promotion")
                jobs.run("expire")
                time.sleep(1.5)
            jobs.run("recalibrate", rng.choice(lines))
