"""What every transport does."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone

import pytest
from transport_support import decision, gather, ids, images, read, send, take

from normalworld.messages import Image
from normalworld.transport.kafka import KafkaTransport
from normalworld.transport.memory import MemoryTransport


@pytest.fixture(params=["memory", "kafka"])
def transport(request):
    if request.param == "memory":
        return MemoryTransport()
    return KafkaTransport(request.getfixturevalue("kafka_settings"))


def test_images_arrive_as_sent_whatever_the_camera_clock(transport):
    wrong_clock = datetime(1999, 1, 2, 3, 4, 5, 678901, timezone(timedelta(hours=9)))
    sent = [
        Image("瓶", "a [1]", bytes(range(256)), wrong_clock, "/pictures/ä.png", {"lot": "7", "fault": ""}),
        Image(None, "b", b""),
        Image("bottles", "c", b"", fault="the file cannot be read: Permission denied"),
    ]
    send(transport, sent)
    with transport.channel() as channel:
        deliveries = take(channel, 3)
    assert sorted((delivery.image for delivery in deliveries), key=lambda image: image.image_id) == sent
    assert all(abs(datetime.now(UTC) - delivery.sent_at) < timedelta(minutes=1) for delivery in deliveries)


def test_poll_keeps_to_its_limit_its_timeout_and_each_partitions_order(transport):
    send(transport, images(30))
    with transport.channel() as channel:
        deliveries = take(channel, 1)
        started = time.monotonic()
        assert channel.poll(0, 0.3) == []
        assert time.monotonic() - started >= 0.29
        while len(deliveries) < 30:
            batch = channel.poll(7, 20)
            assert 1 <= len(batch) <= 7
            deliveries += batch
        assert channel.poll(7, 0.05) == []
    assert ids(deliveries) == sorted(image.image_id for image in images(30))
    for partition in {delivery.partition for delivery in deliveries}:
        numbers = [int(each.image.image_id[5:]) for each in deliveries if each.partition == partition]
        assert numbers == sorted(numbers)


def test_a_waiting_poll_returns_with_the_first_image(transport):
    with transport.channel() as channel, ThreadPoolExecutor(1) as pool:
        polled = pool.submit(channel.poll, 100, 60)
        send(transport, images(1))
        assert ids(polled.result(timeout=30)) == ["part-0"]


def test_each_open_reader_gets_the_decisions_published_since_it_opened(transport):
    with transport.channel() as channel:
        channel.publish([decision("early")])
        with transport.reader(from_start=False) as first, transport.reader(from_start=False) as second:
            channel.publish([decision("a"), decision("b")])
            for reader in (first, second):
                found = sorted(read(reader, 2), key=lambda each: each.image_id)
                assert found == [decision("a"), decision("b")]
                assert reader.poll(0.05) == []


def test_one_thread_polls_while_another_publishes_and_commits(transport):
    with (
        transport.reader(from_start=False) as reader,
        transport.channel() as channel,
        ThreadPoolExecutor(1) as producing,
        ThreadPoolExecutor(1) as finishing,
    ):

        def finish(batch):
            channel.publish([decision(delivery.image.image_id) for delivery in batch])
            channel.commit(batch)

        def poll():
            batch = channel.poll(64, 0.1)
            futures.append(finishing.submit(finish, batch))
            return batch

        futures = [producing.submit(send, transport, images(3000))]
        gather(poll, 3000)
        for future in futures:
            future.result()
        decided = sorted(each.image_id for each in read(reader, 3000))
    assert decided == sorted(image.image_id for image in images(3000))


def test_the_transport_in_memory_does_not_import_kafka():
    check = "import sys, normalworld.transport.memory; print('kafka' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "False"
