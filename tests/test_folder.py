import os
from datetime import UTC, datetime
from pathlib import Path

import pytest

from normalworld.errors import SettingsError
from normalworld.files import find_pictures
from normalworld.messages import Image
from normalworld.producers.folder import folder_images


def make(folder, *names):
    paths = [folder / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"picture")
    return paths


def images(*paths, max_bytes=100):
    return folder_images("bottles", paths, tags={"lot": "7"}, max_bytes=max_bytes)


def test_folders_are_walked_in_natural_order(tmp_path):
    ordered = ["1.png", "02.png", "2.png", "10.png", "a/9.png", "a/10.png", "B.png", "c².png"]
    make(tmp_path, *reversed(ordered))
    assert find_pictures([tmp_path]) == [tmp_path / name for name in ordered]


def test_clutter_is_skipped_and_odd_pictures_are_kept(tmp_path):
    make(tmp_path, ".DS_Store", "._a.png", ".cache/a.png", "__MACOSX/a.png", "Thumbs.db", "Desktop.ini")
    make(tmp_path, "notes.TXT", "labels.json", "lot.csv", "README.md")
    kept = make(tmp_path, "a.PNG", "b", "c.frame", "d [1] 'ж'.jpg", "e.txt/a.png")
    os.mkfifo(tmp_path / "pipe")
    assert find_pictures([tmp_path]) == kept


def test_a_named_file_is_always_taken_and_each_file_once(tmp_path, monkeypatch):
    notes, picture = make(tmp_path, ".notes.txt", "a.png")
    (tmp_path / "link.png").symlink_to(picture)
    (tmp_path / "loop").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert find_pictures([Path(".notes.txt"), Path(), picture, tmp_path]) == [notes, picture]


def test_a_linked_folder_is_followed(tmp_path):
    (picture,) = make(tmp_path, "elsewhere/a.png")
    (tmp_path / "here").mkdir()
    (tmp_path / "here" / "link").symlink_to(picture.parent)
    assert find_pictures([tmp_path / "here"]) == [picture]


def test_a_missing_path_is_refused_before_any_image(tmp_path):
    with pytest.raises(SettingsError, match="nowhere cannot be read"):
        images(*make(tmp_path, "a.png"), tmp_path / "nowhere")


def test_an_image_carries_its_files_path_and_time(tmp_path):
    (path,) = make(tmp_path, "a.png")
    os.utime(path, (0, 86_400))
    time = datetime(1970, 1, 2, tzinfo=UTC)
    assert list(images(tmp_path)) == [Image("bottles", str(path), b"picture", time, str(path), {"lot": "7"})]


def test_files_are_read_in_their_turn_and_an_unreadable_one_is_a_fault(tmp_path):
    _, vanishing, _ = make(tmp_path, "a.png", "b.png", "e.png")
    (tmp_path / "c.png").symlink_to(tmp_path / "gone.png")
    (tmp_path / "d.png").symlink_to(tmp_path / "d.png")
    found = images(tmp_path)
    assert next(found).fault is None
    vanishing.unlink()
    *unreadable, last = found
    assert ["cannot be read" in image.fault for image in unreadable] == [True] * 3
    assert last.data == b"picture"


def test_an_oversize_file_is_a_fault_and_is_not_read(tmp_path):
    make(tmp_path, "a.png")
    (image,) = images(tmp_path, max_bytes=6)
    assert image.data == b""
    assert "7 bytes" in image.fault
    assert next(images(tmp_path, max_bytes=7)).fault is None


def test_names_that_are_not_utf8_give_valid_and_distinct_ids(tmp_path):
    make(tmp_path, os.fsdecode(b"\xe4.png"), os.fsdecode(b"\xf6.png"), "\\xe4.png", "%E4.png", "ä.png")
    assert len({image.image_id.encode() for image in images(tmp_path)}) == 5
