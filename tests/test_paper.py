"""The six energies and the quotient against a plain float64 transcription of the paper's equations."""

from itertools import combinations

import numpy as np
import pytest
import torch

from normalworld.messages import PAPER_ENERGIES
from normalworld.model.features import Features
from normalworld.model.fusion import Quotient
from normalworld.model.hypergraph import HYPEREDGES, incidence
from normalworld.model.paper import PaperEnergies

SIDE, CHANNELS, FITTED = 8, 12, 40


def patches_where(condition):
    return [row * SIDE + column for row in range(SIDE) for column in range(SIDE) if condition(row, column)]


def central(row, column):
    return 2 <= row < 6 and 2 <= column < 6


EDGES = [
    *(patches_where(lambda r, c, n=n: (r // 4, c // 4) == divmod(n, 2)) for n in range(4)),
    patches_where(central),
    patches_where(lambda r, c: not central(r, c)),
    *(patches_where(lambda r, c, n=n: r // 2 == n) for n in range(4)),
    *(patches_where(lambda r, c, n=n: c // 2 == n) for n in range(4)),
    *(patches_where(lambda r, c, n=n: (r // 2, c // 2) == divmod(n, 4)) for n in range(16)),
]


def cosines(vectors):
    return np.array([a @ b / np.sqrt((a @ a) * (b @ b)) for a, b in combinations(vectors, 2)])


def states(c, z):
    h = np.array([z[edge].sum(axis=0) / len(edge) for edge in EDGES])  # equation 3
    r = cosines(z)  # equation 4
    g = np.histogram(r, bins=32, range=(-1, 1))[0] / len(r)
    return {"cls": c, "patch": z, "rel": r, "hist": g, "hyper": h, "hrel": cosines(h)}


@pytest.fixture(scope="module")
def features():
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randn(SIDE**2, CHANNELS, generator=generator) + 0.7
    tokens = tokens + 0.4 * torch.randn(FITTED + 6, SIDE**2, CHANNELS, generator=generator)
    tokens[-3:] = tokens[-3:].roll(9, dims=1)
    pixels = torch.zeros(len(tokens), 14 * SIDE, 14 * SIDE, 3, dtype=torch.uint8)
    return Features(pixels, tokens, torch.randn(len(tokens), CHANNELS, generator=generator))


@pytest.fixture(scope="module")
def ours(features):
    term = PaperEnergies.fit(features[:FITTED], torch.arange(FITTED))
    return {name: found.energy for name, found in term(features[FITTED:]).items()}


@pytest.fixture(scope="module")
def transcribed(features):
    pairs = zip(features.class_token.double().numpy(), features.tokens.double().numpy(), strict=True)
    seen = [states(c, z) for c, z in pairs]
    t, d, m = SIDE**2, CHANNELS, len(EDGES)
    # The divisors of equations 7 to 12.
    sizes = {
        "cls": d,
        "patch": t * d,
        "rel": t * (t - 1) / 2,
        "hist": 32,
        "hyper": m * d,
        "hrel": m * (m - 1) / 2,
    }
    energies = {}
    for name, size in sizes.items():
        normal = np.array([state[name] for state in seen[:FITTED]])
        mu, sigma, epsilon = normal.mean(axis=0), normal.std(axis=0), 1e-3 if name == "hist" else 1e-6
        energies[name] = np.array(
            [(((s[name] - mu) / (sigma + epsilon)) ** 2).sum() / size for s in seen[FITTED:]]
        )
    return energies


@pytest.mark.parametrize("name", PAPER_ENERGIES)
def test_each_energy_follows_its_equation(ours, transcribed, name):
    np.testing.assert_allclose(ours[name], transcribed[name], rtol=1e-4)


def test_the_quotient_follows_equations_14_to_16(ours, transcribed):
    quotient = Quotient.fit({name: energy[:3] for name, energy in ours.items()}, pictures=3)
    expected = sum((e - e[:3].mean()) / (e[:3].std() + 1e-6) / 6 for e in transcribed.values())
    np.testing.assert_allclose(quotient(ours), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("grid", [(4, 4), (5, 31), (16, 16), (34, 17)])
def test_every_hyperedge_has_patches_and_each_family_covers_the_grid_once(grid):
    members = incidence(grid)
    assert len(members) == len(HYPEREDGES) == 30
    assert members.sum(1).min() >= 1
    for family in members.split([4, 2, 4, 4, 16]):
        assert (family.sum(0) == 1).all()
