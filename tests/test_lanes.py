import threading

import torch

from normalworld.model.lanes import begin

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
