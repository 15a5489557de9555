"""The topics of images and decisions. One that exists is used as it is."""

from typing import Any

from kafka.admin import ConfigResource
from kafka.errors import NoError, TopicAlreadyExistsError, UnknownTopicOrPartitionError, for_code

from normalworld.errors import TransportError
from normalworld.settings import Settings
from normalworld.transport import kafka_clients, wire

_MAX_MESSAGE = "max.message.bytes"
_RETENTION_MS = 7 * 24 * 3600 * 1000
_DECISIONS_RETENTION_BYTES = 2 * 2**30


def topics_read(settings: Settings) -> list[str]:
    """The topics of images that workers read."""
    return list(dict.fromkeys([settings.kafka.images_topic, *settings.kafka.more_images_topics]))


def images_topic(settings: Settings, name: str | None = None) -> dict[str, Any]:
    kafka = settings.kafka
    limit = kafka_clients.max_message_bytes(settings)
    return {name or kafka.images_topic: _layout(settings, limit, kafka.images_retention_bytes)}


def largest_picture(settings: Settings) -> int:
    """The bytes of the largest picture that fits the topic, which others may have made with Kafka's 1 MB."""
    topic = settings.kafka.images_topic
    with kafka_clients.admin(settings) as admin, kafka_clients.failing_as(f"describe the topic {topic}"):
        found = admin.describe_configs([ConfigResource("topic", topic, [_MAX_MESSAGE])], config_filter="all")
    # An account that may not read the topic's configuration is given none.
    if config := found["topic"][topic].get(_MAX_MESSAGE):
        return min(int(config["value"]) - 2 * wire.MAX_ALL_HEADERS_BYTES, settings.max_image_bytes)
    return settings.max_image_bytes


def decisions_topic(settings: Settings) -> dict[str, Any]:
    return {settings.kafka.decisions_topic: _layout(settings, 2**20, _DECISIONS_RETENTION_BYTES)}


def create_missing(settings: Settings, topics: dict[str, Any]) -> None:
    """Return once the topics are ready, whichever process created them."""
    with kafka_clients.admin(settings) as admin, kafka_clients.failing_as("set up the topics"):
        # Looking first spares an account that may use topics but not create them.
        missing = {}
        for topic in admin.describe_topics(list(topics)):
            if _outcome(topic, UnknownTopicOrPartitionError) is not NoError:
                missing[topic["name"]] = topics[topic["name"]]
        if missing:
            for topic in admin.create_topics(missing, raise_errors=False)["topics"]:
                _outcome(topic, TopicAlreadyExistsError)
            admin.wait_for_topics(list(missing))


def _outcome(topic: dict[str, Any], harmless: Any) -> Any:
    outcome = for_code(topic["error_code"])
    if outcome not in (NoError, harmless):
        cause = topic.get("error_message") or outcome.__name__
        raise TransportError(
            f"the broker refused the topic {topic['name']} ({cause}): "
            "check the kafka settings and this account's rights, or have the topic created"
        )
    return outcome


def _layout(settings: Settings, message_bytes: int, retention_bytes: int) -> dict[str, Any]:
    partition_bytes = max(retention_bytes // settings.kafka.partitions, message_bytes)
    configs = {
        _MAX_MESSAGE: message_bytes,
        "message.timestamp.type": "LogAppendTime",
        # The broker unpacks what a producer compressed, so that consumers need no codec.
        "compression.type": "uncompressed",
        "cleanup.policy": "delete",
        "retention.ms": _RETENTION_MS,
        "retention.bytes": partition_bytes,
        # Retention deletes whole segments, and a segment must hold the largest message.
        "segment.bytes": max(min(partition_bytes // 8, 2**30), message_bytes),
    }
    return {
        "num_partitions": settings.kafka.partitions,
        "replication_factor": settings.kafka.replication_factor or -1,
        "configs": {name: str(value) for name, value in configs.items()},
    }
