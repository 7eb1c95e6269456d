"""A convolution's window, a pool or a resampling along one axis, as generated code on a matrix.

    out[r, c] = Σₜ down[t, r] · across[t, c] · source[rows[t, r], columns[t, c]]

The tables say all about strides, padding and unequal sizes, so one program serves them all.
"""

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from widelimit._llvm.machine import Program
from widelimit._llvm.vectors import Format, Vec
from widelimit._llvm.writer import Code
from widelimit._util.checks import Array
from widelimit.engines.dense.layout import program_of
from widelimit.engines.dense.script import Address
from widelimit.networks.geometry import Taps, Window

_MOST_TAPS_TOGETHER = 4


class Table(NamedTuple):
    """Where the rows, or the columns, of the result come from. Both arrays have the shape (taps, size)."""

    sources: Array
    weights: Array
    shape: tuple[int, ...]  # of the positions that the result's side stands for


def _together(taps: int) -> int:
    return -(-taps // -(-taps // _MOST_TAPS_TOGETHER))


@lru_cache(maxsize=64)
def table(shape: tuple[int, ...], axis: int, linear: Window | Taps, summed: bool = False) -> Table:
    """With `summed`, a window's taps count in full, since the other side divides by their number."""
    taps = linear.taps if isinstance(linear, Window) else linear
    extra = ((0, -taps.size % _together(taps.size)), (0, 0))
    sources, weights = np.pad(np.transpose(taps.sources), extra), np.pad(np.transpose(taps.weights), extra)
    places = np.moveaxis(np.arange(math.prod(shape), dtype=np.int32).reshape(shape).take(sources, axis), axis, 0)
    weights = (weights != 0 if summed else weights).reshape(len(places), *[1] * axis, -1, *[1] * len(shape[axis + 1 :]))
    parts = (places, np.broadcast_to(weights.astype(float), places.shape))
    sources, weights = (np.ascontiguousarray(part.reshape(len(places), -1)) for part in parts)
    return Table(sources, weights, places.shape[1:])


@lru_cache(maxsize=64)
def unchanged(shape: tuple[int, ...], taps: int) -> Table:
    size = math.prod(shape)
    return Table(np.tile(np.arange(size, dtype=np.int32), (taps, 1)), np.ones((taps, size)), shape)


@lru_cache(maxsize=64)
def diagonal_mean(size: int) -> tuple[Table, Table]:
    whole = Window(size, 1, 0, size, 1)
    return table((size,), 0, whole), table((size,), 0, whole, summed=True)


def tap_sums(
    source: Address, length: int, down: Table, across: Table, out: Address, out_length: int
) -> tuple[Any, ...]:
    """A call for a script, with the row lengths of both matrices."""
    (taps, height), width = down.sources.shape, across.sources.shape[1]
    return _program(_together(taps)), source, out, *down[:2], *across[:2], taps, height, width, length, out_length


@cache
def _program(together: int) -> Program:
    code, form = Code(), Format(64, 1)
    source, out = (code.pointer_argument(name, form.type) for name in ("source", "out"))
    rows, down = code.pointer_argument("rows", "i32"), code.pointer_argument("down", form.type)
    columns, across = code.pointer_argument("columns", "i32"), code.pointer_argument("across", form.type)
    taps, height, width, stride, length = map(code.integer_argument, ("taps", "height", "width", "stride", "length"))
    with code.loop(0, height) as row:
        target = out + row * length
        with code.loop(0, width) as column:
            Vec.of(code, 0, form).store(target, [column])
        with code.loop(0, taps, together) as first:
            lines = [(first + tap) * height + row for tap in range(together)]
            starts, factors = [source + rows.integer(at) * stride for at in lines], Vec.load(down, form, lines).split()
            with code.loop(0, width) as column:
                total = Vec.load(target, form, [column])
                for tap, (start, factor) in enumerate(zip(starts, factors, strict=True)):
                    at = (first + tap) * width + column
                    total += Vec.load(start, form, [columns.integer(at)]) * Vec.load(across, form, [at]) * factor
                total.store(target, [column])
    return program_of(code)
