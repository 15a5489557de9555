"""What a user asks of a line's model."""

from typing import Annotated, Literal

from pydantic import Field

from normalworld.settings import Box, Section

PresetName = Literal["default", "fast", "paper"]


class Recipe(Section):
    preset: PresetName = "default"
    # Left out, these two are the preset's own.
    false_reject_rate: Annotated[float, Field(gt=0, le=0.5)] | None = None
    # The encoder sees about as many pixels as a square of this side has.
    resolution: Annotated[int, Field(ge=112, le=896)] | None = None
    roi: Box | None = None
    ignore: tuple[Box, ...] = ()
