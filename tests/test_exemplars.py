import pytest
import torch

from normalworld.images import Framing, decode
from normalworld.model import exemplars
from normalworld.model.engine import Engine
from normalworld.model.exemplars import Exemplars
from normalworld.model.features import Features
from normalworld.model.presets import PRESETS
from normalworld.producers.simulated import PackingLine
from normalworld.settings import Settings

SIDE, CHANNELS = 12, 32
LABEL, FILLING = slice(24, 48), slice(72, 144)


def noise(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


VARIANTS = noise(3, SIDE**2, CHANNELS, seed=0)


def pictures(variants, seed):
    tokens = VARIANTS[variants] + 0.1 * noise(len(variants), SIDE**2, CHANNELS, seed=seed)
    pixels = (128 + 20 * noise(len(variants), 14 * SIDE, 14 * SIDE, 3, seed=seed)).byte()
    return Features(pixels, tokens, tokens[:, 0])


@pytest.fixture(scope="module")
def term():
    return Exemplars.fit(pictures([0, 1, 2] * 14, seed=1), torch.arange(42))


def test_a_label_of_another_variant_stands_out_where_it_is(term):
    good, mixed = pictures([0, 1, 2], seed=2), pictures([0, 1, 2], seed=2)
    mixed.tokens[:, LABEL] = good.tokens[[1, 2, 0], LABEL]
    found = term(mixed)["exemplar"]
    assert found.energy.min() > 10 * term(good)["exemplar"].energy.max()
    assert all(LABEL.start <= patch < LABEL.stop for patch in found.heat.argmax(1))


def test_memory_minds_a_new_patch_but_not_a_moved_one(term):
    good, moved, spotted = (pictures([0, 1], seed=3) for _ in range(3))
    moved.tokens[:, FILLING] = good.tokens[:, FILLING].roll(1, dims=1)
    spotted.tokens[:, 50] += 0.5 * noise(CHANNELS, seed=4)
    usual = term(good)["memory"].energy.max()
    assert term(moved)["memory"].energy.max() < 1.5 * usual
    assert term(spotted)["memory"].energy.min() > 5 * usual
    assert term(spotted)["memory"].heat.argmax(1).tolist() == [50, 50]


def test_a_full_bank_keeps_a_rare_variant(monkeypatch):
    monkeypatch.setattr(exemplars, "_BANK_BYTES", 0)
    term = Exemplars.fit(pictures([0] * 150 + [1] * 3, seed=5), torch.arange(153))
    assert len(term.bank) < 60
    common, rare, unknown = term(pictures([0, 1, 2], seed=6))["memory"].energy
    assert rare < 3 * common
    assert unknown > 20 * common


def test_the_suspects_give_the_memory_energy_of_all_patches_where_parts_move_freely(monkeypatch):
    engine, trays = Engine(Settings()), PackingLine(compartments=False)
    framing = Framing(width=336, height=252, aspects=(1, 2))
    files = [trays.picture(number, "scratched" if number >= 24 else None) for number in range(28)]
    pixels = torch.stack([torch.from_numpy(decode(data, framing)) for data in files])
    features = engine.encode(engine.extractor(engine.backbone(PRESETS["fast"]), framing), pixels)
    term, tested = Exemplars.fit(features[:20], torch.arange(20)), features[20:]
    screened = term(tested)["memory"]
    monkeypatch.setattr(exemplars, "_SUSPECT_SHARE", 1.0)
    whole = term(tested)["memory"]
    torch.testing.assert_close(screened.energy, whole.energy, atol=0, rtol=0.02)
    assert not torch.allclose(screened.heat, whole.heat)
