"""The transport between processes and hosts."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kafka import KafkaConsumer
from pydantic import ValidationError

from normalworld.errors import SettingsError
from normalworld.messages import Decision, Image
from normalworld.settings import Settings
from normalworld.transport import kafka_clients, kafka_log, kafka_patches, wire
from normalworld.transport.base import Backlog, Channel, Delivery, Reader, Sender
from normalworld.transport.kafka_member import Member, join_group
from normalworld.transport.kafka_topics import (
    create_missing,
    decisions_topic,
    images_topic,
    largest_picture,
    topics_read,
)
from normalworld.transport.kafka_writer import Writer, open_writer
from normalworld.transport.references import by_reference

log = logging.getLogger(__name__)


class KafkaTransport:
    """Each context has its own connections, and creates the topics that it needs."""

    def __init__(self, settings: Settings) -> None:
        if not settings.broker:
            raise SettingsError(
                "no Kafka broker is set: give its host:port in NORMALWORLD_BROKER, "
                "or start a local one with `normalworld broker`"
            )
        self._settings = settings
        kafka_log.install()
        kafka_patches.install()

    @contextmanager
    def sender(self) -> Iterator[Sender]:
        settings = self._settings
        create_missing(settings, images_topic(settings))
        largest = largest_picture(settings) if settings.picture_root else settings.max_image_bytes
        with open_writer(settings, settings.kafka.images_topic, linger_ms=0, patient=True) as writer:
            yield _Sender(writer, settings, largest)

    @contextmanager
    def channel(self) -> Iterator[Channel]:
        settings = self._settings
        topics = decisions_topic(settings)
        for name in topics_read(settings):
            topics |= images_topic(settings, name)
        create_missing(settings, topics)
        # Lingering puts a batch's decisions in one request. It costs no time, since `publish` flushes.
        with (
            open_writer(settings, settings.kafka.decisions_topic, linger_ms=100) as writer,
            join_group(settings) as member,
        ):
            yield _Channel(member, writer)

    @contextmanager
    def reader(self, *, from_start: bool) -> Iterator[Reader]:
        settings = self._settings
        create_missing(settings, decisions_topic(settings))
        with kafka_clients.consumer(settings) as consumer:
            yield _Reader(consumer, settings.kafka.decisions_topic, from_start)


class _Sender:
    def __init__(self, writer: Writer, settings: Settings, largest: int) -> None:
        self._writer = writer
        self._settings = settings
        self._largest = largest

    def send(self, image: Image) -> None:
        if self._settings.picture_root and len(image.data) > self._largest:
            image = by_reference(image, self._settings.picture_root)
        self._writer.write(*wire.write_image(image, self._settings.max_image_bytes))

    def flush(self) -> None:
        self._writer.flush()


class _Channel:
    def __init__(self, member: Member, writer: Writer) -> None:
        self._member = member
        self._writer = writer

    def poll(self, limit: int, timeout: float) -> list[Delivery]:
        return self._member.poll(limit, timeout)

    def publish(self, decisions: Sequence[Decision]) -> None:
        for decision in decisions:
            self._writer.write(wire.write_text(decision.image_id), decision.model_dump_json().encode())
        self._writer.flush()

    def commit(self, deliveries: Sequence[Delivery]) -> None:
        self._member.ledger.finish(deliveries)

    def backlog(self) -> Backlog:
        return self._member.backlog()


class _Reader:
    def __init__(self, consumer: KafkaConsumer, topic: str, from_start: bool) -> None:
        self._consumer = consumer
        self._action = f"read the topic {topic}"
        partitions = kafka_clients.wait_for_partitions(consumer, topic)
        with kafka_clients.failing_as(self._action):
            consumer.assign(partitions)
            find_offsets = consumer.beginning_offsets if from_start else consumer.end_offsets
            for partition, offset in find_offsets(partitions).items():
                consumer.seek(partition, offset)

    def poll(self, timeout: float) -> list[Decision]:
        with kafka_clients.failing_as(self._action):
            fetched = self._consumer.poll(timeout_ms=max(timeout, 0) * 1000)
        decisions = []
        for partition, records in fetched.items():
            for record in records:
                try:
                    decisions.append(Decision.model_validate_json(record.value or b""))
                except ValidationError:
                    log.warning("Skipping %s/%d/%d, which is not a decision", *partition, record.offset)
        return decisions
