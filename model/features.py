"""What the energies are computed from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from normalworld.model.kernels import PATCH, products
from normalworld.model.lanes import even_pieces, piece_size, side_by_side

_KEY_GRID = (6, 6)
# Copies of so many pictures reuse memory. Larger ones get fresh pages, which cost more than the work.
_FEW = 8


class Encoded(ABC):
    """Any number of pictures with their tokens, which need not lie side by side in memory."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, pictures: Tensor | slice) -> Features:
        """One or more, by number or by mask, side by side. That may take a copy."""

    @abstractmethod
    def one_by_one(self) -> Sequence[Features]: ...

    def some(self, pictures: Tensor) -> Selection:
        """By number or by mask, without a copy."""
        return Selection(_pick(self.one_by_one(), pictures))

    def batches(self, size: int = _FEW) -> Iterator[Features]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def in_lanes[Result](self, work: Callable[[Features], Result]) -> list[Result]:
        """The work's results for a few pictures at a time, in order."""
        like = self[:1].tokens
        pieces = even_pieces(len(self), piece_size(like.device, like.shape[1]), like.device)
        return side_by_side(lambda piece: work(self[piece]), pieces, like.device)

    def spread(self, most: int) -> Features:
        return self[evenly(len(self), most)]

    def keys(self, centre: Tensor) -> Tensor:
        return torch.cat(self.in_lanes(lambda few: few.key(centre)))

    def own_keys(self) -> Tensor:
        """Keys by which these pictures can be compared with each other."""
        return self.keys(self[:1].tokens[0].float().mean(0))


@dataclass(frozen=True)
class Features(Encoded):
    pixels: Tensor  # batch, height, width, RGB; bytes
    tokens: Tensor  # batch, patch (row by row), channel
    class_token: Tensor  # batch, channel
    # Whether the precision in use is int8, in which they are also compared with the bank.
    in_bytes: bool = False

    @property
    def grid(self) -> tuple[int, int]:
        return self.pixels.shape[1] // PATCH, self.pixels.shape[2] // PATCH

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, pictures: Tensor | slice) -> Features:
        parts = self.pixels, self.tokens, self.class_token
        if isinstance(pictures, slice):
            pixels, tokens, class_token = (part[pictures] for part in parts)
        else:
            # This copies whole pictures, where indexing goes byte by byte.
            numbers = torch.arange(len(self))[pictures.cpu()].to(self.tokens.device)
            pixels, tokens, class_token = (part.index_select(0, numbers) for part in parts)
        return Features(pixels, tokens, class_token, self.in_bytes)

    def one_by_one(self) -> list[Features]:
        return list(self.batches(1))

    def coarse(self, grid: tuple[int, int]) -> Tensor:
        """The tokens averaged down to a grid of cells, in float32: (batch, cell, channel)."""
        if self.tokens.is_cuda and self.tokens.dtype != torch.float32:
            members, sizes = _cell_members(self.grid, grid, self.tokens.device, self.tokens.dtype)
            return torch.bmm(members.expand(len(self), -1, -1), self.tokens, torch.float32) / sizes
        # One picture in float32 stays in a core's cache.
        parts = (
            self.tokens.unflatten(1, self.grid)
            .permute(0, 3, 1, 2)
            .split(1 if self.tokens.is_cpu else len(self))
        )
        return torch.cat([functional.adaptive_avg_pool2d(part.float(), grid).flatten(2).mT for part in parts])

    def key(self, centre: Tensor) -> Tensor:
        """A coarse grid of tokens about `centre`, by which whole pictures are compared: (batch, values)."""
        return (self.coarse(_KEY_GRID) - centre).flatten(1)

    def packed(self, picture: int) -> Tensor:
        """A picture's class token and then its patches, in float16 on the host."""
        return torch.cat([self.class_token[picture, None], self.tokens[picture]]).half().cpu()


@dataclass(frozen=True)
class Selection(Encoded):
    """Pictures that stay where they are. Hundreds take as many megabytes, and fresh memory is slow."""

    pictures: Sequence[Features]

    @classmethod
    def of(cls, *parts: Encoded) -> Self:
        return cls([picture for part in parts for picture in part.one_by_one()])

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, pictures: Tensor | slice) -> Features:
        taken = self.pictures[pictures] if isinstance(pictures, slice) else _pick(self.pictures, pictures)
        return Features(
            torch.cat([each.pixels for each in taken]),
            torch.cat([each.tokens for each in taken]),
            torch.cat([each.class_token for each in taken]),
            taken[0].in_bytes,
        )

    def one_by_one(self) -> Sequence[Features]:
        return self.pictures


def _pick(pictures: Sequence[Features], which: Tensor) -> list[Features]:
    return [pictures[number] for number in torch.arange(len(pictures))[which.cpu()].tolist()]


def evenly(count: int, most: int) -> Tensor:
    """At most `most` of the numbers below `count`, evenly spaced."""
    taken = min(count, most)
    return torch.arange(taken) * count // taken


def pairwise(keys: Tensor) -> Tensor:
    """The distance of each key from each. `torch.cdist` would first copy them three times."""
    pairs = products(keys, keys)
    squares = pairs.diagonal()
    return (squares[:, None] + squares - 2 * pairs).clamp(min=0).sqrt()


def most_varied(distances: Tensor, count: int, given: Tensor | None = None) -> Tensor:
    """Pick pictures one by one, each the farthest from those picked or `given`, so rare variants stay."""
    distances = distances.to("cpu", copy=True).fill_diagonal_(-1)
    given = torch.zeros(len(distances), dtype=torch.bool) if given is None else given
    to_picked = torch.cat([distances[given], torch.full((1, len(distances)), torch.inf)]).amin(0)
    picked: list[int] = []
    for _ in range(min(count, int((~given).sum()))):
        picked.append(int(to_picked.argmax()))
        to_picked = torch.minimum(to_picked, distances[picked[-1]])
    return torch.tensor(sorted(picked), dtype=torch.long)


def pooling(grid: tuple[int, int], to: tuple[int, int], device: torch.device) -> Tensor:
    """The matrix (cell, patch) that `Features.coarse` amounts to."""
    down, across = (
        functional.adaptive_avg_pool1d(torch.eye(fine), coarse).T.contiguous()
        for fine, coarse in zip(grid, to, strict=True)
    )
    return torch.kron(down, across).to(device)


@cache  # CUDA graphs rely on these tensors staying where they are.
def _cell_members(
    grid: tuple[int, int], to: tuple[int, int], device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Ones, which any precision holds, where `pooling` is not 0; and their number in each cell."""
    members = pooling(grid, to, device) > 0
    return members.to(dtype), members.sum(1, keepdim=True).float()
