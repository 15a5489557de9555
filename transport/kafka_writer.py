"""Writing to a topic, with the back-pressure and the checks that kafka-python's producer lacks."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from kafka import KafkaProducer
from kafka.errors import (
    KafkaError,
    MessageSizeTooLargeError,
    OutOfOrderSequenceNumberError,
    RecordListTooLargeError,
    RetriableError,
    UnknownProducerIdError,
)

from normalworld.errors import TransportError
from normalworld.settings import Settings
from normalworld.transport import kafka_clients, kafka_patches
from normalworld.transport.kafka_log import relay

MAX_BYTES_IN_FLIGHT = 32 * 2**20
# What a message costs in memory beyond its value. It bounds the number of small messages.
_OVERHEAD_BYTES = 2048
_PAUSE_SECONDS = 1.0
# A broker that comes back may have forgotten the producer, or where its numbering stood.
_OUTAGE_ERRORS = (RetriableError, OutOfOrderSequenceNumberError, UnknownProducerIdError)


@dataclass(slots=True)
class _Pending:
    key: bytes
    value: bytes
    headers: list[tuple[str, bytes]] | None
    future: Any = None


class Writer:
    """A failure raises `TransportError` from a later `write` or from `flush`.

    It stands for every message not yet confirmed, and the next `write` starts clean.
    A patient writer waits out an outage of any length, and then sends those messages again.
    """

    def __init__(self, settings: Settings, topic: str, linger_ms: int, patient: bool = False) -> None:
        self._settings = settings
        self._topic = topic
        self._linger_ms = linger_ms
        self._patient = patient
        self._pending: deque[_Pending] = deque()
        self._bytes = 0
        self._lock = threading.Lock()
        self._producer: KafkaProducer | None = None
        self._closed = threading.Event()
        self._failure: TransportError | None = None
        self._tender = threading.Thread(target=self._tend, name="kafka-tender", daemon=True)
        if patient:
            self._tender.start()

    def connect(self) -> None:
        with self._lock:
            self._attempt(lambda producer: None, patient=False)

    def write(self, key: bytes, value: bytes, headers: list[tuple[str, bytes]] | None = None) -> None:
        def send(producer: KafkaProducer) -> None:
            while self._pending and (
                self._pending[0].future.is_done or self._bytes + len(value) > MAX_BYTES_IN_FLIGHT
            ):
                self._confirm_oldest()
            self._pending.append(
                _Pending(key, value, headers, producer.send(self._topic, value, key, headers))
            )
            self._bytes += len(value) + _OVERHEAD_BYTES

        with self._lock:
            self._attempt(send, self._patient)

    def flush(self) -> None:
        def confirm(producer: KafkaProducer) -> None:
            producer.flush()
            while self._pending:
                self._confirm_oldest()

        with self._lock:
            if self._pending or self._failure:
                self._attempt(confirm, self._patient)

    def close(self) -> None:
        """Give up what is not yet confirmed."""
        self._closed.set()
        if self._patient:
            self._tender.join()
        self._give_up()

    def _tend(self) -> None:
        """Send again what has timed out, though no further message comes to make anyone look."""

        def confirm_done(producer: KafkaProducer) -> None:
            while self._pending and self._pending[0].future.is_done:
                self._confirm_oldest()

        while not self._closed.wait(_PAUSE_SECONDS):
            with self._lock:
                try:
                    if self._pending:
                        self._attempt(confirm_done, patient=True)
                except TransportError as error:
                    self._failure = error

    def _give_up(self) -> None:
        self._pending.clear()
        self._bytes = 0
        self._disconnect()

    def _attempt(self, step: Callable[[KafkaProducer], None], patient: bool) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure
        while True:
            try:
                return step(self._producer or self._reconnect())
            except (KafkaError, TransportError) as error:
                problem = self._describe(error)
                if not (patient and _is_outage(error)) or self._closed.is_set():
                    self._give_up()
                    raise TransportError(problem) from error
            # After one refusal, an idempotent producer fails every other message with the same error.
            self._disconnect()
            relay.report(problem)
            self._closed.wait(_PAUSE_SECONDS)

    def _reconnect(self) -> KafkaProducer:
        producer = self._producer = kafka_clients.producer(self._settings, linger_ms=self._linger_ms)
        producer.partitions_for(self._topic)
        for message in self._pending:
            message.future = producer.send(self._topic, message.value, message.key, message.headers)
        return producer

    def _disconnect(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            kafka_patches.abandon(producer)

    def _confirm_oldest(self) -> None:
        self._pending[0].future.get()
        self._bytes -= len(self._pending.popleft().value) + _OVERHEAD_BYTES

    def _describe(self, error: Exception) -> str:
        failed = [message for message in self._pending if message.future.failed()]
        if failed and isinstance(error, MessageSizeTooLargeError | RecordListTooLargeError):
            largest = max(failed, key=lambda message: len(message.value))
            return (
                f"the message for {largest.key[:200].decode(errors='replace')!r} has {len(largest.value):,} "
                f"bytes and does not fit the topic {self._topic}: raise the topic's max.message.bytes and "
                "segment.bytes"
            )
        if isinstance(error, TransportError):
            return str(error)
        return f"messages did not reach the topic {self._topic}: {error}"


def _is_outage(error: Exception) -> bool:
    cannot_connect = isinstance(error, TransportError) and not relay.login_refused
    return cannot_connect or isinstance(error, _OUTAGE_ERRORS)


@contextmanager
def open_writer(settings: Settings, topic: str, *, linger_ms: int, patient: bool = False) -> Iterator[Writer]:
    """Leaving the context without an error flushes."""
    with closing(Writer(settings, topic, linger_ms, patient)) as writer:
        writer.connect()
        yield writer
        writer.flush()
