"""kafka-python's clients, with our settings and our errors."""

import re
import ssl
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.errors import KafkaError
from kafka.net.compat import KafkaNetClient
from pydantic import SecretStr

from normalworld.errors import SettingsError, TransportError
from normalworld.settings import KafkaSettings, Settings
from normalworld.transport.kafka_log import relay

CONNECT_SECONDS = 10.0


def max_message_bytes(settings: Settings) -> int:
    """The largest picture, with room for its key and headers."""
    return settings.max_image_bytes + 2**20


def admin(settings: Settings) -> KafkaAdminClient:
    return _connect(KafkaAdminClient, settings)


def producer(settings: Settings, *, linger_ms: int) -> KafkaProducer:
    return _connect(
        KafkaProducer,
        settings,
        acks="all",
        enable_idempotence=True,
        linger_ms=linger_ms,
        # Each partition has one batch on its way at a time, so a batch must hold several pictures.
        batch_size=2**19,
        max_request_size=max_message_bytes(settings),
        allow_auto_create_topics=False,
        metrics_enabled=False,
    )


def consumer(settings: Settings, **group: Any) -> KafkaConsumer:
    return _connect(
        KafkaConsumer,
        settings,
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        # A fetch that leaves out a partition holds up that partition's messages for this long.
        fetch_max_wait_ms=50,
        # The broker passes these limits to send one larger message, which the topic's own limit bounds.
        fetch_max_bytes=8 * 2**20,
        max_partition_fetch_bytes=2 * 2**20,
        receive_message_max_bytes=2**31 - 1,
        max_poll_records=100_000,
        allow_auto_create_topics=False,
        metrics_enabled=False,
        **group,
    )


def wait_for_partitions(client: KafkaConsumer, topic: str) -> list[TopicPartition]:
    """Asks until it is told: a consumer drops a request for metadata made while another is on its way."""
    deadline = time.monotonic() + CONNECT_SECONDS
    with failing_as(f"find the topic {topic}"):
        while not (numbers := client.partitions_for_topic(topic)):
            if time.monotonic() > deadline:
                raise TransportError(f"the broker does not list the topic {topic}: check that it exists")
    return [TopicPartition(topic, number) for number in numbers]


@contextmanager
def failing_as(action: str) -> Iterator[None]:
    """Turn kafka-python's errors into ours."""
    try:
        yield
    except KafkaError as error:
        raise TransportError(f"cannot {action}: {error}") from error


def _connect(kind: Any, settings: Settings, **config: Any) -> Any:
    security = _security(settings.kafka)
    relay.connection_failure = None
    with ExitStack() as on_failure:

        def network(**network_config: Any) -> KafkaNetClient:
            # A client that fails to start leaves its thread and sockets open.
            client = KafkaNetClient(**network_config)
            on_failure.callback(client.close)
            return client

        try:
            client = kind(
                bootstrap_servers=_addresses(settings.broker or ""),
                bootstrap_timeout_ms=CONNECT_SECONDS * 1000,
                reconnect_backoff_max_ms=1000,
                client_id="normalworld",
                kafka_client=network,
                **security,
                **config,
            )
        except KafkaError as error:
            raise _cannot_connect(settings, relay.connection_failure or error) from None
        on_failure.pop_all()
        return client


def _cannot_connect(settings: Settings, cause: KafkaError) -> TransportError:
    if relay.login_refused:
        return TransportError(
            f"the Kafka broker at {settings.broker} refused the login ({type(cause).__name__}): "
            "check kafka.sasl_plain_username, kafka.sasl_plain_password and kafka.sasl_mechanism"
        )
    return TransportError(
        f"cannot connect to a Kafka broker at {settings.broker} over {settings.kafka.security_protocol} "
        f"({cause}): check the address, the security settings and any login, "
        "or start a local broker with `normalworld broker`"
    )


def _addresses(broker: str) -> list[str]:
    addresses = [address.strip() for address in broker.split(",")]
    for address in addresses:
        match = re.fullmatch(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?", address)
        if not match or int(match[1] or 0) >= 2**16:
            raise SettingsError("broker: give host:port, or several with commas between, and no scheme")
    return addresses


def _security(kafka: KafkaSettings) -> dict[str, Any]:
    if kafka.security_protocol.startswith("SASL") and not kafka.sasl_mechanism:
        raise SettingsError(
            f"{kafka.security_protocol} needs kafka.sasl_mechanism: PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512"
        )
    return {
        "security_protocol": kafka.security_protocol,
        "sasl_mechanism": kafka.sasl_mechanism,
        "sasl_plain_username": kafka.sasl_plain_username or "",
        "sasl_plain_password": _reveal(kafka.sasl_plain_password),
        "ssl_context": _tls(kafka) if kafka.security_protocol.endswith("SSL") else None,
    }


def _tls(kafka: KafkaSettings) -> ssl.SSLContext:
    """Built here so that a bad file is refused at once, and not retried as a failed connection."""
    try:
        context = ssl.create_default_context(cafile=kafka.ssl_cafile)
        if kafka.ssl_certfile:
            context.load_cert_chain(kafka.ssl_certfile, kafka.ssl_keyfile, _reveal(kafka.ssl_password))
    except OSError as error:
        raise SettingsError(
            f"the TLS files cannot be loaded ({error}): "
            "check kafka.ssl_cafile, kafka.ssl_certfile, kafka.ssl_keyfile and kafka.ssl_password"
        ) from None
    context.check_hostname = kafka.ssl_check_hostname
    return context


def _reveal(secret: SecretStr | None) -> str:
    return secret.get_secret_value() if secret else ""
