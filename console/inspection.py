"""A picture in, its decision out, over HTTP."""

import asyncio
import uuid
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field
from starlette.requests import ClientDisconnect

from normalworld.api.exchange import Exchange
from normalworld.messages import Decision, Image
from normalworld.settings import check_line_name

# Beyond either, a request is refused at once, before its picture is read.
MOST_PICTURES = 256
MOST_BYTES = 512 * 2**20

_BODY = {"required": True, "content": {"image/*": {"schema": {"type": "string", "format": "binary"}}}}
_REFUSALS: dict[int | str, dict[str, Any]] = {
    413: {"description": "The picture is larger than `max_image_bytes`."},
    429: {"description": "Too many pictures are waiting. Send it again shortly."},
    503: {"description": "There is no worker, the broker refused the picture, or the console stopped."},
    504: {"description": "No decision came in time. The picture may still be judged."},
}


class About(BaseModel):
    model_config = ConfigDict(extra="forbid")

    line: Annotated[str | None, Field(description="Without it, the tag `camera` must have a route.")] = None
    image_id: Annotated[
        str | None, Field(min_length=1, max_length=1000, description="By default, a random one.")
    ] = None
    captured_at: AwareDatetime | None = None
    tag: Annotated[
        list[Annotated[str, Field(pattern="^[^=]+=", max_length=400)]],
        Field(max_length=32, description="`NAME=VALUE`, such as `lot=A17`. Repeatable."),
    ] = []
    timeout: Annotated[float, Field(gt=0, le=300, description="Seconds to wait for the decision.")] = 30


def router(exchange: Exchange | None, max_image_bytes: int) -> APIRouter:
    routes = APIRouter(prefix="/api", tags=["inspection"])
    # The sizes of the pictures in hand. Only the event loop's thread touches it.
    in_hand: list[int] = []

    @routes.post(
        "/inspect", max_body_size=max_image_bytes, responses=_REFUSALS, openapi_extra={"requestBody": _BODY}
    )
    async def inspect(request: Request, about: Annotated[About, Query()]) -> Decision:
        """Judge and store the picture that is the body. Any verdict, `error` too, comes with status 200."""
        if exchange is None:
            raise HTTPException(
                503, "this console has no worker: use `normalworld run`, or give it a broker with --broker"
            )
        line = None if about.line is None else check_line_name(about.line)
        size = min(int(request.headers.get("content-length", max_image_bytes)), max_image_bytes)
        if in_hand and (len(in_hand) >= MOST_PICTURES or sum(in_hand) + size > MOST_BYTES):
            raise HTTPException(429, f"{len(in_hand)} pictures are waiting already", {"Retry-After": "1"})
        in_hand.append(size)
        try:
            async with asyncio.timeout(about.timeout):
                tags = dict(tag.split("=", 1) for tag in about.tag)
                data = await request.body()
                image = Image(line, about.image_id or uuid.uuid4().hex, data, about.captured_at, tags=tags)
                return await asyncio.wrap_future(exchange.submit(image))
        except TimeoutError:
            raise HTTPException(504, f"no decision came within {about.timeout:g} s") from None
        except asyncio.CancelledError:
            raise HTTPException(503, "the console stopped before a decision came") from None
        except ClientDisconnect:
            raise HTTPException(400, "the picture broke off") from None
        finally:
            in_hand.remove(size)

    return routes
