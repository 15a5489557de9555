"""All that reaches into kafka-python's private parts, where it offers no other way."""

from typing import Any

from kafka import KafkaProducer
from kafka.consumer.fetcher import Fetcher
from kafka.errors import KafkaConnectionError
from kafka.net.transport import KafkaTCPTransport
from kafka.protocol.frame import KafkaBytes
from kafka.record.default_records import DefaultRecordBatch

_read_record = DefaultRecordBatch._read_msg
_create_requests = Fetcher._create_fetch_requests
_fetch_records = Fetcher.fetch_records
_receive = KafkaTCPTransport._sock_recv
_RECEIVE_BYTES = 2**20


def install() -> None:
    KafkaTCPTransport._sock_recv = _receive_much
    KafkaBytes.write, KafkaBytes.read = _write_in_place, _read_in_place
    Fetcher._create_fetch_requests = _create_requests_unless_records_wait
    Fetcher.fetch_records = _fetch_records_without_dozing
    DefaultRecordBatch._read_msg = _read_record_with_any_header_names


def abandon(producer: KafkaProducer) -> None:
    """Close without delivering the rest. `close` alone raises while records are pending, and stays open."""
    producer._sender.force_close()
    producer._sender.join()
    producer.close(timeout=0)


def _receive_much(transport: KafkaTCPTransport) -> tuple[bytes, Exception | None]:
    """The original reads 4 KB at a time, and after each read waits its turn for the interpreter."""
    try:
        data = transport._sock.recv(_RECEIVE_BYTES)
    except BlockingIOError:
        return b"", None
    except OSError as error:
        return b"", KafkaConnectionError(error)
    return (data, None) if data else _receive(transport)


def _write_in_place(frame: KafkaBytes, data: bytes) -> None:
    """With `_read_in_place`, it spares three copies of every picture."""
    start, frame._idx = frame._idx, frame._idx + len(data)
    memoryview(frame)[start : frame._idx] = data


def _read_in_place(frame: KafkaBytes, size: int | None = None) -> bytes | memoryview:
    rest = memoryview(frame)[frame._idx :][:size]
    frame._idx += len(rest)
    return rest if size is None else bytes(rest)


def _create_requests_unless_records_wait(fetcher: Fetcher) -> Any:
    """Records that arrive just as a poll begins would otherwise sit out the whole wait of its next fetch."""
    return {} if fetcher._completed_fetches else _create_requests(fetcher)


def _fetch_records_without_dozing(fetcher: Fetcher, *arguments: Any, **options: Any) -> tuple[Any, bool]:
    """A consumer that is told it is idle sleeps for 100 ms."""
    records, idle = _fetch_records(fetcher, *arguments, **options)
    return records, idle and not fetcher._completed_fetches


def _read_record_with_any_header_names(batch: DefaultRecordBatch) -> Any:
    """Brokers pass on header names that are not UTF-8, and the consumer never gets past one."""
    try:
        return _read_record(batch)
    except UnicodeDecodeError:
        batch._buffer = _LenientBytes(batch._buffer)
        return _read_record(batch)


class _LenientBytes(bytearray):
    """Its slices decode with U+FFFD in place of bad bytes."""

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return _LenientBytes(item) if isinstance(index, slice) else item

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)
