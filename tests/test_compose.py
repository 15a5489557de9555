"""The services of docker-compose.yml, run without containers. Only addresses, paths and sizes are changed."""

import re
import tomllib
from pathlib import Path

import pytest
import yaml
from command_support import wait_until
from transport_support import send

from normalworld.messages import Image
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
        if value.startswith("/"):
            return str(tmp_path / Path(value).name)
        return re.sub(r"[\w.]*:(\d+)", lambda address: f"{HOST}:{ports[address[1]]}", value)

    # The image turns its variables into properties in this way.
    properties = {
        name.removeprefix("KAFKA_").lower().replace("_", "."): move(value) for name, value in KAFKA.items()
    }
    with own_broker.stopped(), local_broker(tmp_path, ports["9092"], properties=properties):
        yield move


def test_the_producers_trays_get_verdicts_that_the_host_can_read(relocated, start, normalworld):
    def service(name, *sizes):
        variables = {name: relocated(value) for name, value in SERVICES[name]["environment"].items()}
        return start(*SERVICES[name]["command"], *sizes, **variables)

    worker, producer = service("worker"), service("producer", "--good", 4, "--count", 3)
    wait_until(lambda: producer.child.poll() is not None, worker)
    assert producer.finish().code == 0, producer.log

    host = Settings(broker=relocated("localhost:9092"))
    send(KafkaTransport(host), [Image("demo", "largest", bytes(host.max_image_bytes))])
    reader = start("decisions", "--from-start", "--count", 4, "--json", "--broker", host.broker)
    decisions = {decision["image_id"]: decision for decision in reader.finish().rows}
    assert "not a JPEG" in decisions.pop("largest")["reason"]
    assert [each["verdict"] in ("accept", "reject") for each in decisions.values()] == [True] * 3

    worker.child.terminate()
    assert worker.finish().code == 0
    store = relocated(SERVICES["worker"]["environment"]["NORMALWORLD_STORE"])
    assert (
        len(normalworld("sql", "FROM inspections WHERE line = 'demo'", "--store", store, "--json").rows) == 4
    )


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
