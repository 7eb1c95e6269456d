"""A patch layer's pooled responses in one compiled pass, so that the responses never leave the cache."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from widelimit._llvm.machine import Program, aligned_zeros, host
from widelimit._llvm.vectors import Format, Variable, Vec
from widelimit._llvm.writer import Code, Index, Pointer
from widelimit._util.checks import Array
from widelimit._util.errors import FileFormatError

SMALLEST_RESPONSE = 1e-5  # keeps the square root from magnifying rounding error
_REGISTERS = 2  # of filters, in a block


def packed(even: Array, odd: Array) -> Array:
    """The filters, as (blocks, directions, pairs in a block)."""
    block, pairs = _REGISTERS * host().vector_bits // 32, even.shape[1]
    filters = np.pad(np.concatenate([even, odd]), ((0, 0), (0, -pairs % block)))
    result = aligned_zeros((filters.shape[1] // block, len(filters), block), np.dtype(np.float32))
    result[:] = filters.reshape(len(filters), -1, block).swapaxes(0, 1)
    return result


def pooled_responses(
    white: Array, filters: Array, split: int, threshold: Array, windows: Sequence[tuple[Array, Array]], signless: bool
) -> list[Array]:
    """For each pair of windows, the even and the odd responses, as (2, n, rows, columns, padded pairs)."""
    (count, height, width, directions), (blocks, filtered, block) = white.shape, filters.shape
    sizes = {(filtered, threshold.size, rows.shape[1:], columns.shape[1:]) for rows, columns in windows}
    if sizes != {(directions, 1, (height,), (width,))}:  # compiled code would read past an array's end
        raise FileFormatError("The arrays of these patch filters do not fit together. Fit them again.")
    grids, (down, across) = tuple((len(rows), len(columns)) for rows, columns in windows), zip(*windows, strict=True)
    results = [np.empty((2, count, *grid, blocks * block), np.float32) for grid in grids]
    line, strips = (
        aligned_zeros((2, size, block), np.dtype(np.float32)) for size in (height, width * sum(map(len, down)))
    )
    inputs = (np.ascontiguousarray(part, np.float32) for part in (white, threshold, *map(np.vstack, (down, across))))
    program = _program(Format(32, block // _REGISTERS), white.shape[1:], split, grids, signless)
    program(*inputs, filters, line, strips, *results, count, blocks)
    return results


@lru_cache(maxsize=64)
def _program(
    form: Format, shape: tuple[int, ...], split: int, grids: tuple[tuple[int, int], ...], signless: bool
) -> Program:
    height, width, directions = shape
    code, cells = Code(), sum(rows for rows, _ in grids)
    white, threshold, down, across = (code.pointer_argument(n, "float") for n in ("white", "level", "down", "across"))
    filters, line, strips, *results = (
        code.pointer_argument(name, form.type) for name in ("filters", "line", "strips", *"ab"[: len(grids)])
    )
    count, blocks = map(code.integer_argument, ("count", "blocks"))
    most = 14 if form.lanes == 16 else 6  # rows of sums that the registers hold

    def places(index: Index) -> list[Index]:
        return [index * _REGISTERS + at for at in range(_REGISTERS)]

    def product(
        scalars: Pointer, stride: int, rows: int, vectors: Pointer, length: int, use: Callable[[Index, Vec], None]
    ) -> None:
        """`use(i, Σⱼ scalars[i × stride + j] vectors[j])` for each of the rows."""
        together = -(-rows // -(-rows // most))
        whole = rows - rows % together
        for first, last, step in [(0, whole, together), (whole, rows, rows - whole)][: 1 + (whole < rows)]:
            with code.loop(first, last, step) as i:
                sums, start = [Variable(Vec.join([zero] * _REGISTERS)) for _ in range(step)], scalars + i * stride
                with code.loop(0, length) as j:
                    values, column = Vec.load(vectors, form, places(j)), start + j
                    for at, total in enumerate(sums):
                        total.set(total.get() + Vec.broadcast(column, form, [at * stride]) * values)
                for at, total in enumerate(sums):
                    use(i + at, total.get())

    def respond(y: Index, signed: Vec) -> None:
        shared, level = Vec.load(line, form, places(y)), Vec.broadcast(threshold, form, [0])
        for at, response in ((y, shared + signed), (y + height, shared - signed)):
            ((response.abs() if signless else response) - level).maximum(0).store(line, places(at))

    def keep(target: Pointer, stride: Index, root: bool = False) -> Callable[[Index, Vec], None]:
        return lambda i, total: ((total + SMALLEST_RESPONSE).sqrt() if root else total).store(
            target, places(i * stride)
        )

    def combine(even: Pointer, odd: Pointer) -> Callable[[Index, Vec], None]:
        def use(i: Index, total: Vec) -> None:
            plain, mirrored = Vec.load(even, form, places(i * blocks)), (total + SMALLEST_RESPONSE).sqrt()
            (plain + mirrored).store(even, places(i * blocks))
            (plain - mirrored).store(odd, places(i * blocks))

        return use

    zero = Vec.of(code, 0, form)
    with code.loop(0, count) as image, code.loop(0, blocks) as block:
        own = filters + block * (directions * _REGISTERS)
        with code.loop(0, width) as x:
            column, stride = white + (image * (height * width) + x) * directions, width * directions
            product(column, stride, height, own, split, keep(line, 1))
            product(column + split, stride, height, own + split * _REGISTERS, directions - split, respond)
            with code.loop(0, 2) as side:
                target = strips + (side * (cells * width) + x) * _REGISTERS
                product(down, height, cells, line + side * (height * _REGISTERS), height, keep(target, width))
        strip, windows = strips, across
        for result, (rows, columns) in zip(results, grids, strict=True):
            with code.loop(0, rows) as row:
                even = result + ((image * rows + row) * columns * blocks + block) * _REGISTERS
                odd, plain = even + count * blocks * (rows * columns * _REGISTERS), strip + row * (width * _REGISTERS)
                product(windows, width, columns, plain, width, keep(even, blocks, root=True))
                product(windows, width, columns, plain + cells * width * _REGISTERS, width, combine(even, odd))
            strip, windows = strip + rows * width * _REGISTERS, windows + columns * width
    return Program(code.text(form.bits * form.lanes))
