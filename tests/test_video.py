import io
import threading
from contextlib import closing
from urllib.parse import quote

import av
import numpy as np
import pytest
from command_support import wait_until
from PIL import Image
from rtsp_camera import PASSWORD, serving

from normalworld.errors import SettingsError
from normalworld.producers import video
from normalworld.producers.video import video_images

LOGIN = f"admin:{quote(PASSWORD, safe='')}"


def film(path, rotation=0):
    """20 frames at 10 a second, each brighter than the last, with a white top left corner."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 10, {"qp": "5", "g": "10"}, width=64, height=48)
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(20):
            pixels = np.full((48, 64, 3), 10 * number, np.uint8)
            pixels[:16, :16] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def images(source, every_seconds=None, stop=None):
    stop = stop or threading.Event()
    return video_images("caps", str(source), tags={"lot": "7"}, every_seconds=every_seconds, stop=stop)


def grey(image):
    return np.asarray(Image.open(io.BytesIO(image.data)).convert("L"))


def level(image):
    return round(np.median(grey(image)) / 10)


@pytest.fixture
def camera(monkeypatch):
    monkeypatch.setattr(video, "RECONNECT_SECONDS", 0.01)
    with serving() as server:
        yield server


@pytest.mark.parametrize("name", ["a.mp4", "a: [ж].mkv", "a.avi", "a.ts", "a.h264"])
def test_a_file_gives_each_frame_and_the_same_images_again_at_any_pace(tmp_path, name):
    path = film(tmp_path / name)
    found = list(images(path))
    assert [level(image) for image in found] == list(range(20))
    assert (found[3].image_id, found[3].source, found[3].tags) == (f"{path}#4", str(path), {"lot": "7"})
    assert list(images(path, 0.5)) == found[::5]


@pytest.mark.parametrize(("rotation", "corner"), [(90, (-1, 0)), (180, (-1, -1)), (-90, (0, -1))])
def test_frames_are_turned_as_a_player_turns_them(tmp_path, rotation, corner):
    first, *_ = images(film(tmp_path / "a.mp4", rotation))
    assert grey(first).shape == ((48, 64) if rotation == 180 else (64, 48))
    assert grey(first)[corner] > 240


def test_a_damaged_frame_is_a_fault_and_the_frames_after_the_next_key_frame_are_sound(tmp_path):
    path = film(tmp_path / "a.mp4")
    with av.open(path) as container:
        packet = list(container.demux())[3]
    data = bytearray(path.read_bytes())
    data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(data)
    found = list(images(path))
    assert any(image.fault for image in found)
    assert [level(image) for image in found[-10:]] == list(range(10, 20))
    assert not {level(image) for image in found if not image.fault} & set(range(4, 10))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.ts\n#EXT-X-ENDLIST\n"),
        ("list.mp4", "ffconcat version 1.0\nfile other.ts\n"),
        ("empty.mp4", ""),
    ],
)
def test_a_playlist_is_refused(tmp_path, name, text):
    film(tmp_path / "other.ts")
    (tmp_path / name).write_text(text)
    with pytest.raises(SettingsError, match="cannot be read as an MP4"):
        list(images(tmp_path / name))


def test_a_file_stops_when_told(tmp_path):
    stop = threading.Event()
    found = images(film(tmp_path / "a.mp4"), stop=stop)
    next(found)
    stop.set()
    assert list(found) == []


@pytest.mark.parametrize(
    "scheme", ["rtsp://admin:12/horse@", "rtsp://admin:a#horse@", "rtsp:/a:horse@", "x://a:horse@"]
)
def test_a_bad_address_is_refused_without_its_password(camera, scheme):
    with pytest.raises(SettingsError, match="password") as refused:
        images(f"{scheme}{camera.place}/live")
    assert "horse" not in str(refused.value)


def test_a_camera_is_followed_across_a_lost_connection_and_its_password_stays_secret(camera, caplog, capfd):
    with closing(images(f"rtsp://{LOGIN}@{camera.place}/live/pass=horse?token=horse")) as found:
        first = next(found)
        assert (level(first), first.source) == (5, f"rtsp://{camera.place}/live")
        camera.hang_ups.put(None)
        wait_until(lambda: "Waiting for" in caplog.text)
        camera.level = 200
        later = next(image for image in found if not image.fault and level(image) == 20)
    assert later.image_id != first.image_id
    assert "horse" not in f"{first.image_id}{later.image_id}{caplog.text}{capfd.readouterr()}"


def test_a_slow_reader_gets_the_latest_frame_and_not_those_it_missed(camera, monkeypatch):
    decoded, frames = [], video._frames
    monkeypatch.setattr(video, "_frames", lambda *given: (decoded.append(f) or f for f in frames(*given)))
    with closing(images(f"rtsp://{LOGIN}@{camera.place}/live")) as found:
        next(found)
        camera.level = 200
        wait_until(lambda: len(decoded) > 3 and decoded[-3].to_ndarray(format="rgb24").mean() > 190)
        assert level(next(found)) == 20


def test_a_wrong_password_is_reported_and_tried_again_until_stopped(camera, caplog):
    stop = threading.Event()
    reader = threading.Thread(target=list, args=(images(f"rtsp://admin:pony@{camera.place}/", stop=stop),))
    reader.start()
    wait_until(lambda: "401" in caplog.text)
    stop.set()
    reader.join()
    assert "pony" not in caplog.text
