import io
import os
import queue
import threading
from contextlib import closing, contextmanager

import numpy as np
import pytest
from command_support import wait_until
from PIL import Image

from normalworld.errors import SettingsError
from normalworld.producers import arrivals, watched
from normalworld.producers.endings import ending_of
from normalworld.producers.watched import watched_images

FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM")


def picture(seed=0, form="JPEG", black_rows=0, **options):
    pixels = np.random.default_rng(seed).integers(1, 256, (48, 64, 3), np.uint8)
    pixels[:black_rows] = 0
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, form, **options)
    return file.getvalue()


def images(folder, stop=None):
    return watched_images("caps", folder, tags={"lot": "7"}, max_bytes=10**5, stop=stop or threading.Event())


@pytest.fixture(autouse=True)
def endless_patience(monkeypatch):
    monkeypatch.setattr(arrivals, "PATIENCE_SECONDS", 10**6)


@pytest.fixture
def reads(monkeypatch):
    """The name and content of each file as the watcher has read and weighed it."""
    seen, consider = [], arrivals.Arrivals.consider

    def noting(self, path, file, image):
        answer = consider(self, path, file, image)
        seen.append((path.rpartition("/")[2], image.data))
        return answer

    monkeypatch.setattr(arrivals.Arrivals, "consider", noting)
    return seen


@contextmanager
def watching(folder):
    """A function that returns the next image. None may be left over."""
    stop, found = threading.Event(), queue.Queue()
    source = images(folder, stop)
    reader = threading.Thread(target=lambda: [found.put(image) for image in source])
    reader.start()
    try:
        yield lambda: found.get(timeout=120)
        (folder / "last.jpg").write_bytes(picture(999))
        assert found.get(timeout=120).data == picture(999)
    finally:
        stop.set()
        reader.join()


@pytest.mark.parametrize(
    "data",
    [
        *(picture(form=form) for form in FORMATS),
        picture(progressive=True),
        picture(exif=b"Exif\0\0" + picture(1)),
        picture(form="TIFF", compression="tiff_lzw"),
        picture(form="TIFF", big_tiff=True),
    ],
    ids=[*FORMATS, "progressive", "thumbnail", "lzw", "big"],
)
def test_no_beginning_of_a_file_looks_finished_even_if_zeros_fill_it_up(data):
    assert ending_of(data).reached
    assert ending_of(data).doubtful <= 16
    for length in [*range(300), *range(300, len(data) - 40, 7)]:
        assert not ending_of(data[:length]).reached
        if length < len(data) - 200:
            filled = ending_of(data[:length].ljust(len(data), b"\0"))
            assert not filled.reached or filled.doubtful > 16


def test_old_and_new_files_come_from_any_depth_and_clutter_does_not(tmp_path):
    for name in ("2.jpg", "10.JPG", "Thumbs.db", "._2.jpg", ".DS_Store", "notes.txt"):
        (tmp_path / name).write_bytes(picture())
    (tmp_path / "loop").symlink_to(tmp_path)
    with watching(tmp_path) as take:
        assert [take().image_id, take().source] == [str(tmp_path / "2.jpg"), str(tmp_path / "10.JPG")]
        path = tmp_path / "lot 'ж'" / "[a]" / "frame"
        path.parent.mkdir(parents=True)
        path.write_bytes(picture(1))
        image = take()
        assert (image.line, image.image_id, image.data, image.tags) == (
            "caps",
            str(path),
            picture(1),
            {"lot": "7"},
        )


@pytest.mark.parametrize("preallocated", [False, True])
@pytest.mark.parametrize("form", FORMATS)
def test_a_writer_that_stalls_is_waited_for(tmp_path, reads, form, preallocated):
    data = picture(form=form)
    with watching(tmp_path) as take, (tmp_path / "a.jpg").open("wb", buffering=0) as file:
        file.truncate(len(data) * preallocated)
        file.write(data[:1000])
        wait_until(lambda: sum(read[:1000] == data[:1000] for _, read in reads) >= 2)
        file.write(data[1000:])
        assert take().data == data


def test_a_file_that_stays_truncated_or_too_large_comes_in_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(arrivals, "PATIENCE_SECONDS", 0.1)
    files = {"cut.jpg": picture()[:900], "empty.jpg": b"", "large.jpg": b"x" * 10**6}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with closing(images(tmp_path)) as found:
        cut, empty, large = sorted((next(found) for _ in files), key=lambda image: image.image_id)
    assert (cut.data, empty.data) == (files["cut.jpg"], b"")
    assert "1,000,000 bytes" in large.fault


@pytest.mark.parametrize("name", ["a.jpg.tmp", "a.part", ".a.jpg.Xq3", "~a.jpg", "a.tmp.jpg"])
def test_a_temporary_name_is_passed_over(tmp_path, name):
    (tmp_path / name).write_bytes(picture())
    (tmp_path / "z.jpg").write_bytes(picture(1))
    with watching(tmp_path) as take:
        assert take().data == picture(1)
        (tmp_path / name).rename(tmp_path / "a.jpg")
        assert take().image_id == str(tmp_path / "a.jpg")


@pytest.mark.parametrize("name", ["tmpk3x9.jpg", "upload-17"])
def test_a_file_that_is_renamed_after_it_was_sent_is_not_sent_again(tmp_path, reads, name):
    (tmp_path / name).write_bytes(picture())
    with watching(tmp_path) as take:
        assert take().data == picture()
        (tmp_path / name).rename(tmp_path / "a.jpg")
        wait_until(lambda: ("a.jpg", picture()) in reads)


@pytest.mark.parametrize("whole_seconds", [False, True])
def test_each_picture_under_one_name_is_kept_for_a_reader_that_is_busy(
    tmp_path, reads, monkeypatch, whole_seconds
):
    path, sent = tmp_path / "latest.bmp", [picture(seed, "BMP") for seed in range(6)]
    monkeypatch.setattr(arrivals, "TIME_STEP_SECONDS", 10**6)
    path.write_bytes(sent[0])
    with closing(images(tmp_path)) as found:
        assert next(found).data == sent[0]
        for data in sent[1:]:
            (tmp_path / "next.tmp").write_bytes(data)
            if whole_seconds:
                os.utime(tmp_path / "next.tmp", (0, 0))
            (tmp_path / "next.tmp").replace(path)
            wait_until(lambda data=data: (path.name, data) in reads)
            if whole_seconds:
                monkeypatch.setattr(watched, "signature", lambda _: 1)
                monkeypatch.setattr(watched, "_signature", lambda _: 1)
        assert [next(found).data for _ in sent[1:]] == sent[1:]


def test_pictures_that_end_in_black_are_not_lost_and_soon_not_waited_for(tmp_path, reads):
    sent = [picture(seed, "BMP", black_rows=10) for seed in range(4)]
    with watching(tmp_path) as take:
        for data in sent:
            (tmp_path / "latest.bmp").write_bytes(data)
            wait_until(lambda data=data: ("latest.bmp", data) in reads)
        assert [take().data for _ in sent] == sent


def test_a_new_file_overtakes_a_backlog_and_an_old_name_that_is_overwritten_is_seen(tmp_path, reads):
    old = picture()
    for number in range(600):
        (tmp_path / f"{number}.jpg").write_bytes(old)
    with closing(images(tmp_path)) as found:
        next(found)
        (tmp_path / "new.jpg").write_bytes(picture(1))
        wait_until(lambda: ("new.jpg", picture(1)) in reads)
        assert len(reads) < 300
        rest = [next(found) for _ in range(600)]
        assert [image.data for image in rest].index(picture(1)) < 300
        assert len({image.image_id for image in rest}) == 600
        (tmp_path / "0.jpg").write_bytes(picture(2))
        assert next(found).data == picture(2)


def test_a_folder_that_vanishes_is_waited_out_and_its_files_are_not_sent_again(tmp_path, caplog):
    folder, away = tmp_path / "share", tmp_path / "away"
    with pytest.raises(SettingsError, match="share cannot be watched"):
        images(folder)
    folder.mkdir()
    (folder / "a.jpg").write_bytes(picture())
    with watching(folder) as take:
        take()
        folder.rename(away)
        wait_until(lambda: f"Waiting for {folder}" in caplog.text)
        (away / "b.jpg").write_bytes(picture(1))
        away.rename(folder)
        assert take().data == picture(1)
