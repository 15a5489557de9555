"""Commands that serve the console."""

import gc
import sys
import threading
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from normalworld.cli import options, reports
from normalworld.cli.output import describe, progress_bars, say
from normalworld.errors import SettingsError
lazy from normalworld.api.demo import SUMMARY, Demo
lazy from normalworld.api.exchange import Exchange
lazy from normalworld.api.inspector import Inspector
lazy from normalworld.api.sources import images_from
lazy from normalworld.api.system import System
lazy from normalworld.console import monitor
lazy from normalworld.console.context import Console
lazy from normalworld.console.server import listen, serving, serving_beside
lazy from normalworld.recipe import Recipe
lazy from normalworld.settings import Settings
lazy from normalworld.store.store import Store
lazy from normalworld.transport.kafka import KafkaTransport

Host = Annotated[
    str | None,
    typer.Option(help="The console's address. Any but loopback needs a token. [default: 127.0.0.1]"),
]
Port = Annotated[
    int | None, typer.Option(min=0, max=65535, help="The console's port; 0 takes a free one. [default: 8080]")
]


def _settings(host: str | None, port: int | None, **flags: Any) -> Settings:
    given = {name: value for name, value in {"host": host, "port": port}.items() if value is not None}
    return options.settings(console=given or None, **flags)


def demo(
    parts: Annotated[int, typer.Option(min=1, help="How many trays to inspect for the summary.")] = 100,
    good: Annotated[int, typer.Option(min=1, help="How many good trays to learn from.")] = 100,
    seed: Annotated[int, typer.Option(min=0, help="Another seed gives other trays.")] = 0,
    preset: options.Preset = "default",
    stay: Annotated[
        bool | None,
        typer.Option(
            "--stay/--no-stay", help="Keep the line and the console running. [default: on a terminal]"
        ),
    ] = None,
    host: Host = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The console's port; 0 takes a free one.")] = 0,
    store: Annotated[Path | None, typer.Option(help="Keep the demo's store here, to query it later.")] = None,
    device: options.Device = None,
) -> None:
    """Run the whole system on a simulated packing line."""
    settings = _settings(host, port, device=device)
    stay = sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty() if stay is None else stay
    with listen(settings.console) as listener, Demo.open(settings, store, seed) as run:
        say(f"Learning from {good} good trays, each with three packed and ten loose parts.")
        with progress_bars() as progress:
            fitted = run.commission(good, Recipe(preset=preset), progress)
        stop = options.stop_on_signal() if stay else threading.Event()
        with System.running(run.inspector, stop) as system, serving_beside(system, listener) as address:
            say(*reports.commissioned(fitted), "", f"The console is at {address}")
            say(f"Inspecting {parts} trays while light, focus and position drift.")
            for decision in run.inspect(system, parts):
                say(f"{describe(decision):90}  [{decision.tags['truth']}]")
            if stop.is_set():
                return
            tally = run.tally()
            say(
                "",
                f"Caught {tally['caught']} of {tally['defects']} defects, "
                f"and rejected {tally['false_rejects']} of {tally['good']} good trays.",
                "",
                SUMMARY,
                "",
            )
            run.inspector.store.export(SUMMARY, "table", sys.stdout)
            if stay:
                run.carry_on(system)
                say(
                    "", f"The line keeps running until Ctrl-C. Watch it, and see why trays fail, at {address}"
                )
                stop.wait()


def run(
    feeds: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[LINE SOURCE]...",
            help="A line, and the folder to watch, the video file or the rtsp:// camera that feeds it.",
        ),
    ] = None,
    every: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Of video, take one frame in this time.")
    ] = None,
    tag: options.Tags = None,
    host: Host = None,
    port: Port = None,
    store: options.StoreFolder = None,
    broker: options.Broker = None,
    device: options.Device = None,
) -> None:
    """Run a worker, the scheduler and the console in one process, until Ctrl-C or SIGTERM."""
    feeds, tags = feeds or [], options.tags(tag)
    if len(feeds) % 2:
        raise SettingsError("give each line with its source, as in `normalworld run bottles incoming/`")
    settings, stop = (
        _settings(host, port, store=store, broker=broker, device=device),
        options.stop_on_signal(),
    )
    sources = [
        images_from(settings, line, source, tags=tags, every_seconds=every, stop=stop)
        for line, source in zip(feeds[::2], feeds[1::2], strict=True)
    ]
    with listen(settings.console) as listener, Inspector(settings) as inspector:
        # A mistyped name would otherwise store an error for every picture.
        for line in feeds[::2]:
            inspector.lines.check_commissioned(line)
        gc.freeze()  # as in `worker`
        with (
            System.running(inspector, stop) as system,
            serving_beside(system, listener) as address,
            monitor.serving(settings, system.ready),
        ):
            for images in sources:
                system.feed(images, heeds_stop=True)
            say(f"The console is at {address}")
            stop.wait()


def console(
    host: Host = None,
    port: Port = None,
    store: options.StoreFolder = None,
    broker: options.Broker = None,
    device: options.Device = None,
) -> None:
    """Serve the console and the HTTP API over a store, until Ctrl-C or SIGTERM."""
    settings, stop = (
        _settings(host, port, store=store, broker=broker, device=device),
        options.stop_on_signal(),
    )
    with listen(settings.console) as listener, Store(settings.store) as opened, ExitStack() as stack:
        exchange = (
            stack.enter_context(Exchange.over(KafkaTransport(settings), stop)) if settings.broker else None
        )
        context = Console(settings, opened, exchange, ready=lambda: not stop.is_set())
        with serving(context, listener, stop) as address, monitor.serving(settings, context.ready):
            say(f"The console is at {address}")
            # While requests are served already, so that the first review does not wait for torch.
            import_module("normalworld.api.explanation")
            stop.wait()


COMMANDS = (demo, run, console)
