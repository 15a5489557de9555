"""Fetching images: as they come, and a second time for those that the ledger left in the topic."""

import threading
from contextlib import ExitStack
from datetime import UTC, datetime
from typing import Any

from kafka import KafkaConsumer, TopicPartition

from normalworld.errors import TransportError
from normalworld.settings import Settings
from normalworld.transport import kafka_clients, wire
from normalworld.transport.base import Delivery, Place
from normalworld.transport.kafka_log import relay
from normalworld.transport.ledger import Ledger

TURN_SECONDS = 0.1
_MOST_RECORDS = 256
_LOG_APPEND_TIME = 1
# Reading through this many messages of other lines costs less than throwing away a fetch.
_SHORT_GAP = 16


def fetch(consumer: KafkaConsumer, settings: Settings) -> dict[TopicPartition, list[Delivery]]:
    fetched = consumer.poll(timeout_ms=TURN_SECONDS * 1000, max_records=_MOST_RECORDS)
    return {
        partition: [_delivery(record, settings.max_image_bytes) for record in records]
        for partition, records in fetched.items()
    }


def _delivery(record: Any, max_image_bytes: int) -> Delivery:
    place = f"{record.topic}/{record.partition}/{record.offset}"
    image = wire.read_image(record.key, record.value, record.headers, place, max_image_bytes)
    # On a topic that keeps the producer's time, that time is a camera's and cannot be trusted.
    by_broker = record.timestamp_type == _LOG_APPEND_TIME
    sent_at = wire.from_epoch_ms(record.timestamp) if by_broker else datetime.now(UTC)
    return Delivery(image, sent_at, record.partition, record.offset, record.topic)


class Refetcher:
    """Has a consumer of its own, outside the group, from the first time that one is needed."""

    def __init__(self, ledger: Ledger, settings: Settings, stopping: threading.Event) -> None:
        # Images that were deleted before their second fetch.
        self.lost = 0
        self._ledger = ledger
        self._settings = settings
        self._stopping = stopping
        self._consumer: KafkaConsumer | None = None
        self._positions: dict[TopicPartition, int] = {}
        self._closing = ExitStack()

    def turn(self) -> None:
        if not (wanted := self._ledger.wanted(TURN_SECONDS)):
            return
        try:
            consumer = self._consumer = self._consumer or self._connect()
        except TransportError as error:
            relay.report(str(error))
            self._stopping.wait(1)
            return
        lane, firsts = wanted
        # Until this turn ends well, the consumer's positions are unknown.
        starts, self._positions = self._aim(consumer, firsts), {}
        fetched = fetch(consumer, self._settings)
        if fetched:
            ends = {partition: deliveries[-1].offset + 1 for partition, deliveries in fetched.items()}
        else:
            # The consumer moves past what was deleted, whether or not anything follows.
            ends = {partition: consumer.position(partition, timeout_ms=0) for partition in starts}
        for partition, end in ends.items():
            found = {delivery.offset: delivery for delivery in fetched.get(partition, ())}
            self.lost += self._ledger.refill(lane, partition, range(starts[partition], end or 0), found)
        self._positions = starts | {partition: end for partition, end in ends.items() if end is not None}

    def close(self) -> None:
        self._closing.close()

    def _connect(self) -> KafkaConsumer:
        return self._closing.enter_context(kafka_clients.consumer(self._settings))

    def _aim(self, consumer: KafkaConsumer, firsts: dict[Place, int]) -> dict[TopicPartition, int]:
        """Read these partitions, from these offsets or just before. Returns where each will start."""
        starts = {TopicPartition(*place): first for place, first in firsts.items()}
        if not starts.keys() <= consumer.assignment():
            consumer.assign([*starts.keys() | consumer.assignment()])
            self._positions = {}
        consumer.pause(*consumer.assignment() - starts.keys())
        consumer.resume(*starts)
        for partition, first in starts.items():
            position = self._positions.get(partition)
            if position is not None and 0 <= first - position <= _SHORT_GAP:
                starts[partition] = position
            else:
                consumer.seek(partition, first)
        return starts
