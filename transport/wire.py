"""An image as a Kafka message. Any client may write one, so reading never raises: it names the fault."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from normalworld.errors import SettingsError
from normalworld.messages import Image, Reference
from normalworld.transport.base import oversize_fault

MAX_HEADERS = 128
# One header's name and value together; also the limit on a key that serves as the id.
MAX_HEADER_BYTES = 16 * 2**10
# Escaped as JSON, this much still fits in a decision of Kafka's default 1 MB.
MAX_ALL_HEADERS_BYTES = 64 * 2**10

FAULT_HEADER = "normalworld.fault"
PATH_HEADER, HASH_HEADER = "normalworld.path", "normalworld.sha256"
_OWN_HEADERS = ("line", "image_id", "captured_at", "source", FAULT_HEADER, PATH_HEADER, HASH_HEADER)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

Headers = Sequence[tuple[str, bytes | None]]


def write_text(text: str) -> bytes:
    # Arguments and file names that were not UTF-8 hold surrogates.
    return text.encode(errors="backslashreplace")


def write_image(image: Image, max_bytes: int) -> tuple[bytes, bytes, list[tuple[str, bytes]]]:
    """The message's key, value and headers. An oversize picture stays behind, and its fault travels."""
    if clash := image.tags.keys() & _OWN_HEADERS:
        raise SettingsError(f"{min(clash)!r} is a header of its own and cannot name a tag: rename the tag")
    data, fault = image.data, image.fault
    if len(data) > max_bytes:
        data, fault = b"", fault or oversize_fault(len(data), max_bytes)
    captured_at = image.captured_at.isoformat() if image.captured_at else None
    texts = image.line, image.image_id, captured_at, image.source, fault, *(image.reference or (None, None))
    own = zip(_OWN_HEADERS, texts, strict=True)
    headers = [
        (write_text(name).decode(), write_text(text))
        for name, text in (*own, *image.tags.items())
        if text is not None
    ]
    return write_text(image.image_id), data, headers


def read_image(key: bytes | None, value: bytes | None, headers: Headers, place: str, max_bytes: int) -> Image:
    """The image in a message, with all that could be read of it. `place` is the id of last resort."""
    faults: list[str] = []
    texts = _read_headers(headers, faults)
    own = [texts.pop(name, "") for name in _OWN_HEADERS]
    line, image_id, captured_at, source, senders_fault, path, digest = own
    reference = None
    if path or digest:
        reference = _read_reference(path, digest, value, faults)
    elif value is None:
        faults.append("the message has a null value in place of a picture")
    elif len(value) > max_bytes:
        faults.append(oversize_fault(len(value), max_bytes))
    return Image(
        line=line or None,
        image_id=image_id or _read_key(key) or place,
        data=value or b"",
        captured_at=_read_time(captured_at, faults) if captured_at else None,
        source=source or None,
        tags=texts,
        fault=senders_fault or "; ".join(faults[:3]) or None,
        reference=reference,
    )


def from_epoch_ms(milliseconds: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=milliseconds)


def _read_headers(headers: Headers, faults: list[str]) -> dict[str, str]:
    if len(headers) > MAX_HEADERS:
        faults.append(f"the message has {len(headers):,} headers, and the limit is {MAX_HEADERS}")
    texts: dict[str, str] = {}
    total = 0
    # Ours come first, so that no flood of tags costs an image its id.
    for name, value in sorted(headers, key=lambda header: header[0] not in _OWN_HEADERS)[:MAX_HEADERS]:
        size = len(name.encode()) + len(value or b"")
        if "\N{REPLACEMENT CHARACTER}" in name:
            problem = "has a name that is not UTF-8"
        elif value is None:
            problem = "is null"
        elif name in texts:
            problem = "is repeated"
        elif size > MAX_HEADER_BYTES:
            problem = f"has {size:,} bytes, and the limit is {MAX_HEADER_BYTES:,}"
        elif total + size > MAX_ALL_HEADERS_BYTES:
            problem = f"takes the headers past their limit of {MAX_ALL_HEADERS_BYTES:,} bytes in all"
        elif (text := _decode(value)) is None:
            problem = "is not UTF-8"
        else:
            texts[name] = text
            total += size
            continue
        faults.append(f"the header {name[:40]!r} {problem}")
    return texts


def _read_key(key: bytes | None) -> str | None:
    """A binary or overlong key is no id, and no fault either: clients use such keys to pick a partition."""
    return _decode(key) if key and len(key) <= MAX_HEADER_BYTES else None


def _read_reference(path: str, digest: str, value: bytes | None, faults: list[str]) -> Reference | None:
    if path and not value and re.fullmatch(r"[0-9a-fA-F]{64}", digest):
        return Reference(path, digest.lower())
    faults.append(
        f"a picture sent by reference has the header {PATH_HEADER!r}, 64 hexadecimal digits in "
        f"{HASH_HEADER!r}, and an empty value"
    )
    return None


def _read_time(text: str, faults: list[str]) -> datetime | None:
    try:
        if re.fullmatch(r"-?[0-9]+", text):
            return from_epoch_ms(int(text))
        if (time := datetime.fromisoformat(text)).tzinfo:
            return time
    except ValueError, OverflowError:
        pass
    faults.append(
        f"the header 'captured_at' is {text[:40]!r}: use ISO 8601 with an offset, or Unix epoch milliseconds"
    )
    return None


def _decode(value: bytes) -> str | None:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return None
