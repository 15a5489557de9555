"""The pages. Each is rendered whole; the browser asks again for the parts that are live."""

from collections.abc import Collection

from fastapi import APIRouter, HTTPException, Request, Response

from normalworld.console import drift, flow, review, scores, versions
from normalworld.console.context import Context, ImageKey, KnownLine
from normalworld.console.rendering import page
from normalworld.store import cookbook
from normalworld.store.limits import Limits
from normalworld.workers import routes

_PICTURES = 8

router = APIRouter(include_in_schema=False)


@router.get("/")
def overview(request: Request, console: Context) -> Response:
    store = console.store
    lines, alerts = store.models.lines(), list(store.logs.alerts.current().values())
    flows = flow.flows(store, lines, others=True)
    return page(
        request,
        "overview.html",
        lines=[flow.status(store, line, flows.get(line), alerts) for line in lines],
        flagged={line: store.samples.keys(line, "flagged")[:-5:-1] for line in lines},
        strays=flows.get(None, flow.Flow()).counts.errors,
        alerts=sorted(alerts, key=lambda alert: alert.acknowledged is not None),
        routes=routes.current(store, console.settings),
        changeovers={each.source: each for each in store.logs.changeovers.read()},
    )


@router.get("/line")
def live(request: Request, console: Context, line: KnownLine, span: str = scores.LATEST) -> Response:
    store, span_names = console.store, _offered(span, [scores.LATEST, *scores.SPANS])
    alerts = store.logs.alerts.current().values()
    status = flow.status(store, line, flow.flows(store, [line]).get(line), alerts)
    if not (parts := scores.latest_parts(store, line, status.flow.last)):
        return page(request, "line.html", line=line, status=status, parts=[])
    counts, chart = (
        scores.over(store, line, scores.SPANS[span])
        if span in scores.SPANS
        else scores.of_parts(store, line, parts)
    )
    return page(
        request,
        "line.html",
        line=line,
        status=status,
        span=span,
        span_names=span_names,
        counts=counts,
        scores=chart,
        parts=parts[:15],
        pictures=scores.latest_pictures(store, line, _PICTURES),
    )


@router.get("/review")
def review_queue(request: Request, console: Context, line: KnownLine, key: ImageKey = "") -> Response:
    return page(request, "review.html", line=line, queue=review.queue(console.store, line, key))


@router.get("/drift")
def drift_charts(request: Request, console: Context, line: KnownLine, span: str = "") -> Response:
    store = console.store
    span = span or drift.usual_span(store, line)
    return page(
        request,
        "drift.html",
        line=line,
        span=span,
        span_names=_offered(span, drift.SPANS),
        drift=drift.drift(store, line, span),
        picture=next(store.samples.read(line, "sample", store.samples.keys(line, "sample")[-1:]), None),
        alerts=[
            alert
            for (of, name), alert in store.logs.alerts.current().items()
            if (of, name) == (line, "drift")
        ],
    )


@router.get("/models")
def models(request: Request, console: Context, line: KnownLine, before: int | None = None) -> Response:
    return page(request, "models.html", line=line, **versions.facts(console.store, line, before))


@router.get("/sql")
def sql(request: Request) -> Response:
    return page(request, "sql.html", cookbook=cookbook.queries(), limits=Limits())


def _offered(span: str, names: Collection[str]) -> Collection[str]:
    if span not in names:
        raise HTTPException(404, f"the span must be one of: {', '.join(names)}")
    return names
