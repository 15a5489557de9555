"""The services of docker-compose.yml, run without containers. Only addresses, paths and sizes are changed."""

import re
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest
import yaml
from command_support import wait_until
from console_support import TOKEN, address_of, client_of, inspect
from transport_support import send

from normalworld.messages import Image
from normalworld.producers.simulated import PackingLine
from normalworld.settings import Settings
from normalworld.transport.kafka import KafkaTransport
from normalworld.transport.kafka_clients import max_message_bytes
from normalworld.transport.local_broker import HOST, free_port, local_broker

ROOT = Path(__file__).parents[1]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
KAFKA = SERVICES["kafka"]["environment"]


@pytest.fixture
def relocated(own_broker, tmp_path):
    """Runs the service `kafka`. Yields a function that moves a variable's addresses and paths here."""
    ports = {port: free_port() for port in re.findall(r":(\d+)", KAFKA["KAFKA_LISTENERS"])}

    def move(value):
        if value == "0.0.0.0":
            return HOST
        if value.startswith("/"):
            return str(tmp_path / Path(value).name)
        return re.sub(r"[\w.]*:(\d+)", lambda address: f"{HOST}:{ports[address[1]]}", value)

    # The image turns its variables into properties in this way.
    properties = {
        name.removeprefix("KAFKA_").lower().replace("_", "."): move(value) for name, value in KAFKA.items()
    }
    with own_broker.stopped(), local_broker(tmp_path, ports["9092"], properties=properties):
        yield move


def test_the_services_judge_trays_from_the_producer_the_host_and_http(relocated, start, normalworld):
    metrics_ports = {}

    def service(name, *sizes):
        variables = {name: relocated(value) for name, value in SERVICES[name]["environment"].items()}
        variables["NORMALWORLD_METRICS_PORT"] = metrics_ports[name] = str(free_port())
        if name == "console":
            variables["NORMALWORLD_CONSOLE__TOKEN"] = TOKEN
        return start(*SERVICES[name]["command"], *sizes, **variables)

    def healthy(name):
        _, _, *arguments, address = SERVICES[name]["healthcheck"]["test"]
        address = address.replace(
            SERVICES[name]["environment"]["NORMALWORLD_METRICS_PORT"], metrics_ports[name]
        )
        return not subprocess.run([sys.executable, *arguments, address], capture_output=True).returncode

    lasting = {"worker": service("worker"), "scheduler": service("scheduler")}
    lasting["console"], producer = (
        service("console", "--port", 0),
        service("producer", "--good", 4, "--count", 3),
    )
    worker = lasting["worker"]
    wait_until(lambda: producer.child.poll() is not None, worker)
    assert producer.finish().code == 0, producer.log

    host = Settings(broker=relocated("localhost:9092"))
    send(KafkaTransport(host), [Image("demo", "largest", bytes(host.max_image_bytes))])
    reader = start("decisions", "--from-start", "--count", 4, "--json", "--broker", host.broker)
    decisions = {decision["image_id"]: decision for decision in reader.finish().rows}
    assert "not a JPEG" in decisions.pop("largest")["reason"]
    assert [each["verdict"] in ("accept", "reject") for each in decisions.values()] == [True] * 3

    with client_of(address_of(lasting["console"]), headers={"Authorization": f"Bearer {TOKEN}"}) as client:
        decision = inspect(client, PackingLine().picture(0), line="demo", tag="lot=7")
        assert (decision["score"] is None, decision["tags"]) == (False, {"lot": "7"})
        assert client.post("/api/inspect?line=demo&tag=source=a", content=b"").status_code == 400
    for name, process in lasting.items():
        wait_until(partial(healthy, name), process)
        process.child.terminate()
        assert process.finish().code == 0, process.log
        assert not healthy(name)
    store = relocated(SERVICES["worker"]["environment"]["NORMALWORLD_STORE"])
    assert (
        len(normalworld("sql", "FROM inspections WHERE line = 'demo'", "--store", store, "--json").rows) == 5
    )


def test_the_console_has_no_token_of_its_own_and_only_the_host_reaches_it():
    console = SERVICES["console"]
    assert console["environment"]["NORMALWORLD_CONSOLE__TOKEN"].startswith("${NORMALWORLD_CONSOLE__TOKEN:?")
    assert console["ports"] == [f"127.0.0.1:8080:{Settings().console.port}"]


def test_the_gpu_worker_is_the_worker_on_a_gpu():
    worker, gpu = SERVICES["worker"], SERVICES["gpu-worker"]
    assert {name for name in gpu if gpu[name] != worker.get(name)} == {"command", "deploy", "profiles"}
    assert gpu["command"] == [*worker["command"], "--device", "cuda"]


def test_services_use_the_address_that_kafka_advertises_and_keep_their_data_on_volumes():
    def mounts(name):
        return [volume.partition(":")[2] for volume in SERVICES[name]["volumes"]]

    advertised = re.findall(r"://([^,]+)", KAFKA["KAFKA_ADVERTISED_LISTENERS"])
    assert SERVICES["kafka"]["ports"] == ["127.0.0.1:9092:9092"]
    assert "127.0.0.1:9092" in advertised
    assert KAFKA["KAFKA_LOG_DIRS"] in mounts("kafka")
    for name in SERVICES.keys() - {"kafka"}:
        assert SERVICES[name]["environment"]["NORMALWORLD_BROKER"] in advertised
        assert SERVICES[name]["environment"]["NORMALWORLD_STORE"] in mounts(name)


def test_kafka_sets_what_the_local_broker_would_supply_unseen():
    assert KAFKA["KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR"] == "1"
    assert KAFKA["KAFKA_AUTO_CREATE_TOPICS_ENABLE"] == "false"
    largest = max_message_bytes(Settings())
    assert largest <= int(KAFKA["KAFKA_MESSAGE_MAX_BYTES"]) < int(KAFKA["KAFKA_SOCKET_REQUEST_MAX_BYTES"])
    version = SERVICES["kafka"]["image"].removeprefix("apache/kafka:")
    assert f"<version>{version}</version>" in (ROOT / "transport/broker_pom.xml").read_text()


def test_the_image_is_built_from_every_source_folder():
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    assert {f"!{folder}" for folder in folders.values()} <= set((ROOT / ".dockerignore").read_text().split())
