"""The CUDA path against the CPU's. These need a GPU."""

import gc

import numpy as np
import pytest
import torch

from normalworld.files import find_pictures
from normalworld.images import decode
from normalworld.model.engine import Engine
from normalworld.model.examples import read_examples
from normalworld.model.fitting import fit
from normalworld.model.gpu import runs_programs
from normalworld.model.scorer import Scorer
from normalworld.recipe import Recipe
from normalworld.settings import load_settings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")


@pytest.fixture(scope="module")
def gpu():
    return Engine(load_settings(device="cuda", batch_size=8))


@pytest.fixture(scope="module")
def model(gpu, trays):
    return fit(gpu, Recipe(), read_examples(gpu, Recipe(), find_pictures([trays / "good"]))).model


@pytest.fixture(scope="module")
def pictures(model, trays):
    return [decode(path.read_bytes(), model.card.framing) for path in find_pictures([trays / "new"])]


def scores(scorer, pictures):
    return np.array([finding.score for finding in scorer.findings(pictures)])


def test_graphs_score_as_the_cpu_does_in_float32(gpu, model, pictures):
    cpu = Engine(load_settings(device="cpu", precision="float32"))
    np.testing.assert_allclose(
        scores(Scorer(gpu, model), pictures), scores(Scorer(cpu, model), pictures), atol=0.2
    )


def test_the_exposure_is_that_on_the_cpu(gpu, model, pictures):
    cpu = Engine(load_settings(device="cpu", precision="float32"))
    ours, theirs = (
        [(each.brightness, each.sharpness) for each in Scorer(engine, model).findings(pictures)]
        for engine in (gpu, cpu)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


def test_a_hopper_card_runs_the_programs_and_they_score_as_its_own_float32_does(gpu, model, pictures):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the programs are for Hopper")
    assert runs_programs(torch.empty(0, device=gpu.device, dtype=gpu.dtype))
    plain = Engine(load_settings(device="cuda", precision="float32", batch_size=8))
    np.testing.assert_allclose(
        scores(Scorer(gpu, model), pictures), scores(Scorer(plain, model), pictures), atol=0.1
    )


def test_padding_and_other_lines_leave_a_score_alone(gpu, model, pictures):
    first, second = Scorer(gpu, model), Scorer(gpu, model)
    together = scores(first, pictures)
    in_turn = [scores((first, second)[index % 2], [picture])[0] for index, picture in enumerate(pictures)]
    np.testing.assert_allclose(in_turn, together, atol=0.1)


def test_graphs_are_captured_again_after_all_have_gone(gpu, model, pictures):
    before = scores(Scorer(gpu, model), pictures)
    gc.collect()
    torch.cuda.empty_cache()
    np.testing.assert_allclose(scores(Scorer(gpu, model), pictures), before, atol=0.05)
