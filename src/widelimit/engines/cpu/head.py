"""Fully connected layers: one fused float64 pass over a tile of covariances.

A sample's *fields* are its safe gap, and then each nonlinear step's terms: its summary, ending in 1 / norm.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from widelimit._llvm.machine import Program
from widelimit._llvm.vectors import Format, Variable, Vec
from widelimit._llvm.writer import Code, Index
from widelimit._util.checks import Array, spans
from widelimit._util.threads import interruptible, run_all, thread_count
from widelimit.engines.accuracy.guard import nowhere
from widelimit.engines.cpu.functions import VectorMaths, float64_arc_cosine
from widelimit.engines.cpu.limits import repeats
from widelimit.engines.propagation import Own, self_entries
from widelimit.networks.maths import NUMPY, Summary
from widelimit.networks.plan import Affine, Nonlinear, Normalize, Plan, Step, Sum, is_kinked, is_long, walk

_VECTORS_TOGETHER = 4
_ENTRIES_PER_TASK = 1 << 18

Watched: TypeAlias = Callable[[Nonlinear], bool]


def _terms(step: Nonlinear, var: Any) -> Summary:
    summary = step.summarize(NUMPY, var)
    return summary if is_kinked(step) or isinstance(step, Normalize) else summary + Normalize().summarize(NUMPY, var)


def _field_count(steps: tuple[Step, ...]) -> int:
    return sum(len(_terms(step, 1.0)) for step in walk(steps) if isinstance(step, Nonlinear))


class Traced(NamedTuple):
    cov: Any
    ntk: Any
    gap: Any = None  # the least 1 − |cos θ| at a watched step


def traced(maths: Any, steps: tuple[Step, ...], state: Traced, fields: Iterator[Any], watched: Watched) -> Traced:
    """Fully connected steps in generated code. `fields` yields both samples' terms, one by one."""
    cov, ntk, gap = state
    for step in steps:
        if isinstance(step, Affine):
            cov, ntk = step.apply(cov, ntk)
        elif isinstance(step, Sum):
            branch = traced(maths, step.branch, Traced(cov, ntk, gap), fields, watched)
            cov, ntk, gap = cov + branch.cov, None if ntk is None else branch.ntk + ntk, branch.gap
        elif isinstance(step, Nonlinear):
            first, second = zip(*(next(fields) for _ in _terms(step, 1.0)), strict=True)
            size, before = len(step.summarize(NUMPY, 1.0)), cov
            cov, ntk = step.apply(maths, cov, ntk, first[:size], second[:size])
            if watched(step):
                here = maths.gap if is_kinked(step) else 1 - maths.abs(before) * (first[-1] * second[-1])
                gap = here if gap is None else maths.minimum(gap, here)
    return Traced(cov, ntk, gap)


class Head:
    """`carries_ntk` says whether a Θ arrives with Σ. Otherwise Σ is x·x', and is first multiplied by `scale`."""

    def __init__(
        self, steps: tuple[Step, ...], vector_bits: int, *, tangent: bool, carries_ntk: bool, scale: float
    ) -> None:
        self._steps, self._tangent, self._carries_ntk, self._scale = steps, tangent, carries_ntk, scale
        self._format = Format(64, vector_bits // 64)
        self._nonlinear = [step for step in walk(steps) if isinstance(step, Nonlinear)]
        self._programs: dict[Watched, Program] = {}
        self.field_count = 1 + _field_count(steps)

    def padded(self, columns: int) -> int:
        """Rounded up to whole vectors."""
        block = _VECTORS_TOGETHER * self._format.lanes
        return -(-columns // block) * block

    def own(self, var: Array, ntk: Array | None = None) -> Own:
        plan, cov = Plan((1, 1), 1, (), self._steps), self._scale * var[:, None]
        return self_entries(NUMPY, plan, self._tangent, cov, None if ntk is None else ntk[:, None])

    def fields(self, variances: list[Array], safe_gaps: Array) -> Array:
        """As (fields, samples)."""
        fields = np.zeros((self.field_count, self.padded(len(safe_gaps))))
        terms = (term for step, var in zip(self._nonlinear, variances, strict=True) for term in _terms(step, var))
        for field, term in zip(fields, itertools.chain([safe_gaps], terms), strict=True):
            field[: len(safe_gaps)] = term
        return fields

    def apply(
        self, first: Array, second: Array, cov: Array, ntk: Array, wanted: Array, watched: Watched = nowhere
    ) -> Array | None:
        """Overwrite `cov` with the kernel's entries. It and `ntk` have contiguous rows, with equal strides.

        Returns which wanted ones are doubtful, if any: they come too close at a `watched` step, or are no number.
        """
        if watched not in self._programs:
            self._programs[watched] = interruptible(partial(Program, self.text(watched)))
        program, (height, width) = self._programs[watched], cov.shape
        whole = self.padded(width + 1) - self.padded(1)
        sizes, doubtful = (first.shape[1], second.shape[1]), np.zeros(cov.shape, bool)
        found: list[bool] = []

        def note(part: tuple[slice, slice]) -> None:
            if (lost := np.isnan(cov[part]) & wanted[part]).any():
                doubtful[part] = lost
                found.append(True)

        def work(rows: slice) -> None:
            if len(used := np.flatnonzero(wanted[rows, :whole].any(axis=0))):
                marks, end = np.zeros((rows.stop - rows.start, self._format.lanes)), int(used[-1]) + 1
                program(cov, ntk, first, second, marks, rows.start, rows.stop, end, cov.strides[0] // 8, *sizes)
                if np.isnan(marks).any():
                    note((rows, slice(end)))

        if whole < width:  # the ragged last columns go through a padded copy
            rest, marks = np.zeros((2, height, self.padded(1))), np.zeros((height, self._format.lanes))
            rest[:, :, : width - whole] = cov[:, whole:], ntk[:, whole:]
            program(*rest, first, second[:, whole:], marks, 0, height, width - whole, rest.shape[2], *sizes)
            cov[:, whole:] = rest[0, :, : width - whole]
            note(np.s_[:, whole:])
        if whole:
            run_all(work, spans(height, max(1, _ENTRIES_PER_TASK // whole)), threads=thread_count())
        return doubtful if found else None

    def text(self, watched: Watched = nowhere) -> str:
        """A doubtful entry becomes NaN, and so does its row's vector in `marks`."""
        code, form, maths = Code(), self._format, VectorMaths(float64_arc_cosine(), snapped=watched is not is_kinked)
        covs, ntks, fields1, fields2 = (code.pointer_argument(name, "double") for name in ("cov", "ntk", "a", "b"))
        marks = code.pointer_argument("marks", form.type)
        start, stop, columns, stride, n1, n2 = map(
            code.integer_argument, ("start", "stop", "end", "stride", "n1", "n2")
        )
        together = range(1 if any(map(is_long, self._nonlinear)) else _VECTORS_TOGETHER)

        with code.loop(start, stop) as row, code.loop(0, columns, len(together) * form.lanes) as column:

            def fields(offset: Index) -> Iterator[tuple[Vec, Vec]]:
                for field in itertools.count():
                    first = Vec.broadcast(fields1, form, [n1 * (offset + field) + row])
                    yield first, Vec.load((fields2 + (n2 * (offset + field) + column)).to(form.type), form, together)

            entries = (covs + (row * stride + column)).to(form.type)
            cov = Vec.load(entries, form, together) * self._scale
            ntk: Any = 0.0 if self._tangent else None
            if self._carries_ntk:
                ntk = Vec.load((ntks + (row * stride + column)).to(form.type), form, together)
            state = self._through_layers(maths, Traced(cov, ntk), fields, watched)
            result = state[self._tangent]
            result = (result if isinstance(result, Vec) else cov * result).at_scale()
            if state.gap is not None:
                margin = state.gap - maths.maximum(*next(fields(0)))
                result = margin.choose("olt", 0, result.constant(np.nan), result)
            result.store(entries, together)
            sum(result.split(), Vec.load(marks, form, [row - start])).store(marks, [row - start])
        return code.text(form.bits * form.lanes)

    def _through_layers(self, maths: Any, state: Traced, fields: Callable[[Index], Any], watched: Watched) -> Traced:
        offset = 1
        for layer, count in repeats(self._steps):
            size, state = _field_count(layer), traced(maths, layer, state, fields(offset), watched)
            if count > 1:  # after one layer, every value has the type and the sign that it keeps
                carried = [None if value is None else Variable(value) for value in state]
                with state.cov.code.loop(1, count) as turn:
                    before = Traced._make(variable and variable.get() for variable in carried)
                    after = traced(maths, layer, before, fields(turn * size + offset), watched)
                    for variable, value in zip(carried, after, strict=True):
                        if variable:
                            variable.set(value)
                state = Traced._make(variable and variable.get() for variable in carried)
            offset += size * count
        return state
