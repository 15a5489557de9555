"""A worker's membership of the consumer group, kept by a thread that alone uses the consumer.

kafka-python's consumer is not thread-safe, and starts its join afresh if the join ends between two polls.
A thread that always polls settles both, and fetches while the worker scores.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from kafka import AsyncConsumerRebalanceListener, KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.errors import KafkaError, RetriableError

from normalworld.errors import TransportError
from normalworld.settings import Settings
from normalworld.transport import kafka_clients
from normalworld.transport.base import Backlog, Delivery, Place
from normalworld.transport.bookmark import Bookmark
from normalworld.transport.kafka_fetch import TURN_SECONDS, Refetcher, fetch
from normalworld.transport.kafka_log import relay
from normalworld.transport.kafka_topics import topics_read
from normalworld.transport.ledger import Ledger

log = logging.getLogger(__name__)

# How long a rebalance waits for the images in the worker's hands. No heartbeat goes out meanwhile.
HANDOVER_SECONDS = 8.0
SESSION_SECONDS = 15
# A worker that has not polled for twice this long loses its partitions.
_STALL_SECONDS = 60
_COMMIT_SECONDS = 0.2
_SURVEY_SECONDS = 1.0
_REQUEST_MS = 5000

Commits = dict[TopicPartition, OffsetAndMetadata]


class Member(AsyncConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, consumer: KafkaConsumer, settings: Settings) -> None:
        self.ledger = Ledger()
        self.stopping = threading.Event()
        self.refetcher = Refetcher(self.ledger, settings, self.stopping)
        self._consumer = consumer
        self._settings = settings
        self._polled_at = time.monotonic()
        self._failure: Exception | None = None
        self._unplaced: set[TopicPartition] = set()
        self._committed: Commits = {}
        self._commit_due = self._survey_due = 0.0
        self._ends: dict[Place, int] = {}
        self._lost = 0

    def poll(self, limit: int, timeout: float) -> list[Delivery]:
        if self._failure:
            topics = ", ".join(topics_read(self._settings))
            raise TransportError(f"cannot read the topic {topics}: {self._failure}") from self._failure
        self._polled_at = time.monotonic()
        return self.ledger.take(limit, timeout)

    def backlog(self) -> Backlog:
        unread = (self._ends.get(place, 0) - position for place, position in self.ledger.positions().items())
        waiting = self.ledger.unfinished() + sum(max(count, 0) for count in unread)
        return Backlog(waiting, self._lost + self.refetcher.lost)

    def keep_taking(self, turn: Callable[[], None]) -> None:
        while not self.stopping.is_set():
            try:
                turn()
            except RetriableError as error:
                relay.report(str(error))
                self.stopping.wait(1)
            except Exception as error:
                self._failure = error
                return

    def commit_last(self) -> None:
        try:
            self._consumer.commit(_commits(self.ledger.release(0)), timeout_ms=_REQUEST_MS)
        except KafkaError as error:
            log.warning("The last images were not committed, and will be delivered again: %s", error)

    # The consumer calls these three on its network thread, while its caller waits in a poll or in `close`.

    async def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        if bookmarks := self.ledger.release(HANDOVER_SECONDS):
            # If this fails, the next owner repeats the images since the last commit.
            with suppress(KafkaError):
                await self._consumer.commit_async(_commits(bookmarks))

    async def on_partitions_lost(self, lost: set[TopicPartition]) -> None:
        self.ledger.release(0)

    async def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        self._consumer.pause(*assigned)
        self._unplaced = set(assigned)
        log.info("Taking images from partitions %s", sorted(partition for _, partition in assigned))

    def turn(self) -> None:
        self._commit()
        if time.monotonic() - self._polled_at > _STALL_SECONDS:
            self.stopping.wait(TURN_SECONDS)
            return
        self._place()
        # A join must not end between polls, so there is no waiting for room during one.
        joining = self._consumer.group_metadata().state != "<stable>"
        if joining or self.ledger.wait_for_room(TURN_SECONDS):
            self._consumer.resume(*self._consumer.paused())
            self._accept(fetch(self._consumer, self._settings))
        else:
            self._consumer.pause(*self._consumer.assignment())
            self._consumer.poll(timeout_ms=0)
        if not joining and time.monotonic() > self._survey_due:
            self._survey_due = time.monotonic() + _SURVEY_SECONDS
            self._survey()

    def _place(self) -> None:
        """Start each partition at its commit. The consumer's own position may be past dropped images."""
        for partition in self._unplaced & self._consumer.assignment():
            commit = self._consumer.committed(partition, metadata=True, timeout_ms=_REQUEST_MS)
            bookmark = Bookmark.read(commit.offset, commit.metadata) if commit else Bookmark(0, {})
            self._consumer.seek(partition, bookmark.offset)
            self.ledger.begin(partition, bookmark)
        self._unplaced = set()

    def _accept(self, fetched: Mapping[TopicPartition, list[Delivery]]) -> None:
        positions, gaps = self.ledger.positions() if fetched else {}, {}
        for partition, deliveries in fetched.items():
            first = deliveries[0].offset
            if first < positions[partition]:
                log.warning("The broker has lost the end of %s/%d, which is read again", *partition)
                self.ledger.begin(partition, Bookmark(first, {}))
            elif first > positions[partition]:
                gaps[partition] = range(positions[partition], first)
            self.ledger.add(partition, deliveries, deliveries[-1].offset + 1)
        for partition, gap in gaps.items():
            self._count_lost(partition, gap)

    def _survey(self) -> None:
        """Note where each partition ends, and find what was deleted with no image following."""
        positions, paused = self.ledger.positions(), list(self._consumer.paused())
        if paused:
            self._ends |= self._consumer.end_offsets(paused, timeout_ms=_SURVEY_SECONDS * 1000)
            return
        for partition in positions.keys() & self._consumer.assignment():
            self._ends[partition] = self._consumer.highwater(partition) or 0
            if self._ends[partition] > positions[partition]:
                position = self._consumer.position(partition, timeout_ms=0) or 0
                if position > positions[partition]:
                    self.ledger.add(partition, [], position)
                    self._count_lost(partition, range(positions[partition], position))

    def _count_lost(self, partition: TopicPartition, gap: range) -> None:
        # The markers of a producer's transactions leave gaps too.
        oldest = self._consumer.beginning_offsets([partition], timeout_ms=_REQUEST_MS)[partition]
        self._lost += len(range(gap.start, min(oldest, gap.stop)))

    def _commit(self) -> None:
        if time.monotonic() < self._commit_due:
            return
        self._commit_due = time.monotonic() + _COMMIT_SECONDS
        commits = _commits(self.ledger.bookmarks())
        if commits and commits != self._committed:
            self._consumer.commit_async(commits, self._note_commit)

    def _note_commit(self, commits: Commits, outcome: object) -> None:
        if not isinstance(outcome, Exception):
            self._committed = commits


def _commits(bookmarks: Mapping[Place, Bookmark]) -> Commits:
    return {
        TopicPartition(*place): OffsetAndMetadata(bookmark.offset, bookmark.metadata, -1)
        for place, bookmark in bookmarks.items()
    }


@contextmanager
def join_group(settings: Settings) -> Iterator[Member]:
    consumer = kafka_clients.consumer(
        settings,
        group_id=settings.kafka.group,
        session_timeout_ms=SESSION_SECONDS * 1000,
        # A member hears of a rebalance with its next heartbeat.
        heartbeat_interval_ms=500,
        max_poll_interval_ms=_STALL_SECONDS * 1000,
    )
    member = Member(consumer, settings)
    threads = [
        threading.Thread(target=member.keep_taking, args=[turn], name=name, daemon=True)
        for name, turn in {"kafka-member": member.turn, "kafka-refetcher": member.refetcher.turn}.items()
    ]
    with ExitStack() as leaving:
        leaving.callback(consumer.close, timeout_ms=_REQUEST_MS)
        leaving.callback(member.refetcher.close)
        consumer.subscribe(topics_read(settings), listener=member)
        # A group's leader that does not know the partitions yet gives every member none.
        for topic in topics_read(settings):
            kafka_clients.wait_for_partitions(consumer, topic)
        for thread in threads:
            thread.start()
        try:
            yield member
        finally:
            member.stopping.set()
            member.ledger.close()
            for thread in threads:
                thread.join()
            member.commit_last()
