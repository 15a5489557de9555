"""Commands that guard the store against loss."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from normalworld.cli import options
from normalworld.cli.output import say
from normalworld.errors import SettingsError
lazy from normalworld.store.backup import back_up
lazy from normalworld.store.verify import verify as verify_store


def verify(
    repair: Annotated[
        bool, typer.Option("--repair", help="Set damaged files aside, and save what can be saved of them.")
    ] = False,
    source: Annotated[
        Path | None, typer.Option("--from", metavar="BACKUP", help="Take lost rows and files from here.")
    ] = None,
    as_json: options.Json = False,
    store: options.StoreFolder = None,
) -> None:
    """Check every checksum in the store. Exits with 1 if damage remains."""
    if source and not repair:
        raise SettingsError("--from changes the store, so it needs --repair")
    states = Counter[str]()
    for finding in verify_store(options.settings(store=store).store, repair=repair, backup=source):
        states[finding.state] += 1
        if finding.state != "sound" and as_json:
            print(json.dumps(finding._asdict(), default=str), flush=True)
        elif finding.state != "sound":
            say(finding.message)
    if not as_json:
        say("Checked: " + (", ".join(f"{count:,} {state}" for state, count in states.items()) or "no files"))
    raise typer.Exit(1 if states["damaged"] else 0)


def backup(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new folder, or an earlier backup.")],
    store: options.StoreFolder = None,
) -> None:
    """Copy the store, while workers write. A later run copies only what is new."""
    count = back_up(options.settings(store=store).store, folder)
    say(f"The backup in {folder} is up to date. Files copied: {count:,}")


COMMANDS = (verify, backup)
