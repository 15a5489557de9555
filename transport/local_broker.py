"""A real Apache Kafka broker on loopback: one KRaft node, for trials and tests."""

import base64
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from normalworld.errors import TransportError
from normalworld.transport import tether
from normalworld.transport.broker_jars import broker_jars

HOST = "127.0.0.1"
_START_SECONDS = 120
_JVM_OPTIONS = (
    "-Xms128m",
    "-Xmx1g",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:+ExitOnOutOfMemoryError",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
)
_PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "log.dirs": "data",
    # A camera that starts first must not create the topic of images with Kafka's 1 MB limit.
    "auto.create.topics.enable": "false",
    "group.initial.rebalance.delay.ms": 0,
    "offsets.topic.num.partitions": 1,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "share.coordinator.state.topic.replication.factor": 1,
    "share.coordinator.state.topic.min.isr": 1,
    "num.network.threads": 2,
    "num.io.threads": 2,
    "socket.request.max.bytes": 256 * 2**20,
    "queued.max.request.bytes": 256 * 2**20,
    # -1 leaves the buffers to the operating system, which grows them to suit large pictures.
    "socket.send.buffer.bytes": -1,
    "socket.receive.buffer.bytes": -1,
    "log.cleaner.dedupe.buffer.size": 8 * 2**20,
    "log.retention.check.interval.ms": 10_000,
}


@contextmanager
def local_broker(
    folder: Path,
    port: int | None = None,
    *,
    listeners: Mapping[str, int] | None = None,
    properties: Mapping[str, object] | None = None,
) -> Iterator[str]:
    """Run a broker that keeps its data in `folder`, and yield its `host:port`.

    `listeners` gives ports to further security protocols, such as `SASL_SSL`; `properties` sets them up.
    """
    java = shutil.which("java")
    if not java:
        raise TransportError("the local broker needs Java 17 or later: install it (`java`)")
    port = free_port(port)
    jvm = [java, *_JVM_OPTIONS, "-cp", str(broker_jars() / "*")]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _write_properties(folder, {"PLAINTEXT": port, **(listeners or {})}, properties or {})
    except OSError as error:
        raise TransportError(f"the local broker cannot keep its data in {folder}: {error}") from None
    if not (folder / "data" / "meta.properties").exists():
        cluster_id = base64.urlsafe_b64encode(os.urandom(16)).decode().rstrip("=")
        format_storage = [
            "kafka.tools.StorageTool",
            "format",
            "-c",
            "server.properties",
            f"--cluster-id={cluster_id}",
        ]
        with _running([*jvm, *format_storage], folder) as process:
            if process.wait():
                raise _failure("could not format its folder", folder)
    with _running([*jvm, "kafka.Kafka", "server.properties"], folder) as process:
        _wait_until_listening(process, port, folder)
        yield f"{HOST}:{port}"


def free_port(wanted: int | None = None) -> int:
    """The port wanted, or any, once it is seen to be free."""
    try:
        with socket.create_server((HOST, wanted or 0)) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise TransportError(f"port {wanted} is taken or not allowed ({error}): choose another") from None


def _write_properties(folder: Path, ports: Mapping[str, int], extra: Mapping[str, object]) -> None:
    controller = f"{HOST}:{free_port()}"
    listeners = ",".join(f"{protocol}://{HOST}:{port}" for protocol, port in ports.items())
    protocols = ",".join(f"{protocol}:{protocol}" for protocol in ports)
    properties = {
        **_PROPERTIES,
        "controller.quorum.voters": f"1@{controller}",
        "listeners": f"{listeners},CONTROLLER://{controller}",
        "advertised.listeners": listeners,
        "listener.security.protocol.map": f"{protocols},CONTROLLER:PLAINTEXT",
        **extra,
    }
    text = "".join(f"{name}={value}\n" for name, value in properties.items())
    (folder / "server.properties").write_text(text, encoding="latin-1")


@contextmanager
def _running(command: list[str], folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Leaving the context closes the tether's input, and waits for the command to stop."""
    with (folder / "broker.log").open("ab") as log:
        log.truncate(0)
        process = subprocess.Popen(
            [sys.executable, "-I", tether.__file__, *command],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            # Ctrl-C reaches only the parent, whose clients then close before their broker does.
            start_new_session=True,
        )
    try:
        yield process
    finally:
        process.communicate()


def _wait_until_listening(process: subprocess.Popen[bytes], port: int, folder: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                return
        if time.monotonic() > deadline:
            raise _failure(f"did not start in {_START_SECONDS} s", folder)
        time.sleep(0.05)
    raise _failure("stopped while starting", folder)


def _failure(what: str, folder: Path) -> TransportError:
    log = folder / "broker.log"
    lines = [line for line in log.read_text(errors="replace").splitlines() if not line.startswith("\t")]
    return TransportError(
        f"the local broker {what}. It needs Java 17 or later, and a folder that no other broker is using. "
        f"{log} ends:\n" + "\n".join(lines[-5:])
    )
