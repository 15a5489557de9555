"""A worker's membership of the consumer group, kept by a thread that alone uses the consumer.

kafka-python's consumer is not thread-safe, and starts its join afresh if the join ends between two polls.
A thread that always polls settles both, and fetches while the worker scores.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from kafka import AsyncConsumerRebalanceListener, KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.errors import KafkaError, RetriableError

from normalworld.errors import TransportError
from normalworld.settings import Settings
from normalworld.transport import kafka_clients, wire
from normalworld.transport.base import Delivery
from normalworld.transport.kafka_log import relay
from normalworld.transport.ledger import Ledger

log = logging.getLogger(__name__)

# How long a rebalance waits for the images in the worker's hands. No heartbeat goes out meanwhile.
HANDOVER_SECONDS = 8.0
_SESSION_SECONDS = 15
# A worker that has not polled for twice this long loses its partitions.
_STALL_SECONDS = 60
_COMMIT_SECONDS = 0.2
_TURN_SECONDS = 0.1
_REQUEST_MS = 5000
_LOG_APPEND_TIME = 1


class Member(AsyncConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, consumer: KafkaConsumer, settings: Settings) -> None:
        self.ledger = Ledger()
        self.stopping = threading.Event()
        self._consumer = consumer
        self._topic = settings.kafka.images_topic
        self._max_image_bytes = settings.max_image_bytes
        self._polled_at = time.monotonic()
        self._failure: Exception | None = None
        self._unplaced: set[TopicPartition] = set()
        self._expected: dict[TopicPartition, int] = {}
        self._committed: dict[TopicPartition, OffsetAndMetadata] = {}
        self._commit_due = 0.0

    def poll(self, limit: int, timeout: float) -> list[Delivery]:
        if self._failure:
            raise TransportError(f"cannot read the topic {self._topic}: {self._failure}") from self._failure
        self._polled_at = time.monotonic()
        return self.ledger.take(limit, timeout)

    def run(self) -> None:
        while not self.stopping.is_set():
            try:
                self._turn()
            except RetriableError as error:
                relay.report(str(error))
                self.stopping.wait(1)
            except Exception as error:
                self._failure = error
                return

    def commit_last(self) -> None:
        try:
            self._consumer.commit(self._positions(self.ledger.release(0)), timeout_ms=_REQUEST_MS)
        except KafkaError as error:
            log.warning("The last images were not committed, and will be delivered again: %s", error)

    # The consumer calls these three on its network thread, while its caller waits in a poll or in `close`.

    async def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        if offsets := self.ledger.release(HANDOVER_SECONDS):
            # If this fails, the next owner repeats the images since the last commit.
            with suppress(KafkaError):
                await self._consumer.commit_async(self._positions(offsets))

    async def on_partitions_lost(self, lost: set[TopicPartition]) -> None:
        self.ledger.release(0)

    async def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        self._consumer.pause(*assigned)
        self._unplaced = set(assigned)
        self._expected.clear()
        log.info("Taking images from partitions %s", sorted(partition for _, partition in assigned))

    def _turn(self) -> None:
        self._commit()
        if time.monotonic() - self._polled_at > _STALL_SECONDS:
            self.stopping.wait(_TURN_SECONDS)
            return
        self._place()
        # A join must not end between polls, so there is no waiting for room during one.
        joining = self._consumer.group_metadata().state != "<stable>"
        if joining or self.ledger.wait_for_room(_TURN_SECONDS):
            self._consumer.resume(*self._consumer.paused())
            self._accept(self._consumer.poll(timeout_ms=_TURN_SECONDS * 1000))
        else:
            self._consumer.pause(*self._consumer.assignment())
            self._consumer.poll(timeout_ms=0)

    def _place(self) -> None:
        """Start each partition at its commit. The consumer's own position may be past dropped images."""
        for partition in self._unplaced & self._consumer.assignment():
            committed = self._consumer.committed(partition, timeout_ms=_REQUEST_MS)
            if committed is None:
                self._consumer.seek_to_beginning(partition)
            else:
                self._consumer.seek(partition, committed)
                self._expected[partition] = committed
        self._unplaced = set()

    def _accept(self, fetched: dict[TopicPartition, list[Any]]) -> None:
        if not fetched:
            return
        deliveries = [self._delivery(record) for records in fetched.values() for record in records]
        self.ledger.add(deliveries)
        for partition, records in fetched.items():
            self._report_gap(partition, records[0].offset)
            self._expected[partition] = records[-1].offset + 1

    def _delivery(self, record: Any) -> Delivery:
        place = f"{record.topic}/{record.partition}/{record.offset}"
        image = wire.read_image(record.key, record.value, record.headers, place, self._max_image_bytes)
        # On a topic that keeps the producer's time, that time is a camera's and cannot be trusted.
        by_broker = record.timestamp_type == _LOG_APPEND_TIME
        sent_at = wire.from_epoch_ms(record.timestamp) if by_broker else datetime.now(UTC)
        return Delivery(image, sent_at, record.partition, record.offset)

    def _report_gap(self, partition: TopicPartition, offset: int) -> None:
        expected = self._expected.get(partition, offset)
        if offset <= expected:
            return
        # The markers of a producer's transactions leave gaps too.
        oldest = self._consumer.beginning_offsets([partition], timeout_ms=_REQUEST_MS)[partition]
        if oldest > expected:
            log.warning(
                "%d images in partition %d of %s were deleted before any worker saw them: "
                "add workers, or raise the topic's retention",
                min(oldest, offset) - expected,
                partition.partition,
                partition.topic,
            )

    def _commit(self) -> None:
        if time.monotonic() < self._commit_due:
            return
        self._commit_due = time.monotonic() + _COMMIT_SECONDS
        positions = self._positions(self.ledger.offsets())
        if positions and positions != self._committed:
            self._consumer.commit_async(positions, self._note_commit)

    def _note_commit(self, positions: dict[TopicPartition, OffsetAndMetadata], outcome: object) -> None:
        if not isinstance(outcome, Exception):
            self._committed = positions

    def _positions(self, offsets: dict[int, int]) -> dict[TopicPartition, OffsetAndMetadata]:
        return {
            TopicPartition(self._topic, partition): OffsetAndMetadata(offset, "", -1)
            for partition, offset in offsets.items()
        }


@contextmanager
def join_group(settings: Settings) -> Iterator[Member]:
    consumer = kafka_clients.consumer(
        settings,
        group_id=settings.kafka.group,
        session_timeout_ms=_SESSION_SECONDS * 1000,
        # A member hears of a rebalance with its next heartbeat.
        heartbeat_interval_ms=500,
        max_poll_interval_ms=_STALL_SECONDS * 1000,
    )
    member = Member(consumer, settings)
    thread = threading.Thread(target=member.run, name="kafka-member", daemon=True)
    with ExitStack() as leaving:
        leaving.callback(consumer.close, timeout_ms=_REQUEST_MS)
        consumer.subscribe([settings.kafka.images_topic], listener=member)
        # A group's leader that does not know the partitions yet gives every member none.
        kafka_clients.wait_for_partitions(consumer, settings.kafka.images_topic)
        thread.start()
        try:
            yield member
        finally:
            member.stopping.set()
            member.ledger.close()
            thread.join()
            member.commit_last()
