"""Time normalworld on this machine's CPU or GPU, beside a plain loop and anomalib. Prints Markdown tables.

    python benchmarks/speed.py [--peers PYTHON] [--only PART...] [--presets P...]

PYTHON is that of an environment with anomalib. The exit code is 1 if a target is missed.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import torch
from bench import TRAINING_PICTURES, Bench, seconds
from limit import operations, product_rate
from PIL import Image
from refitting import refitting
from reporting import Targets, table
from side_by_side import side_by_side
from stream import kafka

from normalworld.api.inspector import Inspector
from normalworld.images import decode
from normalworld.model.examples import read_examples
from normalworld.model.presets import PRESETS
from normalworld.recipe import PresetName, Recipe
from normalworld.settings import load_settings

INPUTS = [(0.3, "jpg"), (5.0, "jpg"), (20.0, "jpg"), (1.0, "png"), (5.0, "png"), (1.0, "bmp"), (20.0, "bmp")]


class Stages(NamedTuple):
    """Seconds a picture. `whole` is from pixels on the device to scores on the host, in full batches."""

    operations: float
    # What the encoder's products would take at the rate of one large product.
    least: float
    decode: float
    encoder: float
    whole: float
    alone: float


def time_stages(bench: Bench, preset: PresetName) -> Stages:
    engine, scorer = bench.inspector.engine, bench.inspector.lines.live(bench.line(preset)).scorer
    data, framing, batch = bench.files(1)[0].read_bytes(), scorer.card.framing, scorer.batch_size
    # A worker on a CPU lets batches overlap, so several are timed together.
    batch *= 1 if bench.on_gpu else 4
    pictures = [decode(path.read_bytes(), framing) for path in bench.files(batch)]
    pixels = torch.from_numpy(np.stack(pictures)).to(engine.device)
    extractor = engine.extractor(scorer.card.backbone, framing)
    scorer.findings(pictures)

    def score(count: int) -> object:
        return scorer.graphs.replay(count)[0].cpu() if scorer.graphs else scorer.findings(pictures[:count])

    kinds = operations(engine, extractor)
    # In turns: on a shared machine, a limit taken in a slow moment would flatter.
    turns = [
        (
            *(product_rate(engine.device, kind) for kind in kinds),
            seconds(partial(engine.encode, extractor, pixels), repeats=1),
            seconds(partial(score, batch), repeats=1),
        )
        for _ in range(15)
    ]
    *rates, encoder, whole = np.median(turns, axis=0)
    for kind, rate in zip(kinds, rates, strict=True):
        print(f"A large product in {kind} runs at {rate / 1e9:,.0f} billion operations a second.\n")
    return Stages(
        operations=kinds.total(),
        least=sum(count / rate for count, rate in zip(kinds.values(), rates, strict=True)),
        decode=seconds(lambda: decode(data, framing)),
        encoder=encoder / batch,
        whole=whole / batch,
        alone=seconds(partial(score, 1)),
    )


def stages(bench: Bench, presets: list[PresetName], targets: Targets) -> None:
    timed = {preset: time_stages(bench, preset) for preset in presets}
    shares = {preset: found.least / found.encoder for preset, found in timed.items()}
    table(
        [
            "ms a picture",
            "limit",
            "decode",
            "encoder",
            "with energies",
            "alone in its batch",
            "GFLOP",
            "of the limit",
        ],
        (
            [
                f"`{preset}`",
                *(f"{1000 * spent:.3g}" for spent in times),
                f"{work / 1e9:.1f}",
                f"{shares[preset]:.0%}",
            ]
            for preset, (work, *times) in timed.items()
        ),
    )
    if "default" in timed and bench.on_gpu:
        targets.at_least(
            "`default`, pixels on the card to scores, a second", 1 / timed["default"].whole, 15_000
        )
        targets.at_most("`default`, a single picture on the card, ms", 1000 * timed["default"].alone, 1)
    elif "default" in timed:
        targets.at_least("`default`, encoder against the limit, %", 100 * shares["default"], 70)


def plain_loop(bench: Bench, preset: PresetName, count: int) -> float:
    """Pictures a second from file to tokens, in float32 `transformers`, stopping at the same layer."""
    from transformers import AutoModel

    engine, weights, spec = bench.inspector.engine, bench.inspector.settings.weights, PRESETS[preset]
    framing = bench.inspector.lines.live(bench.line(preset)).scorer.card.framing
    model = AutoModel.from_pretrained(
        weights / Path(spec.encoder).name if weights else spec.encoder, dtype=torch.float32
    )
    model.encoder.layer = model.encoder.layer[: max(spec.layers)]
    model, paths = model.to(engine.device), bench.files(count)

    def loop() -> None:
        for path in paths:
            picture = (
                Image.open(path)
                .convert("RGB")
                .resize((framing.width, framing.height), Image.Resampling.BICUBIC)
            )
            pixels = torch.tensor(np.asarray(picture), device=engine.device).permute(2, 0, 1)[None]
            with torch.inference_mode():
                model((pixels / 255 - 0.45) / 0.225).last_hidden_state.cpu()

    return count / seconds(loop, repeats=3)


def sustained(bench: Bench, preset: PresetName) -> float:
    """Over about ten seconds. A line's first 200 pictures are also kept as samples."""
    count = 4000 if bench.on_gpu else {"default": 600, "fast": 1200, "paper": 200}[preset]
    return bench.inspect_rate(bench.line(preset), count)


def worker(bench: Bench, presets: list[PresetName], targets: Targets) -> None:
    rates: dict[str, float] = {}
    rows = []
    for preset in presets:
        rates[preset] = float(np.median([sustained(bench, preset) for _ in range(3)]))
        plain = plain_loop(bench, preset, 50 if bench.on_gpu else 8)
        rows.append([f"`{preset}`", f"{rates[preset]:,.1f}", f"{plain:,.1f}"])
        targets.at_least(f"`{preset}` against the plain loop", rates[preset] / plain, 2)
    table(["1 Mpx JPEG, pictures a second", "file to stored verdict", "plain loop, file to tokens"], rows)
    if bench.on_gpu and "default" in rates:
        together = {count: bench.shared_rate(bench.line("default"), count, 3000) for count in (4, 6)}
        table(
            ["processes on one card", "a second"], ([str(n), f"{rate:,.0f}"] for n, rate in together.items())
        )
        targets.at_least("`default`, JPEG to stored verdict, a second", max(together.values()), 3000)


def compared(bench: Bench, presets: list[PresetName]) -> dict[str, float]:
    """The rates that the peers are held against. Those that come last are timed nearest to theirs."""
    return {
        preset: 1 / time_stages(bench, preset).whole if bench.on_gpu else sustained(bench, preset)
        for preset in presets[::-1]
    }


def inputs(bench: Bench, presets: list[PresetName]) -> None:
    def rate(preset: PresetName, megapixels: float, suffix: str) -> str:
        count = round(3000 / max(megapixels, 1)) if bench.on_gpu else 24
        return f"{bench.inspect_rate(bench.line(preset), count, megapixels, suffix):,.1f}"

    header = ["pictures a second", *(f"{size:g} Mpx {suffix.upper()}" for size, suffix in INPUTS)]
    table(header, [[f"`{preset}`", *(rate(preset, *each) for each in INPUTS)] for preset in presets])


def fitting(bench: Bench, targets: Targets) -> None:
    paths = bench.originals(TRAINING_PICTURES)
    bench.line("default")
    turns = []
    for turn in range(9):
        start = time.perf_counter()
        read_examples(bench.inspector.engine, Recipe(), paths)
        encoded = time.perf_counter()
        bench.inspector.fit(f"fitted {turn}", paths)
        turns.append((encoded - start, time.perf_counter() - encoded))
    (encoding, whole), ratios = np.median(turns, axis=0), [fitted / encoded for encoded, fitted in turns]
    print(
        f"`fit` on {len(paths)} pictures takes {whole:.1f} s; reading and encoding them, {encoding:.1f} s. "
        f"The ratio runs from {min(ratios):.2f} to {max(ratios):.2f}.\n"
    )
    targets.at_most("`fit` against encoding", float(np.median(ratios)), 1.5)


def start_up(bench: Bench, targets: Targets) -> None:
    store = ["--store", str(bench.inspector.store.root)]
    for what, arguments, target in (
        ("`--help`", ["--help"], 0.3),
        ("`sql`", ["sql", "SELECT count(*) FROM inspections", *store], 0.7),
        (
            "the first verdict",
            ["inspect", bench.line("default"), str(bench.files(1)[0]), "--dry-run", *store],
            5,
        ),
    ):
        command = [sys.executable, "-m", "normalworld.cli", *arguments]
        spent = seconds(partial(subprocess.run, command, check=True, capture_output=True), repeats=3)
        targets.at_most(f"start-up to {what}, s", spent, target)


def main() -> None:
    parts = ["stages", "worker", "inputs", "fit", "refit", "start", "kafka"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument("--only", nargs="*", choices=parts, default=parts)
    parser.add_argument(
        "--presets", nargs="+", choices=get_args(PresetName), default=list(get_args(PresetName))
    )
    asked, targets = parser.parse_args(), Targets()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Inspector(load_settings(store=Path(scratch, "store"))) as inspector,
    ):
        bench = Bench(inspector, Path(scratch))
        if "stages" in asked.only:
            stages(bench, asked.presets, targets)
        if "worker" in asked.only:
            worker(bench, asked.presets, targets)
        if asked.peers:
            ours = partial(compared, bench, [preset for preset in asked.presets if preset != "paper"])
            side_by_side(asked.peers, bench.files(1)[0], ours, 1 if bench.on_gpu else 5, targets)
        if "inputs" in asked.only:
            inputs(bench, asked.presets)
        if "fit" in asked.only:
            fitting(bench, targets)
        if "refit" in asked.only:
            refitting(bench, targets)
        if "start" in asked.only:
            start_up(bench, targets)
        if "kafka" in asked.only:
            kafka(bench, targets)
    targets.conclude()


if __name__ == "__main__":
    main()
