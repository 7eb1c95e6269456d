"""Samples of unequal size. Those of one size are a group, with its own plan, so no sample is padded."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.lazy import lazy_property
from widelimit._util.progress import Advance
from widelimit._util.ragged import Ragged
from widelimit._util.threads import run_all, single_threaded, thread_count
from widelimit.engines.evaluator import BatchedEvaluator, Evaluator
from widelimit.engines.propagation import values_per_pair
from widelimit.engines.routing import batched_evaluator, evaluator
from widelimit.networks.plan import Plan

_VALUES_WORTH_COMPILING = 1 << 24  # in the pairs of one shape
_VALUES_WORTH_THREADS = 1 << 21  # two groups with fewer get one thread, beside other such groups


@dataclass(eq=False)
class _Group:
    rows: Array
    x: Array
    evaluator: BatchedEvaluator[Any]
    compiled: Evaluator[Any] | None  # for the pairs with samples of the same shape

    @lazy_property
    def prepared(self) -> Any:
        return self.evaluator.prepare(self.x)

    @lazy_property
    def prepared_for_compiled(self) -> Any:
        assert self.compiled
        return self.compiled.prepare(self.x)


@dataclass
class _Groups:
    groups: list[_Group]

    @lazy_property
    def diagonal(self) -> Array:
        """It is never the compiled one, so it does not depend on the other samples."""
        order = np.argsort(np.concatenate([group.rows for group in self.groups]))
        return np.concatenate([group.prepared.diagonal for group in self.groups])[order]


class BySize(Evaluator[_Groups]):
    def __init__(self, plan_for: Callable[[tuple[int, ...]], Plan], tangent: bool, engine: str, *sets: Ragged) -> None:
        shapes = [shape for x in sets for shape in x.shapes]
        self._evaluators = {one: batched_evaluator(plan_for(one), tangent, engine) for one in dict.fromkeys(shapes)}
        left, right = Counter(sets[0].shapes), Counter(sets[-1].shapes)
        common = {
            shape: evaluator(one.plan, tangent, engine)
            for shape, one in self._evaluators.items()
            if left[shape] * right[shape] * values_per_pair(one.plan) >= _VALUES_WORTH_COMPILING
            and min(left[shape], right[shape]) > 1
        }
        self._compiled = {shape: one for shape, one in common.items() if not isinstance(one, BatchedEvaluator)}
        self._counts = left | right
        self._most_bytes = np.cumsum(sorted((self._evaluators[shape].sample_bytes for shape in shapes), reverse=True))
        self._largest = max(self._evaluators.values(), key=lambda one: one.plan.positions)
        self._per_pair = max(values_per_pair(self._largest.plan, one.plan) for one in self._evaluators.values())
        self.largest_tile = min(one.largest_tile for one in (self._largest, *self._compiled.values()))

    def working_bytes(self, side: int, values: float | None = None) -> int:
        parts = 16 * side * side * max(1, self._largest.plan.kept**2)
        parts += sum(one.working_bytes(min(side, self._counts[shape])) for shape, one in self._compiled.items())
        return self._batch_bytes(side) + 2 * int(self._most_bytes[:side][-1]) + parts

    def _batch_bytes(self, side: int) -> int:
        if not self._largest.plan.pooled:
            return self._largest.batch_bytes(side, self._per_pair)
        # Two shapes then take no more than one of them does with itself, so a long sample shrinks no tile.
        return max(
            self._largest.batch_bytes(min(side, count), values_per_pair(self._evaluators[shape].plan))
            for shape, count in self._counts.items()
        )

    def prepare(self, x: Any) -> _Groups:
        groups = []
        for rows, stacked in x.groups(edges=self._largest.plan.needs_edges):
            shape = x[rows[0] : rows[0] + 1].shapes[0]
            groups.append(_Group(rows, stacked, self._evaluators[shape], self._compiled.get(shape)))
        return _Groups(groups)

    def tile(self, first: _Groups, second: _Groups, wanted: Array, advance: Advance, out: Array) -> None:
        # A triangle of the samples is none of the groups, so it is folded over to one.
        folded = first is second and out.ndim == 2 and not np.triu(wanted, 1).any()

        def work(pair: tuple[_Group, _Group], advance: Advance = lambda _: None) -> int:
            left, right = pair
            place, mirror = np.ix_(left.rows, right.rows), np.ix_(right.rows, left.rows)
            mirrored = folded and left is not right
            chosen = wanted[place] | wanted[mirror].T if mirrored else wanted[place]
            if count := int(np.count_nonzero(chosen)):
                part = np.zeros(chosen.shape + out.shape[2:])
                larger = max(left.evaluator, right.evaluator, key=lambda one: one.sample_bytes)
                with np.errstate(all="ignore"):
                    if compiled := _shared_code(left, right):
                        compiled.tile(left.prepared_for_compiled, right.prepared_for_compiled, chosen, advance, part)
                    else:
                        larger.tile(left.prepared, right.prepared, chosen, advance, part)
                out[place] = part
                if mirrored:
                    out[mirror] = part.T
            return count

        def alone(pair: tuple[_Group, _Group]) -> int:
            with single_threaded():
                return work(pair)

        def pairs(large: bool) -> Iterator[tuple[_Group, _Group]]:
            for at, left in enumerate(first.groups):
                for right in second.groups[: at + 1 if folded else None]:
                    values = (
                        len(left.rows) * len(right.rows) * values_per_pair(left.evaluator.plan, right.evaluator.plan)
                    )
                    if (values >= _VALUES_WORTH_THREADS or bool(_shared_code(left, right))) == large:
                        yield left, right

        for group in {group for pair in pairs(large=False) for group in pair}:  # before threads share them
            group.prepared  # noqa: B018
        run_all(alone, pairs(large=False), threads=thread_count(), finished=advance)
        for pair in pairs(large=True):
            work(pair, advance)


def _shared_code(left: _Group, right: _Group) -> Evaluator[Any] | None:
    return left.compiled if left.evaluator is right.evaluator else None
