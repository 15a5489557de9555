"""The templates, and how they word figures and addresses."""

import shlex
from typing import Any
from urllib.parse import urlencode

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse

from normalworld.api.reasons import MEANINGS, in_words

_NOTHING = "\N{EN DASH}"
_SHOWN_CHARACTERS = 40


def page(request: Request, template: str, status_code: int = 200, **facts: Any) -> HTMLResponse:
    return HTMLResponse(_TEMPLATES.get_template(template).render(request=request, **facts), status_code)


def _url(path: str, **query: object) -> str:
    return f"{path}?{urlencode({name: value for name, value in query.items() if value is not None})}"


def _number(value: float | None, places: int) -> str:
    return _NOTHING if value is None else f"{value:,.{places}f}"


def _yield_percent(counts: Any) -> str:
    """Rounded down, so that 100 means every part."""
    return _number(1000 * counts.accepts // counts.parts / 10 if counts.parts else None, 1)


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + "." * (text[-1:] not in ".?!")


def _tail(text: str) -> str:
    """Ids are often paths, which differ at the end."""
    return text if len(text) <= _SHOWN_CHARACTERS else f"…{text[1 - _SHOWN_CHARACTERS :]}"


def _page_of_alert(name: str) -> str:
    return {"rejects": "/review", "drift": "/drift", "held": "/models", "model": "/models"}.get(name, "/line")


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.globals.update(
    url=_url, in_words=in_words, page_of_alert=_page_of_alert, nothing=_NOTHING, meanings=MEANINGS
)
_TEMPLATES.filters.update(
    number=_number, yield_percent=_yield_percent, sentence=_sentence, tail=_tail, shell=shlex.quote
)
