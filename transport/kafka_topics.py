"""The two topics. One that exists is used as it is."""

from typing import Any

from kafka.errors import NoError, TopicAlreadyExistsError, UnknownTopicOrPartitionError, for_code

from normalworld.errors import TransportError
from normalworld.settings import Settings
from normalworld.transport import kafka_clients

_RETENTION_MS = 7 * 24 * 3600 * 1000
_DECISIONS_RETENTION_BYTES = 2 * 2**30


def images_topic(settings: Settings) -> dict[str, Any]:
    kafka = settings.kafka
    limit = kafka_clients.max_message_bytes(settings)
    return {kafka.images_topic: _layout(settings, limit, kafka.images_retention_bytes)}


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
        "max.message.bytes": message_bytes,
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
