"""A convolutional plan, on any back end.

Every image is first paired with itself in float64, which yields its variances and the diagonal. Pairs then run in
float32, and those that float32 cannot do accurately run again in float64. The rare images for which that is
not enough go to the reference engine, which finds the pairs that need more digits.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.memory import budget, require
from widelimit._util.progress import Advance
from widelimit._util.threads import thread_count
from widelimit.engines.accuracy.guard import Checked
from widelimit.engines.compiled.body import Body
from widelimit.engines.compiled.conditioning import conditioning, ends_in_positive_mean
from widelimit.engines.compiled.head import WIDEST_BLOCK, Head
from widelimit.engines.evaluator import Evaluator
from widelimit.engines.reference import ReferenceEvaluator
from widelimit.networks.maths import NUMPY
from widelimit.networks.plan import Plan, is_kinked

Place: TypeAlias = tuple[Array, Array]  # of some pairs in a tile


class Slopes(NamedTuple):
    """Of a loss, in the two sets of samples and in the body's settings. None where they are not needed."""

    first: Array | None
    second: Array | None
    settings: Array | None


class Pairs(Protocol):
    """A back end for the body."""

    largest_tile: int

    def working_bytes(self, side: int) -> int: ...

    def backward_bytes(self, side: int) -> int: ...

    def run(self, first: Array, second: Array, chosen: Array, ends: Array, done: Callable[[Place], None]) -> None:
        """Give `ends` the chosen pairs' Σ, Θ and least gap at a kink, in the precision of the two sets of fields."""

    def run_back(self, first: Array, second: Array, seeds: Array, slopes: Slopes) -> None:
        """Add to the slopes in the fields and settings, from the `seeds`: those in Σ and Θ, which skip a pair if 0."""


class Recorder(Protocol):
    def working_bytes(self) -> int: ...

    def record(self, x: Array, *, with_ends: bool = True) -> tuple[Array, Array]:
        """Each image paired with itself: the fields as (samples, fields), and Σ and Θ as (2, samples), or 1."""

    def record_back(self, fields: Array, seeds: Array, slopes: Array, of_settings: Array | None) -> None:
        """Add to the pixels' slopes and the settings', from those in the other fields, and the `seeds` in Σ and Θ."""


class Images(NamedTuple):
    fields: dict[int, Array]  # (samples, fields), by bits
    safe: Array  # in float32
    gaps: Array  # the least that a kink in the body can take in float32
    fragile: Array  # even in float64
    unreached: Array  # by the series of an activation
    inverse_norms: Array  # at the end of the body, each raised by half of its least gap there
    head: Array  # its fields
    own: Callable[[], tuple[Array, Array]]  # Σ and Θ at the end of the body, as (2, samples), and the diagonal

    @property
    def diagonal(self) -> Array:
        return self.own()[1]


class ImageEvaluator(Evaluator[Images]):
    def __init__(self, plan: Plan, body: Body, recorder: Recorder, pairs: Pairs, head: Head) -> None:
        self.body, self.recorder, self.pairs, self.head = body, recorder, pairs, head
        self._reference = ReferenceEvaluator(plan, body.tangent, thread_count(), compiled=True)
        self._watch_head = body.tangent and any(map(is_kinked, head.nonlinear))
        self.largest_tile = pairs.largest_tile
        # Otherwise only the diagonal needs an image's own ends, and few jobs need that.
        self.needs_ends = bool(head.nonlinear) or self._reference.guard.has_series or not ends_in_positive_mean(body)

    def working_bytes(self, side: int, values: float | None = None) -> int:
        per_sample = 40 * self.body.size + 64 * (side + WIDEST_BLOCK)
        return self.recorder.working_bytes() + self.pairs.working_bytes(side) + side * per_sample

    def backward_bytes(self, side: int) -> int:
        return self.pairs.backward_bytes(side)

    def run_back(self, first: Array, second: Array, seeds: Array, slopes: Slopes) -> None:
        self.pairs.run_back(first, second, seeds, slopes)

    def prepare(self, x: Array) -> Images:
        body, (fields, ends) = self.body, self.recorder.record(x, with_ends=self.needs_ends)
        own, guard = self.head.own(np.maximum(ends[0], 0), ends[1]), self._reference.guard
        pixels, peaks = fields[:, : body.pixels], [*fields[:, body.peaks].T, *own.variances]
        start = np.ones(len(x)) if body.vocabulary else np.abs(pixels).max(axis=1) ** 2 / body.channels
        found = guard.sensitivity(start, peaks, own.end if self.needs_ends else np.inf * own.end)
        safe, gaps, head_gaps = conditioning(body, found, guard.precision, fields, own.end)
        unreached = guard.unreached(start, peaks, own.end)
        fragile = (guard.safe_gaps(found) > 0) & ~unreached

        @cache
        def with_itself() -> tuple[Array, Array]:
            whole = ends if self.needs_ends else self.recorder.record(pixels)[1]
            diagonal = np.where(unreached, np.nan, self.head.own(np.maximum(whole[0], 0), whole[1]).diagonal)
            if fragile.any():
                diagonal[fragile] = self._in_reference(pixels[fragile]).diagonal
            return whole, diagonal

        head = self.head.fields(own.variances, 0 * own.end)
        inverse_norms = NUMPY.reciprocal(np.sqrt(own.end)) * (1 + head_gaps / 2)
        by_bits = {64: fields, 32: fields.astype(np.float32)}
        return Images(by_bits, safe, gaps, fragile, unreached, inverse_norms, head, with_itself)

    def _in_reference(self, pixels: Array) -> Checked:
        job = "The network magnifies the rounding error of these images, and checking that"
        require(self._reference.working_bytes(len(pixels)), budget(None), job, "Scale them down, or use smaller ones.")
        return self._reference.prepare(pixels)

    def pair_ends(self, first: Images, second: Images, wanted: Array, advance: Advance) -> tuple[Array, Array]:
        """Σ, Θ and the gaps at the end of the body, and the pairs for which float32 was enough."""
        ends, tried = np.zeros((3, *wanted.shape)), wanted & first.safe[:, None] & second.safe
        trusted, inverse_norms = np.zeros_like(tried), np.outer(first.inverse_norms, second.inverse_norms)
        least_gaps = np.maximum.outer(first.gaps, second.gaps)

        def judge(place: Place) -> None:
            cov, ntk, gap = ends[:, *place]
            accurate = tried[place] & (gap >= least_gaps[place]) & np.isfinite(cov) & np.isfinite(ntk)
            if self._watch_head:
                accurate &= np.abs(cov * inverse_norms[place]) <= 1
            trusted[place] = accurate
            advance(int(np.count_nonzero(accurate)))

        self.pairs.run(first.fields[32], second.fields[32], tried, ends, judge)
        again = wanted & ~trusted
        self.pairs.run(first.fields[64], second.fields[64], again, ends, lambda place: advance(int(again[place].sum())))
        return ends, trusted

    def tile(self, first: Images, second: Images, wanted: Array, advance: Advance, out: Array) -> list[Array]:
        """Returns which entries each of the two generated programs made."""
        ends, trusted = self.pair_ends(first, second, wanted, advance)
        self.head.apply(first.head, second.head, ends[0], ends[1], wanted)
        out[:] = ends[0]
        if first.fragile.any() or second.fragile.any():
            left, right = (self._in_reference(one.fields[64][:, : self.body.pixels]) for one in (first, second))
            self._reference.tile(left, right, wanted & (first.fragile[:, None] | second.fragile), lambda _: None, out)
        return [trusted, wanted & ~trusted]
