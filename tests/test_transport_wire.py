from dataclasses import replace
from datetime import UTC

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from transport_support import NOON, decision

from normalworld.errors import SettingsError
from normalworld.messages import Decision, Image, Reference
from normalworld.transport import wire

OWN = ["line", "image_id", "captured_at", "source", wire.FAULT_HEADER, wire.PATH_HEADER, wire.HASH_HEADER]
examples = settings(max_examples=200, database=None, deadline=None, suppress_health_check=list(HealthCheck))


def read(headers, key=b"key", value=b"picture"):
    return wire.read_image(key, value, headers, "topic/0/7", max_bytes=100)


@pytest.mark.parametrize(
    ("headers", "key", "expected"),
    [
        ([("image_id", b"header")], b"key", "header"),
        ([("image_id", b"")], b"key", "key"),
        ([], None, "topic/0/7"),
        ([], b"\xff\x00", "topic/0/7"),
        ([], b"k" * 20_000, "topic/0/7"),
    ],
    ids=["header", "key", "no key", "binary key", "long key"],
)
def test_the_id_is_the_header_or_the_key_or_the_place(headers, key, expected):
    image = read(headers, key)
    assert (image.image_id, image.fault) == (expected, None)


@pytest.mark.parametrize("text", [b"2026-05-04T12:00:00Z", b"2026-05-04 14:00+02:00", b"1777896000000"])
def test_capture_times(text):
    assert read([("captured_at", text)]).captured_at == NOON


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ([("lot", None)], "'lot' is null"),
        ([(wire.PATH_HEADER, b"a.png")], "64 hexadecimal digits"),
        ([(wire.PATH_HEADER, b"a.png"), (wire.HASH_HEADER, b"0" * 64)], "an empty value"),
        ([("lot", b"\xff")], "'lot' is not UTF-8"),
        ([("line", b"a"), ("line", b"b")], "'line' is repeated"),
        ([("lot", bytes(20_000))], "limit is 16,384"),
        ([(f"tag{number}", bytes(15_000)) for number in range(5)], "65,536 bytes in all"),
        ([(f"tag{number}", b"") for number in range(200)], "201 headers"),
        ([("captured_at", b"2026-05-04T12:00:00")], "with an offset"),
        ([("captured_at", b"1777896000000000000")], "milliseconds"),
    ],
)
def test_a_bad_header_is_a_fault_that_names_the_cause_and_keeps_the_id(headers, cause):
    image = read([*headers, ("image_id", b"part")])
    assert cause in image.fault
    assert image.image_id == "part"


def test_a_time_outside_the_calendar_is_dropped_and_is_no_fault():
    image = read([("captured_at", b"0001-01-01T00:00:00+01:00")])
    assert (image.captured_at, image.fault) == (None, None)


def test_an_oversize_picture_is_a_fault_at_either_end():
    key, value, headers = wire.write_image(Image("bottles", "part", bytes(101)), max_bytes=100)
    assert value == b""
    assert "101 bytes" in read(headers, key, value).fault
    assert "101 bytes" in read([], value=bytes(101)).fault


def test_a_tag_cannot_stand_in_for_one_of_our_headers():
    with pytest.raises(SettingsError, match="rename the tag"):
        wire.write_image(Image(None, "part", b"", tags={"line": "other"}), max_bytes=100)


values = st.one_of(
    st.none(),
    st.binary(),
    st.text().map(str.encode),
    st.integers().map(lambda number: str(number).encode()),
    st.datetimes().map(lambda time: f"{time.isoformat()}-23:59".encode()),
    st.sampled_from([b"9" * 5000, bytes(16_000), bytes(70_000)]),
)


@seed(1)
@examples
@given(values, values, st.lists(st.tuples(st.sampled_from(OWN) | st.text(), values)), st.integers(1, 40))
def test_any_message_gives_an_image_whose_decision_fits_the_topic(key, value, headers, repeats):
    image = read(headers * repeats, key, value)
    assert image.image_id
    if (
        (value is None and not image.reference)
        or any(text is None for _, text in headers)
        or (headers and repeats > 1)
    ):
        assert image.fault
    fields = {name: getattr(image, name) for name in ("line", "source", "tags", "captured_at")}
    made = Decision(**decision(image.image_id).model_dump() | fields | {"reason": image.fault})
    assert len(made.model_dump_json().encode()) < 2**20
    assert Decision.model_validate_json(made.model_dump_json()) == made


texts = st.text(min_size=1)
tag_names = st.text().filter(lambda name: name not in OWN and "\N{REPLACEMENT CHARACTER}" not in name)


@seed(2)
@examples
@given(
    st.builds(
        Image,
        line=st.none() | texts,
        image_id=texts,
        data=st.binary(max_size=100),
        captured_at=st.none() | st.datetimes(timezones=st.just(UTC)),
        source=st.none() | texts,
        tags=st.dictionaries(tag_names, st.text(), max_size=20),
        fault=st.none() | texts,
        reference=st.none() | st.builds(Reference, texts, st.binary(min_size=32, max_size=32).map(bytes.hex)),
    )
)
def test_an_image_is_read_as_it_was_written(image):
    image = replace(image, data=b"") if image.reference else image
    key, value, headers = wire.write_image(image, max_bytes=100)
    assert read(headers, key, value) == image
