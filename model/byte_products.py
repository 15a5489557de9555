"""Products of small matrices of bytes, for use inside compiled loops.

oneDNN is nearly as quick at the arithmetic, but only Python can call it, and so only for whole matrices,
which leave the cache before the next step reads them.

The left matrix is unsigned. The right one is signed and `Packed`.
"""

from typing import Any

import numpy as np
from numpy import int32
from numpy.typing import NDArray

from normalworld.model.byte_tiles import LANES, ROWS, VECTORS, VNNI, tile
from normalworld.model.compiling import compiled

Sums = NDArray[np.int32]
Levels = NDArray[np.uint8 | np.uint16]
SignedLevels = NDArray[np.int8 | np.int16]
# (column / LANES, word, LANES). A word holds the levels of as many rows as one instruction adds up.
Packed = NDArray[np.int32]

# For a right matrix that changes with each picture. Without VNNI, bytes would need the bounds of `byte_runs`.
Level: Any = np.uint8 if VNNI else np.uint16
SignedLevel: Any = np.int8 if VNNI else np.int16
_IN_A_WORD = 4 if VNNI else 2
# The unsigned level for 0, where it stands for a number of either sign. Of 16 bits only 10 are used, so that
# no sum of 4,096 products overflows.
MIDDLE = 128 if VNNI else 512
MOST = MIDDLE - 1


@compiled
def multiply(left: Levels, right: Packed, start: Sums, out: Sums) -> None:
    """`out` becomes `start` (column) plus the product."""
    whole = len(right) - len(right) % VECTORS
    for panel in range(0, whole, VECTORS):
        for row in range(0, len(left), ROWS):
            tile(left, right, start, out, row, panel, VECTORS)
    for panel in range(whole, len(right)):
        for row in range(0, len(left), ROWS):
            tile(left, right, start, out, row, panel, 1)


@compiled
def aligned(count: int) -> Sums:
    """Room for so many words. A vector that lies across two lines of the cache takes twice as long."""
    room = np.empty(count + 16, int32)
    skip = -np.intp(room.ctypes.data) % 64 // 4
    return room[skip : skip + count]


@compiled
def level_room(rows: int, columns: int, kind: Any) -> Levels:
    levels: Levels = aligned(rows * columns * np.empty(0, kind).itemsize // 4).view(kind)
    return levels.reshape(rows, columns)


@compiled
def _widened(matrix: SignedLevels) -> NDArray[np.int16]:
    wide = np.empty(matrix.shape, np.int16)
    for r in range(len(matrix)):
        for c in range(matrix.shape[1]):
            wide[r, c] = matrix[r, c]
    return wide


@compiled
def packed(matrix: SignedLevels) -> Packed:
    """Columns are a multiple of `LANES`. Rows are made up to one with zeros."""
    count, panels = len(matrix), matrix.shape[1] // LANES
    depth = -(-count // LANES) * LANES // _IN_A_WORD
    words = aligned(panels * depth * LANES).reshape(panels, depth, LANES)
    line, none = np.empty(matrix.shape[1], int32), np.zeros(matrix.shape[1], matrix.dtype)
    for step in range(depth):
        r = _IN_A_WORD * step
        first, second = matrix[r] if r < count else none, matrix[r + 1] if r + 1 < count else none
        third, fourth = matrix[r + 2] if r + 2 < count else none, matrix[r + 3] if r + 3 < count else none
        for c in range(len(line)):
            if VNNI:
                line[c] = Level(first[c]) | Level(second[c]) << 8 | Level(third[c]) << 16 | fourth[c] << 24
            else:
                line[c] = Level(first[c]) | second[c] << 16
        for panel in range(panels):
            for lane in range(LANES):
                words[panel, step, lane] = line[np.uintp(panel * LANES + lane)]
    return words


@compiled
def packed_transpose(matrix: SignedLevels) -> Packed:
    """Of `matrix.T`. Columns are a multiple of 4. Rows are made up to one of `LANES` with zeros."""
    if VNNI or isinstance(matrix[0, 0], np.int16):
        return packed_words(matrix.view(int32))
    return packed_words(_widened(matrix).view(int32))


@compiled
def packed_words(source: Sums) -> Packed:
    """From (column, word)."""
    panels, depth = -(-len(source) // LANES), source.shape[1]
    words = aligned(panels * depth * LANES).reshape(panels, depth, LANES)
    words[-1] = 0
    for r in range(len(source)):
        panel, lane = np.uintp(r // LANES), np.uintp(r % LANES)
        for step in range(depth):
            words[panel, step, lane] = source[r, step]
    return words
