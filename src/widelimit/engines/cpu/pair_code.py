"""Generated code that reads the fields of a pair of images, and records those of an image paired with itself."""

from functools import reduce
from operator import add
from typing import Any, Literal, TypeAlias

from widelimit._llvm.vectors import Format, Variable, Vec
from widelimit._llvm.writer import Code, Index, Int, Pointer
from widelimit.engines.cpu.fields import FieldLayout
from widelimit.engines.cpu.functions import VectorMaths
from widelimit.engines.cpu.planes import Plane, Source, State
from widelimit.networks.maths import Summary

UNROLLED_CHANNELS = 8

Role: TypeAlias = Literal["first", "second", "both"]  # which image of a pair the pack holds


class Pair:
    def __init__(
        self, code: Code, layout: FieldLayout, form: Format, role: Role, sample: Pointer, pack: Pointer
    ) -> None:
        self._code, self._layout, self._format, self._role = code, layout, form, role
        self._sample, self._pack = sample, pack
        self.field_scales: dict[int, list[float]] = {}  # by a step's `peak`: what its stored summary is a multiple of

    def _fields(self, plane: Plane, offset: Index, count: int, ys: list[Int], x: Int) -> tuple[Vec, Vec]:
        """One of `count` interleaved fields of the two images, at the positions that these elements relate."""
        rows, columns = plane.rows, plane.columns
        first = [(rows.first(y) * columns.positions + columns.first(x)) * count + offset for y in ys]
        second = [(rows.second(y) * columns.positions + columns.second(x)) * count + offset for y in ys]

        def field(role: Role, indices: list[Int]) -> Vec:
            if self._role in (role, "both"):
                return Vec.load(self._pack, self._format, indices)
            return Vec.broadcast(self._sample, self._format, indices)

        return field("first", first), field("second", second)

    def products(self, plane: Plane, *, tangent: bool) -> Source:
        channels = self._layout.channels

        def products(ys: list[Int], x: Int) -> State:
            def product(channel: Index) -> Vec:
                first, second = self._fields(plane, channel, channels, ys, x)
                return first * second

            if channels <= UNROLLED_CHANNELS:
                total = reduce(add, map(product, range(channels)))
            else:  # in float64, as the rounding errors of many channels would add up
                running = Variable(product(0).widened())
                with self._code.loop(1, channels) as channel:
                    running.set(running.get() + product(channel).widened())
                total = running.get().converted(self._format)
            return [total / channels, 0.0 if tangent else None]

        return lambda ys: lambda x: products(ys, x)

    def summaries(
        self, maths: VectorMaths, plane: Plane, operation: Any, cov: Vec, ys: list[Int], x: Int
    ) -> tuple[Summary, Summary]:
        # Outside the recording plane only the terms' scales are used, and LLVM drops their instructions.
        var = maths.maximum(cov, 0)
        terms = operation.step.summarize(maths, var)
        if not plane.recording:
            loaded = [self._fields(plane, operation.fields + at, len(terms), ys, x) for at in range(len(terms))]
            first, second = (
                tuple(pair[side].like(t) for pair, t in zip(loaded, terms, strict=True)) for side in (0, 1)
            )
            return first, second
        self.field_scales[operation.peak] = [term.scale for term in terms]
        for at, term in enumerate(terms):
            term.store(self._pack, [(y * plane.columns.positions + x) * len(terms) + operation.fields + at for y in ys])
        peak = [self._layout.peaks.start + operation.peak]
        maths.maximum(var.at_scale(), Vec.load(self._pack, self._format, peak)).store(self._pack, peak)
        return terms, terms
