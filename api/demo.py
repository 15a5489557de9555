"""The whole system on the simulated line."""

import getpass
import itertools
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from normalworld.api.inspector import Inspector
from normalworld.errors import SettingsError
from normalworld.jobs.commission import Commissioned
from normalworld.messages import Decision
from normalworld.producers.simulated import PackingLine
from normalworld.progress import Progress
from normalworld.recipe import Recipe
from normalworld.settings import Settings

LINE = "demo"
SUMMARY = f"""\
SELECT tags['truth'] AS truth, count(*) AS trays, count(*) FILTER (verdict <> 'accept') AS diverted,
       round(median(score), 1) AS median_score, mode(branch) AS usual_branch
FROM inspections WHERE line = '{LINE}' GROUP BY truth ORDER BY median_score"""
_TALLY = f"""
SELECT count(*) FILTER (tags['truth'] <> 'good') AS defects, count(*) - defects AS good,
       count(*) FILTER (tags['truth'] <> 'good' AND verdict <> 'accept') AS caught,
       count(*) FILTER (verdict <> 'accept') - caught AS false_rejects
FROM inspections WHERE line = '{LINE}'"""


def commission_simulated(
    inspector: Inspector, line: str, trays: PackingLine, good: int, recipe: Recipe, progress: Progress
) -> Commissioned:
    """Fit a line on drawn pictures. It goes live even if it is all but blind: no real part depends on it."""
    with tempfile.TemporaryDirectory() as folder:
        advance = progress("Drawing", good)
        for number in range(good):
            Path(folder, f"good-{number}.jpg").write_bytes(
                trays.picture(number, drift=trays.everyday_drift(number))
            )
            advance(1)
        fitted = inspector.fit(line, [Path(folder)], recipe, progress=progress)
    if not fitted.live:
        inspector.store.models.activate(line, fitted.version, by=getpass.getuser(), reason="simulated line")
    return fitted


@dataclass(frozen=True)
class Demo:
    inspector: Inspector
    seed: int

    @classmethod
    @contextmanager
    def open(cls, settings: Settings, store: Path | None, seed: int) -> Iterator[Self]:
        """The store of `settings` is left alone: the demo's is `store`, or a temporary one."""
        with (
            tempfile.TemporaryDirectory() as scratch,
            Inspector(settings.model_copy(update={"store": store or Path(scratch)})) as inspector,
        ):
            if inspector.store.models.versions(LINE):
                raise SettingsError(f"{store} already holds a demo: choose another folder, or delete it")
            yield cls(inspector, seed)

    def commission(self, good: int, recipe: Recipe, progress: Progress) -> Commissioned:
        return commission_simulated(self.inspector, LINE, PackingLine(2 * self.seed), good, recipe, progress)

    def inspect(self, parts: int) -> Iterator[Decision]:
        images = itertools.islice(PackingLine(2 * self.seed + 1).images(LINE), parts)
        with closing(self.inspector.decide(images)) as batches:
            yield from itertools.chain.from_iterable(batches)

    def tally(self) -> dict[str, int]:
        (row,) = self.inspector.store.query(_TALLY).to_pylist()
        return dict(row)
