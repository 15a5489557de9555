"""A real Kafka broker for the tests: the one in NORMALWORLD_TEST_BROKER, or one started for the session."""

import os
import shutil
import subprocess
import uuid
from contextlib import ExitStack, contextmanager

import pytest

from normalworld.settings import KafkaSettings, Settings
from normalworld.transport.local_broker import HOST, free_port, local_broker


class OwnBroker:
    """A broker that tests may stop. It also listens on `secure_address`, with a login over TLS."""

    username = "camera"
    password = "correct-horse-battery"

    def __init__(self, folder):
        self.folder = folder
        self.certificate = folder / "broker.pem"
        self.port, self._secure_port = free_port(), free_port()
        self.address = f"{HOST}:{self.port}"
        self.secure_address = f"{HOST}:{self._secure_port}"
        self._running = ExitStack()
        self._keytool("-genkeypair", "-keyalg", "EC", "-dname", "CN=broker", "-ext", f"SAN=ip:{HOST}")
        self._keytool("-exportcert", "-rfc", "-file", self.certificate.name)

    def _keytool(self, *arguments):
        store = ["-alias", "broker", "-keystore", "broker.p12", "-storepass", "keystore"]
        subprocess.run(["keytool", *arguments, *store], cwd=self.folder, check=True, capture_output=True)

    def start(self):
        login = "org.apache.kafka.common.security.plain.PlainLoginModule required"
        account = f'user_{self.username}="{self.password}"'
        properties = {
            "ssl.keystore.type": "PKCS12",
            "ssl.keystore.location": "broker.p12",
            "ssl.keystore.password": "keystore",
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": f"{login} {account};",
        }
        self._running.enter_context(
            local_broker(
                self.folder, self.port, listeners={"SASL_SSL": self._secure_port}, properties=properties
            )
        )

    def stop(self):
        self._running.close()

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()


@pytest.fixture(scope="session")
def own_broker(tmp_path_factory):
    if missing := [tool for tool in ("java", "keytool", "mvn") if not shutil.which(tool)]:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"starting a Kafka broker needs Java 17 and Maven; not found: {', '.join(missing)}")
    folder = tmp_path_factory.mktemp("broker")
    started = OwnBroker(folder)
    started.start()
    yield started
    started.stop()
    shutil.rmtree(folder / "data")


@pytest.fixture(scope="session")
def broker(request):
    """The `host:port` of a broker."""
    return os.environ.get("NORMALWORLD_TEST_BROKER") or request.getfixturevalue("own_broker").address


@pytest.fixture
def kafka_settings(broker, tmp_path):
    """Settings with topics, a group and a store that no other test uses."""
    name = f"test-{uuid.uuid4().hex[:12]}"
    topics = {f"{each}_topic": f"{name}.{each}" for each in ("images", "decisions", "events", "feedback")}
    kafka = KafkaSettings(**topics, group=name, partitions=4)
    return Settings(broker=broker, kafka=kafka, store=tmp_path / "store")
