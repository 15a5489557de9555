"""The SQL box: one SELECT, confined to the store, and limited in time, memory, rows and number."""

import io
import json
import threading
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel, Field

from normalworld.console.context import Console, Context
from normalworld.store.export import Form
from normalworld.store.limits import Limits

AT_ONCE = 2
SHOWN_ROWS = 1000
_SHOWN = Limits(rows=SHOWN_ROWS + 1, truncate=True, answer_bytes=8 * 2**20)
_SHOWN_CHARACTERS = 500

router = APIRouter(prefix="/api", tags=["queries"])


class Question(BaseModel):
    sql: str = Field(min_length=1, description="One SELECT, in DuckDB's dialect.")


class Table(BaseModel):
    """For reading: values are text, cut short where long."""

    columns: list[str]
    rows: list[list[str | None]]
    more: bool = Field(description=f"Whether there are more than these {SHOWN_ROWS} rows.")


@router.post("/sql")
def table(request: Request, console: Context, question: Question) -> Table:
    """The first rows of the answer."""
    text = _answer(request, console, question, "json", _SHOWN)
    found = [json.loads(row) for row in text.split("\n")[:-1]]
    return Table(
        columns=list(found[0]) if found else [],
        rows=[list(map(_cell, row.values())) for row in found[:SHOWN_ROWS]],
        more=len(found) > SHOWN_ROWS,
    )


@router.post("/sql.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
def csv(request: Request, console: Context, question: Question) -> Response:
    """The whole answer. One that is too long is refused, never cut."""
    return Response(_answer(request, console, question, "csv", Limits()), media_type="text/csv")


def _answer(request: Request, console: Console, question: Question, form: Form, limits: Limits) -> str:
    places: threading.Semaphore = request.app.state.querying
    if not places.acquire(blocking=False):
        raise HTTPException(429, f"{AT_ONCE} queries are running already", {"Retry-After": "2"})
    try:
        out = io.StringIO(newline="")
        console.store.export(question.sql, form, out, limits=limits)
        return out.getvalue()
    finally:
        places.release()


def _cell(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1e5 else f"{value:.15g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"
