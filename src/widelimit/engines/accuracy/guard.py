"""Computing again, with more digits, the samples and pairs that float64 cannot do to the stated precision."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from widelimit._util.checks import Array, spans
from widelimit._util.errors import AccuracyError
from widelimit._util.memory import budget, require
from widelimit.engines.accuracy.blocks import block_entries, block_fields
from widelimit.engines.accuracy.digits import DigitsMaths
from widelimit.engines.accuracy.doubled import DoubledMaths
from widelimit.engines.accuracy.sensitivity import Sensitivity, depth_of, sensitivity, stated_precision
from widelimit.engines.evaluator import Block
from widelimit.engines.propagation import Own, Side, own_entries, pair_entries, products, self_entries, values_per_pair
from widelimit.networks.maths import NUMPY, Term
from widelimit.networks.plan import (
    Collapse,
    Nonlinear,
    Normalize,
    Plan,
    is_integrated,
    is_kinked,
    nonlinear_steps,
    summary_size,
)
from widelimit.networks.series import original

_VALUES_PER_BATCH = 1 << 13
_BYTES_PER_VALUE = 400  # of a batch, in all of the temporaries
_ROWS_TOGETHER = 128  # so that a batch's pairs share their samples
_INPUTS_PER_BATCH = 1 << 18  # values of its samples, each of which is then held in seven parts
_WORTH_COMPILING = 10_000  # doubtful pairs in a tile
_WASTED_ENTRIES = 24  # for each doubtful one, up to which a whole compiled block is faster
_LARGEST_OWN_ERROR = 1e-14
_MOST_IMAGE_WORK = 1e9  # formulas in one tile: some minutes
_SMALLEST_VARIANCE = 1e-290  # below it, float64 runs out of digits
_REMEDY = "Scale the inputs, for example with Standardize(), or lower w_std or the depth."

Watched: TypeAlias = Callable[[Nonlinear], bool]  # the steps at which an engine measures gaps
_Finer: TypeAlias = DoubledMaths | DigitsMaths


@cache
def _finer(level: int) -> _Finer:
    return DigitsMaths((100, 300)[level - 1]) if level else DoubledMaths()


class Checked(NamedTuple):
    """Samples whose diagonal and variances are accurate."""

    plan: Plan
    x: Block
    diagonal: Array
    variances: list[Array]
    mixers: Sequence[Array]
    sensitivity: Sensitivity
    safe_gaps: Array  # a pair that comes closer than either sample's is doubtful
    fragile: Array  # whether that holds at every nonlinear step, and not only at kinks


class Guard:
    """An engine has its samples `checked`, marks the doubtful pairs as it computes them, and has those mended."""

    def __init__(self, plan: Plan, tangent: bool, *, compiled: bool) -> None:
        self._plan, self._tangent, self._depth = plan, tangent, depth_of(plan.steps)
        self.precision = stated_precision(
            plan.steps + (Collapse(all_pairs=True),) * bool(plan.kept), tangent, compiled=compiled
        )
        self._nonlinear = nonlinear_steps(plan.steps)
        self._integrated = any(map(is_integrated, self._nonlinear))
        self.has_series = any(original(step) is not step for step in self._nonlinear)
        formulas = sum(max(1, summary_size(step)) ** 2 for step in self._nonlinear) + 1
        self._work = values_per_pair(plan) * formulas
        pixels = math.prod(plan.image) * plan.channels // 2 if plan.body else 0
        self._batch = max(1, _VALUES_PER_BATCH // max(values_per_pair(plan), pixels))
        narrow = 2 * _ROWS_TOGETHER * plan.channels <= _INPUTS_PER_BATCH  # otherwise the products are most of the cost
        self._has_blocks = compiled and narrow and not (plan.body or self._integrated)

    def working_bytes(self, side: int) -> int:
        values = min(side * side * values_per_pair(self._plan), _VALUES_PER_BATCH)
        inputs = 0 if self._plan.body else min(2 * side * self._plan.channels, _INPUTS_PER_BATCH)
        return (
            _BYTES_PER_VALUE * values + 64 * inputs + 40 * side * (min(side, _ROWS_TOGETHER) + 4 * len(self._nonlinear))
        )

    def safe_gaps(self, found: Sensitivity, rounding: float = NUMPY.rounding) -> Array:
        return found.safe_gaps(rounding, self.precision, self._depth)

    def sensitivity(self, start: Array, peaks: list[Array], end: Array | None) -> Sensitivity:
        """It refuses what more digits would not cure."""
        found = sensitivity(self._plan, self._tangent, start, peaks, end)
        if np.any(found.variance * NUMPY.rounding > self.precision / (self._depth if self._tangent else 1)):
            raise AccuracyError(
                "The variance grows so steeply, or is so close to an unstable fixed point of the network, that the "
                f"last bit of w_std decides the kernel. {_REMEDY}"
            )
        faded = (start > 0) & (start < _SMALLEST_VARIANCE)
        for step, var in zip(self._nonlinear, peaks, strict=True):
            faded |= (var > 0) & (var < _SMALLEST_VARIANCE)
            if isinstance(step, Normalize) and np.any(faded & (var < _SMALLEST_VARIANCE)):
                raise AccuracyError(
                    "A LayerNorm meets a variance that is too small for float64. Scale the inputs up, or raise w_std."
                )
        return found

    def unreached(self, start: Array, peaks: list[Array], end: Array | None) -> Array:
        """The samples for which the network may magnify the error of a series too much. No digits would cure that."""
        if not self.has_series:
            return np.zeros(len(start), bool)
        found = sensitivity(self._plan, self._tangent, start, peaks, end, truncated=True)
        drift = found.variance * NUMPY.rounding * (self._depth if self._tangent else 1)
        return ~((self.safe_gaps(found) < 0) & (drift <= self.precision / 2))

    def checked(self, x: Block, own: Own) -> Checked:
        """`own` is from float64, and is corrected in place."""
        plan, start = self._plan, own.end
        *peaks, end = (var.reshape(len(var), -1).max(axis=1) for var in (*own.variances, own.end))
        if plan.body:
            pixels = np.ones_like(x) if plan.vocabulary else x[..., : plan.channels]
            start = np.vecdot(pixels, pixels).reshape(len(end), -1).max(axis=1) / plan.channels
        found = self.sensitivity(start, peaks, end)
        own.diagonal[self.unreached(start, peaks, end)] = np.nan
        # An overflow is left for the caller to report.
        fragile = found.fragile(NUMPY.rounding, self.precision) & all_finite(own.diagonal, 1)
        # A chaotic network leaves a sample's own variance alone, so what counts for that is the worst single step.
        loss = found.sharpest * found.cancellation
        left, arithmetics = np.flatnonzero(fragile & (not self._integrated)), self._arithmetics()
        while len(left):
            xp = next(arithmetics)
            now = left[loss[left] * xp.rounding <= _LARGEST_OWN_ERROR]
            self._afford(xp, len(now))
            for span in spans(len(now), self._batch):
                better = self._own(xp, plan, x, now[span])
                olds, news = ([one.diagonal, *one.variances, *one.mixers] for one in (own, better))
                for old, new in zip(olds, news, strict=True):
                    old[now[span]] = xp.rounded(new)
            left = np.setdiff1d(left, now[all_finite(own.diagonal[now], 1)])
        return Checked(plan, x, own.diagonal, own.variances, own.mixers, found, self.safe_gaps(found), fragile)

    def watched(self, *sets: Checked) -> Watched:
        """The steps at which an engine must measure the gaps of these samples' pairs."""
        if any(samples.fragile.any() for samples in sets):
            return everywhere
        return is_kinked if any(samples.safe_gaps.max() > 0 for samples in sets) else nowhere

    def mend(self, first: Checked, second: Checked, doubtful: Array | None, out: Array) -> None:
        """Replace the `doubtful` entries of `out`, which clears them in the mask."""
        if doubtful is None:
            return
        if not (np.isfinite(first.diagonal).all() and np.isfinite(second.diagonal).all()):
            out[doubtful] = np.nan
            return
        if self._has_blocks and np.count_nonzero(doubtful) >= _WORTH_COMPILING:
            self._mend_blocks(first, second, doubtful, out)
        arithmetics = self._arithmetics()
        while count := int(np.count_nonzero(doubtful)):
            self._afford(xp := next(arithmetics), count)
            for rows, columns in self._pairs(doubtful):
                out[rows, columns], doubtful[rows, columns] = self._entries(xp, first, rows, second, columns)

    def _mend_blocks(self, first: Checked, second: Checked, doubtful: Array, out: Array) -> None:
        """Where doubtful pairs lie close together, the first arithmetic runs as compiled code."""
        xp = _finer(0)

        @cache
        def side(which: int) -> tuple[list[Array], Array]:
            samples = (first, second)[which]
            variances = self._own(xp, samples.plan, samples.x, np.arange(len(samples.diagonal))).variances
            return block_fields(self._plan, variances), self._finer_safe_gaps(xp, samples.sensitivity)

        for block in itertools.product(*(spans(length, _ROWS_TOGETHER) for length in doubtful.shape)):
            (rows, columns), marks = block, doubtful[block]
            if _WASTED_ENTRIES * np.count_nonzero(marks) >= marks.size:
                (fields1, safe1), (fields2, safe2) = side(0), side(int(second is not first))
                fields = ((one[:, rows], other[:, columns]) for one, other in zip(fields1, fields2, strict=True))
                x1, x2 = (
                    x.toarray() if isinstance(x, sparse.sparray) else x.reshape(len(x), -1)
                    for x in (first.x[rows], second.x[columns])
                )
                entries, gaps = block_entries(self._plan, self._tangent, x1, x2, fields)
                np.copyto(out[block], entries, where=marks)
                marks &= ~((gaps >= np.maximum(safe1[rows, None], safe2[columns])) & np.isfinite(entries))

    def _finer_safe_gaps(self, xp: _Finer, found: Sensitivity) -> Array:
        # The variances are then no finer than the pairs, so a steep step passes its error in them on.
        return self.safe_gaps(found, xp.rounding) * found.steepest

    def _arithmetics(self) -> Iterator[_Finer]:
        """Ever finer ones, and then the refusal."""
        if not self._integrated:  # the integration knows only float64
            yield from map(_finer, range(3))
        raise AccuracyError(
            "The network magnifies rounding error so much that the kernel of nearly parallel inputs cannot be "
            f"computed to {self.precision:.1g}. {_REMEDY}"
        )

    def _afford(self, xp: _Finer, pairs: int) -> None:
        if pairs * self._work > min(xp.most_work, _MOST_IMAGE_WORK if self._plan.body else math.inf):
            raise AccuracyError(
                f"The network magnifies rounding error so much that {pairs:,} entries need "
                f"{-math.log10(xp.rounding):.0f} digits, which would take too long. {_REMEDY}"
            )
        if pairs and (values := values_per_pair(self._plan)) > _VALUES_PER_BATCH:
            job = "Computing one pair of these images with more digits than float64"
            require(_BYTES_PER_VALUE * values, budget(None), job, _REMEDY)

    def _pairs(self, doubtful: Array) -> Iterator[tuple[Array, Array]]:
        """In batches that share their samples."""
        waiting = np.empty((2, 0), int)
        for strip in spans(len(doubtful), _ROWS_TOGETHER):
            if doubtful[strip].any():
                columns, rows = np.nonzero(doubtful[strip].T)
                waiting = np.hstack([waiting, [rows + strip.start, columns]])
            while waiting.shape[1] >= (self._batch if strip.stop < len(doubtful) else 1):
                yield waiting[0, : self._batch], waiting[1, : self._batch]
                waiting = waiting[:, self._batch :]

    def _entries(self, xp: _Finer, first: Checked, rows: Array, second: Checked, columns: Array) -> tuple[Array, Array]:
        """The entries of some pairs, and whether each is still doubtful."""
        sides, safe_gaps = [], np.array(-1.0)
        for samples, chosen in ((first, rows), (second, columns)):
            distinct, places = np.unique(chosen, return_inverse=True)
            own = self._own(xp, samples.plan, samples.x, distinct)
            sides.append(Side(samples.plan, own.variances, own.mixers, places[:, None]))
            safe_gaps = np.maximum(safe_gaps, self._finer_safe_gaps(xp, samples.sensitivity.of(chosen)))
        cov = self._products(xp, first.x, rows, second.x, columns)
        watched = everywhere if np.any(safe_gaps > 0) else nowhere
        exact, gaps = pair_entries(xp, self._tangent, cov, sides[0], sides[1], watched)
        entries = xp.rounded(exact)
        return entries[:, 0], ~((gaps >= np.reshape(safe_gaps, (-1, 1))) & all_finite(entries, 2))[:, 0]

    def _own(self, xp: _Finer, plan: Plan, x: Block, chosen: Array) -> Own:
        if plan.body:
            return own_entries(xp, plan, self._tangent, xp.exact(x[chosen]))
        return self_entries(xp, plan, self._tangent, self._products(xp, x, chosen, x, chosen))

    def _products(self, xp: _Finer, x1: Block, rows: Array, x2: Block, columns: Array) -> Term:
        """The first Σ of each pair."""
        if self._plan.body:
            return products(xp, self._plan, xp.exact(x1[rows, None]), xp.exact(x2[columns, None]))
        (distinct1, places1), (distinct2, places2) = (np.unique(at, return_inverse=True) for at in (rows, columns))
        width = self._plan.channels
        if sparse.issparse(x1):  # only the columns that both use, and one in case there is none
            width = len(used := np.union1d(np.intersect1d(x1[distinct1].indices, x2[distinct2].indices), [0]))
        if (half := len(rows) // 2) and (len(distinct1) + len(distinct2)) * width > _INPUTS_PER_BATCH:
            halves = (slice(half), slice(half, None))
            return xp.concatenate([self._products(xp, x1, rows[at], x2, columns[at]) for at in halves])
        a, b = (
            x[at][:, used].toarray() if sparse.issparse(x) else x[at].reshape(-1, width)
            for x, at in ((x1, distinct1), (x2, distinct2))
        )
        return xp.dots(a, places1, b, places2)[:, None] / self._plan.channels


def all_finite(entries: Array, axes: int) -> Array:
    """For each index of the first `axes`. Any others are positions that the network keeps."""
    return np.asarray(np.isfinite(entries).all(axis=tuple(range(axes, entries.ndim))))


def everywhere(step: Nonlinear) -> bool:
    return True


def nowhere(step: Nonlinear) -> bool:
    return False
