"""Commands by which people steer a line's model."""

import getpass
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from normalworld.cli import options
from normalworld.cli.output import say
lazy from normalworld.jobs import approval
lazy from normalworld.jobs.feedback import give_with_file
lazy from normalworld.store.store import Store
lazy from normalworld.store.views import literal

Reason = Annotated[str, typer.Option(help="Recorded, with your name and the time.")]
By = Annotated[str | None, typer.Option(metavar="NAME", help="Who decides. [default: your login name]")]


def models(line: options.Line, as_json: options.Json = False, store: options.StoreFolder = None) -> None:
    """List a line's model versions."""
    with Store(options.settings(store=store).store) as opened:
        opened.models.check_known(line)
        query = f"FROM models WHERE line = {literal(line)} ORDER BY version"
        opened.export(query, "json" if as_json else "table", sys.stdout)


def approve(
    line: options.Line,
    version: Annotated[
        int | None, typer.Argument(metavar="[VERSION]", help="As `models` lists it. [default: the held one]")
    ] = None,
    reason: Reason = "approved",
    by: By = None,
    store: options.StoreFolder = None,
) -> None:
    """Make a model version live, and the baseline that drift is measured from."""
    with Store(options.settings(store=store).store) as opened:
        activation = approval.approve(opened, line, version, by=by or getpass.getuser(), reason=reason)
    say(f"Line {line!r} runs version {activation.version}.")


def rollback(
    line: options.Line, reason: Reason = "rolled back", by: By = None, store: options.StoreFolder = None
) -> None:
    """Undo the latest promotion or approval, and hold all candidates until the next approval."""
    with Store(options.settings(store=store).store) as opened:
        activation = approval.rollback(opened, line, by=by or getpass.getuser(), reason=reason)
    say(
        f"Line {line!r} runs version {activation.version} in place of {activation.previous_version}.",
        f"Jobs will hold their candidates until you `approve` a version, such as {activation.version}.",
    )


def feedback(
    line: options.Line,
    image: Annotated[str, typer.Argument(metavar="IMAGE", help="The id of an inspected image, or its file.")],
    label: Annotated[
        Literal["good", "defective", "none"],
        typer.Argument(metavar="good|defective|none", help="`none` takes an earlier label back."),
    ],
    picture: Annotated[Path | None, typer.Option(help="The image's file, if its id is not its path.")] = None,
    reason: Reason = "",
    by: By = None,
    as_json: options.Json = False,
    store: options.StoreFolder = None,
    device: options.Device = None,
) -> None:
    """Mark an inspected part as good or defective."""
    settings = options.settings(store=store, device=device)
    with Store(settings.store) as opened:
        stored = give_with_file(opened, settings, line, image, label, by=by, reason=reason, picture=picture)
    if as_json:
        print(stored.model_dump_json())
    elif label == "none":
        say(f"{stored.image_id} has no label now. The next refit goes without it.")
    elif stored.kept:
        say(f"{stored.image_id} is marked {label}. The next refit takes it into account.")
    else:
        say(f"{stored.image_id} is marked {label}, but its picture was not kept: add --picture to teach it.")


COMMANDS = (models, approve, rollback, feedback)
