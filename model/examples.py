"""From files of good pictures to their features."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from normalworld.errors import ModelError, PictureError
from normalworld.images import Framing, decode, survey
from normalworld.model.engine import Engine
from normalworld.model.features import Features, evenly
from normalworld.model.fitting import Examples
from normalworld.model.lanes import one_core_each
from normalworld.model.presets import PRESETS, choose_framing
from normalworld.progress import Progress, silent
from normalworld.recipe import Recipe

# More add little, and each takes a megabyte of memory several times over.
MAX_PICTURES = 1000
_NAMED_FAULTS = 10


def read_examples(
    engine: Engine, recipe: Recipe, paths: Sequence[Path], progress: Progress = silent
) -> Examples:
    """Choose the framing and encode the pictures; of more than `MAX_PICTURES`, that many, evenly spaced."""
    if not paths:
        raise ModelError("there are no pictures to fit on: give a folder with pictures of good parts")
    paths = [paths[index] for index in evenly(len(paths), MAX_PICTURES)]
    framing = choose_framing(recipe, _read_all(survey, paths))
    features = read_features(engine, recipe, framing, paths, progress)
    folder = os.path.commonpath([path.parent for path in paths])
    names = [os.fsencode(path.relative_to(folder)).decode(errors="replace") for path in paths]
    return Examples(names, framing, features)


def read_features(
    engine: Engine, recipe: Recipe, framing: Framing, paths: Sequence[Path], progress: Progress = silent
) -> Features:
    extractor = engine.extractor(engine.backbone(PRESETS[recipe.preset]), framing)
    pictures = _read_all(partial(decode, framing=framing), paths, progress("Reading", len(paths)))
    return engine.encode(extractor, torch.from_numpy(np.stack(pictures)), progress("Encoding", len(paths)))


def _read_all[T](
    read: Callable[[bytes], T], paths: Sequence[Path], advance: Callable[[int], None] | None = None
) -> list[T]:
    """Read every file, or name those that cannot be used. A model must not silently lack some."""
    faults: list[str] = []

    def attempt(path: Path) -> T | None:
        try:
            return read(path.read_bytes())
        except (PictureError, OSError) as error:
            faults.append(f"  {path}: {error}")
            return None
        finally:
            if advance:
                advance(1)

    with one_core_each(torch.get_num_threads(), "reader") as pool:
        results = [result for result in pool.map(attempt, paths) if result is not None]
    if faults:
        listed = "\n".join(sorted(faults)[:_NAMED_FAULTS])
        raise PictureError(
            f"{len(faults)} of {len(paths)} files cannot be used; remove or replace them:\n{listed}"
        )
    return results
