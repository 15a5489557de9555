"""What the timings share: pictures, fitted lines and a stopwatch."""

import io
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from normalworld import messages
from normalworld.api.inspector import Inspector
from normalworld.producers.simulated import PackingLine
from normalworld.recipe import PresetName, Recipe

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
        for number, path in enumerate(paths, first):
            if not path.exists():
                path.write_bytes(photograph(number, megapixels, suffix))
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
        paths = self.files(count, megapixels, suffix)
        self.inspector.lines.live(line)
        start = time.perf_counter()
        scored = sum(
            d.verdict != "error" and not d.replayed
            for batch in self.inspector.inspect(line, paths)
            for d in batch
        )
        if scored != count:
            raise SystemExit(f"only {scored} of {count} pictures were scored")
        return count / (time.perf_counter() - start)
