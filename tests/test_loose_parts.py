import numpy as np
import pytest
import torch
from scipy import ndimage

from normalworld.model.features import Features
from normalworld.model.foreground import label_parts
from normalworld.model.loose_parts import LooseParts

# Height and width of each bar, and whether its tokens say that it is printed.
USUAL = [(8, 20, False)] * 2 + [(8, 30, False)] * 2 + [(16, 16, False), (16, 16, True)]


def trays(bars, count, seed, *, fixed=False, touching=False):
    rng = np.random.default_rng(seed)
    pixels = rng.normal(60, 2, (count, 224, 224, 3))
    tokens = rng.normal(0, 0.05, (count, 16, 16, 8))
    for picture, grid in zip(pixels, tokens, strict=True):
        cells = np.arange(len(bars)) if fixed else rng.choice(16, len(bars), replace=False)
        corners = [
            56 * np.array(divmod(cell, 4)) + 14 + (0 if fixed else rng.integers(10, size=2)) for cell in cells
        ]
        if touching:
            corners[1] = corners[0] + (8, 0)
        for (y, x), (height, width, printed) in zip(corners, bars, strict=True):
            picture[y : y + height, x : x + width] = 200
            grid[max(y // 14 - 1, 0) : y // 14 + 3, max(x // 14 - 1, 0) : x // 14 + 3, 0] += printed
        picture *= rng.uniform(0.9, 1.1)
    tokens = torch.tensor(tokens).float().flatten(1, 2)
    return Features(torch.tensor(pixels).round().byte(), tokens, tokens[:, 0])


@pytest.fixture(scope="module")
def term():
    return LooseParts.fit(trays(USUAL, 60, seed=0), torch.arange(60))


def test_labels_are_the_connected_components():
    noise = np.random.default_rng(0).normal(size=(4, 120, 150))
    solid = ndimage.gaussian_filter(noise, (0, 2, 2)) > 0.12
    labels = label_parts(torch.tensor(solid).float()).view(solid.shape).numpy()
    for mask, ours in zip(solid, labels, strict=True):
        theirs, count = ndimage.label(mask, np.ones((3, 3)))
        assert count > 20
        assert len(set(zip(ours[mask], theirs[mask], strict=True))) == len(set(ours[mask])) == count


def test_the_term_applies_only_where_parts_lie_loose():
    assert LooseParts.applies(trays(USUAL, 12, seed=1), torch.arange(12))
    assert not LooseParts.applies(trays(USUAL, 12, seed=1, fixed=True), torch.arange(12))


@pytest.mark.parametrize(
    "bars",
    [
        pytest.param(USUAL[1:], id="missing"),
        pytest.param([*USUAL, USUAL[0]], id="extra"),
        pytest.param([(8, 30, False), *USUAL[1:]], id="long for short"),
        pytest.param([*USUAL[:2], (12, 20, False), *USUAL[3:]], id="same area in another shape"),
        pytest.param([*USUAL[:4], USUAL[5], USUAL[5]], id="same outline with another print"),
    ],
)
def test_the_inventory_sees_one_wrong_part_among_parts_of_one_colour(term, bars):
    good, wrong = (term(trays(kit, 12, seed=2))["inventory"].energy for kit in (USUAL, bars))
    assert wrong.min() > 2 * good.max()


def test_the_inventory_stands_aside_when_two_parts_touch(term):
    assert term(trays(USUAL, 8, seed=3, touching=True))["inventory"].energy.max() == 0


def test_an_empty_tray_has_a_high_and_finite_energy(term):
    empty, good = (term(trays(kit, 2, seed=4)) for kit in ([], USUAL))
    for name in ("area", "inventory"):
        assert empty[name].energy.isfinite().all()
        assert empty[name].energy.min() > 10 * good[name].energy.max()
