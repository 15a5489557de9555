"""Commands that work on a line in this process."""

import json
import shlex
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from normalworld.cli import options, reports
from normalworld.cli.output import print_decisions, progress_bars, say
from normalworld.errors import ModelError
lazy from normalworld.api.drawing import draw
lazy from normalworld.api.explanation import explain as explain_picture
lazy from normalworld.api.inspector import Inspector
lazy from normalworld.files import find_pictures


def fit(
    line: options.Line,
    folder: Annotated[list[Path], typer.Argument(metavar="FOLDER", help="Pictures of good parts.")],
    preset: options.Preset = "default",
    false_reject_rate: options.FalseRejectRate = None,
    resolution: options.Resolution = None,
    roi: options.Roi = None,
    ignore: options.Ignore = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Start a new baseline for an existing line.")
    ] = False,
    as_json: options.Json = False,
    store: options.StoreFolder = None,
    device: options.Device = None,
) -> None:
    """Commission a line from pictures of good parts."""
    recipe = options.recipe(preset, false_reject_rate, resolution, roi, ignore)
    settings = options.settings(store=store, device=device)
    with Inspector(settings) as inspector, progress_bars() as progress:
        result = inspector.fit(line, folder, recipe, replace=replace, progress=progress)
    if as_json:
        card = result.card.model_dump(mode="json")
        print(json.dumps({"line": line, "model_version": result.version, "live": result.live, **card}))
    else:
        say(*reports.commissioned(result))
    if not result.live:
        approval = f"normalworld approve {shlex.quote(line)} {result.version}"
        raise ModelError(
            "this model is all but blind, so it has not gone live. Fit on more pictures, all of one product "
            f"under steady light; or run it as it is with `{approval}`"
        )


def inspect(
    line: options.Line,
    paths: options.Pictures,
    as_json: options.Json = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Score afresh and store nothing.")] = False,
    tag: options.Tags = None,
    store: options.StoreFolder = None,
    device: options.Device = None,
) -> None:
    """Give each picture a verdict, and store it."""
    settings, tags = options.settings(store=store, device=device), options.tags(tag)
    pictures = find_pictures(paths)
    with Inspector(settings) as inspector, progress_bars() as progress:
        advance = progress("Inspecting", len(pictures))
        with closing(inspector.inspect(line, pictures, tags=tags, dry_run=dry_run)) as batches:
            for batch in batches:
                print_decisions(batch, as_json)
                advance(len(batch))


def explain(
    line: options.Line,
    picture: Annotated[
        str, typer.Argument(metavar="PICTURE", help="A file, or the id of an inspected image.")
    ],
    out: Annotated[Path, typer.Option(help="Where to draw.")] = Path("explanation.png"),
    store: options.StoreFolder = None,
    device: options.Device = None,
) -> None:
    """Draw why a picture got its score, beside the nearest good example."""
    settings = options.settings(store=store, device=device)
    with Inspector(settings) as inspector:
        explanation = explain_picture(inspector, line, picture)
    draw(explanation, out)
    say(explanation.summary, f"Nearest good example: {explanation.nearest_name}. Drawn in {out}.")


COMMANDS = (fit, inspect, explain)
