"""The whole system on the simulated line."""

import getpass
import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from normalworld.api.inspector import Inspector
from normalworld.api.system import System
from normalworld.errors import SettingsError
from normalworld.jobs.commission import Commissioned
from normalworld.messages import Decision
from normalworld.producers.simulated import PackingLine
from normalworld.progress import Progress
from normalworld.recipe import Recipe
from normalworld.settings import JobSettings, Settings

LINE = "demo"
_TRAY_SECONDS, _DEFECTS = 0.5, 0.03
# Soon enough to be seen at work.
_JOBS = JobSettings(drift_minutes=0.25, recalibrate_minutes=3, refit_minutes=10)
_OF_THE_MACHINE = ("device", "precision", "weights", "batch_size", "console")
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


class Demo:
    def __init__(self, inspector: Inspector, seed: int) -> None:
        self.inspector = inspector
        self._seed = seed
        self._trays = PackingLine(2 * seed + 1)
        self._sent = 0

    @classmethod
    @contextmanager
    def open(cls, settings: Settings, store: Path | None, seed: int) -> Iterator[Self]:
        """Its store is `store`, or a temporary one. No store, broker or webhook of `settings` hears of it."""
        with tempfile.TemporaryDirectory() as scratch:
            own = Settings(
                store=store or Path(scratch),
                jobs=_JOBS,
                sample_seconds=1,
                token_sample=400,
                **{name: getattr(settings, name) for name in _OF_THE_MACHINE},
            )
            with Inspector(own) as inspector:
                if inspector.store.models.versions(LINE):
                    raise SettingsError(f"{store} already holds a demo: choose another folder, or delete it")
                yield cls(inspector, seed)

    def commission(self, good: int, recipe: Recipe, progress: Progress) -> Commissioned:
        return commission_simulated(self.inspector, LINE, PackingLine(2 * self._seed), good, recipe, progress)

    def inspect(self, system: System, parts: int) -> Iterator[Decision]:
        """The next trays, as fast as they can be judged. It ends early if the system stops."""
        with system.transport.reader(from_start=False) as reader:
            system.feed(itertools.islice(self._trays.images(LINE), parts))
            self._sent = parts
            while parts > 0 and not system.stop.is_set():
                trays = [decision for decision in reader.poll(0.1) if "truth" in decision.tags]
                parts -= len(trays)
                yield from trays

    def carry_on(self, system: System) -> None:
        """Send further trays at a line's pace and with its share of defects, until the system stops."""
        trays = self._trays.images(LINE, _DEFECTS, self._sent)
        system.feed(itertools.takewhile(lambda _: not system.stop.wait(_TRAY_SECONDS), trays))

    def tally(self) -> dict[str, int]:
        (row,) = self.inspector.store.query(_TALLY).to_pylist()
        return dict(row)
