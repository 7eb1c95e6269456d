"""Samples of unequal size. Those of one size are a group, with its own plan, so no sample is padded."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.progress import Advance
from widelimit._util.ragged import Ragged
from widelimit._util.threads import run_all, single_threaded, thread_count
from widelimit.engines.evaluator import BatchedEvaluator, Evaluator
from widelimit.engines.propagation import values_per_pair

_VALUES_WORTH_THREADS = 1 << 21  # two groups with fewer get one thread, beside other such groups


class _Group(NamedTuple):
    rows: Array
    evaluator: BatchedEvaluator[Any]
    prepared: Any


class _Groups(NamedTuple):
    groups: list[_Group]
    diagonal: Array


class BySize(Evaluator[_Groups]):
    def __init__(self, evaluator_for: Callable[[tuple[int, ...]], BatchedEvaluator[Any]], *sets: Ragged) -> None:
        shapes = [shape for x in sets for shape in x.shapes]
        self._evaluators = {shape: evaluator_for(shape) for shape in dict.fromkeys(shapes)}
        self._most_bytes = np.cumsum(sorted((self._evaluators[shape].sample_bytes for shape in shapes), reverse=True))
        self._largest = max(self._evaluators.values(), key=lambda one: one.plan.positions)
        self._per_pair = max(values_per_pair(self._largest.plan, one.plan) for one in self._evaluators.values())
        self.largest_tile = self._largest.largest_tile

    def working_bytes(self, side: int, values: float | None = None) -> int:
        parts = 16 * side * side * max(1, self._largest.plan.kept**2)
        return self._largest.batch_bytes(side, self._per_pair) + 2 * int(self._most_bytes[:side][-1]) + parts

    def prepare(self, x: Any) -> _Groups:
        groups = []
        for rows, stacked in x.groups(edges=self._largest.plan.needs_edges):
            evaluator = self._evaluators[x[rows[0] : rows[0] + 1].shapes[0]]
            groups.append(_Group(rows, evaluator, evaluator.prepare(stacked)))
        order = np.argsort(np.concatenate([group.rows for group in groups]))
        return _Groups(groups, np.concatenate([group.prepared.diagonal for group in groups])[order])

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
                    if (values >= _VALUES_WORTH_THREADS) == large:
                        yield left, right

        run_all(alone, pairs(large=False), threads=thread_count(), finished=advance)
        for pair in pairs(large=True):
            work(pair, advance)
