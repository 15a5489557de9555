"""A model's examples as two files, so that it can be fitted again, and explained, without the encoder."""

import io
import zipfile
from collections.abc import Mapping

import numpy as np
import safetensors.torch
import torch

from normalworld.images import Framing, from_jpeg, to_jpeg
from normalworld.model.engine import Engine
from normalworld.model.features import Features
from normalworld.model.fitting import Examples

TOKENS_FILE, PICTURES_FILE = EXAMPLE_FILES = ("examples.safetensors", "examples.zip")


def pack(examples: Examples) -> dict[str, bytes]:
    features = examples.features
    tensors = {"tokens": features.tokens, "class_token": features.class_token}
    pictures = io.BytesIO()
    with zipfile.ZipFile(pictures, "w") as archive:
        for number, (name, pixels) in enumerate(
            zip(examples.names, features.pixels.cpu().numpy(), strict=True)
        ):
            entry = zipfile.ZipInfo(f"{number:04}.jpg")
            entry.comment = name.encode()
            archive.writestr(entry, to_jpeg(pixels))
    return {
        TOKENS_FILE: safetensors.torch.save(
            {name: t.half().cpu().contiguous() for name, t in tensors.items()}
        ),
        PICTURES_FILE: pictures.getvalue(),
    }


def unpack(files: Mapping[str, bytes], framing: Framing, engine: Engine) -> Examples:
    tensors = {
        n: t.to(engine.device, engine.dtype) for n, t in safetensors.torch.load(files[TOKENS_FILE]).items()
    }
    with zipfile.ZipFile(io.BytesIO(files[PICTURES_FILE])) as archive:
        names = [entry.comment.decode() for entry in archive.infolist()]
        pixels = np.stack([from_jpeg(archive.read(entry)) for entry in archive.infolist()])
    return Examples(names, framing, Features(torch.from_numpy(pixels).to(engine.device), **tensors))
