"""The console as an ASGI application."""

import threading
from http import HTTPStatus

import anyio
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from normalworld.console import actions, inspection, pages, queries, review, session
from normalworld.console.context import Console
from normalworld.console.guard import Guard, Token
from normalworld.console.monitor import readiness
from normalworld.console.rendering import page
from normalworld.errors import ConflictError, NormalworldError, StoreError, TransportError, WeightsError

# Of every request but one with a picture.
MAX_BODY_BYTES = 128 * 2**10


def build(console: Console) -> FastAPI:
    settings = console.settings
    app = FastAPI(
        title="normalworld",
        version="1",
        openapi_url="/api/openapi.json",
        # Both pages would load their scripts from the internet.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        max_body_size=MAX_BODY_BYTES,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    secret = settings.console.token
    app.state.console = console
    app.state.token = Token(secret.get_secret_value()) if secret else None
    app.state.explaining = anyio.Lock()
    app.state.querying = threading.Semaphore(queries.AT_ONCE)
    app.add_middleware(Guard, settings=settings.console, token=app.state.token)

    app.include_router(inspection.router(console.exchange, settings.max_image_bytes))
    for module in (actions, review, queries, pages, session):
        app.include_router(module.router)
    # In an editable installation the files are links.
    app.mount("/static", StaticFiles(packages=[(__package__, "static")], follow_symlink=True))

    @app.get("/healthz", tags=["monitoring"], response_class=PlainTextResponse)
    async def health() -> str:
        return "alive\n"

    @app.get("/readyz", tags=["monitoring"], response_class=PlainTextResponse)
    async def ready() -> Response:
        status, text = readiness(console.ready())
        return PlainTextResponse(text, status)

    @app.get("/metrics", tags=["monitoring"], response_class=PlainTextResponse)
    def metrics() -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    for kind in (HTTPException, RequestValidationError, NormalworldError):
        app.add_exception_handler(kind, _refuse)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    """Programs get `{"detail": TEXT}`, and people get a page."""
    status, detail, headers = HTTPStatus.BAD_REQUEST, str(error), None
    match error:
        case HTTPException():
            status, detail, headers = HTTPStatus(error.status_code), error.detail, error.headers
        case RequestValidationError():
            # Without the input, which may be a token.
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5])
            status, detail = HTTPStatus.UNPROCESSABLE_ENTITY, "; ".join(problems)
        case ConflictError():
            status = HTTPStatus.CONFLICT
        case StoreError() | TransportError() | WeightsError():
            status = HTTPStatus.SERVICE_UNAVAILABLE
    detail = detail.encode(errors="backslashreplace").decode()
    if request.scope["path"].startswith("/api/"):
        return JSONResponse({"detail": detail}, status, headers)
    return page(request, "refusal.html", status, status=status, detail=detail)
