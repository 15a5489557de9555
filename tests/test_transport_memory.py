import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from transport_support import decision, ids, images, send, take

from normalworld.errors import TransportError
from normalworld.messages import Image
from normalworld.transport.memory import MemoryTransport


def is_held_up(future):
    return not wait([future], timeout=0.1).done


@pytest.mark.parametrize("bound", [{"max_images": 2}, {"max_bytes": 20}])
def test_a_full_queue_holds_up_the_sender(bound):
    transport = MemoryTransport(**bound)
    with ThreadPoolExecutor(1) as pool, transport.channel() as channel:
        sending = pool.submit(send, transport, images(3))
        assert is_held_up(sending)
        assert ids(take(channel, 3)) == ["part-0", "part-1", "part-2"]
        sending.result()


def test_an_image_larger_than_the_queue_passes_alone():
    transport = MemoryTransport(max_bytes=10)
    send(transport, [Image("bottles", "large", bytes(100))])
    with transport.channel() as channel:
        assert ids(take(channel, 1)) == ["large"]


def test_in_turns_a_line_passes_a_queue_that_another_has_filled():
    transport = MemoryTransport(max_images=5, in_turns=True)
    send(transport, [*images(5), Image("lids", "urgent", b"")])
    with transport.channel() as channel:
        assert ids(take(channel, 2)) == ["part-0", "urgent"]


def test_a_held_up_sender_fails_when_the_worker_stops():
    transport = MemoryTransport(max_images=1)
    with ThreadPoolExecutor(1) as pool:
        with transport.channel():
            sending = pool.submit(send, transport, images(2))
            assert is_held_up(sending)
        with pytest.raises(TransportError, match="worker has stopped"):
            sending.result(timeout=5)


def test_a_full_reader_holds_up_the_worker_until_it_reads_or_closes():
    transport = MemoryTransport(max_decisions=1)
    with ThreadPoolExecutor(1) as pool, transport.channel() as channel:
        with transport.reader(from_start=False) as reader:
            channel.publish([decision("a")])
            publishing = pool.submit(channel.publish, [decision("b")])
            assert is_held_up(publishing)
            assert reader.poll(0) == [decision("a")]
            publishing.result(timeout=5)
            publishing = pool.submit(channel.publish, [decision("c")])
            assert is_held_up(publishing)
        publishing.result(timeout=5)


def test_no_decision_is_kept_when_no_reader_is_open():
    with MemoryTransport().channel() as channel:
        published = decision("a")
        channel.publish([published])
        reference = weakref.ref(published)
        del published
        assert reference() is None
