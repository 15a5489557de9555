"""Posts events to a web address. The address may hold a secret, so no error ever quotes it."""

import base64
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.client import HTTPException
from typing import Any
from urllib import request
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit

from pydantic import SecretStr

from normalworld.errors import TransportError
from normalworld.records import Event

TIMEOUT_SECONDS = 10.0


class _NoRedirects(request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """Events go only where the user said."""


def target(webhook: SecretStr) -> tuple[str, dict[str, str]]:
    """The address without any login, and the headers of a request to it."""
    text, headers = (
        webhook.get_secret_value(),
        {"Content-Type": "application/json", "User-Agent": "normalworld"},
    )
    parts = urlsplit(text)
    if parts.username is not None:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(), headers


@contextmanager
def open_webhook(webhook: SecretStr) -> Iterator[Callable[[Event], None]]:
    (address, headers), opener = target(webhook), request.build_opener(_NoRedirects)

    def send(event: Event) -> None:
        post = request.Request(address, event.model_dump_json().encode(), headers)
        try:
            opener.open(post, timeout=TIMEOUT_SECONDS).close()
        except HTTPError as error:
            error.close()
            raise TransportError(f"the webhook answered with status {error.code}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise TransportError(f"the webhook cannot be reached ({_cause(error)})") from None

    yield send


def _cause(error: Exception) -> str:
    cause = getattr(error, "reason", error)
    # A complaint about a certificate names the host.
    if isinstance(cause, OSError) and not isinstance(cause, ssl.SSLError) and cause.strerror:
        return cause.strerror
    return type(cause).__name__
