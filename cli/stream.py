"""Commands that work with a Kafka broker."""

import itertools
import math
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from normalworld.cli import options
from normalworld.cli.output import complain, pictures, print_decisions, progress_bars, say
from normalworld.errors import SettingsError

_POLL_SECONDS = 0.2


def broker(
    folder: Annotated[Path, typer.Option(help="Where the broker keeps its topics.")] = Path(
        "normalworld-broker"
    ),
    port: Annotated[int, typer.Option(min=1, max=65535)] = 9092,
) -> None:
    """Run a local Apache Kafka broker until Ctrl-C. It needs Java 17, and Maven once."""
    from normalworld.transport.local_broker import local_broker

    with local_broker(folder, port) as address:
        stop = options.stop_on_signal()
        say(f"Kafka is ready. In other terminals: export NORMALWORLD_BROKER={address}")
        stop.wait()


def produce(
    line: options.Line, paths: options.Pictures, tag: options.Tags = None, broker: options.Broker = None
) -> None:
    """Send pictures to the workers."""
    from normalworld.files import find_pictures
    from normalworld.producers.folder import folder_images
    from normalworld.settings import check_line_name
    from normalworld.transport.kafka import KafkaTransport

    settings, tags, files = options.settings(broker=broker), options.tags(tag), find_pictures(paths)
    if not files:
        raise SettingsError("there are no pictures to send in the folders given")
    images = folder_images(check_line_name(line), files, tags=tags, max_bytes=settings.max_image_bytes)
    with KafkaTransport(settings).sender() as sender, progress_bars() as progress:
        advance = progress("Sending", len(files))
        for image in images:
            sender.send(image)
            advance(1)
    say(f"Sent {pictures(len(files))} of line {line!r} to {settings.kafka.images_topic}.")


def simulate(
    line: options.Line,
    count: Annotated[int | None, typer.Option(min=1, help="How many trays. [default: until Ctrl-C]")] = None,
    rate: Annotated[float, typer.Option(min=0.001, help="Trays a second.")] = 2.0,
    good: Annotated[int, typer.Option(min=1, help="Good trays to fit the line on, if it is new.")] = 100,
    store: options.StoreFolder = None,
    broker: options.Broker = None,
) -> None:
    """Send the demo's trays to the workers, after fitting the line if it is new."""
    from normalworld.api.demo import commission_simulated
    from normalworld.api.inspector import Inspector
    from normalworld.producers.simulated import PackingLine
    from normalworld.recipe import Recipe
    from normalworld.transport.kafka import KafkaTransport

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
    from normalworld.transport.kafka import KafkaTransport

    settings, stop = options.settings(store=store, broker=broker, device=device), options.stop_on_signal()
    transport = KafkaTransport(settings)
    from normalworld.api.inspector import Inspector

    with Inspector(settings) as inspector:
        inspector.serve(transport, stop)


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
    from normalworld.transport.kafka import KafkaTransport

    settings = options.settings(broker=broker)
    with KafkaTransport(settings).reader(from_start=from_start) as reader:
        complain(f"Reading {settings.kafka.decisions_topic}" + " from now on" * (not from_start))
        stop, left, heard = options.stop_on_signal(), count or sys.maxsize, time.monotonic()
        while left and not stop.is_set():
            if batch := [found for found in reader.poll(_POLL_SECONDS) if line in (None, found.line)][:left]:
                print_decisions(batch, as_json)
                left, heard = left - len(batch), time.monotonic()
            elif time.monotonic() - heard > (math.inf if idle is None else idle):
                break


COMMANDS = (broker, produce, simulate, worker, decisions)
