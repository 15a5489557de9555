import base64
import json
import os
import re
import sys
from dataclasses import replace
from functools import partial
from html import unescape
from statistics import mean, stdev
from xml.etree import ElementTree

import pytest
import torch
from typer.testing import CliRunner

from normalworld.cli.main import app
from normalworld.errors import SettingsError, WeightsError
from normalworld.evaluation.bench import Bench
from normalworld.evaluation.correlation import correlation_row
from normalworld.evaluation.dataset import Dataset
from normalworld.evaluation.evaluate import Evaluation
from normalworld.evaluation.hyperedges import contributions, random_hypergraph
from normalworld.evaluation.interventions import add_texture_noise, interventions, permute_blocks
from normalworld.evaluation.metrics import rank
from normalworld.evaluation.patch_knn import patch_knn_scores
from normalworld.evaluation.published import published_for
from normalworld.evaluation.report import check_report, write_report
from normalworld.evaluation.resnet import load_resnet
from normalworld.evaluation.world import World
from normalworld.model.engine import Engine
from normalworld.model.examples import read_examples
from normalworld.model.features import Features
from normalworld.model.fitting import fit
from normalworld.model.hypergraph import HYPEREDGES, incidence
from normalworld.producers.simulated import PackingLine
from normalworld.recipe import Recipe
from normalworld.settings import Settings

LOCO = {
    "train/good": (5, None),
    "validation/good": (3, None),
    "test/good": (3, None),
    "test/logical_anomalies": (3, "misplaced"),
    "test/structural_anomalies": (2, "scratched"),
    "ground_truth/logical_anomalies/000": (1, None),
}
ODD_NAME = '<img src=x> $\\frac$ "it\'s" & 傷'


def write_set(folder, layout):
    line = PackingLine()
    for index, (name, (count, defect)) in enumerate(layout.items()):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            (folder / name / f"{number:03}.jpg").write_bytes(line.picture(100 * index + number, defect))
    return folder


def rows_of(page, number):
    section = re.search(rf'<section id="table-{number}">.*?<tbody>(.*?)</tbody>', page, re.DOTALL)[1]
    rows = [re.findall(r"<t[hd]>(.*?)</t[hd]>", row) for row in section.split("</tr>")[:-1]]
    return {unescape(name): [re.sub("<.*?>", "", cell) for cell in cells] for name, *cells in rows}


def measured(cells):
    return [float(cell.split()[0]) for cell in cells]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("loco") / "breakfast_box", LOCO)


@pytest.fixture(scope="module")
def engine():
    return Engine(Settings(device="cpu"))


@pytest.fixture(scope="module")
def bench(engine, folder):
    return Bench.read(engine, Dataset.read(folder))


@pytest.fixture(scope="module")
def command(folder):
    """What `evaluate --json --report` prints, and its report."""
    path = folder.parent / "report.html"
    arguments = [str(folder), "--preset", "fast", "--resolution", "112", "--json", "--report", str(path)]
    run = CliRunner().invoke(app, ["evaluate", "--device", "cpu", *arguments], catch_exceptions=False)
    return json.loads(run.stdout), path.read_text(encoding="utf-8")


def test_metrics_match_values_worked_out_by_hand():
    ranking = rank([1, 3, 5, 2, 6, 4], ["good", "good", "good", "dent", "dent", "hole"])
    # The defects beat 1, 3 and 2 of the three good pictures, and stand at places 5, 1 and 3 from the top.
    assert ranking.auroc == pytest.approx(6 / 9)
    assert ranking.auprc == pytest.approx((1 + 2 / 3 + 3 / 5) / 3)
    assert ranking.auroc_by_defect == pytest.approx({"dent": 4 / 6, "hole": 2 / 3})
    assert ranking.auprc_by_defect == pytest.approx({"dent": (1 + 2 / 4) / 2, "hole": 1 / 2})


def test_a_tie_counts_half():
    assert rank([1, 2, 2], ["good", "good", "dent"]).auroc == 0.75


def test_a_loco_folder_is_read_without_its_masks(folder):
    dataset = Dataset.read(folder)
    assert (len(dataset.train), len(dataset.validation)) == (5, 3)
    assert dataset.labels == ["good"] * 3 + ["logical_anomalies"] * 3 + ["structural_anomalies"] * 2
    assert [path.parent.name for path in dataset.test] == dataset.labels


def test_a_folder_of_data_sets_names_them(folder):
    with pytest.raises(SettingsError, match=r"needs train/good.*name one of .*breakfast_box"):
        Dataset.read(folder.parent)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "needs train/good and test"),
        (["train/good"], "needs train/good and test"),
        (["train/good", "test/good"], "a folder for each defect"),
        (["train/good", "test/dent"], "needs pictures in good/"),
    ],
)
def test_a_wrong_folder_is_told_what_it_lacks(tmp_path, names, message):
    with pytest.raises(SettingsError, match=message):
        Dataset.read(write_set(tmp_path, dict.fromkeys(names, (1, None))))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_label_that_is_not_utf8_becomes_text(tmp_path):
    names = ["train/good", "test/good", os.fsdecode(b"test/d\xe9faut")]
    assert Dataset.read(write_set(tmp_path, dict.fromkeys(names, (1, None)))).labels == ["d\\xe9faut", "good"]


def test_shots_follow_the_seed_and_cannot_exceed_the_set(folder):
    dataset = Dataset.read(folder)
    assert dataset.with_shots(2, 0) == dataset.with_shots(2, 0)
    assert len({tuple(dataset.with_shots(2, seed).train) for seed in range(5)}) > 1
    with pytest.raises(SettingsError, match="has 5 training pictures"):
        dataset.with_shots(6, 0)


def test_json_has_its_keys_within_range(command):
    result, _ = command
    assert list(result["auroc_by_defect"]) == ["logical_anomalies", "structural_anomalies"]
    shares = [result[key] for key in ("auroc", "auprc", "recall", "false_reject_rate")]
    assert all(0 <= share <= 1 for share in [*shares, result["validation_false_reject_rate"]])
    assert result["auroc_by_defect"]["logical_anomalies"] > 0.8
    assert [result[key] for key in ("good_pictures", "defective_pictures", "errors")] == [3, 5, 0]


def test_the_report_has_every_table_and_figure_and_links_to_nothing(command):
    _, page = command
    assert re.findall(r"<h2>Table (\d)", page) == list("123456789")
    assert re.findall(r"<figcaption>Figure (\d+)", page) == ["3", "4", "5", "9", "10"]
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:src|href)="(.*?)"', page))


def test_the_tables_agree_with_each_other_and_with_the_result(command, bench):
    result, page = command
    first = {name: measured(cells) for name, cells in rows_of(page, 1).items()}
    assert first["normalworld, preset fast"][:2] == pytest.approx(
        [result["auroc"], result["auprc"]], abs=1e-4
    )
    overall, _, *by_kind = first["Ours + hypergraph"]
    for number, row in ((2, "Full hypergraph model"), (3, "5"), (6, "Fixed hypergraph")):
        assert measured(rows_of(page, number)[row]) == [overall, *by_kind]
    assert list(rows_of(page, 3)) == ["1", "2", "4", "5"]
    good = bench.scores[:3].tolist()
    expected = [3, mean(good), stdev(good), stdev(good) / 3**0.5]
    assert measured(rows_of(page, 4)["good"]) == pytest.approx(expected, rel=1e-3, abs=1e-3)
    assert measured(rows_of(page, 9)["All samples"])[0] == 5 + 3 + 8


def test_published_figures_are_marked_and_only_beside_breakfast_box(command, folder):
    _, page = command
    assert "published, not measured" in page
    assert rows_of(page, 1)["Ours + hypergraph"][2].endswith(" [0.9279]")
    dataset = Dataset.read(folder)
    for number, rows in published_for(dataset).items():
        assert set(rows) - set(rows_of(page, number)) == ({"8", "16", "351"} if number == 3 else set())
    assert not published_for(replace(dataset, name="juice_bottle"))
    assert not published_for(replace(dataset, labels=["good", "dent"]))


def test_the_smallest_set_with_odd_names_gets_a_report_in_which_they_stay_text(engine, command, tmp_path):
    layout = {"train/good": (1, None), "test/good": (1, None), f"test/{ODD_NAME}": (1, "missing")}
    dataset = Dataset.read(write_set(tmp_path / ODD_NAME, layout))
    by_kind = {key: {ODD_NAME: 1.0} for key in command[0] if key.endswith("_by_defect")}
    result = Evaluation(**command[0] | by_kind | {"dataset": dataset.name})
    write_report(engine, dataset, result, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<img src=x>" not in page
    assert "published, not measured" not in page
    assert "<td>nan" not in page
    assert rows_of(page, 9)[ODD_NAME] == ["1", "n/a", "n/a"]
    chart = ElementTree.fromstring(base64.b64decode(re.findall(r'base64,(.*?)"', page)[1]))
    assert ODD_NAME in " ".join(" ".join(chart.itertext()).split())


@pytest.mark.parametrize("name", ["absent/report.html", "."])
def test_an_unwritable_report_fails_before_any_picture_is_read(engine, command, folder, tmp_path, name):
    begun = []
    with pytest.raises(SettingsError, match="the report cannot be written"):
        write_report(
            engine,
            Dataset.read(folder),
            Evaluation(**command[0]),
            tmp_path / name,
            lambda *s: begun.append(s),
        )
    assert not begun


def test_the_check_leaves_no_file_and_keeps_an_earlier_report(tmp_path):
    (tmp_path / "old.html").write_text("earlier")
    check_report(tmp_path / "old.html")
    check_report(tmp_path / "new.html")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.html": "earlier"}


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SettingsError, match=r"pip install .*\[studies\]"):
        check_report(tmp_path / "report.html")


def test_a_weights_folder_without_the_baseline_says_what_belongs_there(tmp_path):
    with pytest.raises(WeightsError, match=r"resnet-50.*must hold config\.json and model\.safetensors"):
        load_resnet(tmp_path)


def test_the_quotient_is_standardised_on_the_validation_pictures(bench):
    standardised = bench.world.quotient().standardise(bench.world.energies(bench.validation))
    assert standardised.mean(0).tolist() == pytest.approx([0] * 6, abs=1e-3)
    assert standardised.std(0, correction=0).tolist() == pytest.approx([1] * 6, abs=1e-3)


def test_without_validation_pictures_the_quotient_is_that_of_a_fitted_line(engine, folder):
    recipe = Recipe(preset="paper", resolution=112)
    examples = read_examples(engine, recipe, Dataset.read(folder).train)
    line = fit(engine, recipe, examples).model
    encode = partial(engine.encode, engine.extractor(line.card.backbone, examples.framing))
    branches = Bench(examples.features, None, examples.features, [], encode).world.quotient().branches
    for name, expected in line.card.fusion.branches.items():
        assert branches[name] == pytest.approx(expected, rel=0.02)


def test_permutation_raises_relation_energies_and_leaves_the_histogram(bench):
    moved = bench.world.energies(permute_blocks(bench.test))
    for name in ("patch", "rel", "hyper", "hrel"):
        assert (moved[name] > bench.energies[name]).all()
    for name in ("cls", "hist"):
        torch.testing.assert_close(moved[name], bench.energies[name], rtol=1e-2, atol=0)


def test_permutation_raises_every_quotient_and_far_more_than_noise(bench):
    noise, permutation = (row.cells for row in interventions(bench)[1].rows)
    assert permutation[3] == 1
    assert permutation[2] > 10 * abs(noise[2]) > 0


def test_noise_touches_one_square_block(bench):
    for changed in (add_texture_noise(bench.test).tokens != bench.test.tokens).any(2).view(-1, 16, 16):
        assert (changed.sum(), changed.any(0).sum(), changed.any(1).sum()) == (16, 4, 4)


def test_a_random_hypergraph_keeps_sizes_and_changes_only_hyperedge_energies(bench):
    fixed, random = incidence((16, 16)), random_hypergraph((16, 16), 0)
    assert torch.equal(random.sum(1), fixed.sum(1))
    assert not torch.equal(random, random_hypergraph((16, 16), 1))
    cross_fitted = bench.basis._replace(validation=None)
    for basis in (bench.basis, cross_fitted):
        one, other = (World.fit(basis, graph).calibration for graph in (None, random))
        assert {name for name in one if not torch.equal(one[name], other[name])} == {"hyper", "hrel"}


def test_contributions_add_up_to_the_energies_and_point_at_the_change(bench):
    each = contributions(bench.world.term, bench.test)
    torch.testing.assert_close(
        each.mean(1), bench.energies["hyper"] + bench.energies["hrel"], rtol=1e-3, atol=0
    )
    tokens = bench.train.tokens[:1].clone()
    tokens.view(16, 16, -1)[4:8, 8:12] *= -1
    top = contributions(bench.world.term, replace(bench.train[:1], tokens=tokens)).argmax()
    assert HYPEREDGES[top].name == "row 2, column 3"


def test_patch_knn_in_parts_equals_the_plain_search():
    tokens = torch.randn(29, 256, 8, generator=torch.Generator().manual_seed(0))
    features, unit = (
        Features(torch.zeros(29), tokens, torch.zeros(29)),
        tokens / tokens.norm(dim=2, keepdim=True),
    )
    expected = torch.cdist(unit[20:], unit[:20].flatten(0, 1)).amin(2).amax(1)
    torch.testing.assert_close(patch_knn_scores(features[:20], features[20:]), expected, atol=1e-4, rtol=0)


def test_correlations_match_values_worked_out_by_hand():
    steps = torch.tensor([1.0, 2.0, 3.0])
    assert correlation_row("", steps, steps**2).cells == pytest.approx([3, 8 / (2 * 98 / 3) ** 0.5, 1])
    assert correlation_row("", steps, torch.ones(3)).cells == [3, None, None]
