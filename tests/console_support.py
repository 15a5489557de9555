"""Consoles to test: one in this process over a store, and `normalworld run` in its own."""

import re
import threading
from contextlib import contextmanager

import httpx
from command_support import wait_until

from normalworld.console.context import Console
from normalworld.console.server import listen, serving
from normalworld.store.store import Store

TOKEN = "a-token-of-sixteen-or-more"
# Markup, quotes, slashes, dots, signs that mean something in an address, and another script.
ODD_NAME = """../<b>'a'</b> "x"&y=%2F#部品"""
PATIENCE_SECONDS = 120


def client_of(address, **options):
    return httpx.Client(base_url=address, timeout=PATIENCE_SECONDS, trust_env=False, **options)


@contextmanager
def console_over(settings, exchange=None):
    """Yields a client of a console on a free port."""
    with (
        listen(settings.console.model_copy(update={"port": 0})) as listener,
        Store(settings.store) as store,
        serving(Console(settings, store, exchange), listener, threading.Event()) as address,
        client_of(address) as client,
    ):
        yield client


def address_of(process):
    """Of a command's console, once it has said where that is."""
    wait_until(lambda: re.search(r"The console is at .*\n", process.out), process)
    return re.search(r"The console is at (.*)", process.out)[1]


def copy_version(store, line, *, live=True):
    """Give a line, new or not, the model of the line `trays` as its next version."""
    files = store.models.read("trays", 1, store.models.manifest("trays", 1).sha256)
    version = store.models.add(line, files)
    if live:
        store.models.activate(line, version, by="test", reason="copied", kind="fit")
    return version


def inspect(client, data, **query):
    answer = client.post("/api/inspect", params={"timeout": PATIENCE_SECONDS, **query}, content=data)
    assert answer.status_code == 200, answer.text
    return answer.json()
