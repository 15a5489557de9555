"""Commissioning a line: a first model, or a new baseline, from good pictures."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from normalworld.errors import ModelError
from normalworld.model import archive
from normalworld.model.engine import Engine
from normalworld.model.examples import read_examples
from normalworld.model.fitting import fit
from normalworld.model.model import Card
from normalworld.progress import Progress, silent
from normalworld.recipe import Recipe
from normalworld.settings import check_line_name
from normalworld.store.store import Store


@dataclass(frozen=True)
class Commissioned:
    line: str
    version: int
    card: Card
    # A model that is all but blind is stored, but does not go live unasked.
    live: bool


def commission(
    store: Store,
    engine: Engine,
    line: str,
    paths: Sequence[Path],
    recipe: Recipe,
    *,
    by: str,
    replace: bool = False,
    progress: Progress = silent,
) -> Commissioned:
    previous = store.models.in_force(check_line_name(line))
    if previous is not None and not replace:
        raise ModelError(
            f"line {line!r} already runs version {previous.version}: add --replace to start a new baseline"
        )
    examples = read_examples(engine, recipe, paths, progress)
    model, _, anchors, challenge, probes = fit(engine, recipe, examples, progress)
    files = (
        archive.pack("examples", anchors)
        | archive.pack("challenge", challenge)
        | archive.pack("probes", probes)
    )
    version = store.models.add(line, model.to_files() | files)
    if not model.card.blind:
        store.models.activate(line, version, by=by, reason="fit", kind="fit", expected=previous)
    return Commissioned(line, version, model.card, live=not model.card.blind)
