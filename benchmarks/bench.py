"""What the timings share: pictures, fitted lines and a stopwatch."""

import io
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Barrier

import numpy as np
import torch
from PIL import Image

from normalworld import messages
from normalworld.api.inspector import Inspector
from normalworld.producers.simulated import PackingLine
from normalworld.recipe import PresetName, Recipe
from normalworld.settings import Settings

TRAINING_PICTURES = 300
_DISTINCT = 24


def photograph(number: int, megapixels: float = 1.0, suffix: str = "jpg") -> bytes:
    """One tray, a little moved, with the grain that makes a camera's files as slow to decode as they are."""
    rng = np.random.default_rng(number)
    width = round((megapixels * 1e6 * 4 / 3) ** 0.5)
    scene = Image.open(io.BytesIO(PackingLine().picture(0))).resize((width, width * 3 // 4))
    scene = scene.rotate(rng.normal(0, 0.5), translate=tuple(rng.normal(0, width / 300, 2)))
    levels = np.asarray(scene) + rng.integers(-5, 6, (scene.height, scene.width, 1), dtype=np.int16)
    encoded = io.BytesIO()
    form = Image.registered_extensions()[f".{suffix}"]
    Image.fromarray(levels.clip(0, 255).astype(np.uint8)).save(encoded, form, quality=90)
    return encoded.getvalue()


def seconds(work: Callable[[], object], repeats: int = 15) -> float:
    """The median time of a call, after one to warm up."""

    def once() -> float:
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    once()
    return statistics.median(once() for _ in range(repeats))


@dataclass
class Bench:
    inspector: Inspector
    folder: Path
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    @property
    def on_gpu(self) -> bool:
        return self.inspector.engine.device.type == "cuda"

    def originals(
        self, count: int, megapixels: float = 1.0, suffix: str = "jpg", first: int = 0
    ) -> list[Path]:
        paths = [self.folder / f"{megapixels}-{number}.{suffix}" for number in range(first, first + count)]
        missing = {number: path for number, path in enumerate(paths, first) if not path.exists()}
        with ThreadPoolExecutor() as pool:
            made = pool.map(partial(photograph, megapixels=megapixels, suffix=suffix), missing)
            for path, data in zip(missing.values(), made, strict=True):
                path.write_bytes(data)
        return paths

    def files(self, count: int, megapixels: float = 1.0, suffix: str = "jpg") -> list[Path]:
        """Pictures that no line was fitted on, under names that the store has not seen."""
        originals = self.originals(_DISTINCT if megapixels <= 1 else 2, megapixels, suffix, TRAINING_PICTURES)
        paths = [self.folder / f"part-{next(self._numbers)}.{suffix}" for _ in range(count)]
        for path, original in zip(paths, itertools.cycle(originals)):
            path.hardlink_to(original)
        return paths

    def images(self, lines: list[str], count: int) -> list[messages.Image]:
        pictures = [path.read_bytes() for path in self.files(_DISTINCT)]
        return [
            messages.Image(
                lines[index % len(lines)], f"part-{next(self._numbers)}", pictures[index % _DISTINCT]
            )
            for index in range(count)
        ]

    def line(self, preset: PresetName) -> str:
        """A line named after the preset. `default` gets enough pictures to fill its bank of exemplars."""
        models = self.inspector.store.models
        if not models.versions(preset):
            pictures = 200 if preset == "default" else 24
            fitted = self.inspector.fit(preset, self.originals(pictures), Recipe(preset=preset))
            models.activate(preset, fitted.version, by="benchmark", reason="timing")
        return preset

    def inspect_rate(self, line: str, count: int, megapixels: float = 1.0, suffix: str = "jpg") -> float:
        """Pictures a second from file to stored verdict, with the model loaded."""
        start, end = _inspect(self.inspector, line, self.files(count, megapixels, suffix))
        return count / (end - start)

    def shared_rate(self, line: str, processes: int, count: int) -> float:
        """The same for several processes that share the store and the device, with `count` files each."""
        context = multiprocessing.get_context("spawn")
        with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
            work = partial(_inspect_apart, self.inspector.settings, line, manager.Barrier(processes))
            starts, ends = zip(*pool.map(work, [self.files(count) for _ in range(processes)]), strict=True)
        return float(processes * count / (max(ends) - min(starts)))


def _inspect_apart(settings: Settings, line: str, ready: Barrier, paths: list[Path]) -> tuple[float, float]:
    with Inspector(settings) as inspector:
        inspector.lines.live(line)
        ready.wait(120)
        return _inspect(inspector, line, paths)


def _inspect(inspector: Inspector, line: str, paths: list[Path]) -> tuple[float, float]:
    """When the work began and ended, by a clock that all processes share."""
    inspector.lines.live(line)
    start = time.monotonic()
    decisions = itertools.chain.from_iterable(inspector.inspect(line, paths))
    scored = sum(decision.verdict != "error" and not decision.replayed for decision in decisions)
    if scored != len(paths):
        raise SystemExit(f"only {scored} of {len(paths)} pictures were scored")
    return start, time.monotonic()
