"""What a line's pictures come from: files, a folder that is watched, a video file or a camera."""

import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from normalworld.errors import SettingsError
from normalworld.files import find_pictures
from normalworld.messages import Image
from normalworld.producers.folder import folder_images
from normalworld.settings import Settings, check_line_name
from normalworld.transport.references import largest_file
lazy from normalworld.producers.video import video_images
lazy from normalworld.producers.watched import watched_images

_VIDEO_NAME = re.compile(
    r"\.(mp4|m4v|mov|3gp|mkv|webm|avi|mpe?g|(m2?)?ts|flv|wmv|asf|mxf|h?26[45]|hevc|mjpe?g|y4m)$", re.I
)


def is_video(source: str) -> bool:
    """Whatever may be an address counts, however mistyped: the video producer never quotes a password."""
    # The methods of `Path` can raise an error that quotes it.
    if os.path.isdir(source):  # noqa: PTH112
        return False
    return bool(_VIDEO_NAME.search(source) or ({":", "@"} & set(source) and not os.path.lexists(source)))


def images_from(
    settings: Settings,
    line: str,
    source: str,
    *,
    tags: Mapping[str, str],
    every_seconds: float | None,
    stop: threading.Event,
) -> Iterator[Image]:
    """The frames of a video or camera, or else what appears in a folder. They end once `stop` is set."""
    if is_video(source):
        return video_images(line, source, tags=tags, every_seconds=every_seconds, stop=stop)
    if not source:
        raise SettingsError(f"the source of line {line!r} is empty: name a folder, a video or a camera")
    limit = largest_file(settings) if settings.broker else settings.max_image_bytes
    return watched_images(line, Path(source), tags=tags, max_bytes=limit, stop=stop)


def files_to_send(
    settings: Settings, line: str, paths: Iterable[Path], *, tags: Mapping[str, str]
) -> tuple[Iterator[Image], int]:
    """The pictures in files and folders, for a broker, and their number."""
    if not (files := find_pictures(paths)):
        raise SettingsError("there are no pictures to send in the folders given")
    limit = largest_file(settings)
    return folder_images(check_line_name(line), files, tags=tags, max_bytes=limit), len(files)
