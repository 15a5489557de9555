"""The device, its precision, and the encoders that all lines share on it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import torch
from torch import Tensor

from normalworld.errors import ModelError, SettingsError
from normalworld.images import Framing
from normalworld.model.encoder import Encoder
from normalworld.model.features import Features
from normalworld.model.kernels import PATCH
from normalworld.model.lanes import CPU_PIECE, GPU_BATCH, even_pieces, piece_size, side_by_side
from normalworld.model.model import Backbone
from normalworld.model.presets import Preset
from normalworld.model.weights import load_weights
from normalworld.settings import Settings
lazy from normalworld.model.byte_neighbours import warm_up
lazy from normalworld.model.byte_tiles import VNNI

log = logging.getLogger(__name__)

_SHARED_GRIDS = 8


@dataclass(frozen=True)
class Extractor:
    """An encoder, set up for one line's grid and layers."""

    encoder: Encoder
    positions: Tensor
    layers: Sequence[int]

    def __call__(self, pixels: Tensor) -> Features:
        return Features(pixels, *self.encoder(pixels, self.positions, self.layers), self.encoder.in_bytes)


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.device = _choose_device(settings.device)
        precision = _choose_precision(self.device, settings.precision)
        self.in_bytes = precision == "int8"
        self.dtype: torch.dtype = getattr(torch, _cpu_floats() if self.in_bytes else precision)
        cuda, threads = self.device.type == "cuda", torch.get_num_threads()
        self.batch_size = settings.batch_size or (GPU_BATCH if cuda else CPU_PIECE * threads)
        if self.in_bytes:
            precision = f"{'int8' if VNNI else 'int8, int16'} and {_cpu_floats()}"
        self.name = f"{self.device.type} {precision}"
        self.settings = settings
        self._encoders: dict[tuple[str, int], Encoder] = {}
        self._positions = lru_cache(_SHARED_GRIDS)(Encoder.positions)
        hardware = torch.cuda.get_device_name(self.device) if cuda else f"{threads} CPU threads"
        log.info("Scoring on %s in %s", hardware, precision)

    @cached_property
    def unrounded(self) -> Engine | None:
        """For a model whose scores int8 would move, unless int8 was asked for."""
        if self.in_bytes and self.settings.precision == "auto":
            return Engine(self.settings.model_copy(update={"precision": _cpu_floats()}))
        return None

    def backbone(self, preset: Preset) -> Backbone:
        digest = self._encoder(preset.encoder, max(preset.layers)).digest
        return Backbone(encoder=preset.encoder, layers=preset.layers, digest=digest)

    def extractor(self, backbone: Backbone, framing: Framing) -> Extractor:
        encoder = self._encoder(backbone.encoder, max(backbone.layers))
        if encoder.digest != backbone.digest:
            raise ModelError(
                f"the model was fitted with {backbone.encoder} of hash {backbone.digest[:12]}, but here its "
                f"hash is {encoder.digest[:12]}: supply the same weights, or fit the line again"
            )
        return Extractor(
            encoder,
            self._positions(encoder, framing.height // PATCH, framing.width // PATCH),
            backbone.layers,
        )

    def encode(
        self, extractor: Extractor, pixels: Tensor, advance: Callable[[int], None] | None = None
    ) -> Features:
        """The features of any number of pictures, on the device."""
        patches, channels = len(extractor.positions) - 1, extractor.positions.shape[1]
        whole = self.room(pixels, patches, channels)

        def extract(piece: Features) -> None:
            found = extractor(piece.pixels)
            piece.tokens.copy_(found.tokens)
            piece.class_token.copy_(found.class_token)
            if advance:
                advance(len(piece))

        pieces = even_pieces(len(whole), piece_size(self.device, patches + 1), self.device)
        side_by_side(extract, [whole[piece] for piece in pieces], self.device)
        return whole

    def room(self, pixels: Tensor, patches: int, channels: int) -> Features:
        """These pixels on the device, with room for their tokens."""
        empty = partial(torch.empty, device=self.device, dtype=self.dtype)
        tokens, class_token = empty(len(pixels), patches, channels), empty(len(pixels), channels)
        return Features(pixels.to(self.device), tokens, class_token, self.in_bytes)

    def _encoder(self, name: str, depth: int) -> Encoder:
        if (name, depth) not in self._encoders:
            if self.in_bytes:
                warm_up()
            self._encoders[name, depth] = Encoder(
                load_weights(name, depth, self.settings.weights),
                self.device,
                self.dtype,
                in_bytes=self.in_bytes,
            )
        return self._encoders[name, depth]


def _choose_device(asked: str) -> torch.device:
    if asked == "cpu" or (asked == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    device = torch.device("cuda", int(asked.partition(":")[2] or 0))
    if device.index >= torch.cuda.device_count():
        raise SettingsError(f"there is no device {asked}: torch sees {torch.cuda.device_count()} GPUs")
    return device


def _choose_precision(device: torch.device, asked: str) -> str:
    has = torch.cpu.get_capabilities().get
    if asked == "int8" and not (device.type == "cpu" and has("avx2")):
        raise SettingsError("the precision int8 needs an x86 CPU with AVX2 as the device")
    if asked != "auto":
        return asked
    if device.type == "cuda":
        return "float16"
    return "int8" if has("avx2") else _cpu_floats()


def _cpu_floats() -> str:
    # Without these instructions torch emulates bfloat16, which is slower than float32.
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
