"""Encoded pictures as files beside a model, so that it can be refitted and explained without the encoder."""

import io
import zipfile
from collections.abc import Mapping
from typing import Literal

import numpy as np
import safetensors.torch
import torch

from normalworld.images import Framing, from_jpeg, to_jpeg
from normalworld.model.engine import Engine
from normalworld.model.features import Features
from normalworld.model.fitting import Examples

# The good pictures of the fit; defects made from them, each named as its source; the probes; and, in a
# refitted version, some of the pictures that it learned from the line.
Set = Literal["examples", "challenge", "probes", "recent"]


def file_names(name: Set) -> tuple[str, str]:
    return f"{name}.safetensors", f"{name}.zip"


def pack(name: Set, examples: Examples) -> dict[str, bytes]:
    features = examples.features
    tensors = {"tokens": features.tokens, "class_token": features.class_token}
    pictures = io.BytesIO()
    with zipfile.ZipFile(pictures, "w") as archive:
        for number, (picture, pixels) in enumerate(zip(examples.names, features.pixels.cpu(), strict=True)):
            entry = zipfile.ZipInfo(f"{number:04}.jpg")
            entry.comment = picture.encode()
            archive.writestr(entry, to_jpeg(pixels.numpy()))
    tokens = safetensors.torch.save(
        {key: tensor.half().cpu().contiguous() for key, tensor in tensors.items()}
    )
    return dict(zip(file_names(name), (tokens, pictures.getvalue()), strict=True))


def unpack(name: Set, files: Mapping[str, bytes], framing: Framing, engine: Engine) -> Examples:
    tokens, pictures = (files[each] for each in file_names(name))
    tensors = {key: t.to(engine.device, engine.dtype) for key, t in safetensors.torch.load(tokens).items()}
    with zipfile.ZipFile(io.BytesIO(pictures)) as archive:
        names = [entry.comment.decode() for entry in archive.infolist()]
        pixels = np.stack([from_jpeg(archive.read(entry)) for entry in archive.infolist()])
    return Examples(names, framing, Features(torch.from_numpy(pixels).to(engine.device), **tensors, in_bytes=engine.in_bytes))
