"""The maths namespace of generated code."""

import itertools
import math
import operator
from typing import Generic, NamedTuple

from widelimit._llvm.polynomials import EXPM1_SERIES, horner, shortened
from widelimit.engines.arc_cosine import ArcCosine, Quartic
from widelimit.engines.compiled.tracing import Raw, Traced, is_nonnegative
from widelimit.networks.maths import PARALLEL_GAP, Maths, Summary


class Kink(NamedTuple, Generic[Raw]):
    gap: Raw  # 1 − |cos θ|
    root: Raw  # of the gap


class TracedMaths(Maths, Generic[Raw]):
    """A caller that discards nearly parallel pairs need not have a gap of mere rounding error `snapped` to 0."""

    def __init__(self, arc_cosine: ArcCosine, *, snapped: bool = True, quartic: Quartic | None = None) -> None:
        (self._p, self._q), self._snapped, self._quartic = arc_cosine, snapped, quartic
        self._stretch = quartic.stretch if quartic else 1.0
        self.kinks: list[Kink[Raw]] = []  # for the caller to take

    @property
    def gaps(self) -> list[Raw]:
        return [kink.gap for kink in self.kinks]

    def stretched(self, summary: Summary) -> Summary:
        """The same summary of a kink, in the scales at which `arc_cosine` needs no further factor."""
        norm, inverse = summary
        scale = inverse.scale / math.sqrt(self._stretch)
        return norm, Traced(inverse.at(scale), scale, True)

    def abs(self, x: Traced[Raw]) -> Traced[Raw]:
        return x if x.nonnegative else Traced(x.raw.abs(), x.scale, True)

    def sqrt(self, x: Traced[Raw]) -> Traced[Raw]:
        return Traced(x.raw.sqrt(), math.sqrt(x.scale), True)

    def maximum(self, x: Traced[Raw], y: Traced[Raw] | float) -> Traced[Raw]:
        return Traced(x.raw.maximum(x.aligned(y)), x.scale, x.nonnegative or is_nonnegative(y))

    def copysign(self, size: Traced[Raw], sign: Traced[Raw]) -> Traced[Raw]:
        return self.abs(size) if sign.nonnegative else Traced(size.raw.copysign(sign.raw), size.scale)

    def reciprocal(self, x: Traced[Raw]) -> Traced[Raw]:
        inverse = 1 / x
        return inverse.holding(x.raw.choose("==", 0, 0, inverse.raw))

    def cosine(self, cov: Traced[Raw], inverse1: Traced[Raw], inverse2: Traced[Raw]) -> Traced[Raw]:
        cosine = (cov * inverse1 * inverse2).at()
        return Traced(cosine.abs().choose(">", 1 - PARALLEL_GAP, cosine.constant(1).copysign(cosine), cosine))

    def exp(self, x: Traced[Raw]) -> Traced[Raw]:
        return Traced(x.at().exp(), nonnegative=True)

    def expm1(self, x: Traced[Raw]) -> Traced[Raw]:
        return Traced(x.at().expm1())

    def closeness(self, cosine: Traced[Raw], gamma: Traced[Raw]) -> Traced[Raw]:
        """Over so short a range, one polynomial is as accurate as `exp`, and half as long."""
        reach = math.inf if gamma.setting is None else gamma.setting * (1 if cosine.nonnegative else 2)
        if cosine.raw.bits == 64 or reach > 2:
            return super().closeness(cosine, gamma)
        gap, series = cosine - 1, shortened(EXPM1_SERIES, *((-1, 0, 5) if reach <= 1 else (-2, 0, 7)))
        # γ and the gap's scale go into the coefficients, which no loop changes.
        powers = itertools.accumulate([gamma.at(1 / gap.scale)] * len(series), operator.mul)
        slope = horner(gap.raw, list(map(operator.mul, powers, series)))
        return Traced(slope * gap.raw + 1, nonnegative=True)

    def _size(self, sine: Traced[Raw]) -> Raw:
        return self.abs(sine).at().minimum(1)  # which also keeps the compiler from fusing its rounding away

    def cosine_squared(self, sine: Traced[Raw]) -> Traced[Raw]:
        size = self._size(sine)
        return Traced((size.constant(1) - size) * (size + 1), nonnegative=True)

    def arcsin(self, x: Traced[Raw]) -> Traced[Raw]:
        return self.copysign(Traced(self._size(x).arcsin(), nonnegative=True), x)

    def arc_cosine(self, cov: Traced[Raw], first: Summary, second: Summary) -> tuple[Traced[Raw], Traced[Raw]]:
        (norm1, inverse1), (norm2, inverse2) = first, second
        # Rounding can make the gap slightly negative. Its absolute value is as accurate as 0, and cheaper.
        gap = self.abs(norm1 * norm2 - self.abs(cov))
        u = self._snap((gap * (inverse1 * inverse2)).at(1 / self._stretch))
        root, passed = u.sqrt(), cov if cov.nonnegative else self.maximum(cov, 0)
        self.kinks.append(Kink(u, root))
        value = gap.raw * (self._quartic.of(u) if self._quartic else horner(u, self._p)) * root + passed.at(gap.scale)
        return Traced(value, gap.scale, True), self._rest(cov, u, root)

    def _snap(self, u: Raw) -> Raw:
        return u.choose("<", PARALLEL_GAP * self._stretch, 0, u) if u.bits == 64 and self._snapped else u

    def _rest(self, cov: Traced[Raw], u: Raw, root: Raw) -> Traced[Raw]:
        """(π − θ) / π, from the stretched gap."""
        angle = root * horner(u, [term / self._stretch ** (power + 0.5) for power, term in enumerate(self._q)])
        rest = u.constant(1) - angle if cov.nonnegative else (u.constant(0.5) - angle).copysign(cov.raw) + 0.5
        return Traced(rest, nonnegative=True)
