"""How bright and how sharp pictures are."""

from torch import Tensor
from torch.nn import functional

from normalworld.model.features import Features
from normalworld.model.gpu import runs_programs
lazy from normalworld.model import gpu_exposure


def contrast(pixels: Tensor) -> Tensor:
    """How much each pixel's green differs from that to its right and below: (batch, height, width)."""
    green = pixels[..., 1].short()
    own = green[:, :-1, :-1]
    steps = (green[:, 1:, :-1] - own).abs_().add_((green[:, :-1, 1:] - own).abs_())
    return functional.pad(steps, (0, 1, 0, 1)).float()


def mean_levels(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Each picture's mean of every other row and column, and its mean `contrast`."""
    # Rows lie side by side in memory, so they come first.
    return pixels[:, ::2].float().mean(1)[:, ::2].mean((1, 2)), contrast(pixels).mean((1, 2))


def exposure(features: Features) -> dict[str, Tensor]:
    """Each picture's mean grey level, from 0 to 1, and its contrast between neighbouring pixels."""
    if runs_programs(features.tokens):
        grey, steps = gpu_exposure.mean_levels(features.pixels)
    else:
        grey, steps = mean_levels(features.pixels)
    return {"brightness": grey / 255, "sharpness": steps / 255}
