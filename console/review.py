"""The queue of rejects and near misses that nobody has marked, and the pictures of each."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import anyio
import numpy as np
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field

from normalworld.console.context import Context, ImageKey, KnownLine
from normalworld.console.flow import moment, rows
from normalworld.jobs.feedback import in_force
from normalworld.records import Label
from normalworld.store.samples import Sample
from normalworld.store.store import Store
from normalworld.store.views import literal
lazy from normalworld.api.explanation import Explanation
lazy from normalworld.images import to_jpeg

_SHOWN = 8
_OVERLAY_ZOOM = 2

router = APIRouter(prefix="/api", tags=["review"])


@dataclass(frozen=True)
class Queue:
    waiting: int
    shown: list[Sample]
    # The part on show, as a row of `inspections`, and the keys of the waiting ones on either side of it.
    part: dict[str, Any] | None
    flagged: bool
    label: Label | None
    newer: str | None
    older: str | None


def queue(store: Store, line: str, key: str | None) -> Queue:
    """Latest first, around the part with this key or else from the start."""
    flagged, labels = store.samples.keys(line, "flagged")[::-1], in_force(store, line)
    waiting = [each for each in flagged if each not in labels]
    key = key or next(iter(waiting), "")
    place = flagged.index(key) if key in flagged else 0
    newer = [each for each in flagged[:place] if each not in labels]
    older = [each for each in waiting[len(newer) :] if each != key]
    first = max(min(len(newer) - 2, len(waiting) - _SHOWN), 0)
    sample = store.samples.find(line, key)
    return Queue(
        waiting=len(waiting),
        shown=list(store.samples.read(line, "flagged", waiting[first : first + _SHOWN])),
        part=_inspection(store, sample) if sample else None,
        flagged=key in flagged,
        label=labels.get(key),
        newer=newer[-1] if newer else None,
        older=older[0] if older else None,
    )


def _inspection(store: Store, sample: Sample) -> dict[str, Any] | None:
    """A picture can be kept just before its row is, or by a worker whose row lost to another's."""
    select = f"""SELECT key, image_id, content_hash, verdict, score, threshold, model_version, branch, tags,
                        regions[1].name AS region, decided_at
                 FROM inspections WHERE key = {literal(sample.key)}"""
    found = rows(store, f"{select} AND decided_at = {moment(sample.decided_at)}") or rows(store, select)
    return found[0] if found else None


def _kept(store: Store, line: str, key: str) -> Sample:
    if sample := store.samples.find(line, key):
        return sample
    raise HTTPException(404, "this picture is not kept; only recent rejects, near misses and a sample are")


@router.get("/picture", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
def picture(console: Context, line: KnownLine, key: ImageKey) -> Response:
    """A kept picture, as the encoder saw it."""
    jpeg = _kept(console.store, line, key).picture
    return Response(jpeg, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=86400"})


class Why(BaseModel):
    summary: str
    heat: str = Field(description="A `data:` URL of a PNG, to lay over the kept picture.")
    nearest: str = Field(description="A `data:` URL of the most similar good example.")
    nearest_name: str


@router.get("/explanation")
async def explanation(request: Request, console: Context, line: KnownLine, key: ImageKey) -> Why:
    """Why a kept picture got its score."""

    def work() -> Why:
        found = console.explainer.of_sample(_kept(console.store, line, key))
        return Why(
            summary=found.summary,
            heat=_data_url("png", _overlay(found)),
            nearest=_data_url("jpeg", to_jpeg(found.nearest)),
            nearest_name=found.nearest_name,
        )

    # One at a time, and none for a page that has been left: the line needs the cores.
    turn: anyio.Lock = request.app.state.explaining
    async with turn:
        if await request.is_disconnected():
            raise HTTPException(408)
        return await run_in_threadpool(work)


def _overlay(found: Explanation) -> bytes:
    height, width = (_OVERLAY_ZOOM * side for side in found.picture.shape[:2])
    image = Image.fromarray((255 * found.overlay()).astype(np.uint8))
    image = image.resize((width, height), Image.Resampling.BICUBIC)
    left, top, right, bottom = found.roi
    corners = (np.reshape(found.regions[0].box, (2, 2)) - (left, top)) / (right - left, bottom - top)
    box = (corners * (width - 1, height - 1)).ravel().tolist()
    ImageDraw.Draw(image).rounded_rectangle(box, width // 80, outline="cyan", width=max(width // 200, 1))
    encoded = io.BytesIO()
    image.save(encoded, "PNG", compress_level=1)
    return encoded.getvalue()


def _data_url(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
