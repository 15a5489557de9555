"""Fitting and scoring with real weights, on simulated trays, at a small resolution to be quick."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from normalworld.errors import ModelError
from normalworld.images import Survey, decode
from normalworld.messages import ENERGIES
from normalworld.model import archive
from normalworld.model.alterations import faded
from normalworld.model.engine import Engine
from normalworld.model.examples import read_examples
from normalworld.model.exemplars import Exemplars
from normalworld.model.features import Features
from normalworld.model.fitting import fit
from normalworld.model.model import CARD_FILE, Model
from normalworld.model.near_copies import near_copies
from normalworld.model.presets import choose_framing
from normalworld.model.scorer import Scorer
from normalworld.producers.simulated import PackingLine
from normalworld.recipe import Recipe
from normalworld.settings import Settings

TRAYS = PackingLine(seed=7)
RECIPE = Recipe(preset="fast")
# By the number of their tray. Both lie 2 or more past the bound for being left out, beyond any rounding.
GOOD, STRAYS = 50, {"missing": 58, "misplaced": 51}


def examples_of(engine, folder, pictures, recipe=RECIPE):
    paths = [folder / f"{number:03}.jpg" for number in range(len(pictures))]
    for path, picture in zip(paths, pictures, strict=True):
        path.write_bytes(picture)
    return read_examples(engine, recipe, paths)


def edited(picture, edit):
    levels = np.asarray(Image.open(io.BytesIO(picture))).astype(float)
    encoded = io.BytesIO()
    Image.fromarray(edit(levels).clip(0, 255).astype(np.uint8)).save(encoded, "JPEG", quality=90)
    return encoded.getvalue()


def joined(files):
    return {name: b"".join(chunks) for name, chunks in files.items()}


def findings_of(scorer, pictures):
    return scorer.findings([decode(picture, scorer.card.framing) for picture in pictures])


def scores_of(scorer, pictures):
    return np.array([finding.score for finding in findings_of(scorer, pictures)])


@pytest.fixture(scope="module")
def engine():
    return Engine(Settings(batch_size=4))


@pytest.fixture(scope="module")
def examples(engine, tmp_path_factory):
    """Good trays, and two defective ones that strayed into their folder."""
    pictures = [TRAYS.picture(number) for number in range(GOOD)]
    pictures += [TRAYS.picture(number, defect) for defect, number in STRAYS.items()]
    return examples_of(engine, tmp_path_factory.mktemp("good"), pictures)


@pytest.fixture(scope="module")
def model(engine, examples):
    return fit(engine, RECIPE, examples).model


@pytest.fixture(scope="module")
def scorer(engine, model):
    return Scorer(engine, model)


@pytest.fixture(scope="module")
def fresh():
    return [TRAYS.picture(number) for number in range(1000, 1040)]


def test_fresh_good_parts_pass_and_carry_every_energy(scorer, fresh):
    findings = findings_of(scorer, fresh)
    assert sum(finding.score > scorer.card.threshold for finding in findings) <= 2
    assert tuple(findings[0].energies) == ENERGIES


def test_defects_among_the_good_pictures_are_named_and_do_not_blind_the_model(scorer):
    left_out = {outlier.picture for outlier in scorer.card.outliers if outlier.left_out}
    assert left_out == {"050.jpg", "051.jpg"}
    defective = [TRAYS.picture(2000 + number, defect) for number in range(6) for defect in (*STRAYS, "extra")]
    assert (scores_of(scorer, defective) > scorer.card.threshold).all()
    assert not scorer.card.blind


def test_plain_artificial_defects_are_faded_to_just_above_the_threshold(model):
    excess = np.array(model.card.challenge_scores) - model.card.threshold
    plain, faint = np.sort(excess[:36])[-16:], excess[36:]
    assert len(faint) == 16
    assert np.median(plain) > 3
    assert np.median(np.abs(faint - 1)) < 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fading_blends_pixels_and_tokens_alike_however_often_it_is_tried(dtype):
    def plain(level):
        tokens = torch.full((2, 4, 8), level, dtype=dtype)
        return Features(torch.full((2, 28, 28, 3), level, dtype=torch.uint8), tokens, tokens[:, 0].clone())

    spoilt, originals = plain(120), plain(20)
    for _ in range(2):
        faint = faded(spoilt, originals, torch.tensor([0.25, 0.5]))
        for part in (faint.pixels, faint.tokens, faint.class_token):
            assert [each.unique().tolist() for each in part] == [[45], [70]]


def test_a_decision_names_the_place_of_a_spot(scorer, fresh):
    def spot(levels):
        levels[330:350, 60:80] = (250, 20, 250)
        return levels

    (finding,) = findings_of(scorer, [edited(fresh[0], spot)])
    assert finding.score > scorer.card.threshold
    assert finding.regions[0].name == "row 4, column 1"
    assert finding.regions[0].box == (0, 0.75, 0.25, 1)


def test_a_score_does_not_depend_on_its_batch(scorer, fresh):
    alone = np.concatenate([scores_of(scorer, [picture]) for picture in fresh[:6]])
    np.testing.assert_allclose(scores_of(scorer, fresh[5::-1])[::-1], alone, atol=0.1)


def test_a_model_scores_alike_from_its_files(engine, model, scorer, fresh):
    loaded = Scorer(engine, Model.from_files(joined(model.to_files())))
    np.testing.assert_allclose(scores_of(loaded, fresh[:4]), scores_of(scorer, fresh[:4]), atol=1e-3)


def test_a_model_that_holds_a_nan_is_refused(model):
    (exemplars,) = (term for term in model.terms if isinstance(term, Exemplars))
    norms = exemplars.bank_norms.clone()
    norms[0, 0] = torch.nan
    with pytest.raises(ModelError, match="bank_norms holds what is not a number"):
        Model.from_files(joined(replace(model, terms=(replace(exemplars, bank_norms=norms),)).to_files()))


def test_a_model_of_a_later_release_is_refused(model):
    files = joined(model.to_files())
    files[CARD_FILE] = json.dumps(json.loads(files[CARD_FILE]) | {"novelty": 1}).encode()
    with pytest.raises(ModelError, match=r"later release.*novelty"):
        Model.from_files(files)


def test_another_precision_gives_the_same_scores_or_is_refused(engine, model, scorer, fresh):
    other = Engine(Settings(precision="float32" if engine.dtype != torch.float32 else "bfloat16"))
    shifts = scores_of(Scorer(other, model), fresh[:12]) - scores_of(scorer, fresh[:12])
    assert abs(shifts.mean()) < 0.15

    probe_scores = tuple(score + 1 for score in model.card.probe_scores)
    with pytest.raises(ModelError, match="would change its false-reject rate"):
        Scorer(other, replace(model, card=model.card.model_copy(update={"probe_scores": probe_scores})))


def test_a_model_whose_scores_int8_would_move_runs_in_floating_point(
    engine, model, fresh, monkeypatch, caplog
):
    if not engine.in_bytes:
        pytest.skip("this CPU does not work in int8")
    floats = Scorer(engine.unrounded, model)
    probe_scores = tuple(finding.score for finding in floats.findings(list(model.probes.numpy())))
    stored = model.remade(fitted_on=engine.unrounded.name, probe_scores=probe_scores)
    monkeypatch.setattr("normalworld.model.scorer._PROBE_TOLERANCE", 1e-4)
    assert scores_of(Scorer(engine, stored), fresh[:4]) == pytest.approx(scores_of(floats, fresh[:4]))
    assert "slower than it could be" in caplog.text
    with pytest.raises(ModelError, match="would change its false-reject rate"):
        Scorer(Engine(Settings(precision="int8")), stored)


def test_other_weights_are_refused(engine, model):
    backbone = model.card.backbone.model_copy(update={"digest": "0" * 64})
    with pytest.raises(ModelError, match="supply the same weights"):
        Scorer(engine, replace(model, card=model.card.model_copy(update={"backbone": backbone})))


def test_the_stored_examples_fit_the_same_model_again(engine, examples, scorer, fresh):
    stored = archive.unpack("examples", joined(archive.pack("examples", examples)), examples.framing, engine)
    again = Scorer(engine, fit(engine, RECIPE, stored).model)
    assert stored.names == examples.names
    assert again.card.threshold == pytest.approx(scorer.card.threshold, rel=0.2)
    assert np.corrcoef(scores_of(again, fresh), scores_of(scorer, fresh))[0, 1] > 0.85


def test_scoring_never_reads_a_value_on_the_host(model, examples):
    """Tensors on the meta device have no values, so this is what a CUDA graph demands."""
    features = examples.features[:3]
    features = Features(
        *(part.to("meta") for part in (features.pixels, features.tokens, features.class_token))
    )
    for term in model.terms:
        blank = term.to(torch.device("meta"))
        assert {evidence.energy.shape for evidence in blank(features).values()} == {(3,)}


@pytest.mark.parametrize(("parts", "frames"), [(14, 4), (5, 8)])
def test_near_copies_are_held_out_together_whatever_their_names(engine, tmp_path, fresh, parts, frames):
    rng = np.random.default_rng(0)

    def retake(levels):
        return np.roll(levels, rng.integers(2, size=2), (0, 1)) * rng.normal(1, 0.01) + rng.normal(
            0, 2, levels.shape
        )

    scenes = rng.permutation(np.repeat(np.arange(parts), frames))
    examples = examples_of(engine, tmp_path, [edited(TRAYS.picture(scene), retake) for scene in scenes])
    groups = near_copies(examples.features).tolist()
    assert len(set(zip(groups, scenes, strict=True))) == len(set(groups)) == parts
    scorer = Scorer(engine, fit(engine, RECIPE, examples).model)
    assert scorer.card.distinct_pictures == parts
    assert (scores_of(scorer, fresh) > scorer.card.threshold).sum() <= 3


@pytest.mark.parametrize("preset", ["fast", "paper"])
@pytest.mark.parametrize("count", [1, 2])
def test_fitting_works_from_one_picture_up(engine, tmp_path, preset, count):
    recipe = Recipe(preset=preset, resolution=112)
    pictures = [TRAYS.picture(number) for number in range(count)]
    scorer = Scorer(engine, fit(engine, recipe, examples_of(engine, tmp_path, pictures, recipe)).model)
    same, flipped = scores_of(scorer, [pictures[0], edited(pictures[0], lambda levels: levels[::-1, ::-1])])
    assert same <= scorer.card.threshold
    assert flipped > same + 3
    assert (scorer.card.false_reject_rate_at_most == 1) == (count == 1)


def test_pictures_with_nothing_in_common_give_a_blind_model(engine, tmp_path):
    rng = np.random.default_rng(0)

    def anything(levels):
        blots = ndimage.gaussian_filter(rng.normal(size=levels.shape), (*rng.uniform(2, 20, 2), 0))
        return rng.uniform(60, 200, 3) + (blots / blots.std()).clip(-1, 1) * rng.uniform(10, 100)

    recipe = Recipe(preset="fast", resolution=112)
    pictures = [edited(TRAYS.picture(0), anything) for _ in range(20)]
    assert fit(engine, recipe, examples_of(engine, tmp_path, pictures, recipe)).model.card.blind


@pytest.mark.parametrize("aspect", [0.05, 0.5, 0.75, 1, 16 / 9, 6, 200])
def test_framing_keeps_the_aspect_ratio_and_the_budget(aspect):
    framing = choose_framing(Recipe(), [Survey(aspect, None)])
    assert 0.85 < framing.width * framing.height / 336**2 < 1.12
    assert min(framing.width, framing.height) >= 56
    if 0.05 <= aspect <= 6:
        assert framing.width / framing.height == pytest.approx(aspect, rel=0.05)


def test_identical_pictures_give_energies_that_float16_can_hold(examples):
    two = examples.features[:2]
    halves = Features(two.pixels, two.tokens.half(), two.class_token.half())
    term = Exemplars.fit(halves[torch.zeros(3, dtype=torch.long)], torch.arange(3))
    same, other = term(halves)["memory"].energy
    assert same < other < float("inf")
