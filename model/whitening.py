"""Matrices that make what is left of good patches equally large in all directions."""

import torch
from torch import Tensor

# Identical pictures leave nothing over, and whitening that must not overflow float16. Leftovers are near 1.
_LEAST_VARIANCE = 0.02
_AT_ONCE = 4


def second_moments(rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """(picture, patch, channel) to (channel, channel): multiplied as they are, added in float32."""
    pictures, patches, channels = rows.shape
    weights = rows.new_ones(pictures, 1, dtype=torch.float32) if weights is None else weights
    gains, total = (weights / patches).sqrt().to(rows.dtype), weights.new_zeros(channels, channels)
    for part, gain in zip(rows.split(_AT_ONCE), gains.split(_AT_ONCE), strict=True):
        scaled = (part * gain[..., None]).flatten(0, 1)
        total += scaled.T @ scaled
    return total / pictures


def whitening(moments: Tensor, shrinkage: float) -> Tensor:
    """`shrinkage` times the mean variance is added in every direction."""
    variances, axes = torch.linalg.eigh(moments.double())
    shrunk = variances.clamp(min=0) + shrinkage * variances.mean().clamp(min=_LEAST_VARIANCE)
    return torch.div(axes, shrunk.sqrt()).float()


def root_whitening(moments: Tensor, shrinkage: float) -> Tensor:
    """As `whitening` but for a rotation, which leaves lengths alone, in a tenth of the time."""
    # Rounding can leave moments a little short of positive, which the floor on the variance covers.
    added = shrinkage * moments.diagonal().mean().clamp(min=_LEAST_VARIANCE)
    identity = torch.eye(len(moments), dtype=torch.float64, device=moments.device)
    lower = torch.linalg.cholesky(moments.double() + added * identity)
    inverse: Tensor = torch.linalg.solve_triangular(lower.T, identity, upper=True)
    return inverse.float()
