"""A line that runs in rounds through the real worker, store and jobs, beside a frozen copy of its model."""

import io
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import count, repeat
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from normalworld import messages
from normalworld.api.inspector import Inspector
from normalworld.jobs import feedback
from normalworld.jobs.lookout import Lookout
from normalworld.jobs.pictures import card_of
from normalworld.jobs.runs import Jobs, describe
from normalworld.model.model import MODEL_FILES, Card
from normalworld.producers.simulated import Defect, Drift, PackingLine
from normalworld.recipe import Recipe
from normalworld.records import Feedback, JobName, Run
from normalworld.settings import Settings

log = logging.getLogger("scenarios")

POLICIES = ("ours", "frozen", "literal")
_JOBS: tuple[JobName, ...] = ("drift", "refit", "recalibrate")
_DEFECTS: tuple[Defect, ...] = ("missing", "extra", "swapped", "misplaced")


class Conditions(NamedTuple):
    defects: float = 0.02
    light: float = 1.0
    # How dark a stain is that all parts have, from 0 to 1.
    stain: float = 0.0


class Parts(Protocol):
    def training(self) -> list[bytes]: ...

    def streamed(self, number: int, defective: bool, conditions: Conditions) -> bytes: ...

    def probes(self, number: int, conditions: Conditions) -> tuple[list[bytes], list[bytes]]:
        """Good and defective parts for a round, which the line never learns from."""


@dataclass(frozen=True)
class Trays:
    """Every tray is new, so the streamed ones tell the false rejects."""

    seed: int
    probed: int = 20

    def training(self) -> list[bytes]:
        return [PackingLine(self.seed).picture(number) for number in range(100)]

    def streamed(self, number: int, defective: bool, conditions: Conditions) -> bytes:
        defect = _DEFECTS[number % len(_DEFECTS)] if defective else None
        drift = Drift(conditions.light, stain=conditions.stain)
        return PackingLine(self.seed + 1).picture(number, defect, drift)

    def probes(self, number: int, conditions: Conditions) -> tuple[list[bytes], list[bytes]]:
        first = 10**6 + number * self.probed
        return [], [self.streamed(first + each, True, conditions) for each in range(self.probed)]


class Photographs:
    """A labelled set. A quarter of its good parts are fitted on, a quarter probed, and the rest streamed."""

    def __init__(self, folder: Path) -> None:
        good = sorted(folder.glob("*/good/*"))
        self._fitted, self._probed = good[::4], good[1::4]
        self._streamed = [*good[2::4], *good[3::4]]
        self._defective = [path for path in sorted(folder.glob("test/*/*")) if path.parent.name != "good"]

    def training(self) -> list[bytes]:
        return [path.read_bytes() for path in self._fitted]

    def streamed(self, number: int, defective: bool, conditions: Conditions) -> bytes:
        paths = self._defective if defective else self._streamed
        return _retaken(paths[number % len(paths)], conditions.light, number)

    def probes(self, number: int, conditions: Conditions) -> tuple[list[bytes], list[bytes]]:
        good, defective = (
            [_retaken(path, conditions.light, number * 1000 + index) for index, path in enumerate(paths)]
            for paths in (self._probed, self._defective)
        )
        return good, defective


def _retaken(path: Path, light: float, seed: int) -> bytes:
    """In other light, with a camera's own faint noise."""
    levels = np.asarray(Image.open(path).convert("RGB"), np.float32) * light
    levels += np.random.default_rng(seed).random((*levels.shape[:2], 1), np.float32)
    encoded = io.BytesIO()
    Image.fromarray(levels.clip(0, 255).astype(np.uint8)).save(encoded, "JPEG", quality=92)
    return encoded.getvalue()


class Round(NamedTuple):
    # By policy: which good parts were rejected, and which defective ones.
    false_rejects: dict[str, NDArray[np.bool_]]
    caught: dict[str, NDArray[np.bool_]]
    runs: list[Run]


class Line:
    """A line in a store of its own. A round stands for hours, so every picture is sampled."""

    name = "line"
    _frozen = "frozen"

    def __init__(self, folder: Path, parts: Parts, size: int, **settings: Any) -> None:
        """`size` is the pictures of a round."""
        own = Settings(store=folder / "store", sample_seconds=0, token_sample=2 * size, **settings)
        self.inspector = Inspector(own)
        self.parts, self.size = parts, size
        self.rounds: list[Round] = []
        self.latest_good: list[messages.Decision] = []
        self._folder = folder
        self._jobs = Jobs(own, self.inspector.store)
        self._lookout = Lookout(own, self.inspector.store)
        self._numbers = count()
        self._literal_threshold: float | None = None

    def commission(self, recipe: Recipe) -> None:
        good = self._folder / "good"
        good.mkdir()
        for number, data in enumerate(self.parts.training()):
            (good / f"{number}.jpg").write_bytes(data)
        self.inspector.fit(self.name, [good], recipe)
        models = self.inspector.store.models
        frozen = models.add(self._frozen, models.read(self.name, 1, MODEL_FILES))
        models.activate(self._frozen, frozen, by="benchmark", reason="a copy")

    @cached_property
    def first(self) -> Card:
        return card_of(self.inspector.store, self.name, 1)

    def run(self, conditions: Conditions) -> Round:
        numbers = [next(self._numbers) for _ in range(self.size)]
        defective = np.random.default_rng(numbers[0]).random(self.size) < conditions.defects
        with ThreadPoolExecutor() as pool:
            stream = list(pool.map(self.parts.streamed, numbers, defective, repeat(conditions)))
        good_probes, bad_probes = self.parts.probes(len(self.rounds), conditions)
        probes = [*good_probes, *bad_probes]
        good = np.array(
            [*(~defective & (not good_probes)), *[True] * len(good_probes), *[False] * len(bad_probes)]
        )
        bad = np.arange(len(good)) >= len(good) - len(bad_probes)

        latest = self.decide(self.name, stream, first=numbers[0])
        self.latest_good = [each for each, spoilt in zip(latest, defective, strict=True) if not spoilt]
        ours = [*latest, *self.decide(self.name, probes)]
        rejected = {"ours": np.array([each.verdict != "accept" for each in ours])}
        self._lookout.look()
        results = [self.job(name) for name in _JOBS]
        rejected |= self._compare(probes)
        for run in results:
            log.info("Round %d: %s", len(self.rounds) + 1, describe(run))
        self.rounds.append(
            Round(
                {p: r[good] for p, r in rejected.items()}, {p: r[bad] for p, r in rejected.items()}, results
            )
        )
        return self.rounds[-1]

    def confirm(self, pictures: int) -> Run:
        """Mark some of the latest good parts as good, as an operator would, and refit."""
        store = self.inspector.store
        for decision in self.latest_good[-pictures:]:
            feedback.give(
                store, Feedback(line=self.name, image_id=decision.image_id, label="good", by="operator")
            )
        return self.job("refit")

    def job(self, name: JobName) -> Run:
        run = self._jobs.run(name, self.name)
        if run.outcome == "failed":
            raise RuntimeError(run.reason)
        self.inspector.lines.live(self.name)
        return run

    def decide(
        self, line: str, pictures: Sequence[bytes], first: int | None = None
    ) -> list[messages.Decision]:
        """Pictures that are numbered from `first` are stored, and others are a dry run."""
        images = (messages.Image(line, f"part-{n}", data) for n, data in enumerate(pictures, first or 0))
        return [*batch for batch in self.inspector.decide(images, dry_run=first is None)]

    def alerts(self) -> list[str | None]:
        return [event.name for event in self.inspector.store.logs.events.read(line=self.name, kind="alert")]

    def false_rejects(self, rounds: slice, policy: str = "ours") -> float:
        return float(np.concatenate([each.false_rejects[policy] for each in self.rounds[rounds]]).mean())

    def recall(self, rounds: slice, policy: str = "ours") -> float:
        return float(np.concatenate([each.caught[policy] for each in self.rounds[rounds]]).mean())

    def promotions(self, rounds: slice) -> int:
        return sum(run.outcome == "promoted" for each in self.rounds[rounds] for run in each.runs)

    def _compare(self, probes: Sequence[bytes]) -> dict[str, NDArray[np.bool_]]:
        """The drift job has scored the streamed pictures by the first model, which is the frozen one.

        The literal rule puts the threshold at the quantile of the scores that it has just accepted.
        """
        store = self.inspector.store
        streamed = store.query(
            "SELECT measures['score'] AS score, image_id[6:]::INT AS number FROM measurements "
            f"WHERE number >= {len(self.rounds) * self.size} ORDER BY number"
        )["score"].to_numpy()
        if len(streamed) != self.size:
            raise RuntimeError(f"only {len(streamed)} of a round's {self.size} pictures were sampled")
        scores = np.array([*streamed, *(each.score for each in self.decide(self._frozen, probes))])
        frozen = self.first.threshold
        threshold = frozen if self._literal_threshold is None else self._literal_threshold
        accepted = streamed[streamed <= threshold]
        self._literal_threshold = (
            float(np.quantile(accepted, 1 - self.first.false_reject_rate)) if len(accepted) else threshold
        )
        return {"frozen": scores > frozen, "literal": scores > threshold}
