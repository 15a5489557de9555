"""Put the jobs through what a line meets in months, beside a frozen model and the literal rule.

    python benchmarks/adaptation.py [--real SET] [--only SCENARIO...] [--plot PNG] [--seed N] [--verbose]

SET has train/good and test/*, with some 400 good pictures. The exit code is 1 if a target is missed.
"""

import argparse
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from reporting import Targets, table
from scenarios import POLICIES, Conditions, Line, Photographs, Trays

from normalworld.recipe import Recipe

ROUND = 200
TRAYS = Recipe(preset="fast")
# A real set has about 100 good parts to probe with, too few to see a rate of 1%.
REAL = Recipe(preset="fast", false_reject_rate=0.05)
_COLOURS = {"ours": "#0b6e4f", "frozen": "#4477aa", "literal": "#cc6633"}


def steady(line: Line, targets: Targets) -> None:
    for _ in range(50):
        line.run(Conditions())
    for rounds in (slice(10, 30), slice(30, 50)):
        what = f"steady, rounds {rounds.start + 1} to {rounds.stop}: false rejects over the target"
        targets.at_least(what, line.false_rejects(rounds) / line.first.false_reject_rate, 0.5)
        targets.at_most(what, line.false_rejects(rounds) / line.first.false_reject_rate, 1.5)
    _recall_holds(line, targets, "steady", slice(30, 50))
    targets.at_most("steady: drift alerts", line.alerts().count("drift"), 1)


def dimming(line: Line, targets: Targets, name: str = "dimming", darkest: float = 0.42) -> None:
    for light in [1, 1, 1, 0.9, 0.8, *np.geomspace(0.7, darkest, 16), *[darkest] * 3]:
        line.run(Conditions(light=light))
    end = slice(-6, None)
    targets.at_least(
        f"{name}, last rounds: the frozen model's false rejects, %",
        100 * line.false_rejects(end, "frozen"),
        20,
    )
    for what, rounds in (("all", slice(None)), ("last", end)):
        targets.at_most(
            f"{name}, {what} rounds: false rejects over the target",
            line.false_rejects(rounds) / line.first.false_reject_rate,
            2,
        )
    _recall_holds(line, targets, name, end)


def burst(line: Line, targets: Targets) -> None:
    for defects in [0.02] * 4 + [0.3] * 10 + [0.02] * 2:
        line.run(Conditions(defects))
    _recall_holds(line, targets, "burst", slice(-8, None))
    targets.at_least("burst: alerts of rejects", line.alerts().count("rejects"), 1)


def creeping(line: Line, targets: Targets) -> None:
    for stain in [0, *np.linspace(0, 0.15, 11), 0.18, 0.22, 0.27, 0.33, 0.4]:
        line.run(Conditions(stain=stain))
    targets.at_least(
        "creeping fault: alerts of drift and of a held candidate",
        len({"drift", "held"} & {*line.alerts()}),
        2,
    )
    targets.at_most("creeping fault: promotions in the last five rounds", line.promotions(slice(-5, None)), 0)
    targets.at_least(
        "creeping fault: rejected at full size, %", 100 * line.false_rejects(slice(-1, None)), 98
    )


def sudden(line: Line, targets: Targets) -> None:
    for light in [1, 1, 1, 0.3, 0.3]:
        line.run(Conditions(light=light))
    targets.at_least("sudden change: alerts", len(line.alerts()), 1)
    targets.at_most("sudden change: promotions before the operator", line.promotions(slice(3, None)), 0)
    line.confirm(5)
    for _ in range(6):
        line.run(Conditions(light=0.3))
    targets.at_most(
        "sudden change, after five labels: false rejects over the target",
        line.false_rejects(slice(5, None)) / line.first.false_reject_rate,
        2,
    )
    _recall_holds(line, targets, "sudden change", slice(5, None))


def real(line: Line, targets: Targets) -> None:
    dimming(line, targets, "real set, dimming", darkest=0.25)


def _recall_holds(line: Line, targets: Targets, name: str, rounds: slice) -> None:
    lost = line.recall(slice(3)) - line.recall(rounds)
    targets.at_most(f"{name}: recall lost since the first rounds, points", 100 * lost, 2)


SCENARIOS: dict[Callable[[Line, Targets], None], str] = {
    steady: "Steady, 2% defects",
    dimming: "Slow dimming",
    real: "Slow dimming, real set",
    burst: "30% defects in rounds 5 to 14",
    creeping: "A stain grows on every part",
    sudden: "Light drops; 5 labels after round 5",
}


def plot(lines: dict[str, Line], path: Path) -> None:
    figure = Figure((13, 7), layout="constrained")
    for axes, (title, line) in zip(figure.subplots(2, 3).flat, lines.items(), strict=False):
        # A round of a steady line has two false rejects, so its curve is of five rounds at a time.
        width = 5 if len(line.rounds) > 30 else 1
        rounds = [slice(start, start + width) for start in range(0, len(line.rounds), width)]
        for policy in POLICIES[::-1]:
            style = {"color": _COLOURS[policy], "linewidth": 2.2 if policy == "ours" else 1.2}
            ends = [each.stop for each in rounds]
            axes.plot(
                ends,
                [line.false_rejects(each, policy) for each in rounds],
                label=f"{policy}: rejected of the other parts",
                **style,
            )
            axes.plot(
                ends,
                [line.recall(each, policy) for each in rounds],
                ":",
                label=f"{policy}: defects caught",
                **style,
            )
        axes.axhline(line.first.false_reject_rate, color="grey", linewidth=0.6)
        axes.set_yscale("symlog", linthresh=0.02, linscale=0.6)
        axes.set(title=title, xlabel="round", ylim=(0, 1.15), yticks=[0, 0.01, 0.02, 0.05, 0.2, 0.5, 1])
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.xaxis.get_major_locator().set_params(integer=True)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    names = [scenario.__name__ for scenario in SCENARIOS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--real", metavar="SET", type=Path)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--plot", metavar="PNG", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print what each job decides")
    asked, targets, lines = parser.parse_args(), Targets(), dict[str, Line]()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("scenarios").setLevel(logging.INFO if asked.verbose else logging.WARNING)
    for number, (scenario, title) in enumerate(SCENARIOS.items()):
        if scenario.__name__ not in asked.only or (scenario is real and not asked.real):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            if scenario is real:
                line = Line(Path(scratch), Photographs(asked.real), ROUND // 2)
            else:
                line = Line(Path(scratch), Trays(1000 + 20 * asked.seed + 2 * number), ROUND)
            with line.inspector:
                line.commission(REAL if scenario is real else TRAYS)
                scenario(line, targets)
                print(f"{title}: {line.promotions(slice(None))} promotions; alerts: {line.alerts()}\n")
        lines[title], end = line, slice(-max(len(line.rounds) // 4, 1), None)
        rows = ([p, f"{line.false_rejects(end, p):.1%}", f"{line.recall(end, p):.1%}"] for p in POLICIES)
        table([f"last {-end.start} rounds", "other parts rejected", "defects caught"], rows)
    if asked.plot:
        plot(lines, asked.plot)
    targets.conclude()


if __name__ == "__main__":
    main()
