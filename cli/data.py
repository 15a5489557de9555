"""Commands that answer questions."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from normalworld.cli import options, reports
from normalworld.cli.output import complain, progress_bars, say
from normalworld.errors import SettingsError
lazy from normalworld.evaluation.dataset import Dataset
lazy from normalworld.evaluation.evaluate import evaluate as evaluate_preset
lazy from normalworld.evaluation.report import check_report, write_report
lazy from normalworld.model.engine import Engine
lazy from normalworld.store.store import Store


def sql(
    query: Annotated[
        str | None, typer.Argument(metavar="QUERY", help="One SELECT, in DuckDB's dialect.")
    ] = None,
    as_json: options.Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    views: Annotated[
        bool, typer.Option("--views", help="Print the views and macros, for plain DuckDB.")
    ] = False,
    store: options.StoreFolder = None,
) -> None:
    """Query verdicts, drift, models and alerts. `SHOW TABLES` lists the views."""
    if as_json and as_csv:
        raise SettingsError("give --json or --csv, not both")
    if (query is None) != views:
        raise SettingsError('give either a query, such as "SELECT count(*) FROM inspections", or --views')
    with Store(options.settings(store=store).store) as opened:
        if not opened.root.exists():
            complain(f"There is no store at {opened.root} yet, so the views are empty.")
        if query is None:
            print(opened.view_sql(), end="")
        else:
            opened.export(query, "json" if as_json else "csv" if as_csv else "table", sys.stdout)


def evaluate(
    dataset: Annotated[Path, typer.Argument(metavar="DATASET", help="A folder with train/good and test/*.")],
    preset: options.Preset = "default",
    shots: Annotated[
        int | None, typer.Option(help="Fit on only this many pictures, drawn at random.")
    ] = None,
    seed: Annotated[int, typer.Option(help="For --shots.")] = 0,
    report: Annotated[
        Path | None, typer.Option(help="Also run the paper's studies, into this HTML file.")
    ] = None,
    false_reject_rate: options.FalseRejectRate = None,
    resolution: options.Resolution = None,
    roi: options.Roi = None,
    ignore: options.Ignore = None,
    as_json: options.Json = False,
    device: options.Device = None,
) -> None:
    """Measure a preset on labelled pictures. Nothing is stored."""
    recipe, pictures = (
        options.recipe(preset, false_reject_rate, resolution, roi, ignore),
        Dataset.read(dataset),
    )
    pictures = pictures if shots is None else pictures.with_shots(shots, seed)
    if report:
        check_report(report)
    engine = Engine(options.settings(device=device))
    with progress_bars() as progress:
        result = evaluate_preset(engine, recipe, pictures, progress)
    if as_json:
        print(result.model_dump_json(), flush=True)
    else:
        say(*reports.evaluation(result))
    if report:
        with progress_bars() as progress:
            write_report(engine, pictures, result, report, progress)
        complain(f"The studies are in {report}")


COMMANDS = (sql, evaluate)
