"""Our presets and anomalib's models, timed in turns, since a shared machine's speed wanders."""

import json
import statistics
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path

from reporting import Targets, table

Rates = Mapping[str, float]


def side_by_side(python: str, picture: Path, ours: Callable[[], Rates], turns: int, targets: Targets) -> None:
    """`python` is that of an environment with anomalib. Each figure is a median over the turns."""
    command = [python, "-W", "ignore", str(Path(__file__).with_name("peers.py")), str(picture)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peers:

        def answer() -> Rates:
            for line in peers.stdout or ():
                if line.startswith("{"):
                    return dict(json.loads(line))
            raise SystemExit(f"anomalib's timing ended with the status {peers.wait()}")

        def theirs() -> Rates:
            print(file=peers.stdin, flush=True)
            return answer()

        answer()
        timed = [(ours(), theirs()) for _ in range(turns)]
    presets, names = timed[0]

    def ratios(preset: str, *chosen: str) -> list[float]:
        return sorted(own[preset] / max(other[name] for name in chosen) for own, other in timed)

    def in_words(values: list[float]) -> str:
        return f"{statistics.median(values):,.2f} ({values[0]:,.2f} to {values[-1]:,.2f})"

    rows = [
        [f"`{each}`", in_words(sorted(own[each] for own, _ in timed)), *[""] * len(presets)]
        for each in presets
    ]
    for name in names:
        rate = in_words(sorted(other[name] for _, other in timed))
        rows.append([name, rate, *(in_words(ratios(preset, name)) for preset in presets)])
    table(["in turns", "pictures a second", *(f"`{preset}` against it" for preset in presets)], rows)
    for preset, what, chosen in (
        ("default", "PyTorch peer", [name for name in names if "PyTorch" in name]),
        (
            "default",
            "PatchCore or AnomalyDINO",
            [name for name in names if name.startswith(("Patch", "Anom"))],
        ),
        ("fast", "peer", list(names)),
    ):
        if preset in presets:
            targets.at_least(
                f"`{preset}` against the fastest {what}", statistics.median(ratios(preset, *chosen)), 2
            )
