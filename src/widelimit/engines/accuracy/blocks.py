"""Whole blocks of pairs of vectors in doubled numbers. Each kind of step is compiled once, for any network."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from widelimit._util.checks import Array
from widelimit.engines.accuracy.doubled import DOT_TERMS, Doubled, DoubledMaths, dot_terms
from widelimit.engines.accuracy.fused import MOST_LANES, Fused, Lanes
from widelimit.engines.operations import (
    Branch,
    Operation,
    applied,
    flattened,
    floats_of,
    with_floats,
    without_floats,
)
from widelimit.networks.maths import Summary, Term
from widelimit.networks.plan import Nonlinear, Normalize, Plan, nonlinear_steps, summary_size

_XP = DoubledMaths()
_STATE = 5  # values of a pair: both parts of Σ and of Θ, and the least gap


def _joined(parts: Sequence[Term]) -> list[Doubled]:
    return list(map(Doubled, parts[::2], parts[1::2]))


def _parts(*numbers: Doubled) -> list[Term]:
    return [part for number in numbers for part in (number.high, number.low)]


@lru_cache(maxsize=1)
def _start() -> Fused:
    def formula(terms: list[Lanes], channels: list[Lanes], _: list[Lanes]) -> list[Term]:
        cov = sum(terms[1:], _XP.exact(terms[0])) / _XP.exact(channels[0])
        return [*_parts(cov, _XP.zeros_like(cov)), np.full_like(terms[0], 1)]

    return Fused(formula, DOT_TERMS, 1)


@lru_cache(maxsize=32)
def _fused(operation: Operation, tangent: bool) -> Fused:
    """Each sample brings the operation's settings, and then a nonlinear step's terms."""
    count = len(floats_of(operation))

    def formula(state: list[Term], first: list[Lanes], second: list[Lanes]) -> list[Lanes]:
        (cov, ntk), gap, terms1, terms2 = _joined(state), state[-1], _joined(first[count:]), _joined(second[count:])
        if isinstance(operation, Nonlinear):
            gap = np.minimum(gap, _XP.rounded(1 - _XP.abs(cov) * terms1.pop() * terms2.pop()))
        summaries: tuple[Summary, Summary] = tuple(terms1), tuple(terms2)
        cov, after = applied(_XP, with_floats(operation, first), [cov, ntk if tangent else None], lambda _: summaries)
        return [*_parts(cov, after if tangent else ntk), gap]

    return Fused(formula, _STATE, count + (2 * summary_size(operation) + 2 if isinstance(operation, Nonlinear) else 0))


def block_fields(plan: Plan, variances: list[Term]) -> list[Array]:
    """Each nonlinear step's summary and 1 / norm, as (parts, samples)."""
    steps = zip(nonlinear_steps(plan.head), variances, strict=True)
    terms = (step.summarize(_XP, var) + Normalize().summarize(_XP, var) for step, var in steps)
    return [np.array(_parts(*one)) for one in terms]


def block_entries(
    plan: Plan, tangent: bool, x1: Array, x2: Array, fields: Iterator[tuple[Array, Array]]
) -> tuple[Array, Array]:
    """The entries of all pairs, and their least gaps. `fields` yields both sides' for each nonlinear step."""
    state = np.zeros((DOT_TERMS, len(x1), -(-len(x2) // MOST_LANES) * MOST_LANES))
    for plane, term in zip(state, dot_terms(x1, x2, lambda a, b: a @ b.T), strict=True):
        plane[:, : len(x2)] = term
    both, skips, longer = Doubled(state[0:4:2], state[1:4:2]), list[Term](), max(state.shape[1:])  # Σ and Θ

    def sides(numbers: list[float], *terms: Array) -> list[Array]:
        found = np.zeros((2, len(numbers) + (len(terms[0]) if terms else 0), longer))
        found[:, : len(numbers)] = np.reshape(numbers, (-1, 1))
        for side, own in zip(found, terms, strict=False):
            side[len(numbers) :, : own.shape[1]] = own
        return list(found)

    _start()(state, *sides([plan.channels]))
    for operation in flattened(plan.head):
        if isinstance(operation, Branch):
            now = both.each(np.copy)
            *skips, cov, ntk = applied(_XP, operation, [*skips, now[0], now[1]], lambda _: ((), ()))
            state[:4] = _parts(cov, ntk)
        else:
            terms = next(fields) if isinstance(operation, Nonlinear) else ()
            _fused(without_floats(operation), tangent)(state, *sides(list(floats_of(operation).values()), *terms))
    return state[2 * tangent, :, : len(x2)], state[_STATE - 1, :, : len(x2)]
