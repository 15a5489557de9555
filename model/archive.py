"""Encoded pictures as files beside a model, so that it can be refitted and explained without the encoder."""

import io
import zipfile
from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np
import safetensors.torch
import torch

from normalworld.images import Framing, from_jpeg, to_jpeg
from normalworld.model.engine import Engine
from normalworld.model.features import Features
from normalworld.model.fitting import Examples
from normalworld.model.tensor_files import Chunks, Parts, safetensors_file

# The good pictures of the fit; defects made from them, each named as its source; the probes; and, in a
# refitted version, some of the pictures that it learned from the line.
Set = Literal["examples", "challenge", "probes", "recent"]


def file_names(name: Set) -> tuple[str, str]:
    return f"{name}.safetensors", f"{name}.zip"


def pack(name: Set, examples: Examples) -> dict[str, Chunks]:
    """Each file is made as it is read, so that the store's threads share the work."""
    each = examples.features.one_by_one()
    rows = {"tokens": [one.tokens[0] for one in each], "class_token": [one.class_token[0] for one in each]}
    tensors = {key: Parts((len(each), *parts[0].shape), torch.float16, parts) for key, parts in rows.items()}
    return dict(zip(file_names(name), (safetensors_file(tensors), _zipped(examples)), strict=True))


def _zipped(examples: Examples) -> Iterator[bytes]:
    pictures = io.BytesIO()
    with zipfile.ZipFile(pictures, "w") as archive:
        for number, (name, one) in enumerate(
            zip(examples.names, examples.features.one_by_one(), strict=True)
        ):
            entry = zipfile.ZipInfo(f"{number:04}.jpg")
            entry.comment = name.encode()
            archive.writestr(entry, to_jpeg(one.pixels[0].cpu().numpy()))
    yield pictures.getvalue()


def unpack(name: Set, files: Mapping[str, bytes], framing: Framing, engine: Engine) -> Examples:
    tokens, pictures = (files[each] for each in file_names(name))
    tensors = {key: t.to(engine.device, engine.dtype) for key, t in safetensors.torch.load(tokens).items()}
    with zipfile.ZipFile(io.BytesIO(pictures)) as archive:
        names = [entry.comment.decode() for entry in archive.infolist()]
        pixels = np.stack([from_jpeg(archive.read(entry)) for entry in archive.infolist()])
    return Examples(
        names,
        framing,
        Features(torch.from_numpy(pixels).to(engine.device), **tensors, in_bytes=engine.in_bytes),
    )
