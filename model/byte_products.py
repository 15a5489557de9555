"""Products of small matrices of bytes, for use inside compiled loops. It takes a CPU with AVX2.

oneDNN is nearly as quick at the arithmetic, but only Python can call it, and so only for whole matrices,
which leave the cache before the next step reads them.

The left matrix is unsigned. The right one is signed and `Packed`.
"""

from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy import int32
from numpy.typing import NDArray

from normalworld.errors import SettingsError
from normalworld.model.compiling import compiled, cpu_features, emitted

Sums = NDArray[np.int32]
Levels = NDArray[np.uint8 | np.uint16]
SignedLevels = NDArray[np.int8 | np.int16]
# (column / LANES, word, LANES). A word holds the levels of as many rows as one instruction adds up.
Packed = NDArray[np.int32]

# AVX2's own product of bytes overflows. So without VNNI a level takes 16 bits, at half the speed.
VNNI = bool(cpu_features() & {"avx512vnni", "avxvnni"})
Level: Any = np.uint8 if VNNI else np.uint16
SignedLevel: Any = np.int8 if VNNI else np.int16
_IN_A_WORD = 4 if VNNI else 2
# The unsigned level for 0, where it stands for a number of either sign. Of 16 bits only 10 are used, so that
# no sum of 4,096 products overflows.
MIDDLE = 128 if VNNI else 512
MOST = MIDDLE - 1

if not VNNI and "avx2" not in cpu_features():
    # LLVM would end the process at the first instruction that it cannot select.
    raise SettingsError(
        "the precision int8 needs AVX2, which Numba is told not to use: unset NUMBA_CPU_NAME, "
        "NUMBA_CPU_FEATURES and NUMBA_ENABLE_AVX, or choose another precision"
    )

# A tile of ROWS x _VECTORS sums nearly fills the CPU's 32 or 16 registers.
LANES, _VECTORS = (16, 4) if "avx512vnni" in cpu_features() else (8, 2)
ROWS = 6


def _keep_rolled(branch_back: Any) -> None:
    """Unrolled, a tile's loop runs out of registers and takes twice as long."""
    hint = branch_back.module.add_metadata(
        [ir.MetaDataString(branch_back.module, "llvm.loop.unroll.disable")]
    )
    loop = ir.MDValue(branch_back.module, [hint], str(len(branch_back.module.metadata)))
    loop.operands = (loop, hint)  # LLVM knows a loop's node by its pointing to itself.
    branch_back.set_metadata("llvm.loop", loop)


def _add_products(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    """To each word of `sums`, the products of the levels in that word of the other two."""

    def call(name: str, *given: Any) -> Any:
        kind = ir.FunctionType(sums.type, [each.type for each in given])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.{name}"), given)

    if VNNI:
        return call(f"avx512.vpdpbusd.{32 * LANES}", sums, left, right)
    levels = ir.VectorType(ir.IntType(16), 2 * LANES)
    return builder.add(
        sums, call("avx2.pmadd.wd", *(builder.bitcast(each, levels) for each in (left, right)))
    )


@emitted
def _tile(_: Any, left: Any, right: Any, start: Any, out: Any, row: Any, panel: Any, vectors: Any) -> Any:
    """`multiply`, for `ROWS` rows from `row` on, and a constant number of vectors from `panel` on."""
    word = ir.IntType(32)
    vector, width = ir.VectorType(word, LANES), range(vectors.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kinds, (first_row, first_panel) = signature.args, values[4:6]
        arrays = [context.make_array(kinds[each])(context, builder, values[each]) for each in range(4)]

        def at(array: int, *index: Any) -> Any:
            return cgutils.get_item_pointer(context, builder, kinds[array], arrays[array], index)

        number = first_row.type
        # A tile that reaches past the last row repeats it.
        last = builder.sub(builder.extract_value(arrays[0].shape, 0), number(1))
        rows = [builder.add(first_row, number(each)) for each in range(ROWS)]
        rows = [builder.select(builder.icmp_signed("<", each, last), each, last) for each in rows]
        panels = [builder.add(first_panel, number(each)) for each in width]
        columns = [builder.mul(each, number(LANES)) for each in panels]
        sums = {place: cgutils.alloca_once(builder, vector) for place in product(range(ROWS), width)}
        for (_, v), total in sums.items():
            builder.store(builder.load(at(2, columns[v]), typ=vector, align=1), total)
        with cgutils.for_range(builder, builder.extract_value(arrays[1].shape, 1)) as loop:
            signed = [
                builder.load(at(1, each, loop.index, number(0)), typ=vector, align=1) for each in panels
            ]
            depth = builder.mul(loop.index, number(_IN_A_WORD))
            for r in range(ROWS):
                levels = builder.load(at(0, rows[r], depth), typ=word, align=1)
                first = builder.insert_element(vector(None), levels, word(0))
                unsigned = builder.shuffle_vector(first, first, vector(None))
                for v in width:
                    added = _add_products(builder, builder.load(sums[r, v]), unsigned, signed[v])
                    builder.store(added, sums[r, v])
            body = builder.block
        _keep_rolled(body.terminator)
        for (r, v), total in sums.items():
            place = builder.bitcast(at(3, rows[r], columns[v]), vector.as_pointer())
            builder.store(builder.load(total), place, align=1)

    return types.void(left, right, start, out, types.intp, types.intp, vectors), generate


@compiled
def multiply(left: Levels, right: Packed, start: Sums, out: Sums) -> None:
    """`out` becomes `start` (column) plus the product."""
    whole = len(right) - len(right) % _VECTORS
    for panel in range(0, whole, _VECTORS):
        for row in range(0, len(left), ROWS):
            _tile(left, right, start, out, row, panel, _VECTORS)
    for panel in range(whole, len(right)):
        for row in range(0, len(left), ROWS):
            _tile(left, right, start, out, row, panel, 1)


@compiled
def aligned(count: int) -> Sums:
    """Room for so many words. A vector that lies across two lines of the cache takes twice as long."""
    room = np.empty(count + 16, int32)
    skip = -np.intp(room.ctypes.data) % 64 // 4
    return room[skip : skip + count]


@compiled
def level_room(rows: int, columns: int) -> Levels:
    levels: Levels = aligned(rows * columns // _IN_A_WORD).view(Level)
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
    source = matrix.view(int32) if VNNI else _widened(matrix).view(int32)
    panels, depth = -(-len(matrix) // LANES), source.shape[1]
    words = aligned(panels * depth * LANES).reshape(panels, depth, LANES)
    words[-1] = 0
    for r in range(len(source)):
        panel, lane = np.uintp(r // LANES), np.uintp(r % LANES)
        for step in range(depth):
            words[panel, step, lane] = source[r, step]
    return words
