"""What the pages and the HTTP API work with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from fastapi import Depends, HTTPException, Query, Request

from normalworld.api.exchange import Exchange
from normalworld.errors import ModelError
from normalworld.settings import Settings
from normalworld.store.store import Store
lazy from normalworld.api.explanation import Explainer
lazy from normalworld.model.engine import Engine

# A dataclass evaluates its annotations, which would import torch. An alias waits.
type _Engine = Engine


@dataclass(frozen=True)
class Console:
    settings: Settings
    store: Store
    # Without one, no picture can be inspected.
    exchange: Exchange | None = None
    # That of a worker in this process.
    engine: _Engine | None = None
    ready: Callable[[], bool] = lambda: True

    @cached_property
    def explainer(self) -> Explainer:
        return Explainer(self.store, self.engine or Engine(self.settings))


async def _console(request: Request) -> Console:
    console: Console = request.app.state.console
    return console


Context = Annotated[Console, Depends(_console)]


def _known(console: Context, line: str) -> str:
    try:
        console.store.models.check_known(line)
    except ModelError as error:
        raise HTTPException(404, str(error)) from None
    return line


# Names go in the query string, where no slash or dot in them means anything.
KnownLine = Annotated[str, Depends(_known)]
ImageKey = Annotated[str, Query(pattern="^[0-9a-f]{32}$", description="The column `key` of `inspections`.")]
