"""A labelled folder in the layout of MVTec AD and MVTec LOCO."""

import os
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from normalworld.errors import SettingsError
from normalworld.files import find_pictures

GOOD = "good"


@dataclass(frozen=True)
class Dataset:
    """`train/good`, `test/<label>` and, if it is there, `validation/good`. `ground_truth` is not read."""

    name: str
    train: list[Path]
    validation: list[Path]
    test: list[Path]
    # For each test picture, `good` or its kind of defect.
    labels: list[str]

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / "train" / GOOD).is_dir() or not (folder / "test").is_dir():
            inside = sorted(str(train.parent) for train in folder.glob("*/train"))
            advice = f"; name one of {', '.join(inside)}" if inside else ""
            raise SettingsError(f"{folder} is not a data set: it needs train/good and test/<label>{advice}")
        kinds = sorted(kind for kind in (folder / "test").glob("[!._]*") if kind.is_dir())
        labelled = [(path, _name(kind)) for kind in kinds for path in find_pictures([kind])]
        labels = [label for _, label in labelled]
        if GOOD not in labels or set(labels) == {GOOD}:
            raise SettingsError(f"{folder / 'test'} needs pictures in good/ and in a folder for each defect")
        return cls(
            name=_name(folder.resolve()),
            train=find_pictures([folder / "train" / GOOD]),
            validation=find_pictures(folder.glob(f"validation/{GOOD}")),
            test=[path for path, _ in labelled],
            labels=labels,
        )

    def with_shots(self, shots: int, seed: int) -> Self:
        """The same set with only so many training pictures, drawn at random."""
        if not 1 <= shots <= len(self.train):
            raise SettingsError(
                f"{self.name} has {len(self.train)} training pictures, so {shots} cannot be drawn"
            )
        return replace(self, train=sorted(random.Random(seed).sample(self.train, shots)))


def _name(folder: Path) -> str:
    """The folder's name as text that JSON and HTML can hold, even if its bytes are not UTF-8."""
    return os.fsencode(folder.name).decode(errors="backslashreplace")
