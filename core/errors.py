"""Every error that normalworld raises on purpose. The message names the cause and what to do."""

from pathlib import Path


class NormalworldError(Exception):
    """The root of all our errors."""


class SettingsError(NormalworldError):
    """A setting or argument cannot be used."""


class PictureError(NormalworldError):
    """A picture cannot be scored. In a worker this is the picture's verdict."""


class ModelError(NormalworldError):
    """A model cannot be fitted or found, or refuses to run with this encoder or on this device."""


class WeightsError(NormalworldError):
    """The encoder's weights cannot be fetched or read. This is never a picture's verdict."""


class StoreError(NormalworldError):
    """The store cannot be read or written. This is never a picture's verdict."""


class DamageError(StoreError):
    """A file of the store is damaged or missing, which waiting will not mend."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path


class ConflictError(StoreError):
    """Another process changed a line's live model first."""


class QueryError(NormalworldError):
    """DuckDB refused a query."""


class TransportError(NormalworldError):
    """The broker cannot be reached or refused a message. This is never a picture's verdict."""
