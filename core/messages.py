"""The two messages: an image goes in, a decision comes out."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from pydantic import AwareDatetime, BaseModel, ConfigDict

Verdict = Literal["accept", "reject", "error"]

# Each name is a key of a decision's `energies` and a column of the `inspections` view.
PAPER_ENERGIES = ("cls", "patch", "rel", "hist", "hyper", "hrel")
ENERGIES = (*PAPER_ENERGIES, "exemplar", "memory", "area", "inventory")


class Reference(NamedTuple):
    """A picture that lies under the setting `picture_root`."""

    path: str
    content_hash: str


@dataclass(frozen=True, slots=True)
class Image:
    """An encoded picture and what its camera said about it."""

    line: str | None
    image_id: str
    data: bytes
    captured_at: datetime | None = None
    source: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    # Why this image cannot be scored, where that is known before decoding: a bad header, an unreadable file.
    fault: str | None = None
    # In place of `data`.
    reference: Reference | None = None

    def __post_init__(self) -> None:
        """A time that UTC cannot express could be stored but not read back, so the image goes without it."""
        try:
            captured_at = self.captured_at and self.captured_at.astimezone(UTC)
        except OverflowError, ValueError:
            captured_at = None
        object.__setattr__(self, "captured_at", captured_at)


def content_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def key_of(*parts: str | int | None) -> str:
    """32 hexadecimal digits that depend on all the parts."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def image_key(line: str | None, image_id: str, content_hash: str) -> str:
    """The identity of an image: its line, id and content together."""
    return key_of(line, image_id, content_hash)


class Region(BaseModel):
    """A hyperedge that is responsible for a score."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    name: str
    # Left, top, right and bottom, as fractions of the upright picture.
    box: tuple[float, float, float, float]
    # Its part of the picture's anomaly, from 0 to 1.
    share: float


class Decision(BaseModel):
    """The verdict on one image. The gate's rule is: no timely `accept`, divert the part."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    image_id: str
    line: str | None
    source: str | None = None
    content_hash: str
    verdict: Verdict
    score: float | None = None
    threshold: float | None = None
    model_version: int | None = None
    energies: dict[str, float] = {}
    # The energy that contributes most to the score.
    branch: str | None = None
    regions: tuple[Region, ...] = ()
    reason: str | None = None
    tags: dict[str, str] = {}
    # The picture's mean grey level (0 to 1) and its contrast between neighbouring pixels.
    brightness: float | None = None
    sharpness: float | None = None
    captured_at: AwareDatetime | None = None
    # When the transport took the image from its producer, and when a worker took it from the transport.
    sent_at: AwareDatetime | None = None
    received_at: AwareDatetime
    decided_at: AwareDatetime
    late: bool = False
    # The image had been seen before, and this is its stored verdict. Not a column of the store.
    replayed: bool = False

    @property
    def key(self) -> str:
        return image_key(self.line, self.image_id, self.content_hash)
