"""Stored pictures as features: the samples of a line, and the sets that lie beside its models."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from normalworld.images import Framing, decode, from_jpeg, to_jpeg
from normalworld.model import archive
from normalworld.model.engine import Engine
from normalworld.model.features import Features
from normalworld.model.fitting import Examples
from normalworld.model.kernels import PATCH
from normalworld.model.lanes import side_by_side
from normalworld.model.model import CARD_FILE, Card
from normalworld.settings import Settings
from normalworld.store.samples import Sample
from normalworld.store.store import Store


def card_of(store: Store, line: str, version: int) -> Card:
    return Card.from_json(store.models.read(line, version, [CARD_FILE])[CARD_FILE])


def features_of(samples: Sequence[Sample], engine: Engine) -> Features:
    """Of one sample or more, which share a grid."""
    first = samples[0]
    shape = len(samples), first.rows * PATCH, first.columns * PATCH, 3
    pixels = torch.empty(shape, dtype=torch.uint8, device=engine.device)
    features = engine.room(pixels, first.rows * first.columns, first.dim)

    def fill(number: int) -> None:
        packed = torch.tensor(np.frombuffer(samples[number].tokens, np.float16)).view(-1, first.dim)
        features.class_token[number], features.tokens[number] = packed[0], packed[1:]
        pixels[number] = torch.from_numpy(from_jpeg(samples[number].picture))

    side_by_side(fill, range(len(samples)), engine.device)
    return features


def stored_set(
    store: Store, engine: Engine, line: str, version: int, name: archive.Set, framing: Framing
) -> Examples:
    return archive.unpack(name, store.models.read(line, version, archive.file_names(name)), framing, engine)


def recent_set(store: Store, engine: Engine, line: str, version: int) -> Examples | None:
    """Some of the pictures that a version learned from the line, if it did."""
    if archive.file_names("recent")[0] not in store.models.manifest(line, version).sha256:
        return None
    return stored_set(store, engine, line, version, "recent", card_of(store, line, version).framing)


def examples_of(store: Store, engine: Engine, line: str, version: int) -> Examples:
    """The good pictures that are stored with a version."""
    examples = stored_set(store, engine, line, version, "examples", card_of(store, line, version).framing)
    recent = recent_set(store, engine, line, version)
    return examples.plus(recent) if recent else examples


def encode_again(store: Store, settings: Settings, data: bytes, row: dict[str, Any]) -> Sample:
    """The sample of an inspection, from its file, as the version that judged it saw it."""
    card, engine = card_of(store, row["line"], row["model_version"]), Engine(settings)
    pixels = decode(data, card.framing)
    features = engine.encode(engine.extractor(card.backbone, card.framing), torch.tensor(pixels[None]))
    return Sample(
        **{name: value for name, value in row.items() if name != "reason"},
        kind="labelled",
        rows=features.grid[0],
        columns=features.grid[1],
        dim=features.tokens.shape[2],
        tokens=features.packed(0).numpy().tobytes(),
        picture=to_jpeg(pixels),
    )
