"""The patch-kNN baseline: how far a picture's strangest patch is from the nearest patch of a good picture."""

import torch
from torch import Tensor
from torch.nn import functional

from normalworld.model.features import Features
from normalworld.progress import Progress, silent

# The memory holds all patches of at most this many pictures: 300 MB, and all 351 of breakfast_box.
MEMORY_PICTURES = 400
# Pictures and memory patches compared at a time: 32 MB of cosines.
_PICTURES, _PATCHES = 8, 4096


def _unit(features: Features) -> Tensor:
    return functional.normalize(features.tokens.float(), dim=-1)


def patch_knn_scores(memory: Features, scored: Features, progress: Progress = silent) -> Tensor:
    """The largest distance, between tokens of unit length, from a patch to its nearest one in `memory`."""
    advance = progress("Patch-kNN", len(scored))
    parts = _unit(memory).flatten(0, 1).split(_PATCHES)
    least_cosines = []
    for batch in scored.batches(_PICTURES):
        tokens = _unit(batch)
        nearest = torch.stack([(tokens @ part.T).amax(2) for part in parts]).amax(0)
        least_cosines.append(nearest.amin(1).cpu())
        advance(len(batch))
    return (2 - 2 * torch.cat(least_cosines)).clamp(min=0).sqrt()
