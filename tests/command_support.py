"""Running the `normalworld` command, in this process or in its own."""

import json
import logging
import os
import subprocess
import sys
import time
from typing import NamedTuple

import pytest

from normalworld.cli.main import main

_PATIENCE_SECONDS = 120


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def rows(self):
        """The output of a command that succeeded and printed only JSON."""
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def refusal(self):
        """The message of a command that failed and printed no result."""
        assert (self.code, self.out) == (1, ""), self.err
        return self.err.partition("Error: ")[2]


@pytest.fixture
def normalworld(workplace, monkeypatch, capfd):
    """Runs a command in this process, which spares it the import of torch."""
    log = logging.getLogger("normalworld")

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["normalworld", *map(str, arguments)])
        monkeypatch.setattr(log, "handlers", [])
        with pytest.raises(SystemExit) as ended:
            main()
        log.setLevel(logging.NOTSET)
        return Result(ended.value.code, *capfd.readouterr())

    return run


class Process:
    def __init__(self, arguments, variables, logs):
        self._out, self._err = logs.with_suffix(".out"), logs.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.child = subprocess.Popen(
                [sys.executable, "-m", "normalworld.cli", *map(str, arguments)],
                # Several processes share the cores.
                env={**os.environ, "OMP_NUM_THREADS": "1", **variables},
                stdout=out,
                stderr=err,
            )

    @property
    def out(self):
        return self._out.read_text()

    @property
    def log(self):
        return self._err.read_text()

    def finish(self):
        return Result(self.child.wait(_PATIENCE_SECONDS), self.out, self.log)


@pytest.fixture
def start(workplace):
    """Starts a command in a process that does not outlive the test."""
    started = []

    def begin(*arguments, **variables):
        started.append(Process(arguments, variables, workplace / f"process-{len(started)}"))
        return started[-1]

    yield begin
    for process in started:
        process.child.kill()
        process.child.wait()


def wait_until(condition, *processes):
    """The processes must keep running meanwhile."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        for process in processes:
            assert process.child.poll() is None, process.log
        assert time.monotonic() < deadline, [process.log for process in processes]
        time.sleep(0.05)
