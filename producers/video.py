"""Images from the frames of a video file or an RTSP camera."""

import logging
import math
import os
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from queue import Empty, Queue
from urllib.parse import urlsplit

import av
import numpy as np
import simplejpeg
from av.container import InputContainer

from normalworld.errors import SettingsError
from normalworld.formats import MAX_PIXELS
from normalworld.messages import Image
from normalworld.producers.folder import as_text

log = logging.getLogger(__name__)

# Containers that hold their own frames. Playlists and other formats that name further files are not here.
_FILE_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,mxf,h264,hevc,m4v,mjpeg,yuv4mpegpipe",
    "protocol_whitelist": "file",
}
# Over UDP a lost packet smears the frame, which looks like a defect.
_STREAM_OPTIONS = {"rtsp_transport": "tcp", "allowed_media_types": "video"}
_TIMEOUT_SECONDS = 5.0
RECONNECT_SECONDS = 1.0
# Fixed, so that a second run gives the same bytes.
_QUALITY = 95


def video_images(
    line: str, source: str, *, tags: Mapping[str, str], every_seconds: float | None, stop: threading.Event
) -> Iterator[Image]:
    """Every frame, or one in `every_seconds`, as upright JPEG. A camera is followed until `stop` is set."""
    if every_seconds is not None and not 0 < every_seconds < math.inf:
        raise SettingsError("the time between two frames must be more than 0 seconds")
    if os.path.isfile(source):  # noqa: PTH113 (`Path.is_file` can raise an error that quotes it)
        return _file_images(line, Path(source).resolve(), tags, _Pace(every_seconds), stop)
    if not {":", "@"} & set(source):
        raise SettingsError(f"there is no file {source}")
    return _Camera(source, _Pace(every_seconds)).images(line, tags, stop)


class _Pace:
    """Takes the first frame of each period."""

    def __init__(self, every_seconds: float | None) -> None:
        self._every_seconds = every_seconds
        self._first: float | None = None
        self._period: int | None = None

    def takes(self, seconds: float) -> bool:
        if self._every_seconds is None:
            return True
        self._first = seconds if self._first is None else self._first
        # The margin keeps 0.3 / 0.1 from falling short of 3.
        before, self._period = self._period, math.floor((seconds - self._first) / self._every_seconds + 1e-6)
        return before != self._period


def _file_images(
    line: str, path: Path, tags: Mapping[str, str], pace: _Pace, stop: threading.Event
) -> Iterator[Image]:
    name, number = as_text(path), 0
    try:
        with av.open(path, container_options=_FILE_OPTIONS) as container:
            avi = container.format.name == "avi"
            for number, frame in enumerate(_frames(container), 1):
                if stop.is_set():
                    return
                image_id, rate = f"{name}#{number}", container.streams.video[0].guessed_rate or 25
                if isinstance(frame, str):
                    yield Image(line, image_id, b"", source=name, tags=tags, fault=frame)
                # In AVI, a frame's own time is its place in the order of decoding.
                elif pace.takes(float(number / rate) if frame.time is None or avi else frame.time):
                    yield Image(line, image_id, _jpeg(frame), source=name, tags=tags)
    except av.FFmpegError as error:
        raise SettingsError(
            f"{name} cannot be read as an MP4, MOV, MKV, AVI or MPEG video: {error.strerror}"
        ) from None
    if not number:
        raise SettingsError(f"{name} holds no frame of video")


class _Camera:
    """One thread decodes all the time, and keeps only the latest frame for the reader."""

    def __init__(self, address: str, pace: _Pace) -> None:
        self._address = address
        self._name = _without_secrets(address)
        self._pace = pace
        self._latest: Queue[tuple[av.VideoFrame | str, datetime]] = Queue()
        self._closed = threading.Event()

    def images(self, line: str, tags: Mapping[str, str], stop: threading.Event) -> Iterator[Image]:
        with ThreadPoolExecutor(1, "camera") as thread:
            following = thread.submit(self._follow, stop)
            try:
                while not stop.is_set() and not following.done():
                    with suppress(Empty):
                        frame, at = self._latest.get(timeout=0.1)
                        data, fault = (b"", frame) if isinstance(frame, str) else (_jpeg(frame), None)
                        image_id = f"{self._name}#{at:%Y-%m-%dT%H:%M:%S.%fZ}"
                        yield Image(line, image_id, data, at, self._name, tags, fault)
            finally:
                self._closed.set()
            following.result()

    def _follow(self, stop: threading.Event) -> None:
        def wanted() -> bool:
            # Python waits for this thread at exit, also if the iterator was never closed.
            return not (stop.is_set() or self._closed.is_set()) and threading.main_thread().is_alive()

        told = None
        while wanted():
            trouble = "the stream has ended"
            try:
                with av.open(
                    self._address, format="rtsp", container_options=_STREAM_OPTIONS, timeout=_TIMEOUT_SECONDS
                ) as container:
                    for frame in _frames(container):
                        if not wanted():
                            return
                        if told:
                            log.info("%s sends frames again", self._name)
                            told = None
                        if self._pace.takes(time.monotonic()):
                            with suppress(Empty):
                                self._latest.get_nowait()
                            self._latest.put((frame, datetime.now(UTC)))
            except av.FFmpegError as error:
                # The whole error quotes the address.
                trouble = str(error.strerror)
            if trouble != told:
                log.warning("Waiting for %s: %s", self._name, trouble)
                told = trouble
            self._closed.wait(RECONNECT_SECONDS)


def _without_secrets(address: str) -> str:
    """The camera's scheme, host and port, and its path up to anything that may be a login."""
    with suppress(ValueError):
        parts = urlsplit(address)
        if parts.scheme == "rtsp" and parts.hostname and parts.port != 0:
            if "@" in parts.path + parts.query + parts.fragment:
                raise SettingsError("in a camera's password, write / as %2F, ? as %3F and # as %23")
            # Some cameras take the password in the path, as in /user=admin&password=secret.
            path = parts.path.partition("=")[0].rpartition("/")[0] if "=" in parts.path else parts.path
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
    raise SettingsError(
        "give a video file or rtsp://USER:PASSWORD@HOST:PORT/PATH, with signs in the password written as %XX"
    )


def _frames(container: InputContainer) -> Iterator[av.VideoFrame | str]:
    """Each frame, or why it cannot be scored."""
    if not container.streams.video:
        return
    stream = container.streams.video[0]
    stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
    spoiled = False
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.FFmpegError as error:
            spoiled = True
            yield f"the frame cannot be decoded: {error.strerror}"
            continue
        for frame in frames:
            # The decoder paints over what it lost, and later frames build on that until the next key frame.
            spoiled = frame.is_corrupt or packet.is_corrupt or (spoiled and not frame.key_frame)
            yield "the frame is damaged, or builds on one that is" if spoiled else frame


def _jpeg(frame: av.VideoFrame) -> bytes:
    pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
    data: bytes = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), _QUALITY, colorsubsampling="444")
    return data
