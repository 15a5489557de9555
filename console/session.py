"""Signing a browser in and out."""

import re
from typing import Annotated

from fastapi import APIRouter, Body, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from normalworld.console.guard import Token
from normalworld.console.rendering import page

_COOKIE_SECONDS = 30 * 86_400

router = APIRouter(include_in_schema=False)


@router.get("/login")
async def login_page(request: Request, then: str = "/") -> Response:
    # One of our pages, never another site.
    then = then if re.fullmatch(r"/[a-z]*(\?[!-~]*)?", then) else "/"
    token: Token | None = request.app.state.token
    if token is None or token.shown_by(request):
        return RedirectResponse(then, 303)
    return page(request, "login.html", then=then)


@router.post("/api/login", status_code=204)
async def login(request: Request, response: Response, token: Annotated[str, Body(embed=True)]) -> None:
    ours: Token | None = request.app.state.token
    if ours is None or not ours.matches(token.encode(errors="replace")):
        raise HTTPException(401, "that is not the console's token", {"WWW-Authenticate": "Bearer"})
    secure = request.headers.get("origin", "").startswith("https:")
    response.set_cookie(ours.cookie, ours.session, _COOKIE_SECONDS, secure=secure, httponly=True)


@router.post("/api/logout", status_code=204)
async def logout(request: Request, response: Response) -> None:
    if token := request.app.state.token:
        response.delete_cookie(token.cookie)
