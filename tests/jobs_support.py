"""A line without a detector: its card and its rows, for the tests of all that surrounds the model."""

import json
import threading
from contextlib import contextmanager
from statistics import NormalDist

USUAL = [NormalDist().inv_cdf((rank + 0.5) / 20) for rank in range(20)]


def add_version(store, line="caps", parent=None, **facts):
    usual = dict.fromkeys(["score", "brightness", "sharpness", "row 1, column 1", "row 2, column 3"], USUAL)
    card = {"threshold": 2.5, "false_reject_rate": 0.01, "made_by": "fit", "usual": usual} | facts
    return store.models.add(line, {"model.json": json.dumps(card).encode()}, parent)


def commission(store, line="caps", **facts):
    store.models.activate(line, add_version(store, line, **facts), by="ann", reason="fit", kind="fit")


def open_alerts(store):
    return set(store.logs.alerts.current())


@contextmanager
def running(loop, settings, store):
    stop = threading.Event()
    thread = threading.Thread(target=loop, args=(settings, store, stop))
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
