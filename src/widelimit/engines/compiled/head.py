"""Fully connected layers, as one fused float64 pass over a tile of covariances.

The code is a loop over layers, with one case for each kind of layer. A *script* gives each turn's case, and where its
fields and settings start. So neither the depth nor a setting is part of the code.

A sample's *fields* are its safe gap, and then each nonlinear step's terms: its summary, ending in 1 / norm.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from widelimit._llvm.machine import aligned_zeros
from widelimit._util.checks import Array
from widelimit.engines.accuracy.guard import Watched, nowhere
from widelimit.engines.arc_cosine import float64_arc_cosine
from widelimit.engines.compiled.maths import TracedMaths
from widelimit.engines.compiled.tracing import Raw, State, Traced, with_traced_settings
from widelimit.engines.operations import Branch, Operation, applied, flattened, floats_of, without_floats
from widelimit.engines.propagation import Own, self_entries
from widelimit.networks.maths import NUMPY, Summary, Term
from widelimit.networks.plan import (
    Affine,
    Nonlinear,
    Normalize,
    Plan,
    Scale,
    Step,
    is_kinked,
    nonlinear_steps,
    summary_size,
)

WIDEST_BLOCK = 32  # of samples that a back end reads at once


class Slot(Protocol[Raw]):
    def get(self) -> Raw: ...
    def set(self, value: Raw) -> None: ...


class HeadCode(Protocol[Raw]):
    """A back end, as it writes the code of one entry. Inside `turns`, offsets count from the turn's own."""

    def turns(self) -> AbstractContextManager[None]: ...
    def case(self, number: int) -> AbstractContextManager[None]: ...
    def variable(self, initial: Raw) -> Slot[Raw]: ...
    def setting(self, at: int) -> Raw: ...

    def field(self, at: int) -> tuple[Raw, Raw]:
        """Of both samples."""


def _terms(step: Nonlinear, var: Term) -> Summary:
    summary = step.summarize(NUMPY, var)
    return summary if is_kinked(step) or isinstance(step, Normalize) else summary + Normalize().summarize(NUMPY, var)


def _field_count(operation: Operation) -> int:
    return len(_terms(operation, 1.0)) if isinstance(operation, Nonlinear) else 0


def _layers(operations: list[Operation]) -> Iterator[list[Operation]]:
    """Each ends where its values have no scale to multiply out."""
    ends = [at for at, operation in enumerate(operations, 1) if isinstance(operation, Affine | Normalize)]
    return (operations[start:stop] for start, stop in itertools.pairwise(sorted({0, *ends, len(operations)})))


class Head(ABC):
    """`carries_ntk` says whether a Θ arrives with Σ. Otherwise Σ is x·x', and is first multiplied by `scale`."""

    def __init__(self, steps: tuple[Step, ...], *, tangent: bool, carries_ntk: bool, scale: float) -> None:
        self._steps, self._tangent, self.carries_ntk = steps, tangent, carries_ntk
        self._scale, self._operations = scale, [Scale(float(scale)), *flattened(steps)]
        self.nonlinear = nonlinear_steps(steps)
        self.field_count = 1 + sum(map(_field_count, self.nonlinear))
        self.settings = np.array([value for one in self._operations for value in floats_of(one).values()])

    @abstractmethod
    def apply(
        self, first: Array, second: Array, cov: Array, ntk: Array, wanted: Array, watched: Watched = nowhere
    ) -> Array | None:
        """Overwrite `cov` with the kernel's entries. It and `ntk` have contiguous rows, with equal strides.

        Returns which wanted ones are doubtful, if any: they come too close at a `watched` step, or are not finite.
        """

    @abstractmethod
    def apply_to_products(
        self, x1: Array, x2: Array, first: Array, second: Array, out: Array, wanted: Array, watched: Watched
    ) -> Array | None:
        """The same where Σ is x1 @ x2.T, of contiguous float64 rows."""

    def own(self, var: Array, ntk: Array | None = None) -> Own:
        plan, cov = Plan((1, 1), 1, (), self._steps), self._scale * var[:, None]
        return self_entries(NUMPY, plan, self._tangent, cov, None if ntk is None else ntk[:, None])

    def fields(self, variances: list[Array], safe_gaps: Array) -> Array:
        """As (fields, samples), with room for a last block. An odd number of cache lines each avoids conflicts."""
        width = len(safe_gaps) + -len(safe_gaps) % WIDEST_BLOCK + 8
        fields = aligned_zeros((self.field_count, width), np.dtype(np.float64))
        terms = (term for step, var in zip(self.nonlinear, variances, strict=True) for term in _terms(step, var))
        for field, term in zip(fields, itertools.chain([safe_gaps], terms), strict=True):
            field[: len(safe_gaps)] = term
        return fields

    def traced(self, code: HeadCode[Raw], cov: Raw, ntk: Raw | None, watched: Watched) -> tuple[Raw, Array]:
        """The entry, which is NaN if it is doubtful, and the script."""
        nesting = itertools.accumulate(one.opens if isinstance(one, Branch) else 0 for one in self._operations)
        gap, *slots = (code.variable(cov) for _ in range(3 + 2 * max(nesting)))
        gap.set(cov.constant(math.inf))
        state = _kept(slots, [Traced(cov), Traced(ntk) if ntk else 0.0 if self._tangent else None])
        cases: dict[object, tuple[int, State[Raw]]] = {}
        script, fields, settings = [], 1, 0
        with code.turns():
            for layer in _layers(self._operations):
                known = (value.nonnegative if isinstance(value, Traced) else repr(value) for value in state)
                if (kind := (*map(without_floats, layer), *known)) not in cases:
                    with code.case(len(cases)):
                        after = _through(code, layer, _restored(slots, state), gap, watched)
                        cases[kind] = len(cases), _kept(slots, after)
                number, state = cases[kind]
                script.append((number, fields, settings))
                fields += sum(map(_field_count, layer))
                settings += sum(len(floats_of(operation)) for operation in layer)
        if not isinstance(state[self._tangent], Traced):  # the NTK of no weights
            slots[1].set(cov.constant(0))
        entry = slots[self._tangent].get()
        if any(map(watched, self.nonlinear)):
            first, second = code.field(0)
            entry = gap.get().choose("<", first.maximum(second), math.nan, entry)
        return entry, np.array(script, np.int32)


def _kept(slots: list[Slot[Raw]], state: State[Raw]) -> State[Raw]:
    for slot, value in zip(slots, state, strict=False):
        if isinstance(value, Traced):
            slot.set(value.at())
    return state


def _restored(slots: list[Slot[Raw]], state: State[Raw]) -> State[Raw]:
    pairs = zip(slots, state, strict=False)
    return [Traced(slot.get(), 1.0, value.nonnegative) if isinstance(value, Traced) else value for slot, value in pairs]


def _through(
    code: HeadCode[Raw], layer: list[Operation], state: list[Term], gap: Slot[Raw], watched: Watched
) -> State[Raw]:
    maths = TracedMaths[Raw](float64_arc_cosine(), snapped=watched is not is_kinked)
    fields, settings = map(code.field, itertools.count()), map(code.setting, itertools.count())
    for operation in layer:
        terms = list(itertools.islice(fields, _field_count(operation)))
        size, cov = summary_size(operation) if isinstance(operation, Nonlinear) else 0, state[-2]
        first, second = (tuple(Traced(pair[side]) for pair in terms) for side in (0, 1))
        traced = with_traced_settings(operation, lambda _: next(settings))
        state = applied(maths, traced, state, lambda _: (first[:size], second[:size]))  # noqa: B023
        if isinstance(operation, Nonlinear) and watched(operation):
            here = maths.gaps[-1] if is_kinked(operation) else (1 - maths.abs(cov) * (first[-1] * second[-1])).at()
            gap.set(gap.get().minimum(here))
    return state
