"""Flags that several commands share, and what they turn into."""

import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
lazy from pydantic import ValidationError

from normalworld.cli.output import log_as_json
from normalworld.errors import SettingsError
lazy from normalworld.recipe import Recipe
lazy from normalworld.settings import Settings, describe, load_settings

Line = Annotated[str, typer.Argument(metavar="LINE", help="One product under one camera.")]
Pictures = Annotated[list[Path], typer.Argument(metavar="PATH...", help="Pictures, or folders of them.")]
StoreFolder = Annotated[Path | None, typer.Option("--store", help="The store's folder.")]
Broker = Annotated[str | None, typer.Option("--broker", metavar="HOST:PORT", help="The Kafka broker.")]
Device = Annotated[
    str | None, typer.Option("--device", help="cpu, cuda or cuda:N. A GPU is used if there is one.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else, one object a line.")]
Tags = Annotated[
    list[str] | None, typer.Option("--tag", metavar="NAME=VALUE", help="Stored with each image.")
]
Preset = Annotated[Literal["default", "fast", "paper"], typer.Option("--preset", help="The detector.")]
FalseRejectRate = Annotated[
    str | None,
    typer.Option(
        "--false-reject-rate",
        metavar="R",
        help="The share of good parts to reject, as 0.01 or 1%. [default: 1%; paper: 5%]",
    ),
]
Resolution = Annotated[
    int | None,
    typer.Option("--resolution", help="The side, in pixels, of a square as large as what the encoder sees."),
]
_BOX = "LEFT,TOP,RIGHT,BOTTOM"
Roi = Annotated[
    str | None, typer.Option("--roi", metavar=_BOX, help="Look only here. Fractions of the picture, 0 to 1.")
]
Ignore = Annotated[
    list[str] | None, typer.Option("--ignore", metavar=_BOX, help="Do not look here, as at a date code.")
]


def settings(**flags: Any) -> Settings:
    loaded = load_settings(**flags)
    if loaded.log_format == "json":
        log_as_json()
    return loaded


def recipe(
    preset: str, rate: str | None, resolution: int | None, roi: str | None, ignore: list[str] | None
) -> Recipe:
    given = {
        "preset": preset,
        "false_reject_rate": None if rate is None else _share(rate),
        "resolution": resolution,
        "roi": None if roi is None else _box(roi),
        "ignore": [_box(box) for box in ignore or ()],
    }
    try:
        return Recipe.model_validate(given)
    except ValidationError as error:
        raise SettingsError(describe(error)) from None


def _share(text: str) -> float:
    with suppress(ValueError):
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 < share < 1:
            return share
    raise SettingsError(f"{text!r} is not a rate between 0 and 1: write it as 0.01 or 1%")


def _box(text: str) -> list[str]:
    if text.count(",") != 3:
        raise SettingsError(f"{text!r} is not a region: write {_BOX}, such as 0.1,0.2,0.9,0.8")
    return text.split(",")


def tags(given: list[str] | None) -> dict[str, str]:
    pairs = [tag.encode(errors="backslashreplace").decode().partition("=") for tag in given or ()]
    for name, equals, _ in pairs:
        if not (name and equals):
            raise SettingsError(f"{name!r} is not a tag: write NAME=VALUE, such as lot=A17")
    return {name: value for name, _, value in pairs}


class _Wakeful(threading.Event):
    """A signal may reach any thread, but Python handles it only once the main thread wakes."""

    def wait(self, timeout: float | None = None) -> bool:
        while timeout is None and not super().wait(0.2):
            pass
        return super().wait(timeout)


def stop_on_signal() -> threading.Event:
    """An event that Ctrl-C or SIGTERM sets. A second signal ends the process at once."""
    stop = _Wakeful()

    def handle(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        # From another thread: the one that is interrupted may hold the event's lock.
        threading.Thread(target=stop.set).start()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
    return stop
