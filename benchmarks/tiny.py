"""A store whose lines run a tiny random encoder, for measuring everything but the model."""

import io
import json
import os
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image

from normalworld.jobs.commission import commission
from normalworld.model.engine import Engine
from normalworld.model.model import CARD_FILE, Card
from normalworld.model.presets import PRESETS
from normalworld.recipe import Recipe
from normalworld.settings import Settings
from normalworld.store.models import Change
from normalworld.store.store import Store

_WIDTH, _SIDE = 32, 112


def picture(number: int, kind: str = "JPEG") -> bytes:
    """A disc on a ramp, with noise."""
    rows, columns = np.mgrid[:_SIDE, :_SIDE]
    levels = 60 + rows + 70 * ((rows - 56) ** 2 + (columns - 56) ** 2 < 900)
    noisy = levels[..., None] + np.random.default_rng(number).normal(0, 4, (_SIDE, _SIDE, 3))
    encoded = io.BytesIO()
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(encoded, kind)
    return encoded.getvalue()


def write_encoder(weights: Path) -> None:
    preset, generator = PRESETS["fast"], torch.Generator().manual_seed(0)
    shapes: dict[str, tuple[int, ...]] = {
        "embeddings.patch_embeddings.projection": (_WIDTH, 3, 14, 14),
        "layernorm": (_WIDTH,),
    }
    tensors = {
        "embeddings.cls_token": torch.randn(1, 1, _WIDTH, generator=generator),
        "embeddings.position_embeddings": torch.randn(1, 65, _WIDTH, generator=generator) / 10,
    }
    for layer in (f"encoder.layer.{index}" for index in range(max(preset.layers))):
        attention = [f"attention.attention.{name}" for name in ("query", "key", "value")]
        for name in (*attention, "attention.output.dense", "mlp.fc1", "mlp.fc2"):
            shapes[f"{layer}.{name}"] = _WIDTH, _WIDTH
        for number in (1, 2):
            shapes[f"{layer}.norm{number}"] = (_WIDTH,)
            tensors[f"{layer}.layer_scale{number}.lambda1"] = torch.ones(_WIDTH)
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = torch.randn(shape, generator=generator) / 20 + (len(shape) == 1)
        tensors[f"{name}.bias"] = torch.zeros(_WIDTH)
    folder = weights / preset.encoder.rpartition("/")[2]
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"num_attention_heads": 2}))
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def commission_lines(folder: Path, lines: list[str]) -> Settings:
    """Fit the first line, and give the others copies of its model."""
    settings = Settings(store=folder / "store", weights=folder / "weights", device="cpu", precision="float32")
    write_encoder(folder / "weights")
    paths = [folder / f"good-{number}.jpg" for number in range(30)]
    for number, path in enumerate(paths):
        path.write_bytes(picture(number))
    with Store(settings.store) as store:
        commission(
            store, Engine(settings), lines[0], paths, Recipe(preset="fast", resolution=_SIDE), by="benchmark"
        )
        files = store.models.read(lines[0], 1, store.models.manifest(lines[0], 1).sha256)
        for line in lines:
            version = 1 if line == lines[0] else store.models.add(line, files)
            store.models.activate(line, version, by="benchmark", reason="a tiny model", kind="fit")
    return settings


def change_threshold(store: Store, line: str, shift: float, kind: Change) -> None:
    """Make a version live that judges differently from the others."""
    card = Card.from_json(store.models.read(line, 1, [CARD_FILE])[CARD_FILE])
    card = card.model_copy(update={"threshold": card.usual_score + shift})
    version = store.models.add(line, card.to_files(), parent=1)
    store.models.activate(line, version, by="benchmark", reason="another threshold", kind=kind)


def variables(settings: Settings) -> dict[str, str]:
    """An environment in which commands have these settings, and none of the caller's own."""
    given = settings.model_dump(mode="json", exclude_defaults=True)
    ours = {
        f"NORMALWORLD_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
        for name, value in given.items()
    }
    return {name: value for name, value in os.environ.items() if not name.startswith("NORMALWORLD_")} | ours
