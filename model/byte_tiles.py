"""The innermost loop of a product of integers, in the instructions of this CPU. It takes AVX2 at least."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from normalworld.errors import SettingsError
from normalworld.model.compiling import cpu_features, emitted

VNNI = bool(cpu_features() & {"avx512vnni", "avxvnni"})
if not VNNI and "avx2" not in cpu_features():
    # LLVM would end the process at the first instruction that it cannot select.
    raise SettingsError(
        "the precision int8 needs AVX2, which Numba is told not to use: unset NUMBA_CPU_NAME, "
        "NUMBA_CPU_FEATURES and NUMBA_ENABLE_AVX, or choose another precision"
    )

# A tile of ROWS x VECTORS sums nearly fills the CPU's 32 or 16 registers.
LANES, VECTORS = (16, 4) if cpu_features() & {"avx512vnni", "avx512bw"} else (8, 2)
ROWS = 6
# Without VNNI, products of bytes are summed in 16 bits for so many words. See `byte_runs`.
RUN = 8

_WORD = ir.IntType(32)
_WORDS = ir.VectorType(_WORD, LANES)
_HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)
_BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)
# The instructions that add each two neighbouring products, without VNNI.
_PAIRS = {
    _BYTES: "avx512.pmaddubs.w.512" if LANES == 16 else "avx2.pmadd.ub.sw",
    _HALVES: "avx512.pmaddw.d.512" if LANES == 16 else "avx2.pmadd.wd",
}
_LEFT, _RIGHT, _START, _OUT = range(4)

# A variable for each row and vector of a tile.
_Sums = dict[tuple[int, int], Any]


@emitted
def tile(_: Any, left: Any, right: Any, start: Any, out: Any, row: Any, panel: Any, vectors: Any) -> Any:
    """`multiply`, for `ROWS` rows from `row` on, and a constant number of vectors from `panel` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _Tile(context, builder, signature.args[:4], values, vectors.literal_value).write()

    return types.void(left, right, start, out, types.intp, types.intp, vectors), generate


class _Tile:
    def __init__(self, context: Any, builder: Any, kinds: Any, values: Any, vectors: int) -> None:
        self._context, self._builder, self._kinds = context, builder, kinds
        self._arrays = [
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(kinds, values, strict=False)
        ]
        row, panel = values[4:6]
        self._number = number = row.type
        self._in_a_word = 32 // kinds[_LEFT].dtype.bitwidth
        # A tile that reaches past the last row repeats it.
        last = builder.sub(self._size(_LEFT, 0), number(1))
        rows = [builder.add(row, number(each)) for each in range(ROWS)]
        self._rows = [builder.select(builder.icmp_signed("<", each, last), each, last) for each in rows]
        self._panels = [builder.add(panel, number(each)) for each in range(vectors)]

    def write(self) -> None:
        builder = self._builder
        columns = [builder.mul(each, self._number(LANES)) for each in self._panels]
        sums = self._sums([builder.load(self._at(_START, each), typ=_WORDS, align=1) for each in columns])
        if self._in_a_word == 4 and not VNNI:
            self._add_in_runs(sums)
        else:
            with self._loop(self._size(_RIGHT, 1)) as word:
                self._add_products(sums, word, word)
        for (r, v), total in sums.items():
            place = builder.bitcast(self._at(_OUT, self._rows[r], columns[v]), _WORDS.as_pointer())
            builder.store(builder.load(total), place, align=1)

    def _add_in_runs(self, sums: _Sums) -> None:
        builder, number = self._builder, self._number
        runs = builder.udiv(self._size(_RIGHT, 1), number(1 + RUN))
        with self._loop(runs) as run:
            first = builder.mul(run, number(1 + RUN))
            short = self._sums([builder.bitcast(each, _HALVES) for each in self._right(first)])
            with self._loop(number(RUN)) as step:
                left = builder.add(run, builder.mul(step, runs))
                self._add_products(short, left, builder.add(first, builder.add(step, number(1))))
            for place, total in sums.items():
                both = self._call(_PAIRS[_HALVES], _WORDS, builder.load(short[place]), _HALVES(1))
                builder.store(builder.add(builder.load(total), both), total)

    def _add_products(self, sums: _Sums, left_word: Any, right_word: Any) -> None:
        builder, signed = self._builder, self._right(right_word)
        depth = builder.mul(left_word, self._number(self._in_a_word))
        for r, row in enumerate(self._rows):
            levels = builder.load(self._at(_LEFT, row, depth), typ=_WORD, align=1)
            first = builder.insert_element(_WORDS(None), levels, _WORD(0))
            unsigned = builder.shuffle_vector(first, first, _WORDS(None))
            for v, right in enumerate(signed):
                builder.store(self._plus_products(builder.load(sums[r, v]), unsigned, right), sums[r, v])

    def _plus_products(self, total: Any, left: Any, right: Any) -> Any:
        """To each lane of `total`, the products of the levels in that lane of the other two."""
        if VNNI:
            return self._call(f"avx512.vpdpbusd.{32 * LANES}", _WORDS, total, left, right)
        levels = _BYTES if self._in_a_word == 4 else _HALVES
        given = (self._builder.bitcast(each, levels) for each in (left, right))
        return self._builder.add(total, self._call(_PAIRS[levels], total.type, *given))

    def _sums(self, starts: list[Any]) -> _Sums:
        places = product(range(ROWS), range(len(starts)))
        sums = {place: cgutils.alloca_once(self._builder, starts[0].type) for place in places}
        for (_, v), total in sums.items():
            self._builder.store(starts[v], total)
        return sums

    def _right(self, word: Any) -> list[Any]:
        places = (self._at(_RIGHT, panel, word, self._number(0)) for panel in self._panels)
        return [self._builder.load(place, typ=_WORDS, align=1) for place in places]

    def _at(self, array: int, *index: Any) -> Any:
        kind, fields = self._kinds[array], self._arrays[array]
        return cgutils.get_item_pointer(self._context, self._builder, kind, fields, index)

    def _size(self, array: int, axis: int) -> Any:
        return self._builder.extract_value(self._arrays[array].shape, axis)

    def _call(self, name: str, result: Any, *given: Any) -> Any:
        kind = ir.FunctionType(result, [each.type for each in given])
        function = cgutils.get_or_insert_function(self._builder.module, kind, f"llvm.x86.{name}")
        return self._builder.call(function, given)

    @contextmanager
    def _loop(self, count: Any) -> Iterator[Any]:
        """It stays rolled. Unrolled, a tile runs out of registers and takes up to twice as long."""
        with cgutils.for_range(self._builder, count) as loop:
            yield loop.index
            body = self._builder.block
        module = body.module
        hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        node = ir.MDValue(module, [hint], str(len(module.metadata)))
        node.operands = (node, hint)  # LLVM knows a loop's node by its pointing to itself.
        body.terminator.set_metadata("llvm.loop", node)
