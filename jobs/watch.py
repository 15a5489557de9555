"""The watch that every long-running process keeps, so that it outlives any one of them."""

import threading
from collections.abc import Callable
from functools import partial

from normalworld.jobs.herald import Herald, destinations
from normalworld.jobs.lookout import Lookout
from normalworld.jobs.loops import beside, repeat
from normalworld.settings import Settings
from normalworld.store.store import Store

LOOK_SECONDS = 10.0
DELIVER_SECONDS = 2.0
# On a line so fast that a look costs more than this share of a core, looks become rarer.
_SHARE_OF_A_CORE = 0.003


def keep_watch(settings: Settings, store: Store, stop: threading.Event) -> None:
    """Raise and clear alerts, and deliver events, until `stop` is set."""
    with beside(stop, *watch_loops(settings, store, stop)):
        stop.wait()


def watch_loops(settings: Settings, store: Store, stop: threading.Event) -> list[Callable[[], None]]:
    """Each destination has a loop of its own, so one that hangs delays neither the other nor the alerts."""
    loops: list[Callable[[], None]] = [
        partial(
            repeat, "Watching the lines", Lookout(settings, store).look, LOOK_SECONDS, stop, _SHARE_OF_A_CORE
        )
    ]
    for each in destinations(settings):
        deliver = Herald(store, each, stop).deliver
        loops.append(partial(repeat, f"Delivery to the {each.title}", deliver, DELIVER_SECONDS, stop))
    return loops
