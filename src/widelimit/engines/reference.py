"""The reference engine: the formulas in NumPy's float64, a batch of pairs at a time."""

import math

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.progress import Advance
from widelimit._util.threads import run_all
from widelimit.engines.accuracy.guard import Checked, Guard
from widelimit.engines.evaluator import Evaluator
from widelimit.engines.propagation import Own, Side, pair_entries, products, self_entries, values_per_pair
from widelimit.networks.maths import NUMPY
from widelimit.networks.plan import Plan, walk

_VALUES_PER_BATCH = 1 << 17
_LIVE_TENSORS = 14  # Σ, Θ, their skip connections and an activation's temporaries


class ReferenceEvaluator(Evaluator[Checked]):
    """If it stands in for a `compiled` path, it keeps only that one's precision."""

    largest_tile = 256

    def __init__(self, plan: Plan, tangent: bool, threads: int = 1, *, compiled: bool = False) -> None:
        self._plan, self._tangent, self._threads = plan, tangent, threads
        self._values_per_pair = values_per_pair(plan)
        self.guard = Guard(plan, tangent, compiled=compiled)

    def working_bytes(self, side: int, values: float | None = None) -> int:
        batch = min(side * side * self._values_per_pair, max(self._values_per_pair, _VALUES_PER_BATCH))
        per_sample = math.prod(self._plan.image) * (self._plan.channels + 2 * len(list(walk(self._plan.steps))))
        own = 8 * (_LIVE_TENSORS * batch * self._threads + 2 * side * per_sample + 3 * side * side)
        return own + self.guard.working_bytes(side)

    def prepare(self, x: Array) -> Checked:
        plan = self._plan
        x = np.ascontiguousarray(x, np.float64).reshape(len(x), *plan.image, plan.channels)

        def work(span: slice) -> Own:
            with np.errstate(all="ignore"):
                return self_entries(NUMPY, plan, self._tangent, products(NUMPY, plan, x[span, None], x[span, None]))

        parts: list[Own] = []
        batches = spans(len(x), max(1, _VALUES_PER_BATCH // self._values_per_pair))
        run_all(work, batches, threads=self._threads, finished=parts.append)
        diagonals, variances, ends = zip(*parts, strict=True)
        by_step = [np.concatenate(step) for step in zip(*variances, strict=True)]
        return self.guard.checked(x, Own(np.concatenate(diagonals), by_step, np.concatenate(ends)))

    def tile(self, first: Checked, second: Checked, wanted: Array, advance: Advance, out: Array) -> None:
        doubtful, watched = np.zeros_like(wanted), self.guard.watched(first, second)

        def work(batch: tuple[slice, slice]) -> int:
            rows, columns = batch
            left = Side([var[rows] for var in first.variances], np.s_[:, None])
            right = Side([var[columns] for var in second.variances], None)
            with np.errstate(all="ignore"):
                cov = products(NUMPY, self._plan, first.x[rows, None], second.x[None, columns])
                entries, gaps = pair_entries(NUMPY, self._plan, self._tangent, cov, left, right, watched)
            safe = (gaps >= np.maximum(first.safe_gaps[rows, None], second.safe_gaps[columns])) & np.isfinite(entries)
            np.copyto(out[batch], entries, where=wanted[batch])
            doubtful[batch] = wanted[batch] & ~safe
            return int(np.count_nonzero(wanted[batch]))

        side = max(1, math.isqrt(_VALUES_PER_BATCH // self._values_per_pair))
        batches = ((rows, columns) for rows in spans(len(first.x), side) for columns in spans(len(second.x), side))
        run_all(work, (batch for batch in batches if wanted[batch].any()), threads=self._threads, finished=advance)
        self.guard.mend(first, second, doubtful, out)
