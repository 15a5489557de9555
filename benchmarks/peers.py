"""Time anomalib's models. `speed.py` runs this with the Python of an environment that has anomalib.

Speed does not depend on the values of weights, so they are random, and each memory bank has the size that
300 training pictures give it. Each figure is the best over several batch sizes.

It prints a line once it is ready. Then, for each line that it reads, it times all and prints a JSON object.
"""

import argparse
import io
import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import timm
import torch
from anomalib import models
from anomalib.data.utils import read_image
from torch import Tensor, nn

TRAINING_PICTURES = 300
SECONDS = 2.0

# Gives pictures a second.
Timing = Callable[[], float]


class ImageScore(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Any:
        return self.model(pixels).pred_score


def build() -> Iterator[tuple[str, Any]]:
    create = timm.create_model
    with mock.patch(
        "timm.create_model", lambda *names, **options: create(*names, **options | {"pretrained": False})
    ):
        padim, patchcore, dino = models.Padim(), models.Patchcore(), models.AnomalyDINO()
    padim.model.train()(torch.rand(8, 3, 256, 256))
    padim.model.fit()
    # A coreset of 1%, a tenth of the default, as in the comparison of accuracy.
    patchcore.model.memory_bank = torch.randn(TRAINING_PICTURES * 32 * 32 // 100, 1536)
    dino.model.memory_bank = torch.randn(TRAINING_PICTURES * 18 * 18, 384)
    yield from {"PaDiM": padim, "PatchCore": patchcore, "AnomalyDINO": dino}.items()
    yield "EfficientAD-S", models.EfficientAd()


def rate(run: Callable[[], object], pictures: int) -> float:
    run()
    run()
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SECONDS:
        run()
        calls += 1
    return calls * pictures / elapsed


def in_openvino(model: nn.Module, example: Tensor) -> Callable[[Tensor], object]:
    """By way of ONNX, as anomalib exports, in the precision that OpenVINO chooses for this CPU."""
    import openvino

    exported = io.BytesIO()
    torch.onnx.export(model, (example,), exported, dynamo=False)  # type: ignore[arg-type]
    core = openvino.Core()
    compiled = core.compile_model(core.read_model(exported.getvalue()), "CPU")
    return lambda pixels: compiled(pixels.numpy())


def on_cpu(peer: Any, picture: Path) -> dict[str, Timing]:
    """From file to score."""
    model = ImageScore(peer.model).eval()

    def load(count: int) -> Tensor:
        return torch.stack(
            [peer.pre_processor.transform(read_image(picture, as_tensor=True)) for _ in range(count)]
        )

    def from_files(run: Callable[[Tensor], object], count: int) -> float:
        return rate(lambda: run(load(count)), count)

    return {
        "PyTorch": lambda: max(from_files(model, count) for count in (1, 4)),
        "OpenVINO": partial(from_files, in_openvino(model, load(1)), 1),
    }


def on_gpu(peer: Any, picture: Path) -> dict[str, Timing]:
    """From pixels on the card to scores on the host."""
    model = ImageScore(peer.model).eval().cuda()
    pixels = peer.pre_processor.transform(read_image(picture, as_tensor=True)).cuda()

    def score(batch: Tensor, half: bool) -> Any:
        with torch.autocast("cuda", enabled=half):
            return model(batch).cpu()

    def best(half: bool) -> float:
        return max(rate(partial(score, pixels.repeat(count, 1, 1, 1), half), count) for count in (16, 64))

    return {"PyTorch": partial(best, False), "PyTorch, float16": partial(best, True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    picture = parser.parse_args().picture
    measure = on_gpu if torch.cuda.is_available() else on_cpu
    torch.backends.cudnn.benchmark = True
    with torch.no_grad():
        timings = {
            f"{name}, {form}": timing
            for name, peer in build()
            for form, timing in measure(peer, picture).items()
        }
        print("{}", flush=True)
        for _ in sys.stdin:
            print(json.dumps({name: timing() for name, timing in timings.items()}), flush=True)


if __name__ == "__main__":
    main()
