"""The formulas of docs/kernels.md on whole arrays. `xp` is a maths namespace: NumPy's, PyTorch's, or a finer one.

With pooling, Σ has the shape (n1, n2, *p, *q), for position p of one image and q of the other, each of two or three
axes. Without, only p = q matters and it has the shape (n1, n2, *p). For vectors it is (n1, n2).
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias, assert_never

import numpy as np

from widelimit._util.checks import Array
from widelimit.engines.mixing import attention, mixed, neighbours
from widelimit.networks.maths import ArrayMaths, Summary, Term
from widelimit.networks.plan import (
    Adaptive,
    Affine,
    Attend,
    Average,
    Collapse,
    Drop,
    Gather,
    Join,
    Mask,
    Nonlinear,
    Normalize,
    Plan,
    Pointwise,
    Resample,
    Scale,
    Shift,
    Step,
    joined,
)

Tensors: TypeAlias = tuple[Term, Term | None]  # Σ and Θ


class _Pairs(NamedTuple):
    """What the steps need to know of both samples. Each function is asked for its steps in turn, and is given Σ."""

    summaries: Callable[[Nonlinear, Term], tuple[Summary, Summary]]
    mixers: Callable[[Adaptive, Term], tuple[Term, Term]]
    itself: bool


def _propagate(xp: ArrayMaths, steps: Sequence[Step], others: Sequence[Step], state: Tensors, pairs: _Pairs) -> Tensors:
    """`others` are the second sample's steps, which differ if its shape does."""
    for step, other in zip(steps, others, strict=True):
        cov, ntk = state
        match step:
            case Affine() | Average() | Resample():
                starts = [2, 2 + _axes(cov)] if _is_pooled(cov) else [2]
                state = _both(state, lambda tensor: mixed(xp, (step, other), tensor, starts))  # type: ignore[arg-type]  # noqa: B023
                state = step.apply(*state) if isinstance(step, Affine) else state
            case Scale():
                state = _shared_scale(step, other).apply(cov, ntk)
            case Collapse():
                state = _both(state, lambda tensor: _collapsed(xp, step, tensor))  # noqa: B023
            case Attend() | Gather():
                left, right = pairs.mixers(step, cov)
                state = _both(state, lambda tensor: (left @ _matrices(tensor) @ right.mT).reshape(*tensor.shape))  # noqa: B023
            case Mask() | Shift() | Drop():
                state = step.apply(cov, ntk, _same(xp, cov)) if pairs.itself or not isinstance(step, Drop) else state
            case Pointwise() | Normalize():
                state = step.apply(xp, cov, ntk, *pairs.summaries(step, cov))
            case Join():
                assert isinstance(other, Join)
                first = _propagate(xp, step.first, other.first, state, pairs)
                state = joined(step.how == "product", *first, *_propagate(xp, step.second, other.second, state, pairs))
            case _:
                assert_never(step)
    return state


def _shared_scale(step: Scale, other: object) -> Scale:
    """A sum over all positions scales each sample by its own size."""
    assert isinstance(other, Scale)
    return step if step == other else Scale(math.sqrt(step.factor * other.factor))


def _both(state: Tensors, linear: Callable[[Term], Term]) -> Tensors:
    cov, ntk = state
    after = linear(cov)
    return after, None if ntk is None else after if ntk is cov else linear(ntk)


def _is_pooled(tensor: Term) -> bool:
    return bool(tensor.ndim >= 6)


def _axes(pooled: Term) -> int:
    return int(pooled.ndim // 2 - 1)


def _matrices(pooled: Term) -> Term:
    """As (n1, n2, P, Q)."""
    return pooled.reshape(*pooled.shape[:2], math.prod(pooled.shape[2 : 2 + _axes(pooled)]), -1)


def _equal_positions(xp: ArrayMaths, tensor: Term) -> Term:
    axes = "zyx"[-_axes(tensor) :]
    return xp.einsum(f"ab{axes}{axes}->ab{axes}", tensor) if _is_pooled(tensor) else tensor


def _collapsed(xp: ArrayMaths, step: Collapse, tensor: Term) -> Term:
    tensor = tensor if step.all_pairs else _equal_positions(xp, tensor)
    return tensor.mean(axis=tuple(range(2, tensor.ndim)))


def position_numbers(shape: Sequence[int]) -> Array:
    """Equal coordinates get equal numbers, whatever the shape."""
    return np.tensordot(2 ** np.array([42, 21, 0])[-len(shape) :], np.indices(shape), 1)


def _same(xp: ArrayMaths, tensor: Term) -> Term:
    if not _is_pooled(tensor):
        return 1.0
    first, second = np.split(np.array(tensor.shape[2:]), 2)
    return xp.like(1.0 * np.equal.outer(position_numbers(list(first)), position_numbers(list(second))), tensor)


def _facing(first: Summary, second: Summary, cov: Term) -> tuple[Summary, Summary]:
    """Terms of shape (n1, n2, ...), either n possibly 1, broadcast along p and along q."""
    if not _is_pooled(cov):
        return first, second
    new = [None] * _axes(cov)
    return tuple(term[..., *new] for term in first), tuple(term[:, :, *new] for term in second)


def holds_all_pairs(plan: Plan, other: Plan) -> bool:
    return plan.pooled or plan.image != other.image


def values_per_pair(plan: Plan, other: Plan | None = None) -> int:
    return plan.positions * ((other or plan).positions if holds_all_pairs(plan, other or plan) else 1)


def products(xp: ArrayMaths, plan: Plan, x1: Term, x2: Term) -> Term:
    """The first Σ, x·x' / channels, of samples in the shape (n1, n2, *image, channels), either n possibly 1.

    A graph's adjacency matrix follows its channels.
    """
    images = x1.shape[2:-1], x2.shape[2:-1]
    x1, x2, pooled = x1[..., : plan.channels], x2[..., : plan.channels], plan.pooled or images[0] != images[1]
    if pooled:
        x1, x2 = (x.reshape(*x.shape[:2], -1, plan.channels) for x in (x1, x2))
    if plan.vocabulary:
        tokens1, tokens2 = xp.rounded(x1), xp.rounded(x2)
        cov = xp.like(1.0 * (tokens1 == tokens2.mT if pooled else (tokens1 == tokens2)[..., 0]), x1)
    else:
        cov = (x1 @ x2.mT if pooled else xp.einsum("...c,...c->...", x1, x2)) / plan.channels
    return cov.reshape(*cov.shape[:2], *images[0], *images[1]) if pooled else cov if plan.body else cov[:, :, 0, 0]


class Own(NamedTuple):
    """Each sample paired with itself."""

    diagonal: Term
    variances: list[Term]  # at each nonlinear step
    end: Term  # the variance at the end of the body
    mixers: Sequence[Term] = ()  # the matrix of each adaptive step, as (n, P, P)


def own_entries(xp: ArrayMaths, plan: Plan, tangent: bool, x: Term) -> Own:
    """From samples in the shape (n, *image, channels)."""
    x = x[:, None]
    adjacency = xp.rounded(x[:, :, 0, :, plan.channels :]) if plan.needs_edges else None
    return self_entries(xp, plan, tangent, products(xp, plan, x, x), adjacency=adjacency)


def self_entries(
    xp: ArrayMaths, plan: Plan, tangent: bool, cov: Term, ntk: Term | None = None, *, adjacency: Array | None = None
) -> Own:
    """From Σ, and from Θ unless it is 0, in tensors of shape (n, 1, ...)."""
    variances, mixers = [], []

    def variance(cov: Term) -> Term:
        return xp.maximum(_equal_positions(xp, cov), 0)  # a pool that cancels can round below 0

    def summaries(step: Nonlinear, cov: Term) -> tuple[Summary, Summary]:
        variances.append((var := variance(cov))[:, 0])
        summary = step.summarize(xp, var)
        return _facing(summary, summary, cov)

    def mixer(step: Adaptive, cov: Term) -> tuple[Term, Term]:
        if isinstance(step, Attend):
            matrix = attention(xp, step, _matrices(cov))
        else:
            assert adjacency is not None
            matrix = xp.like(neighbours(step, adjacency), cov)
        mixers.append(matrix[:, 0])
        return matrix, matrix

    pairs, ntk = _Pairs(summaries, mixer, itself=True), xp.zeros_like(cov) if tangent and ntk is None else ntk
    end = _propagate(xp, plan.body, plan.body, (cov, ntk if tangent else None), pairs)
    result = _result(_propagate(xp, plan.head, plan.head, end, pairs))
    return Own(result[:, 0], variances, variance(end[0])[:, 0], mixers)


def _result(state: Tensors) -> Term:
    """Positions that are left come as (P, Q)."""
    tensor = state[0] if state[1] is None else state[1]
    return _matrices(tensor) if _is_pooled(tensor) else tensor


class Side(NamedTuple):
    """The first or the second samples of some pairs."""

    plan: Plan
    variances: Iterable[Term]
    mixers: Iterable[Term]
    spread: Array | tuple[slice, None] | None  # the index that takes a value of each sample to the pairs, as (n1, n2)


def pair_entries(
    xp: ArrayMaths,
    tangent: bool,
    cov: Term,
    first: Side,
    second: Side,
    watched: Callable[[Nonlinear], bool],
    ntk: Term = None,
) -> tuple[Term, Term]:
    """The entries from the first Σ and any Θ, and each pair's least gap, 1 − |cos θ|, at the `watched` steps."""
    variances = zip(first.variances, second.variances, strict=True)
    matrices = zip(first.mixers, second.mixers, strict=True)
    least: Term = 1.0

    def summaries(step: Nonlinear, cov: Term) -> tuple[Summary, Summary]:
        nonlocal least
        var1, var2 = next(variances)

        def spread(kind: Nonlinear) -> tuple[Summary, Summary]:
            terms1, terms2 = kind.summarize(xp, var1), kind.summarize(xp, var2)
            return _facing(tuple(t[first.spread] for t in terms1), tuple(t[second.spread] for t in terms2), cov)

        if watched(step):
            (inverse1,), (inverse2,) = spread(Normalize())
            gaps = xp.rounded(1 - xp.abs(cov) * inverse1 * inverse2)
            least = np.minimum(least, gaps.min(axis=tuple(range(2, gaps.ndim))) if gaps.ndim > 2 else gaps)
        return spread(step)

    def mixers(step: Adaptive, cov: Term) -> tuple[Term, Term]:
        left, right = next(matrices)
        return left[first.spread], right[second.spread]

    state = cov, None if not tangent else xp.zeros_like(cov) if ntk is None else ntk
    pairs = _Pairs(summaries, mixers, itself=False)
    return _result(_propagate(xp, first.plan.steps, second.plan.steps, state, pairs)), least
