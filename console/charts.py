"""A chart, as static/charts.js draws it. Times are seconds since 1970."""

from typing import Literal

from pydantic import BaseModel

from normalworld.store.store import Store


class Series(BaseModel):
    label: str
    style: Literal["dots", "line", "limit"]
    # A colour of console.css.
    tone: Literal["good", "bad", "warn", "accent", "ink", "faint"]
    values: list[float | None]


class Chart(BaseModel):
    start: float
    end: float
    times: list[float]
    series: list[Series]
    # Upright lines, each with a short text.
    marks: list[tuple[float, str]]


def model_changes(store: Store, line: str, start: float) -> list[tuple[float, str]]:
    changes = ((each.activated_at.timestamp(), f"v{each.version}") for each in store.models.history(line))
    return [(time, text) for time, text in changes if time >= start]
