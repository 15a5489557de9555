"""The code of docs/python.md, as it is printed there."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from command_support import wait_until

from normalworld.api import NormalworldError, Plant

PAGE = (Path(__file__).parents[1] / "docs/python.md").read_text()
FIRST, IN_MEMORY, THROUGH_KAFKA, PLAIN_DUCKDB = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def names_after(code):
    names = {}
    exec(code, names)
    return names


def test_a_script_fits_inspects_labels_and_queries_and_plain_duckdb_reads_it(trays, workplace, normalworld):
    shutil.copytree(trays, workplace, dirs_exist_ok=True)
    assert names_after(FIRST)["counts"].to_pydict() == {"verdict": ["accept", "reject"], "n": [3, 2]}
    assert names_after(IN_MEMORY)["decision"].verdict == "reject"
    with Plant("my-store") as plant:
        assert plant.query("SELECT label, kept FROM labels").to_pylist() == [
            {"label": "defective", "kept": True}
        ]

    Path("views.sql").write_text(normalworld("sql", "--views", "--store", "my-store").out)
    rejects = names_after(PLAIN_DUCKDB)["rejects"]
    assert sorted(Path(image_id).name for (image_id,) in rejects) == ["extra.jpg", "missing.jpg", "part-1"]


def test_a_script_sends_pictures_and_reads_their_decisions(
    tray_store, trays, kafka_settings, start, monkeypatch
):
    shutil.copytree(trays / "new", "new")
    monkeypatch.setenv("NORMALWORLD_BROKER", kafka_settings.broker)
    for name, value in kafka_settings.kafka.model_dump(exclude_defaults=True).items():
        monkeypatch.setenv(f"NORMALWORLD_KAFKA__{name.upper()}", str(value))
    worker = start("worker")
    wait_until(lambda: "runs version" in worker.log, worker)
    verdicts = names_after(THROUGH_KAFKA)["verdicts"]
    assert sorted(verdicts.values()) == ["accept"] * 3 + ["reject"] * 2
    with Plant() as plant, plant.decisions(idle=0) as decisions:
        assert list(decisions) == []


def test_a_query_does_not_load_torch(workplace):
    code = "import sys, normalworld.api as api; api.Plant().query('FROM inspections')"
    code += "; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda plant: plant.feedback("trays", "part-1", "bad"), "'good', 'defective' or 'none'"),
        (lambda plant: plant.feedback("lids", "part-1", "good"), "there is no line 'lids'"),
        (lambda plant: plant.send("trays", []), "no pictures"),
        (lambda plant: plant.send_images([]), "no Kafka broker"),
    ],
)
def test_a_mistake_raises_an_error_that_names_it(tray_store, mistake, message):
    with Plant() as plant, pytest.raises(NormalworldError, match=message):
        mistake(plant)
