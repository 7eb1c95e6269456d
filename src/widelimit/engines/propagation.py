"""The formulas of docs/kernels.md on whole arrays. `xp` is a maths namespace: NumPy's, PyTorch's, or a finer one.

With pooling, Σ has the shape (n1, n2, p_y, p_x, q_y, q_x), for position p of one image and q of the other. Without,
only p = q matters and it has the shape (n1, n2, y, x). For vectors it is (n1, n2).
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias, assert_never

import numpy as np

from widelimit._util.checks import Array
from widelimit.networks.maths import ArrayMaths, Summary, Term
from widelimit.networks.plan import (
    Affine,
    Average,
    Collapse,
    Nonlinear,
    Normalize,
    Plan,
    Pointwise,
    Scale,
    Step,
    Sum,
    Window,
)

Summaries: TypeAlias = Callable[[Nonlinear, Term], tuple[Summary, Summary]]  # for each nonlinear step in turn, given Σ


def propagate(
    xp: ArrayMaths, steps: Iterable[Step], cov: Term, ntk: Term | None, summaries: Summaries
) -> tuple[Term, Term | None]:
    for step in steps:
        match step:
            case Affine():
                cov, ntk = step.apply(_mix(xp, step, cov), None if ntk is None else _mix(xp, step, ntk))
            case Scale():
                cov, ntk = step.apply(cov, ntk)
            case Average() | Collapse():
                cov, ntk = _mix(xp, step, cov), None if ntk is None else _mix(xp, step, ntk)
            case Pointwise() | Normalize():
                cov, ntk = step.apply(xp, cov, ntk, *summaries(step, cov))
            case Sum():
                branch_cov, branch_ntk = propagate(xp, step.branch, cov, ntk, summaries)
                cov, ntk = cov + branch_cov, None if ntk is None or branch_ntk is None else ntk + branch_ntk
            case _:
                assert_never(step)
    return cov, ntk


def _mix(xp: ArrayMaths, step: Affine | Average | Collapse, tensor: Term) -> Term:
    """What a linear step does to the positions. Σ and Θ are mixed alike."""
    if isinstance(step, Collapse):
        tensor = tensor if step.all_pairs else _equal_positions(xp, tensor)
        return tensor.mean(axis=tuple(range(2, tensor.ndim)))
    for axis, window in enumerate(step.windows or (), 2):
        p_and_q = range(axis, tensor.ndim, 2)
        if isinstance(step, Affine):  # shared weights: p and q move together
            tensor = window_mean(xp, tensor, window, p_and_q)
        else:
            for one in p_and_q:
                tensor = window_mean(xp, tensor, window, [one])
    return tensor


def window_mean(xp: ArrayMaths, tensor: Term, window: Window, axes: Sequence[int]) -> Term:
    """The mean over a window's offsets, each applied to all of `axes` at once."""
    span = (window.outputs - 1) * window.stride + 1
    padding = window.before, max(window.after, 0)
    if any(padding):
        tensor = xp.pad(tensor, axes, *padding, window.circular)

    def shifted(offset: int) -> Term:
        picked = slice(offset, offset + span, window.stride)
        return tensor[tuple(picked if axis in axes else slice(None) for axis in range(tensor.ndim))]

    return sum(map(shifted, range(1, window.size)), shifted(0)) / window.size


def _equal_positions(xp: ArrayMaths, tensor: Term) -> Term:
    return xp.einsum("abyxyx->abyx", tensor) if tensor.ndim == 6 else tensor


def _facing(first: Summary, second: Summary, cov: Term) -> tuple[Summary, Summary]:
    """Terms of shape (n1, n2, ...), either n possibly 1, broadcast along p and along q."""
    if cov.ndim < 6:
        return first, second
    return tuple(term[..., None, None] for term in first), tuple(term[:, :, None, None] for term in second)


def values_per_pair(plan: Plan) -> int:
    return math.prod(plan.image) ** (2 if plan.pooled else 1)


def products(xp: ArrayMaths, plan: Plan, x1: Term, x2: Term) -> Term:
    """The first Σ, x·x' / channels, of samples in the shape (n1, n2, height, width, channels), either n possibly 1."""
    cov = xp.einsum("abijc,abklc->abijkl" if plan.pooled else "abijc,abijc->abij", x1, x2) / plan.channels
    return cov if plan.body else cov[:, :, 0, 0]


class Own(NamedTuple):
    """Each sample paired with itself."""

    diagonal: Term
    variances: list[Term]  # at each nonlinear step
    end: Term  # the variance at the end of the body


def self_entries(xp: ArrayMaths, plan: Plan, tangent: bool, cov: Term, ntk: Term | None = None) -> Own:
    """From Σ, and from Θ unless it is 0, in tensors of shape (n, 1, ...)."""
    recorded = []

    def record(step: Nonlinear, cov: Term) -> tuple[Summary, Summary]:
        var = xp.maximum(_equal_positions(xp, cov), 0)  # a pool that cancels can round below 0
        recorded.append(var[:, 0])
        summary = step.summarize(xp, var)
        return _facing(summary, summary, cov)

    ntk = None if not tangent else xp.zeros_like(cov) if ntk is None else ntk
    end, ntk = propagate(xp, plan.body, cov, ntk, record)
    cov, ntk = propagate(xp, plan.head, end, ntk, record)
    return Own((cov if ntk is None else ntk)[:, 0], recorded, xp.maximum(end, 0)[:, 0])


class Side(NamedTuple):
    """The first or the second samples of some pairs."""

    variances: list[Array]
    spread: Array | tuple[slice, None] | None  # the index that takes a value of each sample to the pairs, as (n1, n2)


def pair_entries(
    xp: ArrayMaths,
    plan: Plan,
    tangent: bool,
    cov: Term,
    first: Side,
    second: Side,
    watched: Callable[[Nonlinear], bool],
) -> tuple[Term, Term]:
    """The entries from the first Σ, and each pair's least gap, 1 − |cos θ|, at the `watched` steps."""
    variances = zip(first.variances, second.variances, strict=True)
    least: Term = 1.0

    def replay(step: Nonlinear, cov: Term) -> tuple[Summary, Summary]:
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

    cov, ntk = propagate(xp, plan.steps, cov, xp.zeros_like(cov) if tangent else None, replay)
    return cov if ntk is None else ntk, least
