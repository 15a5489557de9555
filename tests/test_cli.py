"""The commands that need no broker."""

import getpass
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from normalworld.cli.main import app

pytestmark = pytest.mark.usefixtures("tray_store")

VERDICTS = {"extra.jpg": "reject", "missing.jpg": "reject"} | {f"good-{n}.jpg": "accept" for n in range(3)}
# Models that tests only list and switch need not be good ones.
QUICK = ("--preset", "fast", "--resolution", 112)


@pytest.fixture
def new(trays, workplace):
    return shutil.copytree(trays / "new", workplace / "new")


def verdicts(rows):
    return {Path(row["source"]).name: row["verdict"] for row in rows}


def stored(normalworld):
    return normalworld("sql", "FROM inspections ORDER BY decided_at", "--json").rows


def test_fit_needs_replace_for_an_existing_line_and_approve_goes_back(normalworld, trays):
    assert "--replace" in normalworld("fit", "trays", trays / "good").refusal

    options = ("--replace", "--false-reject-rate", "5%", "--roi", "0,0,0.5,1", "--json")
    (card,) = normalworld("fit", "trays", trays / "good", *QUICK, *options).rows
    assert (card["line"], card["model_version"], card["live"], card["pictures"]) == ("trays", 2, True, 30)
    assert (card["false_reject_rate"], card["framing"]["roi"]) == (0.05, [0, 0, 0.5, 1])
    assert [row["live"] for row in normalworld("models", "trays", "--json").rows] == [False, True]

    assert "runs version 1" in normalworld("approve", "trays", 1, "--reason", "wrong region").out
    assert [row["live"] for row in normalworld("models", "trays", "--json").rows] == [True, False]
    *_, last = normalworld("sql", "FROM activations ORDER BY number", "--json").rows
    assert (last["previous_version"], last["activated_by"]) == (2, getpass.getuser())
    assert last["reason"] == "wrong region"


def test_fit_names_the_files_that_it_cannot_use(normalworld, new):
    (new / "empty.png").touch()
    (new / "note.jpg").write_text("not a picture")
    refusal = normalworld("fit", "lids", new, *QUICK).refusal
    assert "2 of 7 files" in refusal
    assert "empty.png: the file is empty" in refusal
    assert "note.jpg: the file is not a JPEG" in refusal
    assert "there is no line 'lids'" in normalworld("models", "lids").refusal


def test_fit_on_one_picture_warns_and_accepts_that_picture(normalworld, new):
    fitted = normalworld("fit", "lids", new / "good-0.jpg", "--preset", "fast")
    assert fitted.code == 0
    assert "on 1 picture." in fitted.out
    assert "One picture cannot show how good parts vary" in fitted.out
    assert normalworld("inspect", "lids", new / "good-0.jpg").out.startswith("accept")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit lids empty", "no pictures"),
        ("fit lids nowhere", "nowhere cannot be read"),
        ("fit lids new --false-reject-rate 1", "write it as 0.01 or 1%"),
        ("fit lids new --false-reject-rate few", "write it as 0.01 or 1%"),
        ("fit lids new --roi 10,10,200,200", "fractions from 0 to 1"),
        ("fit lids new --ignore 0.1,0.1", "LEFT,TOP,RIGHT,BOTTOM"),
        ("inspect lids new", "normalworld fit"),
        ("inspect trays empty", "no pictures"),
        ("inspect trays new --tag lot", "NAME=VALUE"),
        ("inspect trays new --device cuda:99", "there is no device cuda:99"),
        ("explain trays unseen", "neither a file"),
        ("models lids", "has 'trays'"),
        ("approve trays 7", "version 7"),
        ("sql", "give either a query"),
        ("sql SELEC", "SELEC"),
        ("worker", "NORMALWORLD_BROKER"),
        ("produce trays new", "NORMALWORLD_BROKER"),
    ],
)
def test_a_mistake_is_refused_with_what_to_do_and_stores_nothing(normalworld, new, arguments, message):
    Path("empty").mkdir()
    assert message in normalworld(*arguments.split()).refusal
    assert stored(normalworld) == []


def test_inspect_gives_a_corrupt_file_an_error_and_the_rest_verdicts(normalworld, new):
    (new / "good-1-cut.jpg").write_bytes((new / "good-1.jpg").read_bytes()[:5000])
    decisions = normalworld("inspect", "trays", new, "--json", "--tag", "lot=A17").rows
    assert len(decisions) == 6
    assert verdicts(decisions) == VERDICTS | {"good-1-cut.jpg": "error"}
    (error,) = (row for row in decisions if row["verdict"] == "error")
    assert "Premature end" in error["reason"]

    rows = {row["image_id"]: row for row in stored(normalworld)}
    assert len(rows) == 6
    for decision in decisions:
        row = rows[decision["image_id"]]
        for name in ("verdict", "score", "threshold", "model_version", "reason", "regions", "branch"):
            assert row[name] == decision[name]
        assert row["tags"] == {"lot": "A17"}
        assert {name: row[name] for name in decision["energies"]} == decision["energies"]


def test_inspect_says_when_a_verdict_is_a_stored_one(normalworld, new):
    first = normalworld("inspect", "trays", new / "missing.jpg").out
    assert re.fullmatch(r"reject  .*missing\.jpg  score [\d.]+, threshold [\d.]+; \w+ at .*\n", first)
    assert normalworld("inspect", "trays", "new/missing.jpg").out == f"{first.strip()} (stored verdict)\n"
    assert len(stored(normalworld)) == 1


def test_a_dry_run_scores_afresh_and_stores_nothing(normalworld, new, tray_store):
    assert normalworld("inspect", "trays", new / "missing.jpg").code == 0
    files = set(tray_store.rglob("*"))
    decisions = normalworld("inspect", "trays", new, "--dry-run", "--json").rows
    assert verdicts(decisions) == VERDICTS
    assert not any(row["replayed"] for row in decisions)
    assert set(tray_store.rglob("*")) == files


def test_an_image_is_its_id_and_its_content_together(normalworld, new):
    for content, name in [("good-0.jpg", "a.jpg"), ("good-0.jpg", "b.jpg"), ("missing.jpg", "a.jpg")]:
        shutil.copy(new / content, name)
        (decision,) = normalworld("inspect", "trays", name, "--json").rows
        assert not decision["replayed"]
    rows = [(Path(row["image_id"]).name, row["verdict"]) for row in stored(normalworld)]
    assert rows == [("a.jpg", "accept"), ("b.jpg", "accept"), ("a.jpg", "reject")]


def test_a_scene_gets_one_verdict_in_every_format_and_under_any_name(normalworld, new, workplace):
    folder = workplace / "camera [1]"
    folder.mkdir()
    (folder / "Thumbs.db").write_text("clutter")
    names = {"PNG": "it's.PNG", "BMP": "部品.bmp", "TIFF": "wrong.jpg", "PPM": "no extension"}
    for scene in ("good-0", "missing"):
        with Image.open(new / f"{scene}.jpg") as picture:
            for form, name in names.items():
                picture.save(folder / f"{scene} {name}", form)
    assert verdicts(normalworld("inspect", "trays", folder, "--json").rows) == {
        f"{scene} {name}": VERDICTS[f"{scene}.jpg"]
        for scene in ("good-0", "missing")
        for name in names.values()
    }


def test_sql_prints_a_table_csv_or_json_and_refuses_to_write(normalworld):
    query = "SELECT line, version FROM models"
    assert normalworld("sql", query).out.split() == ["line", "version", "-----", "-------", "trays", "1"]
    assert normalworld("sql", query, "--csv").out.splitlines() == ["line,version", "trays,1"]
    assert normalworld("sql", query, "--json").rows == [{"line": "trays", "version": 1}]
    assert "VIEW inspections" in normalworld("sql", "--views").out
    assert "SELECT" in normalworld("sql", "COPY models TO 'models.csv'").refusal
    assert not Path("models.csv").exists()


def test_explain_draws_a_file_and_a_stored_image_whose_file_is_gone(normalworld, new):
    (decision,) = normalworld("inspect", "trays", new / "missing.jpg", "--json").rows
    of_file = normalworld("explain", "trays", "new/missing.jpg")
    (new / "missing.jpg").unlink()
    of_id = normalworld("explain", "trays", decision["image_id"], "--out", "kept.png")
    for result, drawing in [(of_file, "explanation.png"), (of_id, "kept.png")]:
        score = float(re.match(r"reject \(score ([\d.]+)", result.out)[1])
        assert score == pytest.approx(decision["score"], rel=0.2)
        with Image.open(drawing) as picture:
            assert picture.width > 2 * picture.height


def test_the_demo_reports_what_its_own_store_holds(normalworld):
    demo = normalworld("demo", "--good", 20, "--parts", 12, "--preset", "fast", "--store", "kept")
    assert demo.code == 0
    rows = normalworld("sql", "FROM inspections", "--store", "kept", "--json").rows
    defects = [row["verdict"] for row in rows if row["tags"]["truth"] != "good"]
    assert len(rows) == len(re.findall(r"^(accept|reject)  tray-", demo.out, re.MULTILINE)) == 12
    assert "reject" in defects
    assert f"Caught {defects.count('reject')} of {len(defects)} defects" in demo.out
    assert stored(normalworld) == []
    assert "choose another folder" in normalworld("demo", "--store", "kept").refusal


@pytest.mark.parametrize("arguments", [["--help"], ["sql", "FROM inspections"], ["models", "trays"]])
def test_quick_commands_do_not_import_torch(start, arguments):
    result = start(*arguments, PYTHONPROFILEIMPORTTIME="1").finish()
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert result.code == 0
    assert "typer" in imported
    assert "torch" not in imported


def test_output_is_utf8_in_any_locale(start):
    command = start("sql", "SELECT '部品' AS name", "--csv", PYTHONIOENCODING="cp1252")
    assert command.finish().out.split() == ["name", "部品"]


def test_every_command_has_help_and_is_documented(normalworld):
    page = "".join(path.read_text() for path in (Path(__file__).parents[1] / "docs").glob("*.md"))
    for command in app.registered_commands:
        name = command.callback.__name__
        flags = set(re.findall(r"^  (--[a-z-]+)", normalworld(name, "--help").out, re.MULTILINE))
        assert "--help" in flags
        assert [word for word in (f"`{name}", *flags) if word not in page] == []


def test_a_file_takes_a_label_even_if_its_picture_was_not_kept(normalworld, tray_store, trays, monkeypatch):
    monkeypatch.setenv("NORMALWORLD_TOKEN_SAMPLE", "0")
    picture = trays / "new" / "missing.jpg"
    assert "has inspected no image" in normalworld("feedback", "trays", picture, "good").refusal
    normalworld("inspect", "trays", picture)
    (label,) = normalworld(
        "feedback", "trays", picture, "defective", "--by", "ann", "--reason", "no cap", "--json"
    ).rows
    assert (label["kept"], label["recorded_by"], label["reason"]) == (True, "ann", "no cap")
    (run,) = normalworld("refit", "trays", "--json").rows
    assert "confirmed defects in the challenge set: 1" in run["reason"]
    assert "no label now" in normalworld("feedback", "trays", picture, "none").out
    assert normalworld("sql", "FROM labels_in_force", "--json").rows == []


def test_approve_and_rollback_say_what_they_lack(normalworld, tray_store):
    assert "is held" in normalworld("approve", "trays").refusal
    assert "no earlier version" in normalworld("rollback", "trays").refusal
    assert "there is no line 'lids'" in normalworld("rollback", "lids").refusal


@pytest.mark.parametrize("loaded", ["duckdb", "triton"])
def test_a_command_ends_without_a_report_of_leaks(loaded):
    program = f"import {loaded}; from normalworld.cli.main import main; main()"
    run = subprocess.run(
        [sys.executable, "-c", program, "--help"], capture_output=True, text=True, check=True
    )
    assert run.stderr == ""
