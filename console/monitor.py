"""Metrics and health checks of a process, for Prometheus and for whatever restarts it."""

import socket
import socketserver
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import make_wsgi_app

from normalworld.errors import SettingsError
from normalworld.settings import Settings


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: object) -> None:
        """Probes come every few seconds, and would bury the log."""


class _Server(socketserver.ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)


def readiness(ready: bool) -> tuple[HTTPStatus, str]:
    return (HTTPStatus.OK, "ready\n") if ready else (HTTPStatus.SERVICE_UNAVAILABLE, "not ready\n")


@contextmanager
def serving(settings: Settings, ready: Callable[[], bool]) -> Iterator[None]:
    """Serve /metrics, /healthz and /readyz meanwhile, if `metrics_port` is set."""
    host, port = settings.metrics_host, settings.metrics_port
    if port is None:
        yield
        return
    metrics = make_wsgi_app()

    def answer(request: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        match request["PATH_INFO"]:
            case "/metrics":
                return list(metrics(request, start))
            case "/healthz":
                status, text = HTTPStatus.OK, "alive\n"
            case "/readyz":
                status, text = readiness(ready())
            case _:
                status, text = HTTPStatus.NOT_FOUND, "try /metrics, /healthz or /readyz\n"
        start(f"{status.value} {status.phrase}", [("Content-Type", "text/plain")])
        return [text.encode()]

    try:
        server = _Server(host, port)
    except OSError as error:
        raise SettingsError(f"metrics cannot be served at {host}:{port}: {error.strerror}") from None
    with server:
        server.set_app(answer)
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
