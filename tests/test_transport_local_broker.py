import socket
import subprocess
import sys
import time

import pytest

from normalworld.errors import TransportError
from normalworld.transport.broker_jars import broker_jars
from normalworld.transport.local_broker import HOST, local_broker

SERVE = """
import pathlib, sys, time
from normalworld.transport.local_broker import local_broker
with local_broker(pathlib.Path(sys.argv[1]), int(sys.argv[2])) as address:
    print(address, flush=True)
    time.sleep(120)
"""


def is_locked(folder):
    """Whether a broker holds its lock on the folder, which it does until it has stopped."""
    fcntl = pytest.importorskip("fcntl")
    with (folder / "data" / ".lock").open("a") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
    return False


def test_the_broker_stops_when_its_parent_is_terminated(own_broker):
    command = [sys.executable, "-c", SERVE, own_broker.folder, str(own_broker.port)]
    with own_broker.stopped():
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as parent:
            try:
                assert parent.stdout.readline().strip() == own_broker.address
                assert is_locked(own_broker.folder)
            finally:
                parent.terminate()
        deadline = time.monotonic() + 30
        while is_locked(own_broker.folder):
            assert time.monotonic() < deadline
            time.sleep(0.1)


@pytest.mark.usefixtures("own_broker")
def test_a_taken_port_is_refused(tmp_path):
    with (
        socket.create_server((HOST, 0)) as other,
        pytest.raises(TransportError, match="is taken"),
        local_broker(tmp_path, other.getsockname()[1]),
    ):
        pass


def test_missing_java_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(TransportError, match="needs Java 17"), local_broker(tmp_path):
        pass


@pytest.mark.usefixtures("own_broker")
def test_maven_is_needed_only_until_the_jars_are_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert list(broker_jars().glob("kafka_2.13-4.*.jar"))
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path)
    with pytest.raises(TransportError, match="needs Maven"):
        broker_jars()
