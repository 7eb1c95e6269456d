"""A tile times a few vectors, and its transpose times others, in one pass over its memory.

This is the whole cost of an iterative solver's step. BLAS is several times slower at it, because it first copies the
tile into its own layout, which only pays for many vectors.
"""

import itertools
from functools import cache

import numpy as np

from widelimit._llvm.machine import Program, aligned_zeros, host
from widelimit._llvm.vectors import Format, Variable, Vec
from widelimit._llvm.writer import Code, Index, Int, Pointer
from widelimit._util.checks import Array
from widelimit.matrices.grid import Region

MOST_COMPILED_VECTORS = 16
_SUMS_IN_REGISTERS = 12
_STRIP_ROWS = 24  # still in cache when their transpose is used


def tile_products(region: Region, tile: Array, vectors: Array, symmetric: bool) -> list[tuple[int, Array]]:
    """What a tile adds to its matrix's product, by first row. Below a diagonal, it stands for its transpose too."""
    left = vectors[region.rows] if symmetric and not region.triangular else None
    down, across = _products(tile, vectors[region.columns], left)
    return [(region.top, down)] if across is None else [(region.top, down), (region.left, across)]


def _products(tile: Array, right: Array, left: Array | None) -> tuple[Array, Array | None]:
    """tile @ right and, if `left` is given, tile.T @ left."""
    count, (height, width) = right.shape[1], tile.shape
    if count > MOST_COMPILED_VECTORS or tile.strides[1] != 8 or tile.dtype != np.float64:
        return tile @ right, None if left is None else tile.T @ left
    form = Format(64, host().vector_bits // 64)
    registers = -(-count // form.lanes)
    arrays = [aligned_zeros((size, registers * form.lanes), form.dtype) for size in (width, height, height, width)]
    right_in, down, left_in, across = (array[:, :count] for array in arrays)
    right_in[:], left_in[:] = right, 0 if left is None else left
    _program(form, registers, left is not None)(tile, *arrays, height, width, tile.strides[0] // 8)
    return down, None if left is None else across


@cache
def _program(form: Format, registers: int, both: bool) -> Program:
    """One row of vectors fills `registers` registers, and each entry of the tile is broadcast against it."""
    code = Code()
    tile = code.pointer_argument("tile", "double")
    right, down, left, across = (code.pointer_argument(name, form.type) for name in ("right", "down", "left", "across"))
    height, width, stride = map(code.integer_argument, ("height", "width", "stride"))
    together = min(8, _SUMS_IN_REGISTERS // registers)

    def row(index: Index) -> list[Index]:
        return [index * registers + at for at in range(registers)]

    def add(out: Pointer, outer: tuple[Index, Int, Index], vectors: Pointer, inner: tuple[Index, Int, Index]) -> None:
        """out[i] += Σⱼ tile[i, j] vectors[j], where i and j each have a start, a stop and a stride in the tile."""
        start, stop, step = outer
        whole = stop - (stop - start).remainder(together)
        for (first, last), count in zip(itertools.pairwise((start, whole, stop)), (together, 1), strict=True):
            with code.loop(first, last, count) as i:
                sums = [Variable(Vec.load(out, form, row(i + at))) for at in range(count)]
                with code.loop(*inner[:2]) as j:
                    values = Vec.load(vectors, form, row(j))
                    for at, total in enumerate(sums):
                        total.set(total.get() + Vec.broadcast(tile, form, [(i + at) * step + j * inner[2]]) * values)
                for at, total in enumerate(sums):
                    total.get().store(out, row(i + at))

    with code.loop(0, height, _STRIP_ROWS) as top:
        rows, columns = (top, (top + _STRIP_ROWS).at_most(height), stride), (0, width, 1)
        add(down, rows, right, columns)
        if both:
            add(across, columns, left, rows)
    return Program(code.text(form.bits * form.lanes))
