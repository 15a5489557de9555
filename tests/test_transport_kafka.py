"""What only Kafka does, against a real broker."""

import json
import logging
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from kafka import KafkaProducer, TopicPartition
from transport_support import decision, gather, ids, images, read, send, take

from normalworld.errors import SettingsError, TransportError
from normalworld.messages import Image
from normalworld.settings import KafkaSettings, Settings
from normalworld.transport import kafka_clients, kafka_member, kafka_writer, ledger
from normalworld.transport.kafka import KafkaTransport
from normalworld.transport.kafka_log import relay
from normalworld.transport.local_broker import free_port


def changed(settings, broker=None, **kafka):
    section = KafkaSettings(**settings.kafka.model_dump() | kafka)
    return settings.model_copy(update={"broker": broker or settings.broker, "kafka": section})


def committed(settings):
    """How many images the group has committed."""
    with kafka_clients.consumer(settings, group_id=settings.kafka.group) as consumer:
        topic, count = settings.kafka.images_topic, settings.kafka.partitions
        return sum(consumer.committed(TopicPartition(topic, number)) or 0 for number in range(count))


@pytest.fixture
def transport(kafka_settings):
    return KafkaTransport(kafka_settings)


@pytest.fixture
def one_partition(kafka_settings):
    return changed(kafka_settings, partitions=1)


def test_a_20_mb_picture_arrives_among_small_ones(transport):
    large = Image("bottles", "large", random.Random(0).randbytes(20 * 2**20))
    send(transport, [*images(10), large, *images(10, "later")])
    with transport.channel() as channel:
        assert large in [delivery.image for delivery in take(channel, 21)]


def test_a_picture_too_large_for_an_existing_topic_is_named_and_stops_no_other(kafka_settings, transport):
    send(KafkaTransport(kafka_settings.model_copy(update={"max_image_bytes": 1000})), [])
    with transport.sender() as sender:
        sender.send(Image("bottles", "part-0", bytes(3_000_000)))
        with pytest.raises(TransportError, match=r"'part-0' has 3,000,000 bytes.*max\.message\.bytes"):
            sender.flush()
        sender.send(*images(1))
    with transport.channel() as channel:
        assert [delivery.image for delivery in take(channel, 1)] == images(1)


def test_clients_that_start_together_agree_on_the_topic(transport):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: send(transport, images(1, name)), "abcd"))
    with transport.channel() as channel:
        assert ids(take(channel, 4)) == ["a-0", "b-0", "c-0", "d-0"]


def test_a_topic_that_cannot_be_created_is_an_error_with_the_cause(kafka_settings):
    with pytest.raises(TransportError, match="replication factor"):
        send(KafkaTransport(changed(kafka_settings, replication_factor=99)), [])


def test_commits_stop_at_unfinished_work_which_is_delivered_again(one_partition):
    transport = KafkaTransport(one_partition)
    send(transport, images(6))
    with transport.channel() as channel:
        deliveries = take(channel, 5)
        channel.commit(deliveries[:2])
        channel.commit(deliveries[3:])
    with transport.channel() as channel:
        assert ids(take(channel, 4)) == ["part-2", "part-3", "part-4", "part-5"]


def test_a_worker_with_a_full_pipeline_still_commits_and_then_carries_on(one_partition, monkeypatch):
    monkeypatch.setattr(ledger, "_AHEAD_BYTES", 1)
    transport = KafkaTransport(one_partition)
    send(transport, images(5))
    with transport.channel() as channel:
        channel.commit(take(channel, 3))
        send(transport, images(5, "later"))
        gather(lambda: channel.poll(0, 0.3) or [True] * (committed(one_partition) == 3), 1)
        assert ids(take(channel, 7)) == [*(f"later-{number}" for number in range(5)), "part-3", "part-4"]


def test_a_worker_that_joins_midway_shares_the_images_and_none_comes_twice(kafka_settings, transport):
    seen = {"first": [], "second": []}

    def work(name):
        deadline = time.monotonic() + 120
        with transport.channel() as channel:
            while sum(map(len, seen.values())) < 2000 and time.monotonic() < deadline:
                # The first worker leaves most of the images until the second has joined.
                batch = channel.poll(100 if seen["second"] else 2, 0.05)
                time.sleep(0.05)
                seen[name] += batch
                channel.commit(batch)

    send(transport, images(2000))
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(work, "first")
        gather(lambda: time.sleep(0.05) or seen["first"][:1], 1)
        pool.submit(work, "second").result()
        first.result()
    assert seen["second"]
    assert ids(seen["first"] + seen["second"]) == sorted(image.image_id for image in images(2000))
    assert committed(kafka_settings) == 2000


def test_a_late_commit_for_a_lost_partition_moves_nothing_back(kafka_settings, transport, monkeypatch):
    monkeypatch.setattr(kafka_member, "HANDOVER_SECONDS", 0.1)
    send(transport, images(40))
    with transport.channel() as slow:
        stale = take(slow, 40)
        with transport.channel() as other:
            again = gather(lambda: slow.poll(40, 0.05) + other.poll(40, 0.05), 40)
            assert ids(again) == ids(stale)
            slow.commit(again)
            other.commit(again)
            gather(lambda: [True] * (committed(kafka_settings) == 40), 1)
            slow.commit([delivery for delivery in stale if delivery.offset == 0])
    assert committed(kafka_settings) == 40


def test_images_deleted_before_any_worker_saw_them_are_counted(one_partition):
    transport = KafkaTransport(one_partition)
    send(transport, images(10))
    with transport.channel() as channel:
        channel.commit(take(channel, 2))
    with kafka_clients.admin(one_partition) as admin:
        admin.delete_records({TopicPartition(one_partition.kafka.images_topic, 0): 7})
    with transport.channel() as channel:
        assert ids(take(channel, 3)) == ["part-7", "part-8", "part-9"]
        gather(lambda: [True] * (channel.backlog() == (3, 5)), 1)


def test_a_line_passes_anothers_backlog_and_is_not_repeated_by_the_next_worker(one_partition, monkeypatch):
    monkeypatch.setattr(ledger, "_AHEAD_BYTES", 2**24)
    transport, backlog = KafkaTransport(one_partition), images(3000)
    send(transport, [*backlog, Image("lids", "urgent", b"")])
    with transport.channel() as channel:
        gather(lambda: channel.poll(0, 0.1) or [True] * (channel._member.ledger.unfinished() == 3001), 1)
        first = channel.poll(2, 0)
        channel.commit(first)
    assert ids(first) == ["part-0", "urgent"]
    with transport.channel() as channel:
        gather(lambda: channel.poll(0, 0.1) or [True] * (channel._member.ledger.unfinished() == 2999), 1)
        rest = take(channel, 2999)
        channel.commit(rest)
    assert [delivery.image for delivery in rest] == backlog[1:]
    assert committed(one_partition) == 3001


def test_images_come_from_further_topics_too(kafka_settings):
    main, other = kafka_settings.kafka.images_topic, f"{kafka_settings.kafka.group}.camera"
    send(KafkaTransport(kafka_settings), images(1, "main"))
    send(KafkaTransport(changed(kafka_settings, images_topic=other)), images(1, "other"))
    with KafkaTransport(changed(kafka_settings, more_images_topics=[other])).channel() as channel:
        found = {delivery.image.image_id: delivery.topic for delivery in take(channel, 2)}
    assert found == {"main-0": main, "other-0": other}


class Latin1Name(str):
    """A header's name as a client with the wrong encoding writes it."""

    def encode(self, *_):
        return super().encode("latin-1")


def test_messages_of_other_clients_arrive_as_images_or_faults(one_partition):
    transport, topic = KafkaTransport(one_partition), one_partition.kafka.images_topic
    send(transport, [])
    with KafkaProducer(
        bootstrap_servers=one_partition.broker, compression_type="gzip", linger_ms=50
    ) as camera:
        camera.send(topic, b"bare", timestamp_ms=1)
        camera.send(topic, None, b"null")
        camera.send(topic, b"picture", b"name", [(Latin1Name("größe"), b"1"), ("line", b"bottles")])
        camera.send(topic, b"picture", b"good", [("line", b"bottles"), ("lot", b"7")])
    with transport.channel() as channel:
        bare, null, name, good = sorted(take(channel, 4), key=lambda each: each.offset)
    assert bare.image == Image(None, f"{topic}/0/0", b"bare")
    assert abs(datetime.now(UTC) - bare.sent_at) < timedelta(minutes=1)
    assert "null value" in null.image.fault
    assert "name that is not UTF-8" in name.image.fault
    assert (name.image.image_id, name.image.line) == ("name", "bottles")
    assert good.image == Image("bottles", "good", b"picture", tags={"lot": "7"})


def test_decisions_are_json_keyed_by_id_and_a_reader_skips_anything_else(one_partition, caplog):
    transport, topic = KafkaTransport(one_partition), one_partition.kafka.decisions_topic
    with transport.channel() as channel:
        channel.publish([decision("a")])
        with KafkaProducer(bootstrap_servers=one_partition.broker) as stranger:
            stranger.send(topic, b"\xff not JSON")
        channel.publish([decision("b")])
    with transport.reader(from_start=True) as reader:
        assert read(reader, 2) == [decision("a"), decision("b")]
    assert "not a decision" in caplog.text
    with kafka_clients.consumer(one_partition) as gate:
        gate.assign([TopicPartition(topic, 0)])
        record = next(gate)
    assert (record.key, json.loads(record.value)["verdict"]) == (b"a", "reject")


def test_an_outage_holds_up_the_sender_and_is_waited_out(kafka_settings, own_broker, caplog, monkeypatch):
    monkeypatch.setattr(kafka_writer, "MAX_BYTES_IN_FLIGHT", 10_000)
    monkeypatch.setattr(relay, "relayed_at", -1e9)
    settings = changed(kafka_settings, own_broker.address)
    transport = KafkaTransport(settings)
    with transport.channel() as channel, transport.sender() as sender, ThreadPoolExecutor(2) as pool:
        send(transport, images(5))
        before = take(channel, 5)
        with own_broker.stopped():
            sending = pool.submit(lambda: [sender.send(image) for image in images(20, "later")])
            publishing = pool.submit(channel.publish, [decision("a")])
            channel.commit(before)
            assert channel.poll(10, 1) == []
            assert not sending.done()
            assert not publishing.done()
        sending.result()
        publishing.result()
        after = take(channel, 20)
        channel.commit(after)
    assert ids(after) == sorted(image.image_id for image in images(20, "later"))
    assert committed(settings) == 25
    assert "Trouble with the Kafka broker" in caplog.text


def test_in_a_long_outage_publishing_fails_and_a_sender_loses_nothing(
    kafka_settings, own_broker, monkeypatch
):
    monkeypatch.setitem(KafkaProducer.DEFAULT_CONFIG, "request_timeout_ms", 2000)
    monkeypatch.setitem(KafkaProducer.DEFAULT_CONFIG, "delivery_timeout_ms", 3000)
    transport = KafkaTransport(changed(kafka_settings, own_broker.address))
    decisions = [decision(str(number)) for number in range(10)]
    later = [decision(f"later-{number}") for number in range(10)]

    # A busy broker can miss those timeouts too, and what is then sent again may arrive twice.
    def publish(batch):
        def attempt():
            with suppress(TransportError):
                channel.publish(batch)
                return [True]
            return []

        gather(attempt, 1)

    def await_each(poll, names):
        missing = set(names)
        gather(
            lambda: missing.difference_update(each.image_id for each in poll()) or [True] * (not missing), 1
        )

    with (
        transport.channel() as channel,
        transport.reader(from_start=False) as reader,
        transport.sender() as sender,
    ):
        publish(decisions)
        await_each(lambda: reader.poll(0.1), (each.image_id for each in decisions))
        sender.send(*images(1, "before"))
        sender.flush()
        with own_broker.stopped():
            sender.send(*images(1))
            with pytest.raises(TransportError, match="did not reach the topic"):
                channel.publish(decisions)
        # The sender is idle, and its image is older than the decisions that timed out.
        await_each(lambda: [each.image for each in channel.poll(1, 0.1)], ["before-0", "part-0"])
        publish(later)
        await_each(lambda: reader.poll(0.1), (each.image_id for each in later))


def test_an_unreachable_broker_is_an_error_that_says_what_to_do(monkeypatch):
    monkeypatch.setattr(kafka_clients, "CONNECT_SECONDS", 0.3)
    with pytest.raises(TransportError, match="normalworld broker"):
        send(KafkaTransport(Settings(broker=f"127.0.0.1:{free_port()}")), [])


@pytest.mark.parametrize(
    ("broker", "kafka", "cause"),
    [
        (None, {}, "NORMALWORLD_BROKER"),
        ("127.0.0.1:port", {}, "host:port"),
        ("127.0.0.1:port", {"security_protocol": "SASL_SSL"}, "sasl_mechanism"),
        ("127.0.0.1:port", {"security_protocol": "SSL", "ssl_cafile": "missing.pem"}, "ssl_cafile"),
    ],
)
def test_unusable_settings_are_refused_before_connecting(broker, kafka, cause):
    with pytest.raises(SettingsError, match=cause):
        send(KafkaTransport(Settings(broker=broker, kafka=KafkaSettings(**kafka))), [])


@pytest.fixture
def secure(kafka_settings, own_broker):
    return changed(
        kafka_settings,
        own_broker.secure_address,
        security_protocol="SASL_SSL",
        sasl_mechanism="PLAIN",
        sasl_plain_username=own_broker.username,
        sasl_plain_password=own_broker.password,
        ssl_cafile=own_broker.certificate,
    )


def test_a_login_over_tls_works_and_no_secret_or_picture_is_logged(secure, own_broker, caplog):
    caplog.set_level(logging.DEBUG)
    transport = KafkaTransport(secure)
    image = Image("bottles", "part", b"trade secret" * 100_000)
    send(transport, [image])
    with transport.channel() as channel, transport.reader(from_start=False) as reader:
        assert take(channel, 1)[0].image == image
        channel.publish([decision("part")])
        assert read(reader, 1) == [decision("part")]
    assert own_broker.password not in caplog.text
    assert "trade secret" not in caplog.text


def test_a_wrong_password_is_refused_and_not_repeated(secure, caplog, monkeypatch):
    monkeypatch.setattr(kafka_clients, "CONNECT_SECONDS", 10)
    caplog.set_level(logging.DEBUG)
    # The client may see the broker hang up before it reads the refusal.
    with pytest.raises(TransportError, match=r"refused the login|any login") as raised:
        send(KafkaTransport(changed(secure, sasl_plain_password="tr0ubador")), [])
    assert "tr0ubador" not in str(raised.value) + caplog.text


def test_an_unknown_certificate_is_refused_with_the_cause(secure, monkeypatch):
    monkeypatch.setattr(kafka_clients, "CONNECT_SECONDS", 10)
    with pytest.raises(TransportError, match="CERTIFICATE_VERIFY_FAILED"):
        send(KafkaTransport(changed(secure, ssl_cafile=None)), [])
