"""Commands that work with a Kafka broker."""

import gc
import getpass
import itertools
import math
import sys
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from normalworld.cli import options
from normalworld.cli.output import complain, pictures, print_decisions, progress_bars, say
from normalworld.errors import SettingsError
lazy from normalworld.api.demo import commission_simulated
lazy from normalworld.api.following import follow
lazy from normalworld.api.inspector import Inspector
lazy from normalworld.api.sources import files_to_send, images_from, is_video
lazy from normalworld.console.monitor import serving
lazy from normalworld.jobs.loops import beside
lazy from normalworld.jobs.watch import keep_watch
lazy from normalworld.producers.simulated import PackingLine
lazy from normalworld.recipe import Recipe
lazy from normalworld.settings import check_line_name
lazy from normalworld.store.store import Store
lazy from normalworld.transport.kafka import KafkaTransport
lazy from normalworld.transport.local_broker import local_broker
lazy from normalworld.workers import routes
lazy from normalworld.workers.metrics import ready


def broker(
    folder: Annotated[Path, typer.Option(help="Where the broker keeps its topics.")] = Path(
        "normalworld-broker"
    ),
    port: Annotated[int, typer.Option(min=1, max=65535)] = 9092,
) -> None:
    """Run a local Apache Kafka broker until Ctrl-C. It needs Java 17, and Maven once."""
    with local_broker(folder, port) as address:
        stop = options.stop_on_signal()
        say(f"Kafka is ready. In other terminals: export NORMALWORLD_BROKER={address}")
        stop.wait()


def produce(
    line: options.Line,
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH...", help="Pictures or folders of them, or one video file or rtsp:// address."
        ),
    ],
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep sending what a camera saves in one folder.")
    ] = False,
    every: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Of a video, send one frame in this time.")
    ] = None,
    tag: options.Tags = None,
    broker: options.Broker = None,
) -> None:
    """Send pictures to the workers, waiting out any outage of the broker."""
    settings, line, tags = options.settings(broker=broker), check_line_name(line), options.tags(tag)
    video, sent, count = any(map(is_video, sources)), 0, 0
    if (video or watch) and (len(sources) > 1 or (video and watch)):
        raise SettingsError("give one folder with --watch, or one video or camera without it")
    if every is not None and not video:
        raise SettingsError("--every applies to a video file or an rtsp:// address")
    if video or watch:
        stop = options.stop_on_signal()
        images = images_from(settings, line, sources[0], tags=tags, every_seconds=every, stop=stop)
    else:
        images, count = files_to_send(settings, line, map(Path, sources), tags=tags)
    with KafkaTransport(settings).sender() as sender, progress_bars(shown=count > 0) as progress:
        advance = progress("Sending", count)
        if not count:
            complain(f"Sending pictures of line {line!r} to {settings.kafka.images_topic}")
        for image in images:
            sender.send(image)
            advance(1)
            sent += 1
    say(f"Sent {pictures(sent)} of line {line!r} to {settings.kafka.images_topic}.")


def simulate(
    line: options.Line,
    count: Annotated[int | None, typer.Option(min=1, help="How many trays. [default: until Ctrl-C]")] = None,
    rate: Annotated[float, typer.Option(min=0.001, help="Trays a second.")] = 2.0,
    good: Annotated[int, typer.Option(min=1, help="Good trays to fit the line on, if it is new.")] = 100,
    store: options.StoreFolder = None,
    broker: options.Broker = None,
) -> None:
    """Send the demo's trays to the workers, after fitting the line if it is new."""
    settings = options.settings(store=store, broker=broker)
    transport = KafkaTransport(settings)
    with Inspector(settings) as inspector, progress_bars() as progress:
        if inspector.store.models.live(line) is None:
            commission_simulated(inspector, line, PackingLine(), good, Recipe(), progress)
    stop, started = options.stop_on_signal(), time.monotonic()
    # Seeded by the clock, since the same trays sent again would be taken for resends.
    trays = itertools.islice(PackingLine(seed=time.time_ns()).images(line), count)
    with transport.sender() as sender:
        complain(f"Sending {rate:g} trays a second of line {line!r} to {settings.kafka.images_topic}")
        for number, image in enumerate(trays):
            if stop.wait(started + number / rate - time.monotonic()):
                break
            sender.send(image)


def worker(
    store: options.StoreFolder = None, broker: options.Broker = None, device: options.Device = None
) -> None:
    """Score the images of all lines from Kafka, until Ctrl-C or SIGTERM."""
    settings, stop = options.settings(store=store, broker=broker, device=device), options.stop_on_signal()
    transport = KafkaTransport(settings)
    with (
        serving(settings, ready),
        Inspector(settings) as inspector,
        beside(stop, partial(keep_watch, settings, inspector.store, stop)),
    ):
        # Each full collection would otherwise stop all threads for 0.1 s to walk torch's objects.
        gc.freeze()
        inspector.serve(transport, stop)


def changeover(
    source: Annotated[str | None, typer.Argument(metavar="[SOURCE]", help="A camera or a topic.")] = None,
    line: Annotated[str | None, typer.Argument(metavar="[LINE]", help="Its line from now on.")] = None,
    reason: Annotated[str, typer.Option(help="Why, for the record.")] = "",
    by: Annotated[str | None, typer.Option(help="Who, for the record. [default: your login]")] = None,
    store: options.StoreFolder = None,
) -> None:
    """Give a line the images of a camera or topic that name none. Without arguments, list the routes."""
    settings = options.settings(store=store)
    if source is not None and line is None:
        raise SettingsError(f"name the line that {source!r} is to feed")
    with Store(settings.store) as opened:
        if source is not None and line is not None:
            routes.Routes(opened, settings).record_settings()
            routes.change_over(opened, source, line, by=by or getpass.getuser(), reason=reason)
        found = routes.current(opened, settings)
    say(
        *[f"{name!r} feeds line {fed!r}" for name, fed in found.items()] or ["No camera or topic has a line."]
    )


def decisions(
    line: Annotated[str | None, typer.Option(help="Only this line's.")] = None,
    from_start: Annotated[
        bool, typer.Option("--from-start", help="Begin with the oldest that Kafka holds.")
    ] = False,
    count: Annotated[int | None, typer.Option(min=1, help="Stop after this many.")] = None,
    idle: Annotated[
        float | None, typer.Option(min=0, help="Stop after this many seconds without one.")
    ] = None,
    as_json: options.Json = False,
    broker: options.Broker = None,
) -> None:
    """Print decisions as the workers publish them."""
    settings = options.settings(broker=broker)
    with KafkaTransport(settings).reader(from_start=from_start) as reader:
        complain(f"Reading {settings.kafka.decisions_topic}" + " from now on" * (not from_start))
        stop, left = options.stop_on_signal(), count or sys.maxsize
        for batch in follow(reader, math.inf if idle is None else idle, line=line, stop=stop):
            print_decisions(batch[:left], as_json)
            if (left := left - len(batch)) <= 0:
                break


COMMANDS = (broker, produce, simulate, worker, decisions, changeover)
