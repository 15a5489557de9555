import threading

import pytest
import torch

from normalworld.model.lanes import begin, even_pieces

CPU = torch.device("cpu")


def test_a_workers_picture_does_not_wait_for_the_pictures_of_a_job():
    usual, job_may_end = torch.get_num_threads(), threading.Event()
    torch.set_num_threads(2)
    try:
        job = begin(job_may_end.wait, [60] * 4, CPU)
        assert list(begin(str.upper, ["part"], CPU, queue="worker")) == ["PART"]
        job_may_end.set()
        assert all(job)
    finally:
        torch.set_num_threads(usual)


@pytest.mark.parametrize("count", [0, 1, 3, 8, 9, 36, 301])
def test_even_pieces_take_each_picture_once_and_differ_by_at_most_one(count):
    pieces = [range(count)[piece] for piece in even_pieces(count, 4, CPU)]
    sizes = {len(piece) for piece in pieces}
    assert [number for piece in pieces for number in piece] == list(range(count))
    assert sizes <= {1, 2, 3, 4}
    assert max(sizes, default=0) - min(sizes, default=0) <= 1
    assert len(pieces) == count or len(pieces) % torch.get_num_threads() == 0
