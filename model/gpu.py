"""Whether a device runs the Triton programs of the `gpu_` modules, or torch's own kernels."""

import logging
from functools import cache

import torch
from torch import Tensor

lazy from normalworld.model.gpu_trial import try_programs

log = logging.getLogger(__name__)

# The programs are tiled for its shared memory and copy engine, and have been timed on no other.
_HOPPER = 9


def runs_programs(like: Tensor) -> bool:
    return like.is_cuda and like.dtype == torch.float16 and _passes_trial(like.device)


@cache
def _passes_trial(device: torch.device) -> bool:
    if torch.cuda.get_device_capability(device)[0] != _HOPPER:
        return False
    try:
        try_programs(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton has no class for a missing compiler, header or folder.
        log.warning("Scoring is slower than it could be, since Triton does not work here: %s", error)
        return False
    return True
