"""The reference engine: the formulas in NumPy's float64, a batch of pairs at a time."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.progress import Advance
from widelimit._util.threads import run_all, thread_count
from widelimit.engines.accuracy.guard import Checked, Guard, Watched, all_finite
from widelimit.engines.evaluator import BatchedEvaluator
from widelimit.engines.propagation import Own, Side, own_entries, pair_entries, products, values_per_pair
from widelimit.networks.maths import NUMPY, ArrayMaths, Term
from widelimit.networks.plan import Adaptive, Plan, walk

_VALUES_PER_BATCH = 1 << 17
_LIVE_TENSORS = 14  # Σ, Θ, their skip connections and an activation's temporaries


class ReferenceEvaluator(BatchedEvaluator[Checked]):
    """If it stands in for a `compiled` path, it keeps only that one's precision."""

    largest_tile = 256

    def __init__(self, plan: Plan, tangent: bool, threads: int = 1, *, compiled: bool = False) -> None:
        self.plan, self._tangent, self._threads = plan, tangent, threads
        self.guard = Guard(plan, tangent, compiled=compiled)
        steps, positions = list(walk(plan.steps)), plan.positions
        matrices = plan.needs_edges + 2 * sum(isinstance(step, Adaptive) for step in steps)
        self.sample_bytes = 8 * (positions * (plan.channels + 2 * len(steps) + matrices * positions) + 2 * plan.kept**2)

    def batch_bytes(self, side: int, per_pair: int) -> int:
        batch = min(side * side * per_pair, max(per_pair, _VALUES_PER_BATCH))
        return 8 * (_LIVE_TENSORS * batch * self._threads + 3 * side * side) + self.guard.working_bytes(side)

    def prepare(self, x: Array) -> Checked:
        x = np.ascontiguousarray(x, np.float64).reshape(len(x), *self.plan.image, -1)

        def work(span: slice) -> Own:
            with np.errstate(all="ignore"):
                return own_entries(NUMPY, self.plan, self._tangent, x[span])

        parts: list[Own] = []
        batches = list(spans(len(x), max(1, _VALUES_PER_BATCH // values_per_pair(self.plan))))
        run_all(work, batches, threads=min(self._threads, len(batches)), finished=parts.append)
        diagonals, variances, ends, mixers = zip(*parts, strict=True)
        variances_by_step, mixers_by_step = (
            list(map(np.concatenate, zip(*one, strict=True))) for one in (variances, mixers)
        )
        return self.guard.checked(
            x, Own(np.concatenate(diagonals), variances_by_step, np.concatenate(ends), mixers_by_step)
        )

    def tile(self, first: Checked, second: Checked, wanted: Array, advance: Advance, out: Array) -> None:
        doubtful, watched = np.zeros_like(wanted), self.guard.watched(first, second)

        def work(batch: tuple[slice, slice]) -> int:
            (rows, columns), marks = batch, wanted[batch]
            with np.errstate(all="ignore"):
                entries, gaps = batch_entries(NUMPY, self._tangent, first, rows, second, columns, np.asarray, watched)
            safe = (gaps >= np.maximum(first.safe_gaps[rows, None], second.safe_gaps[columns])) & all_finite(entries, 2)
            out[batch][marks], doubtful[batch] = entries[marks], marks & ~safe
            return int(np.count_nonzero(marks))

        batches = batches_of(wanted, _VALUES_PER_BATCH // values_per_pair(first.plan, second.plan))
        run_all(work, batches, threads=min(self._threads, thread_count()), finished=advance)
        self.guard.mend(first, second, doubtful, out)


def batches_of(chosen: Array, pairs: int) -> Iterator[tuple[slice, slice]]:
    """Rectangles of about so many pairs, which hold all the chosen ones."""
    height, width = chosen.shape
    across = min(width, max(1, math.isqrt(pairs), pairs // height))
    every = itertools.product(spans(height, max(1, pairs // across)), spans(width, across))
    return (batch for batch in every if chosen[batch].any())


def batch_entries(
    xp: ArrayMaths,
    tangent: bool,
    first: Checked,
    rows: slice,
    second: Checked,
    columns: slice,
    taken: Callable[[Array], Term],
    watched: Watched,
) -> tuple[Term, Term]:
    """`taken` brings an array into the namespace."""
    sides = (
        Side(one.plan, [taken(var[at]) for var in one.variances], [taken(mixer[at]) for mixer in one.mixers], spread)
        for one, at, spread in ((first, rows, np.s_[:, None]), (second, columns, None))
    )
    cov = products(xp, first.plan, taken(first.x[rows, None]), taken(second.x[None, columns]))
    return pair_entries(xp, tangent, cov, next(sides), next(sides), watched)
