"""The short form of benchmarks/soak.py, with each kind of fault once."""

import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[1] / "benchmarks" / "soak.py"


@pytest.fixture
def soak(own_broker, workplace):
    """`own_broker` is here to say whether a broker can be started."""

    def run(*arguments):
        command = [sys.executable, SOAK, "--folder", workplace / "soak", *map(str, arguments)]
        ended = subprocess.run(command, capture_output=True, text=True)
        rows = (line.strip("| ").split(" | ") for line in ended.stdout.splitlines() if line)
        return ended, dict(rows)

    return run


def test_the_guarantee_holds_under_every_kind_of_fault(soak):
    ended, figures = soak("--pictures", 2000, "--faults", 23)
    assert (ended.returncode, figures.get("broken promises")) == (0, "0"), ended.stdout + ended.stderr
    assert figures["broker restart"] == figures["deadly picture"] == figures["SIGKILL before storing"] == "1"
    assert int(figures["queries meanwhile"]) > 0


def test_the_audit_fails_if_decisions_are_published_before_they_are_stored(soak):
    ended, figures = soak(
        "--pictures", 50, "--faults", 1, "--only", "before storing", "--broken", "publish-first"
    )
    assert (ended.returncode, "decisions that disagree" in figures) == (1, True), ended.stdout + ended.stderr
