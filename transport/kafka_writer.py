"""Writing to a topic, with the back-pressure and the checks that kafka-python's producer lacks."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from kafka import KafkaProducer
from kafka.errors import KafkaError, MessageSizeTooLargeError, RecordListTooLargeError

from normalworld.errors import TransportError
from normalworld.settings import Settings
from normalworld.transport import kafka_clients, kafka_patches

MAX_BYTES_IN_FLIGHT = 32 * 2**20
# What a message costs in memory beyond its value. It bounds the number of small messages.
_OVERHEAD_BYTES = 2048


class _Pending(NamedTuple):
    future: Any
    key: bytes
    size: int


class Writer:
    """A failure raises `TransportError` from a later `write` or from `flush`.

    It stands for every message not yet confirmed, and the next `write` starts clean.
    """

    def __init__(self, settings: Settings, topic: str, linger_ms: int) -> None:
        self._settings = settings
        self._topic = topic
        self._linger_ms = linger_ms
        self._pending: deque[_Pending] = deque()
        self._bytes = 0
        self._lock = threading.Lock()
        self._producer: KafkaProducer | None = None

    def connect(self) -> KafkaProducer:
        if self._producer is None:
            self._producer = kafka_clients.producer(self._settings, linger_ms=self._linger_ms)
            with self._starting_afresh_on_failure():
                self._producer.partitions_for(self._topic)
        return self._producer

    def write(self, key: bytes, value: bytes, headers: list[tuple[str, bytes]] | None = None) -> None:
        with self._lock, self._starting_afresh_on_failure():
            while self._pending and (
                self._pending[0].future.is_done or self._bytes + len(value) > MAX_BYTES_IN_FLIGHT
            ):
                self._confirm_oldest()
            future = self.connect().send(self._topic, value, key, headers)
            self._pending.append(_Pending(future, key, len(value)))
            self._bytes += len(value) + _OVERHEAD_BYTES

    def flush(self) -> None:
        with self._lock, self._starting_afresh_on_failure():
            if self._producer:
                self._producer.flush()
            while self._pending:
                self._confirm_oldest()

    def close(self) -> None:
        """Give up what is not yet confirmed."""
        producer, self._producer = self._producer, None
        self._pending.clear()
        self._bytes = 0
        if producer:
            kafka_patches.abandon(producer)

    def _confirm_oldest(self) -> None:
        self._pending[0].future.get()
        self._bytes -= self._pending.popleft().size + _OVERHEAD_BYTES

    @contextmanager
    def _starting_afresh_on_failure(self) -> Iterator[None]:
        """After one refusal, an idempotent producer fails every other message with the same error."""
        try:
            yield
        except KafkaError as error:
            problem = self._describe(error)
            self.close()
            raise TransportError(problem) from error

    def _describe(self, error: KafkaError) -> str:
        failed = [message for message in self._pending if message.future.failed()]
        if failed and isinstance(error, MessageSizeTooLargeError | RecordListTooLargeError):
            _, key, size = max(failed, key=lambda message: message.size)
            return (
                f"the message for {key[:200].decode(errors='replace')!r} has {size:,} bytes and does not fit "
                f"the topic {self._topic}: raise the topic's max.message.bytes and segment.bytes"
            )
        return f"messages did not reach the topic {self._topic}: {error}"


@contextmanager
def open_writer(settings: Settings, topic: str, *, linger_ms: int) -> Iterator[Writer]:
    """Leaving the context without an error flushes."""
    with closing(Writer(settings, topic, linger_ms)) as writer:
        writer.connect()
        yield writer
        writer.flush()
