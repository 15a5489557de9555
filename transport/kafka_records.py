"""The events topic and the feedback topic."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kafka import KafkaConsumer, TopicPartition
from kafka.structs import OffsetAndMetadata

from normalworld.records import Event
from normalworld.settings import Settings
from normalworld.transport import kafka_clients, kafka_log, kafka_patches
from normalworld.transport.kafka_topics import _layout, create_missing
from normalworld.transport.kafka_writer import open_writer

_RETENTION_BYTES = 256 * 2**20
_POLL_MS, _POLL_MESSAGES = 200, 50


class Message(NamedTuple):
    # The topic, partition and offset.
    place: str
    timestamp: int
    value: bytes


class FeedbackReader:
    """Reads every partition and joins no group: a second reader only repeats labels, which is harmless."""

    def __init__(self, consumer: KafkaConsumer, topic: str) -> None:
        self._consumer = consumer
        self._action = f"read the topic {topic}"
        self._next: dict[TopicPartition, OffsetAndMetadata] = {}
        partitions = kafka_clients.wait_for_partitions(consumer, topic)
        with kafka_clients.failing_as(self._action):
            consumer.assign(partitions)

    def poll(self) -> list[Message]:
        with kafka_clients.failing_as(self._action):
            fetched = self._consumer.poll(timeout_ms=_POLL_MS, max_records=_POLL_MESSAGES)
        messages = []
        for partition, records in fetched.items():
            for record in records:
                place = f"{partition.topic}/{partition.partition}/{record.offset}"
                messages.append(Message(place, record.timestamp, record.value or b""))
                self._next[partition] = OffsetAndMetadata(record.offset + 1, "", -1)
        return messages

    def commit(self) -> None:
        """Mark all that was polled as done."""
        with kafka_clients.failing_as(self._action):
            self._consumer.commit(self._next, timeout_ms=kafka_clients.CONNECT_SECONDS * 1000)


@contextmanager
def open_feedback(settings: Settings) -> Iterator[FeedbackReader]:
    topic = settings.kafka.feedback_topic
    _prepare(settings, topic)
    with kafka_clients.consumer(settings, group_id=f"{settings.kafka.group}.feedback") as consumer:
        yield FeedbackReader(consumer, topic)


@contextmanager
def open_events(settings: Settings) -> Iterator[Callable[[Event], None]]:
    topic = settings.kafka.events_topic
    _prepare(settings, topic)
    with open_writer(settings, topic, linger_ms=0) as writer:

        def send(event: Event) -> None:
            writer.write((event.line or "").encode(), event.model_dump_json().encode())
            writer.flush()

        yield send


def _prepare(settings: Settings, topic: str) -> None:
    kafka_log.install()
    kafka_patches.install()
    # One partition keeps a label and its correction, or an alert and its end, in order.
    single = settings.model_copy(update={"kafka": settings.kafka.model_copy(update={"partitions": 1})})
    create_missing(settings, {topic: _layout(single, 2**20, _RETENTION_BYTES)})
