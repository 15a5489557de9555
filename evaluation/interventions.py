"""Tables 5 and 8: what the quotient of good pictures does when their tokens are moved or disturbed."""

from dataclasses import replace

import torch
from torch import Tensor

from normalworld.evaluation import plots
from normalworld.evaluation.bench import Bench
from normalworld.evaluation.dataset import GOOD
from normalworld.evaluation.study import Plot, Row, Study
from normalworld.model.crossfit import select
from normalworld.model.features import Features

# Blocks along each side of the grid.
BLOCKS = 4
# The noise's standard deviation, as a share of that of the picture's token values.
NOISE = 0.25


def _blocks(grid: tuple[int, int]) -> Tensor:
    """The patches of each block: (block, patch)."""
    rows, columns = grid
    patches = torch.arange(rows * columns).view(BLOCKS, rows // BLOCKS, BLOCKS, columns // BLOCKS)
    return patches.transpose(1, 2).reshape(BLOCKS**2, -1)


def permute_blocks(features: Features) -> Features:
    """The same tokens, with the blocks of each picture in a random order."""
    generator, blocks = torch.Generator().manual_seed(0), _blocks(features.grid)
    tokens = features.tokens.clone()
    for picture in tokens:
        picture[blocks] = picture[blocks[torch.randperm(len(blocks), generator=generator)]]
    return replace(features, tokens=tokens)


def add_texture_noise(features: Features) -> Features:
    """Gaussian noise on the tokens of one random block of each picture."""
    generator, blocks = torch.Generator().manual_seed(0), _blocks(features.grid)
    tokens = features.tokens.to(torch.float32, copy=True)
    for picture in tokens:
        block = blocks[torch.randint(len(blocks), (), generator=generator)]
        noise = torch.randn(len(block), picture.shape[1], generator=generator).to(picture)
        picture[block] += NOISE * picture.std() * noise
    return replace(features, tokens=tokens)


def _effect(before: Tensor, after: Tensor) -> list[float]:
    return [float(each.double().mean()) for each in (before, after, after - before, after > before)]


def interventions(bench: Bench) -> tuple[Study, Study]:
    members, quotient = bench.by_label[GOOD], bench.world.quotient()
    good, original = bench.test[members], select(bench.energies, members)
    permuted = bench.world.energies(permute_blocks(good))
    permutation = _effect(quotient(original), quotient(permuted))
    noise = _effect(quotient(original), bench.world.scores(add_texture_noise(good)))
    rises = (quotient.standardise(permuted) - quotient.standardise(original)).mean(0)
    chart = plots.bars(
        dict(zip(quotient.branches, rises.tolist(), strict=True)), "Mean rise of the standardised energy"
    )
    return (
        Study(
            5,
            "Block permutation",
            "Experiment",
            ["Original Q", "Counterfactual Q", "ΔQ", "Positive rate"],
            [Row("Block relation permutation", permutation)],
            f"The token grid of each good test picture is cut into {BLOCKS} by {BLOCKS} blocks, which "
            "are put in a random order. The class token stays. The positive rate is the share of pictures "
            "whose Q rises.",
            [Plot(9, "The effect of the permutation on each energy. ΔQ is the mean of the bars.", chart)],
        ),
        Study(
            8,
            "Texture noise against permutation",
            "Intervention",
            ["Original Q", "New Q", "ΔQ", "Positive rate"],
            [Row("Local texture noise", noise), Row("Relation permutation", permutation)],
            "The tokens of one random block of each good test picture get Gaussian noise, with "
            f"{NOISE:.0%} of the standard deviation of that picture's token values. The paper does not give "
            "its noise's strength, and ΔQ depends on it.",
        ),
    )
