"""Whole blocks of pairs of vectors in doubled numbers. Each kind of step is compiled once, for any network."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from widelimit._util.checks import Array
from widelimit.engines.accuracy.doubled import DOT_TERMS, Doubled, DoubledMaths, dot_terms
from widelimit.engines.accuracy.fused import MOST_LANES, Fused, Lanes
from widelimit.networks.maths import NUMPY
from widelimit.networks.plan import Affine, Nonlinear, Normalize, Plan, Step, Sum, walk

_XP: Any = DoubledMaths()
_STATE = 5  # values of a pair: both parts of Σ and of Θ, and the least gap


def _joined(parts: Sequence[Any]) -> list[Doubled]:
    return list(map(Doubled, parts[::2], parts[1::2]))


def _parts(*numbers: Any) -> list[Any]:
    return [part for number in numbers for part in (number.high, number.low)]


def _terms(xp: Any, step: Nonlinear, var: Any) -> tuple[Any, ...]:
    return step.summarize(xp, var) + Normalize().summarize(xp, var)


@lru_cache(maxsize=1)
def _start() -> Fused:
    def formula(terms: list[Lanes], channels: list[Lanes], _: list[Lanes]) -> list[Any]:
        cov = sum(terms[1:], _XP.exact(terms[0])) / _XP.exact(channels[0])
        return [*_parts(cov, _XP.zeros_like(cov)), np.full_like(terms[0], 1)]

    return Fused(formula, DOT_TERMS, 1)


@lru_cache(maxsize=1)
def _affine() -> Fused:
    def formula(state: list[Lanes], variances: list[Any], _: list[Lanes]) -> list[Lanes]:
        return _parts(*Affine(*variances).apply(*_joined(state)))

    return Fused(formula, _STATE, 2)


@lru_cache(maxsize=32)
def _nonlinear(step: Nonlinear, tangent: bool) -> Fused:
    def formula(state: list[Any], first: list[Lanes], second: list[Lanes]) -> list[Lanes]:
        (cov, ntk), (*terms1, inverse1), (*terms2, inverse2) = map(_joined, (state, first, second))
        gap = np.minimum(state[-1], _XP.rounded(1 - _XP.abs(cov) * inverse1 * inverse2))
        cov, after = step.apply(_XP, cov, ntk if tangent else None, tuple(terms1), tuple(terms2))
        return [*_parts(cov, after if tangent else ntk), gap]

    return Fused(formula, _STATE, 2 * len(_terms(NUMPY, step, 1.0)))


def block_fields(plan: Plan, variances: list[Any]) -> list[Array]:
    """Each nonlinear step's terms, as (parts, samples), with room for a last vector."""
    steps = (step for step in walk(plan.head) if isinstance(step, Nonlinear))
    terms = (_terms(_XP, step, var) for step, var in zip(steps, variances, strict=True))
    return [np.pad(np.array(_parts(*one)), [(0, 0), (0, MOST_LANES)]) for one in terms]


def block_entries(
    plan: Plan, tangent: bool, x1: Array, x2: Array, fields: Iterator[tuple[Array, Array]]
) -> tuple[Array, Array]:
    """The entries of all pairs, and their least gaps. `fields` yields both sides' for each nonlinear step."""
    state = np.zeros((DOT_TERMS, len(x1), -(-len(x2) // MOST_LANES) * MOST_LANES))
    for plane, term in zip(state, dot_terms(x1, x2, lambda a, b: a @ b.T), strict=True):
        plane[:, : len(x2)] = term
    both = Doubled(state[0:4:2], state[1:4:2])  # Σ and Θ

    def constants(*numbers: float) -> list[Array]:
        return [np.repeat(np.array(numbers, float)[:, None], max(state.shape[1:]), axis=1)] * 2

    def follow(steps: tuple[Step, ...]) -> None:
        for step in steps:
            if isinstance(step, Affine):
                _affine()(state, *constants(step.w_var, step.b_var))
            elif isinstance(step, Sum):
                skip = both.each(np.copy)
                follow(step.branch)
                both.high[:], both.low[:] = _parts(skip + both)
            else:
                _nonlinear(step, tangent)(state, *next(fields))

    _start()(state, *constants(plan.channels))
    follow(plan.head)
    return state[2 * tangent, :, : len(x2)], state[_STATE - 1, :, : len(x2)]
