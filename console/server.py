"""The console on a port, beside whatever else the process does."""

import socket
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import uvicorn

from normalworld.api.parts import Part
from normalworld.console.app import build
from normalworld.console.context import Console
from normalworld.console.guard import check_exposure
from normalworld.errors import SettingsError
from normalworld.settings import ConsoleSettings
lazy from normalworld.api.system import System

# For the requests in hand, once the process is told to stop.
_GRACE_SECONDS = 5


def listen(settings: ConsoleSettings) -> socket.socket:
    """Take the port. This comes first, so that a bad address is known before any model is loaded."""
    check_exposure(settings)
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=1024)
    except OSError as error:
        raise SettingsError(
            f"the console cannot listen there, so choose another --port or --host: {error.strerror}"
        ) from None
    # Connections inherit it. Otherwise each answer's body would wait 40 ms for its head to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serving(console: Console, listener: socket.socket, on_failure: threading.Event) -> Iterator[str]:
    """Yields the console's address."""
    config = uvicorn.Config(
        build(console),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    host, port = listener.getsockname()[:2]
    host = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    server = uvicorn.Server(config)
    part = Part("console", lambda: server.run([listener]), on_failure)
    try:
        yield f"http://{host}:{port}"
    finally:
        server.should_exit = True
        part.finish()


def serving_beside(system: System, listener: socket.socket) -> AbstractContextManager[str]:
    """With the store, the device and the worker of this process."""
    inspector = system.inspector
    console = Console(inspector.settings, inspector.store, system.exchange, inspector.engine, system.ready)
    return serving(console, listener, system.stop)
