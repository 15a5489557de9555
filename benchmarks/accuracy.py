"""Measure a preset's accuracy, its false rejects and the worth of each branch. Prints Markdown tables.

    python benchmarks/accuracy.py DATA [--preset P] [--only real few counting rate]

DATA holds labelled sets, each with train/good and test/*. The exit code is 1 if `default` misses a target.
"""

import argparse
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from reporting import Targets, table
from torch import Tensor

from normalworld.evaluation.dataset import GOOD, Dataset
from normalworld.evaluation.evaluate import score_files
from normalworld.evaluation.metrics import rank
from normalworld.messages import PAPER_ENERGIES
from normalworld.model.engine import Engine
from normalworld.model.examples import read_examples
from normalworld.model.fitting import fit
from normalworld.model.fusion import Fusion, Quotient
from normalworld.model.scorer import Scorer
from normalworld.producers.simulated import Defect, PackingLine
from normalworld.recipe import PresetName, Recipe
from normalworld.settings import load_settings

# The best AUROC of anomalib 2.9.0's PaDiM, PatchCore and AnomalyDINO on each set, as docs/accuracy.md lists.
BEST_PEER = {"juice_bottle": 93.8, "transistor": 99.4, "tire": 85.7, "aliens": 99.6, "wood_screws": 100.0}
SHOTS, SEEDS = 4, (0, 1, 2)
MISCOUNTS: tuple[Defect, ...] = ("missing", "extra", "swapped")
# Seeds that no test or design choice has used.
COUNTING = {
    "loose parts": PackingLine(101, compartments=False),
    "loose parts, one colour": PackingLine(102, compartments=False, one_colour=True),
}


@dataclass(frozen=True)
class Run:
    labels: list[str]
    energies: dict[str, Tensor]
    held_out: dict[str, Tensor]
    fusion: Fusion
    threshold: float

    def auroc(self, scores: Tensor | None = None) -> float:
        return (
            100 * rank((self.fusion(self.energies) if scores is None else scores).numpy(), self.labels).auroc
        )

    def rejected(self, *, good: bool) -> Tensor:
        chosen = torch.tensor([(label == GOOD) == good for label in self.labels])
        return self.fusion(self.energies)[chosen] > self.threshold

    def with_branches(self, names: Iterable[str]) -> float:
        branches = {name: self.fusion.branches[name] for name in names}
        return self.auroc(self.fusion.model_copy(update={"branches": branches})(self.energies))

    def ablation(self) -> dict[str, float]:
        branches = list(self.fusion.branches)
        held_out = {name: self.held_out[name] for name in PAPER_ENERGIES}
        quotient = Quotient.fit(held_out, len(held_out["cls"]))
        # The quotient as one more branch, on the scale of the others.
        usual = quotient(held_out)
        extra = ((quotient(self.energies) - usual.median()) / usual.std()).asinh()
        return {
            "all branches": self.auroc(),
            **{f"without `{name}`": self.with_branches(set(branches) - {name}) for name in branches},
            "the paper's quotient alone": self.auroc(quotient(self.energies)),
            "with the paper's quotient": self.auroc(self.fusion(self.energies).logaddexp(extra)),
        }


def run(engine: Engine, recipe: Recipe, dataset: Dataset) -> Run:
    model, held_out, *_ = fit(engine, recipe, read_examples(engine, recipe, dataset.train))
    findings = [found for found in score_files(Scorer(engine, model), dataset.test) if found]
    if len(findings) < len(dataset.test):
        raise SystemExit(f"some test pictures of {dataset.name} could not be scored")
    energies = {name: torch.tensor([found.energies[name] for found in findings]) for name in held_out}
    return Run(dataset.labels, energies, held_out, model.card.fusion, model.card.threshold)


def simulate(folder: Path, trays: PackingLine, train: int, test: Mapping[Defect | None, int]) -> Dataset:
    plan = [("train", None)] * train + [
        ("test", defect) for defect, count in test.items() for _ in range(count)
    ]
    for number, (split, defect) in enumerate(plan):
        (folder / split / (defect or GOOD)).mkdir(parents=True, exist_ok=True)
        (folder / split / (defect or GOOD) / f"{number}.jpg").write_bytes(trays.picture(number, defect))
    return Dataset.read(folder)


def summarise(runs: Mapping[str, Run]) -> None:
    rows = {
        "AUROC": [f"{found.auroc():.1f}" for found in runs.values()],
        "recall at the threshold": [
            f"{found.rejected(good=False).float().mean():.0%}" for found in runs.values()
        ],
        "false rejects": [
            f"{sum(good := found.rejected(good=True))} of {len(good)}" for found in runs.values()
        ],
    }
    ablations = [found.ablation() for found in runs.values()]
    rows |= {name: [f"{each.get(name, np.nan):.1f}" for each in ablations] for name in list(ablations[0])[1:]}
    table(["", *runs], ([name, *cells] for name, cells in rows.items()))


def main() -> None:
    parts = ["real", "few", "counting", "rate"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--preset", choices=get_args(PresetName), default="default")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    asked = parser.parse_args()
    engine, recipe, targets = Engine(load_settings()), Recipe(preset=asked.preset), Targets()
    datasets = [Dataset.read(train.parent) for train in sorted(asked.data.glob("*/train"))]

    if "real" in asked.only:
        runs = {dataset.name: run(engine, recipe, dataset) for dataset in datasets}
        summarise(runs)
        targets.at_least("mean AUROC", float(np.mean([found.auroc() for found in runs.values()])), 97.5)
        for name in sorted(runs.keys() & BEST_PEER.keys()):
            targets.at_least(
                f"AUROC, {name}", runs[name].auroc(), 99 if name == "juice_bottle" else BEST_PEER[name] - 1
            )
        rejected = torch.cat([found.rejected(good=True) for found in runs.values()])
        targets.at_most("false rejects over all sets, %", 100 * float(rejected.float().mean()), 3)
    if "few" in asked.only:
        few = [
            [run(engine, recipe, dataset.with_shots(SHOTS, seed)) for seed in SEEDS] for dataset in datasets
        ]
        aurocs = [float(np.mean([found.auroc() for found in seeds])) for seeds in few]
        rates = {
            name: [
                f"{torch.cat([found.rejected(good=good) for found in seeds]).float().mean():.0%}"
                for seeds in few
            ]
            for name, good in (("recall at the threshold", False), ("false rejects", True))
        }
        rows = [
            ["AUROC", *(f"{auroc:.1f}" for auroc in aurocs)],
            *([name, *cells] for name, cells in rates.items()),
        ]
        table([f"{SHOTS} pictures", *(dataset.name for dataset in datasets)], rows)
        targets.at_least(f"mean AUROC from {SHOTS} pictures", float(np.mean(aurocs)), 90)
    with tempfile.TemporaryDirectory() as scratch:
        if "counting" in asked.only:
            mix: dict[Defect | None, int] = {None: 100, **dict.fromkeys(MISCOUNTS, 40)}
            runs = {
                n: run(engine, recipe, simulate(Path(scratch, n), t, 100, mix)) for n, t in COUNTING.items()
            }
            summarise(runs)
            for name, found in runs.items():
                targets.at_least(f"AUROC, {name}", found.auroc(), 99)
        if "rate" in asked.only:
            mix = {None: 2000, **dict.fromkeys((*MISCOUNTS, "misplaced", "scratched"), 20)}
            found = run(engine, recipe, simulate(Path(scratch, "trays"), PackingLine(104), 200, mix))
            summarise({"packing line": found})
            targets.at_most(
                "false rejects, simulated, %", 100 * float(found.rejected(good=True).float().mean()), 2
            )
    if asked.preset == "default":
        targets.conclude()


if __name__ == "__main__":
    main()
