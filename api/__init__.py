"""The Python API, and the wiring of the parts for `inspect`, `run` and `demo`. See docs/python.md."""

from normalworld.api.plant import Plant
from normalworld.errors import NormalworldError
from normalworld.messages import Decision, Image
from normalworld.recipe import Recipe
from normalworld.settings import Settings

__all__ = ["Decision", "Image", "NormalworldError", "Plant", "Recipe", "Settings"]
