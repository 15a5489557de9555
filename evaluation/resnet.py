"""The ResNet-50 baseline: how far a picture's global feature is from those of good pictures."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
lazy from transformers import ResNetConfig, ResNetForImageClassification
lazy from transformers.utils.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from normalworld.errors import WeightsError
from normalworld.model.paper import EPSILON
from normalworld.model.weights import FILES, locate
from normalworld.progress import Progress, silent

RESNET = "microsoft/resnet-50"
# Many channels are zero in all good pictures, so each spread is raised by this share of the mean spread.
SPREAD_FLOOR = 0.1
_BATCH = 8


def load_resnet(folder: Path | None) -> nn.Module:
    """From `folder/resnet-50`, or else from the hub's cache. transformers itself never calls the hub."""
    config, checkpoint = locate(RESNET, folder)
    try:
        classifier = ResNetForImageClassification(ResNetConfig.from_json_file(config))
        classifier.load_state_dict(load_file(checkpoint))
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise WeightsError(
            f"cannot read the baseline in {config.parent} ({error}): "
            f"the folder must hold {' and '.join(FILES)} of {RESNET}"
        ) from error
    network: nn.Module = classifier.resnet
    return network.eval().requires_grad_(False)


def resnet_scores(network: nn.Module, good: Tensor, test: Tensor, progress: Progress = silent) -> Tensor:
    """The mean squared z-score of each test picture's pooled feature. Both are bytes (batch, y, x, RGB)."""
    advance = progress("ResNet-50", len(good) + len(test))
    mean, deviation = torch.tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD], device=good.device)
    network, pooled = network.to(good.device), []
    for pixels in (*good.split(_BATCH), *test.split(_BATCH)):
        levels = ((pixels / 255 - mean) / deviation).permute(0, 3, 1, 2)
        pooled.append(network(levels).pooler_output.flatten(1).cpu())
        advance(len(pixels))
    normal, tested = torch.cat(pooled).split([len(good), len(test)])
    spread = normal.std(0, correction=0)
    spread += SPREAD_FLOOR * spread.mean() + EPSILON
    scores: Tensor = ((tested - normal.mean(0)) / spread).square().mean(1)
    return scores
