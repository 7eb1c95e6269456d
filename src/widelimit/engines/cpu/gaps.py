"""Generated code that finds how close a pair comes to the kinks, as a gap 1 − |cos θ|."""

from functools import reduce
from operator import add

from widelimit._llvm.vectors import Format, Variable, Vec
from widelimit._llvm.writer import Code
from widelimit.engines.compiled.maths import Kink

_LEAST_ROOT = 2e-4  # of a gap: below it the gap is rounding error, and the error that it causes grows no more
_AT_A_TIE = 2  # times the error that the slope of the square root gives, where the gap is all rounding
_TINY = 1e-300  # for a blank image
_HOPELESS = 4  # times the final gap, if the nearest planes alone give less


class LeastGap:
    def __init__(self, code: Code, form: Format) -> None:
        self._code, self._format, self._least = code, form, Variable(Vec.of(code, 1, form))

    def note(self, number: int, kink: Kink[Vec], ntk: Vec) -> None:
        self._least.set(reduce(Vec.minimum, kink.gap.split(), self._least.get()))

    def so_far(self) -> Vec:
        """After a band. The final gap is no larger."""
        return self._least.get()

    def final(self) -> Vec:
        return self._least.get()


class MeanGap(LeastGap):
    """The one gap that would cause the same error as all elements together, each weighted by the Θ that it scales.

    An element's error goes as 1 / √gap. Photographs have a few elements that are nearly parallel, among a million.
    """

    def __init__(self, code: Code, form: Format, numbers: list[int]) -> None:
        super().__init__(code, form)
        # The sums of one band, and those of the earlier ones, which would outgrow float32.
        self._sums, self._earlier = (
            {number: [Variable(Vec.of(code, 0, one)) for _ in range(2)] for number in numbers}
            for one in (form, form.wide)
        )

    def note(self, number: int, kink: Kink[Vec], ntk: Vec) -> None:
        errors, weights = self._sums[number]
        slopes, sizes = kink.root.maximum(_LEAST_ROOT).rough_reciprocal(), ntk.abs()
        errors.set(reduce(add, (slopes * sizes).split(), errors.get()))
        weights.set(reduce(add, sizes.split(), weights.get()))

    def so_far(self) -> Vec:
        for sums, earlier in zip(self._sums.values(), self._earlier.values(), strict=True):
            for band, total in zip(sums, earlier, strict=True):
                total.set(total.get() + band.get().widened())
                band.set(Vec.of(self._code, 0, self._format))
        self._least.set(self._least.get().minimum(self._mean() * _HOPELESS))
        return self._least.get()

    def final(self) -> Vec:
        return self.so_far().minimum(self._mean())

    def _mean(self) -> Vec:
        """Over the kinks. They count equally if a bias dilutes the rounding, and otherwise it grows with the depth."""
        slopes = [errors.get() / (weights.get() + _TINY) for errors, weights in self._earlier.values()]
        count, by_depth = len(slopes), (slope * depth for depth, slope in enumerate(slopes, 1))
        slope = (reduce(add, slopes) * (1 / count)).maximum(reduce(add, by_depth) * (2 / count / (count + 1)))
        return (1 / (slope * _AT_A_TIE).maximum(1) ** 2).converted(self._format)
