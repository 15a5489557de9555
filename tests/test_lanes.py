import threading
from contextlib import contextmanager

import pytest
import torch

from normalworld.model.lanes import begin, even_pieces, with_idle_cores

CPU = torch.device("cpu")


@contextmanager
def cores(count):
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def in_a_lane(work, count):
    with cores(count):
        return next(begin(lambda _: work(), [0], CPU))


def test_a_workers_picture_does_not_wait_for_the_pictures_of_a_job():
    job_may_end = threading.Event()
    with cores(2):
        job = begin(job_may_end.wait, [60] * 4, CPU)
        assert list(begin(str.upper, ["part"], CPU, queue="worker")) == ["PART"]
        job_may_end.set()
        assert all(job)


def test_a_lone_picture_is_worked_on_by_all_cores_at_once():
    all_at_work, done = threading.Barrier(3), []

    def work(part):
        all_at_work.wait(60)
        done.extend(range(10)[part])

    in_a_lane(lambda: with_idle_cores(work, 10), 3)
    assert sorted(done) == list(range(10))


def test_lanes_that_fill_the_cores_ask_for_no_help():
    both_at_work, parts = threading.Barrier(2), []

    def work(_):
        both_at_work.wait(60)
        with_idle_cores(parts.append, 10)
        both_at_work.wait(60)

    with cores(2):
        list(begin(work, [0, 1], CPU))
    assert parts == [slice(0, 10)] * 2


def test_what_a_helper_raises_reaches_its_lane():
    both_at_work = threading.Barrier(2)

    def work(_):
        both_at_work.wait(60)
        if threading.current_thread().name.startswith("helper"):
            raise MemoryError

    with pytest.raises(MemoryError):
        in_a_lane(lambda: with_idle_cores(work, 2), 2)


@pytest.mark.parametrize("count", [0, 1, 3, 8, 9, 36, 301])
def test_even_pieces_take_each_picture_once_and_differ_by_at_most_one(count):
    pieces = [range(count)[piece] for piece in even_pieces(count, 4, CPU)]
    sizes = {len(piece) for piece in pieces}
    assert [number for piece in pieces for number in piece] == list(range(count))
    assert sizes <= {1, 2, 3, 4}
    assert max(sizes, default=0) - min(sizes, default=0) <= 1
    assert len(pieces) == count or len(pieces) % torch.get_num_threads() == 0
