"""Finding and reading DINOv2 weights, from the model hub or a local folder."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
lazy from huggingface_hub import hf_hub_download, try_to_load_from_cache

from normalworld.errors import WeightsError

FILES = ("config.json", "model.safetensors")


@dataclass(frozen=True)
class Weights:
    """The first `depth` layers of a checkpoint in the layout of `transformers`, in float32."""

    tensors: dict[str, Tensor]
    heads: int
    depth: int

    def digest(self) -> str:
        """A hash of the layers in use. It is taken in float16, so a trimmed float16 copy has the same one."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            digest.update(name.encode())
            digest.update(tensor.to(torch.float16).numpy().tobytes())
        return digest.hexdigest()


def locate(network: str, folder: Path | None) -> list[Path]:
    """Its two files, in `folder/<its last name>`, or else in the hub's cache, downloading them once."""
    return [
        folder / network.rpartition("/")[2] / name if folder else _from_hub(network, name) for name in FILES
    ]


def load_weights(encoder: str, depth: int, folder: Path | None) -> Weights:
    config, checkpoint = locate(encoder, folder)
    try:
        heads = json.loads(config.read_bytes())["num_attention_heads"]
        with safe_open(checkpoint, framework="pt") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name).float() for name in names if _layer_of(name) < depth}
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise WeightsError(
            f"cannot read the encoder in {config.parent} ({error}): "
            f"the folder must hold {' and '.join(FILES)} of {encoder}"
        ) from error
    return Weights(tensors, heads, depth)


def _layer_of(name: str) -> int:
    return int(name.split(".")[2]) if name.startswith("encoder.layer.") else -1


def _from_hub(encoder: str, name: str) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read when the library is first imported
    cached = try_to_load_from_cache(encoder, name)
    try:
        return Path(cached if isinstance(cached, str) else hf_hub_download(encoder, name))
    except Exception as error:  # the hub's errors and those of its HTTP client share no base class
        raise WeightsError(
            f"cannot download {encoder} ({error}). Without the model hub, put its {' and '.join(FILES)} in "
            f"FOLDER/{encoder.rpartition('/')[2]} and set NORMALWORLD_WEIGHTS=FOLDER"
        ) from error
