"""Commands that run jobs and show alerts."""

import getpass
import sys
from pathlib import Path
from typing import Annotated

import typer

from normalworld.cli import options
from normalworld.cli.output import complain, say
from normalworld.errors import ModelError, SettingsError
lazy from normalworld.console.monitor import serving
lazy from normalworld.jobs.runs import Jobs, describe
lazy from normalworld.jobs.scheduler import run_scheduler
lazy from normalworld.records import JobName
lazy from normalworld.store.store import Store
lazy from normalworld.store.views import literal


def recalibrate(
    line: options.Line,
    as_json: options.Json = False,
    store: options.StoreFolder = None,
    device: options.Device = None,
) -> None:
    """Set a line's threshold from its recent pictures, if the checks allow it."""
    _run("recalibrate", line, as_json, store, device)


def refit(
    line: options.Line,
    as_json: options.Json = False,
    store: options.StoreFolder = None,
    device: options.Device = None,
) -> None:
    """Fit a line again on its recent and labelled pictures, if the checks allow it."""
    _run("refit", line, as_json, store, device)


def drift(
    line: options.Line,
    as_json: options.Json = False,
    store: options.StoreFolder = None,
    device: options.Device = None,
) -> None:
    """Measure how far a line has moved from its approved baseline."""
    _run("drift", line, as_json, store, device)


def compact(as_json: options.Json = False, store: options.StoreFolder = None) -> None:
    """Merge the store's small files."""
    _run("compact", None, as_json, store)


def expire(as_json: options.Json = False, store: options.StoreFolder = None) -> None:
    """Delete samples past their limit, replaced candidates and stale drafts."""
    _run("expire", None, as_json, store)


def _run(
    job: JobName, line: str | None, as_json: bool, folder: Path | None, device: str | None = None
) -> None:
    settings = options.settings(store=folder, device=device)
    with Store(settings.store) as store:
        if line is not None:
            store.models.check_known(line)
            if store.models.live(line) is None:
                raise ModelError(f"line {line!r} has no live model: approve one first")
        elif not store.root.exists():
            raise SettingsError(f"there is no store at {store.root}")
        run = Jobs(settings, store).run(job, line)
    if as_json:
        print(run.model_dump_json())
    if run.outcome == "failed":
        complain(f"Error: {describe(run)}")
        raise typer.Exit(1)
    if not as_json:
        say(describe(run))


def alerts(
    line: Annotated[str | None, typer.Argument(metavar="[LINE]", help="Only this line's.")] = None,
    acknowledge: Annotated[
        str | None, typer.Option(metavar="ALERT", help="Record that you have seen the alerts of this name.")
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="NAME", help="Who has. [default: your login name]")
    ] = None,
    cleared: Annotated[bool, typer.Option("--all", help="List cleared alerts too.")] = False,
    as_json: options.Json = False,
    store: options.StoreFolder = None,
) -> None:
    """List the alerts whose cause is still there, or acknowledge one."""
    with Store(options.settings(store=store).store) as opened:
        if line is not None:
            opened.models.check_known(line)
        if acknowledge is not None:
            current = [place for place in opened.logs.alerts.current() if line in (None, place[0])]
            if not (chosen := [of_line for of_line, name in current if name == acknowledge]):
                names = ", ".join(sorted({str(name) for _, name in current})) or "none"
                raise SettingsError(f"no alert {acknowledge!r} is open; the open ones are: {names}")
            who = (by or getpass.getuser()).encode(errors="backslashreplace").decode()
            for of_line in chosen:
                opened.logs.alerts.acknowledge(of_line, acknowledge, who)
        query = f"FROM alerts WHERE ({cleared} OR state <> 'cleared')"
        query += "" if line is None else f" AND line = {literal(line)}"
        query += " ORDER BY opened_at"
        if as_json:
            opened.export(query, "json", sys.stdout)
            return
        rows = opened.query(query).to_pylist()
    for row in rows:
        of_line = "" if row["line"] is None else f" on line {row['line']!r}"
        when = f"{row['opened_at']:%Y-%m-%d %H:%M} UTC"
        say(f"{when}  {row['state']:12}  {row['name']}{of_line}: {row['message']}")
    if not rows:
        say("There are no alerts.")


def scheduler(
    store: options.StoreFolder = None, broker: options.Broker = None, device: options.Device = None
) -> None:
    """Run each job when it is due, raise alerts and deliver events, until Ctrl-C or SIGTERM."""
    settings, stop = options.settings(store=store, broker=broker, device=device), options.stop_on_signal()
    with Store(settings.store) as opened, serving(settings, lambda: not stop.is_set()):
        complain(f"Running the jobs of {opened.root}")
        run_scheduler(settings, opened, stop)


COMMANDS = (recalibrate, refit, drift, compact, expire, alerts, scheduler)
