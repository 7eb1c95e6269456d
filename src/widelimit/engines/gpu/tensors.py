"""Generated code that finds its way in a tensor between two segments."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from widelimit._util.checks import Array
from widelimit.engines.compiled.stages import Pool, area, links
from widelimit.engines.gpu.source import Source
from widelimit.networks.geometry import Taps, Window
from widelimit.networks.plan import Affine, Average, Resample, axis_maps


def place_function(source: Source) -> str:
    """Where a pair of positions is along an axis of a tensor. It is negative if the tensor has no such pair."""
    with source.function("place", ["offsets", "n", "p", "q"]) as function:
        source.line("return offsets[at(q - p + n - 1)] + p if min(p, q) >= 0 and max(p, q) < n else -1")
    return function


def pooled(window: Window, *positions: str) -> str:
    """The windows that hold some positions. Between two windows it is −1."""
    inside = "{0} // {1}" if window.size == window.stride else "cuda.selp({0} % {1} < {2}, {0} // {1}, -1)"
    return ", ".join(inside.format(position, window.stride, window.size) for position in positions)


def tap_table(step: Affine | Pool | None) -> Array:
    """Each tap's source and weight, output by output, for the rows and then the columns."""
    tables = [np.stack(links(one), -1).reshape(-1, 2) for one in axis_maps(step)] if step else []
    return np.concatenate([*tables, np.zeros((1, 2))])  # a card takes no empty array


def gathered_terms(step: Affine | Pool) -> int:
    """By which a window's sum is divided."""
    return 1 if isinstance(step, Resample) else area(axis_maps(step)) ** (1 + isinstance(step, Average))


def gather_function(source: Source, step: Affine | Pool, place: str, row_size: int, stride: int) -> str:
    """A window's weighted sum, in float64. In a pool, p and q move apart."""
    (down, across), apart = axis_maps(step), isinstance(step, Pool)

    @contextmanager
    def taps(axis: str, linear: Window | Taps, first: int) -> Iterator[tuple[str, str]]:
        """A loop over the pairs of positions that count. Yields their place and their weight."""
        size = linear.size
        with source.block(f"for {axis}_tap in range({size ** (1 + apart)})"):
            offsets = (f"{axis}_tap // {size}", f"{axis}_tap % {size}") if apart else (f"{axis}_tap",) * 2
            p, q = (source.let(f"{first} + {a}{axis} * {size} + {k}") for a, k in zip("pq", offsets, strict=True))
            found = source.let(f"{place}({axis}s, {linear.inputs}, int32(taps[{p}, 0]), int32(taps[{q}, 0]))")
            weight = source.let(f"taps[{p}, 1] * taps[{q}, 1]")
            with source.block(f"if {found} >= 0 and {weight} != 0"):
                yield found, weight

    with source.function("gather", ["tensor", "start", "taps", "ys", "xs", "py", "qy", "px", "qx"]) as name:
        source.line("total = wide(0)")
        inside = f"min(py, qy, px, qx) >= 0 and max(py, qy) < {down.outputs} and max(px, qx) < {across.outputs}"
        with (
            source.block(f"if {inside}"),
            taps("y", down, 0) as (row, share),
            taps("x", across, down.outputs * down.size) as (column, part),
        ):
            value = f"tensor[at(start + ({row} * {row_size} + {column}) * {stride})]"
            source.line(f"total += {share} * {part} * wide({value})")
        source.line("return real(total)")
    return name
