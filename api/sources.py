"""What a line's pictures come from: a folder that is watched, a video file or a camera."""

import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from normalworld.errors import SettingsError
from normalworld.messages import Image
from normalworld.producers.video import video_images
from normalworld.producers.watched import watched_images
from normalworld.settings import Settings
from normalworld.transport.references import largest_file


def images_from(
    settings: Settings,
    line: str,
    source: str,
    *,
    tags: Mapping[str, str],
    every_seconds: float | None,
    stop: threading.Event,
) -> Iterator[Image]:
    if "://" in source or Path(source).is_file():
        return video_images(line, source, tags=tags, every_seconds=every_seconds, stop=stop)
    if not source:
        raise SettingsError(f"the source of line {line!r} is empty: name a folder, a video or a camera")
    limit = largest_file(settings) if settings.broker else settings.max_image_bytes
    return watched_images(line, Path(source), tags=tags, max_bytes=limit, stop=stop)
