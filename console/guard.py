"""Who may talk to the console: by which name, from which page, and with which token."""

import hmac
import ipaddress
import socket
from contextlib import suppress
from urllib.parse import urlencode, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from normalworld.errors import SettingsError
from normalworld.settings import ConsoleSettings

MIN_TOKEN_CHARACTERS = 16
_OPEN_PATHS = ("/login", "/api/login", "/healthz", "/readyz")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def check_exposure(settings: ConsoleSettings) -> None:
    if settings.token is None and not is_loopback(settings.host):
        raise SettingsError(
            f"the console needs a token to listen on {settings.host or 'every address'}: "
            "set NORMALWORLD_CONSOLE__TOKEN, such as to the output of `openssl rand -hex 16`"
        )
    if settings.token is not None and len(settings.token.get_secret_value()) < MIN_TOKEN_CHARACTERS:
        raise SettingsError(f"the console's token needs {MIN_TOKEN_CHARACTERS} characters or more")


class Token:
    """Browsers keep a digest of it, so that no cookie gives the token away."""

    def __init__(self, secret: str) -> None:
        self.session = _digest(secret.encode(errors="surrogateescape"))
        # Consoles on two ports of one host share their cookies.
        self.cookie = f"normalworld-{_digest(self.session.encode())[:8]}"

    def matches(self, given: bytes) -> bool:
        return hmac.compare_digest(_digest(given), self.session)

    def shown_by(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self.matches(given.encode("latin-1"))
        return hmac.compare_digest(request.cookies.get(self.cookie, "").encode(), self.session.encode())


def _digest(secret: bytes) -> str:
    return hmac.digest(secret, b"normalworld console", "sha256").hex()


class Guard:
    def __init__(self, app: ASGIApp, settings: ConsoleSettings, token: Token | None) -> None:
        self._app = app
        self._token = token
        own = () if is_loopback(settings.host) else (settings.host, socket.gethostname())
        self._names = {name.lower() for name in (*own, *settings.allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await (self._refusal(Request(scope)) or self._app)(scope, receive, send_guarded)

    def _refusal(self, request: Request) -> Response | None:
        path = request.scope["path"]
        if not self._is_ours(request):
            return _refuse(400, "the console is not known by this name: add it to console.allowed_hosts")
        if request.method not in ("GET", "HEAD") and _is_cross_site(request):
            return _refuse(403, "another site's page cannot post to the console")
        if not self._token or path in _OPEN_PATHS or path.startswith("/static/"):
            return None
        if self._token.shown_by(request):
            return None
        if request.method == "GET" and not path.startswith(("/api/", "/metrics")):
            asked = f"{path}?{request.url.query}".removesuffix("?")
            return RedirectResponse(f"/login?{urlencode({'then': asked})}", 303)
        detail = "sign in, or send the console's token as `Authorization: Bearer TOKEN`"
        return _refuse(401, detail, {"WWW-Authenticate": "Bearer"})

    def _is_ours(self, request: Request) -> bool:
        """Any site can point a name of its own at this address, and its pages could then read ours."""
        try:
            host = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
        except ValueError:
            return False
        return is_loopback(host) or host in self._names or host == request.scope["server"][0]


def _is_cross_site(request: Request) -> bool:
    """Programs send neither header. Browsers send the first only to loopback and over TLS."""
    headers = request.headers
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers["host"]


def _refuse(status: int, detail: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"detail": detail}, status, headers)
