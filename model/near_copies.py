"""Which pictures show the same part again, as consecutive frames do."""

import torch
from torch import Tensor
from torch.nn import functional
lazy from scipy.cluster.hierarchy import fcluster, linkage

from normalworld.model.features import Encoded, evenly
from normalworld.model.kernels import PATCH

# Near copies are this much closer to each other than different parts are.
_CLOSER = 0.3
# The neighbour that stands for a different part is this share of the pictures away: within the variant.
_NEIGHBOUR_SHARE = 1 / 6
# Where a few parts fill the folder, that neighbour is a copy too. Then the farthest pictures stand for
# different parts. They may be variants, so copies must also differ less than a shift of this many pixels.
_SHIFT = 1.5


def _thumbnails(pixels: Tensor) -> Tensor:
    """Unlike tokens, these ignore the camera's noise. Their unit length takes out the light."""
    # The sums of a patch's rows come first, since they lie side by side in memory.
    rows = pixels.unflatten(1, (-1, PATCH)).sum(2, dtype=torch.int16)
    patches = rows.unflatten(2, (-1, PATCH)).sum(3, dtype=torch.int32)
    return functional.normalize(patches.flatten(1).double().cpu())


def near_copies(good: Encoded) -> Tensor:
    """A group number for each picture, by content alone, since file names need not follow time.

    Groups are numbered along the tree of likeness, so those of one variant have neighbouring numbers.
    """
    if len(good) == 1:
        return torch.zeros(1, dtype=torch.long)
    thumbnails, some = torch.cat(good.in_lanes(lambda few: _thumbnails(few.pixels))), evenly(len(good), 8)
    distances = torch.cdist(thumbnails, thumbnails)
    pairs = distances[tuple(torch.triu_indices(len(good), len(good), 1))]
    neighbour = distances.kthvalue(max(round(len(good) * _NEIGHBOUR_SHARE), 1) + 1).values.median()
    shifted = (_thumbnails(good[some].pixels.roll((1, 1), (1, 2))) - thumbnails[some]).norm(dim=1).median()
    reach = (_CLOSER * neighbour).maximum((_CLOSER * pairs.quantile(0.9)).minimum(_SHIFT * shifted))
    return (
        torch.from_numpy(fcluster(linkage(pairs.numpy(), "average"), float(reach) + 1e-6, "distance")).long()
        - 1
    )
