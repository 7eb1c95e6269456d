"""A whole kernel matrix from tiles that fit in memory, for any engine."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.equal_samples import first_equals
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import Memory, budget, require
from widelimit._util.progress import Progress, tracked
from widelimit._util.ragged import Ragged
from widelimit._util.threads import run_brief
from widelimit.engines.evaluator import Evaluator, for_samples

_STRIP = 128  # rows, which stay in cache while they are compared or mirrored
_WORTH_THREADS = 1 << 20  # entries to copy


def tile_side(evaluator: Evaluator, result_bytes: int, memory: Memory, job: str) -> int:
    allowed, smallest = budget(memory), evaluator.working_bytes(1)
    remedy = "Use fewer samples at a time" if result_bytes > smallest else "Use smaller samples"
    require(result_bytes + smallest, allowed, job, f"{remedy}, or allow more memory.")
    return largest_side(evaluator, evaluator.working_bytes, allowed - result_bytes)


def largest_side(evaluator: Evaluator, working_bytes: Callable[[int], int], spare: int) -> int:
    """`spare` must hold a tile of one entry."""
    room, side = min(spare, working_bytes(1) + evaluator.tile_bytes), evaluator.largest_tile
    while working_bytes(side) > room:
        side = side * 3 // 4
    return side


def kernel_diagonal(evaluator: Evaluator, x: Array, progress: Progress, memory: Memory) -> Array:
    evaluator = for_samples(evaluator, x)
    side = tile_side(evaluator, 8 * len(x), memory, f"The kernel of samples of shape {x.shape[1:]}")
    result = np.empty(len(x))
    with tracked(progress, len(x)) as advance, np.errstate(all="ignore"):
        for span in spans(len(x), side):
            result[span] = finite(evaluator.prepare(x[span]).diagonal)
            advance(span.stop - span.start)
    return result


def kernel_matrix(evaluator: Evaluator, x1: Array, x2: Array | None, progress: Progress, memory: Memory) -> Array:
    shape, alone = (len(x1), len(x1 if x2 is None else x2)), x2 is None
    job = f"A {shape[0]:,} × {shape[1]:,} kernel matrix of samples of shape {x1.shape[1:]}"
    evaluator = for_samples(evaluator, x1) if x2 is None else for_samples(evaluator, x1, x2)
    side = tile_side(evaluator, 8 * shape[0] * shape[1], memory, job)
    x1, places1 = _by_size(x1)
    x2, places2 = (x1, places1) if x2 is None else _by_size(x2)
    ids1, ids2 = first_equals(x1) * 2 if alone else first_equals(x1, x2)
    symmetric = np.array_equal(ids1, ids2)

    result = np.empty(shape)
    total = shape[0] * (shape[0] + 1) // 2 if symmetric else result.size
    with tracked(progress, total) as advance, np.errstate(all="ignore"):
        for rows in spans(shape[0], side):
            first = evaluator.prepare(x1[rows])
            for columns in spans(rows.stop if symmetric else shape[1], side):
                on_diagonal = symmetric and rows == columns
                tile, ids = result[rows, columns], (ids1[rows], ids2[columns])
                wanted = np.tri(len(tile), dtype=bool) if on_diagonal else np.ones(tile.shape, bool)
                spared = 0
                for place, equal in _equal_pairs(*ids):
                    spared += int(np.count_nonzero(wanted[place] & equal))
                    wanted[place] &= ~equal
                second = first if on_diagonal else evaluator.prepare(x2[columns])
                evaluator.tile(first, second, wanted, advance, tile)
                # Equal samples take the diagonal's value, so that it cannot depend on how it was asked for.
                for place, equal in _equal_pairs(*ids):
                    np.copyto(tile[place], first.diagonal[place[0], None], where=equal)
                if on_diagonal:
                    copy_lower_triangle(tile)
                elif symmetric:
                    _copy_transposed(tile, result[columns, rows])
                if not (evaluator.mends_overflow and all(np.isfinite(one.diagonal).all() for one in (first, second))):
                    finite(tile)
                advance(spared)
                del second
    if symmetric:
        _equalize_copies(result, ids1, side)
    for view, places in ((result, places2), (result.T, places1)):
        for span in () if places is None else spans(len(view), max(1, side * side // len(places))):
            view[span] = view[span, places]
    return result


def _equal_pairs(ids1: Array, ids2: Array) -> Iterator[tuple[tuple[slice, slice], Array]]:
    """The parts of a tile that may have pairs of equal samples, each with its mask."""
    for rows in spans(len(ids1), _STRIP) if ids2.min() <= ids1.max() else ():
        if len(near := np.flatnonzero((ids2 >= ids1[rows].min()) & (ids2 <= ids1[rows].max()))):
            columns = slice(near[0], near[-1] + 1)
            yield (rows, columns), ids1[rows, None] == ids2[columns]


def _by_size(x: Array) -> tuple[Any, Array | None]:
    """Samples of one size side by side, since each pair of sizes costs time in each tile. And where each one went."""
    if not isinstance(x, Ragged):
        return x, None
    order = np.concatenate([rows for _, rows in sorted(x.rows_by_shape().items())])
    return Ragged(x.items[order]), np.argsort(order)


def kernel_blocks(
    evaluator: Evaluator, x1: Array, x2: Array, positions: tuple[int, int], progress: Progress, memory: Memory
) -> Array:
    """For a network that keeps so many positions of each set's samples."""
    shape = len(x1), len(x2), *positions
    side = tile_side(evaluator, 8 * math.prod(shape), memory, f"A kernel of the shape {shape}")
    (ids1, ids2), result = first_equals(x1, x2), np.empty(shape)
    with tracked(progress, len(x1) * len(x2)) as advance, np.errstate(all="ignore"):
        for rows in spans(len(x1), side):
            first = evaluator.prepare(x1[rows])
            for columns in spans(len(x2), side):
                equal, tile = ids1[rows, None] == ids2[columns], result[rows, columns]
                if not equal.all():
                    evaluator.tile(first, evaluator.prepare(x2[columns]), ~equal, advance, tile)
                for row, column in np.argwhere(equal):
                    tile[row, column] = first.diagonal[row]
                finite(tile)
                advance(int(np.count_nonzero(equal)))
    return result


def copy_lower_triangle(tile: Array) -> None:
    def copy(strip: slice) -> None:
        corner = tile[strip, strip]
        corner[:] = np.where(np.tri(len(corner), dtype=bool), corner, corner.T)
        tile[: strip.start, strip] = tile[strip, : strip.start].T

    _by_strips(copy, tile)


def _copy_transposed(tile: Array, out: Array) -> None:
    _by_strips(lambda strip: np.copyto(out[:, strip], tile[strip].T), tile)


def _by_strips(work: Callable[[slice], None], tile: Array) -> None:
    run_brief(work, spans(len(tile), _STRIP), alone=tile.size < _WORTH_THREADS)


def _equalize_copies(matrix: Array, originals: Array, side: int) -> None:
    """k(a, b) and k(b, a) round differently. A solve would magnify that between the rows of equal samples."""
    copies = np.flatnonzero(originals != np.arange(len(matrix)))
    for view in (matrix, matrix.T):
        for span in spans(len(copies), max(1, side * side // len(matrix))):
            view[copies[span]] = view[originals[copies[span]]]


def finite(values: Array) -> Array:
    if not np.isfinite(values).all():
        raise WidelimitError("The kernel overflows float64. Scale the inputs down, or lower w_std or the depth.")
    return values
