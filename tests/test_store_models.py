import re

import pytest
from test_store_support import MODEL, rows

from normalworld.errors import SettingsError, StoreError
from normalworld.store.store import Store


@pytest.fixture
def models(tmp_path):
    return Store(tmp_path).models


def test_versions_count_from_one_and_are_not_live_until_activated(models):
    assert [models.add("caps", MODEL), models.add("caps", MODEL | {"more.bin": b"x"})] == [1, 2]
    assert (models.lines(), models.versions("caps"), models.live("caps")) == (["caps"], [1, 2], None)
    assert models.read("caps", 1, MODEL) == MODEL
    assert models.read("caps", 2, ["more.bin"]) == {"more.bin": b"x"}


def test_another_process_sees_each_activation_and_the_views_keep_the_history(models, tmp_path):
    other = Store(tmp_path)
    models.add("caps", MODEL)
    models.add("caps", MODEL)
    for version, reason in (1, "fit"), (2, "refit"), (1, "it's worse"):
        models.activate("caps", version, by="ann", reason=reason)
        assert other.models.live("caps") == version
    assert rows(
        other, "SELECT * EXCLUDE (activated_at, kind, baseline_version) FROM activations ORDER BY number"
    ) == [
        ("caps", 1, 1, None, "ann", "fit"),
        ("caps", 2, 2, 1, "ann", "refit"),
        ("caps", 3, 1, 2, "ann", "it's worse"),
    ]
    assert rows(
        other,
        "SELECT * EXCLUDE (created_at, made_by, parent_version) FROM models "
        "WHERE created_at <= now() ORDER BY version",
    ) == [
        ("caps", 1, True, "fast", 2.5, 0.01, 40),
        ("caps", 2, False, "fast", 2.5, 0.01, 40),
    ]


def test_a_guarded_activation_is_refused_when_another_version_is_live(models):
    for _ in range(3):
        models.add("caps", MODEL)
    first = models.activate("caps", 1, by="a", reason="", expected=None)
    models.activate("caps", 2, by="a", reason="", expected=first)
    for expected in None, first:
        with pytest.raises(StoreError, match="changed meanwhile"):
            models.activate("caps", 3, by="a", reason="", expected=expected)
    assert [each.version for each in models.history("caps")] == [1, 2]


@pytest.mark.parametrize("name", ["weights.safetensors", "manifest.json"])
def test_a_damaged_file_is_named_and_its_version_cannot_go_live(models, tmp_path, name):
    models.add("caps", MODEL)
    (path,) = tmp_path.rglob(name)
    path.write_bytes(b"weighs")
    with pytest.raises(StoreError, match=re.escape(f"{path} is damaged")):
        models.read("caps", 1, MODEL)
    with pytest.raises(StoreError, match="damaged"):
        models.activate("caps", 1, by="a", reason="")


def test_what_does_not_exist_is_refused_with_what_does(models):
    models.add("caps", MODEL)
    with pytest.raises(StoreError, match=r"no version 2; it has \[1\]"):
        models.activate("caps", 2, by="a", reason="")
    with pytest.raises(StoreError, match=r"has no \.\./x"):
        models.read("caps", 1, ["../x"])


def test_bad_names_are_refused(models):
    with pytest.raises(SettingsError):
        models.add("a\nb", MODEL)
    for name in "../x", "manifest.json":
        with pytest.raises(StoreError, match="cannot name a file"):
            models.add("caps", {name: b""})


@pytest.mark.parametrize("line", ["", "é" * 500, "\0", "\udcff"], ids=["empty", "long", "nul", "surrogate"])
def test_text_that_names_no_line_has_no_live_version(models, line):
    models.add("caps", MODEL)
    assert models.live(line) is None


def test_a_file_of_many_chunks_is_stored_whole(models):
    chunks = [bytes([number]) * (3 * 2**20 + number) for number in range(8)]
    version = models.add("a", {"long.bin": iter(chunks)})
    assert models.read("a", version, ["long.bin"]) == {"long.bin": b"".join(chunks)}
