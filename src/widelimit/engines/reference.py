"""The reference engine: the formulas of docs/kernels.md in float64. `xp` is NumPy's maths namespace, or PyTorch's.

With pooling, Σ has the shape (n1, n2, p_y, p_x, q_y, q_x), for position p of one image and q of the other. Without,
only p = q matters and it has the shape (n1, n2, y, x). For vectors it is (n1, n2).
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from widelimit.core.checks import Array, spans
from widelimit.core.progress import Advance
from widelimit.core.threads import run_all
from widelimit.networks.maths import NUMPY
from widelimit.networks.plan import (
    Affine,
    Average,
    Collapse,
    Normalize,
    Plan,
    Pointwise,
    Step,
    Sum,
    Window,
    check_variance,
)

Variances: TypeAlias = Callable[[Array], tuple[Array, Array]]  # gives each nonlinear step its two variances, in turn

_VALUES_PER_BATCH = 1 << 17
_LIVE_TENSORS = 14  # Σ, Θ, their skip connections and an activation's temporaries


def propagate(
    xp: Any, steps: Iterable[Step], cov: Array, ntk: Array | None, variances: Variances
) -> tuple[Array, Array | None]:
    for step in steps:
        match step:
            case Affine():
                cov, ntk = step.apply(_mix(xp, step, cov), None if ntk is None else _mix(xp, step, ntk))
            case Average() | Collapse():
                cov, ntk = _mix(xp, step, cov), None if ntk is None else _mix(xp, step, ntk)
            case Pointwise() | Normalize():
                var1, var2 = variances(cov)
                check_variance(step, var1)
                cov, ntk = step.apply(xp, cov, ntk, step.summarize(xp, var1), step.summarize(xp, var2))
            case Sum():
                branch_cov, branch_ntk = propagate(xp, step.branch, cov, ntk, variances)
                cov, ntk = cov + branch_cov, None if ntk is None or branch_ntk is None else ntk + branch_ntk
    return cov, ntk


def _mix(xp: Any, step: Affine | Average | Collapse, tensor: Array) -> Array:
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


def window_mean(xp: Any, tensor: Array, window: Window, axes: Sequence[int]) -> Array:
    """The mean over a window's offsets, each applied to all of `axes` at once."""
    span = (window.outputs - 1) * window.stride + 1
    padding = window.before, max(window.after, 0)
    if any(padding):
        tensor = xp.pad(tensor, axes, *padding, window.circular)

    def shifted(offset: int) -> Array:
        picked = slice(offset, offset + span, window.stride)
        return tensor[tuple(picked if axis in axes else slice(None) for axis in range(tensor.ndim))]

    return sum(map(shifted, range(1, window.size)), shifted(0)) / window.size


def _equal_positions(xp: Any, tensor: Array) -> Array:
    return xp.einsum("abyxyx->abyx", tensor) if tensor.ndim == 6 else tensor


def _facing(var1: Array, var2: Array, cov: Array) -> tuple[Array, Array]:
    """Two variances of shape (n1, n2, ...), either n possibly 1, broadcast along p and along q."""
    return (var1[..., None, None], var2[:, :, None, None]) if cov.ndim == 6 else (var1, var2)


def propagate_self(xp: Any, steps: Iterable[Step], cov: Array, ntk: Array | None) -> tuple[Array, list[Array]]:
    """For each sample with itself, in tensors of shape (n, 1, ...): k(x, x), and each nonlinear step's variances."""
    recorded = []

    def record(cov: Array) -> tuple[Array, Array]:
        var = xp.maximum(_equal_positions(xp, cov), 0)  # a pool that cancels can round below 0
        recorded.append(var[:, 0])
        return _facing(var, var, cov)

    cov, ntk = propagate(xp, steps, cov, ntk, record)
    return (cov if ntk is None else ntk)[:, 0], recorded


def values_per_pair(plan: Plan) -> int:
    return math.prod(plan.image) ** (2 if plan.pooled else 1)


def _start(xp: Any, plan: Plan, tangent: bool, x1: Array, x2: Array) -> tuple[Array, Array | None]:
    """Σ = x·x' / channels and Θ = 0."""
    cov = xp.einsum("abijc,abklc->abijkl" if plan.pooled else "abijc,abijc->abij", x1, x2) / plan.channels
    cov = cov if plan.body else cov[:, :, 0, 0]
    return cov, xp.zeros_like(cov) if tangent else None


def self_entries(xp: Any, plan: Plan, tangent: bool, x: Array) -> tuple[Array, list[Array]]:
    """Each k(x, x), and the variances that `pair_entries` needs. Samples have the shape (height, width, channels)."""
    return propagate_self(xp, plan.steps, *_start(xp, plan, tangent, x[:, None], x[:, None]))


def pair_entries(
    xp: Any, plan: Plan, tangent: bool, x1: Array, variances1: list[Array], x2: Array, variances2: list[Array]
) -> Array:
    pairs = zip(variances1, variances2, strict=True)

    def replay(cov: Array) -> tuple[Array, Array]:
        var1, var2 = next(pairs)
        return _facing(var1[:, None], var2[None], cov)

    cov, ntk = propagate(xp, plan.steps, *_start(xp, plan, tangent, x1[:, None], x2[None]), replay)
    return cov if ntk is None else ntk


class _Samples(NamedTuple):
    x: Array
    diagonal: Array
    variances: list[Array]

    def part(self, span: slice) -> tuple[Array, list[Array]]:
        return self.x[span], [var[span] for var in self.variances]


@dataclass(frozen=True)
class ReferenceEvaluator:
    plan: Plan
    tangent: bool
    threads: int = 1
    largest_tile: int = 256

    @property
    def _values_per_pair(self) -> int:
        return values_per_pair(self.plan)

    def working_bytes(self, side: int) -> int:
        batch = min(side * side * self._values_per_pair, max(self._values_per_pair, _VALUES_PER_BATCH))
        per_sample = math.prod(self.plan.image) * (self.plan.channels + 2 * len(self.plan.steps))
        return 8 * (_LIVE_TENSORS * batch * self.threads + 2 * side * per_sample + 3 * side * side)

    def prepare(self, x: Array) -> _Samples:
        x = np.ascontiguousarray(x, np.float64).reshape(len(x), *self.plan.image, self.plan.channels)

        def work(span: slice) -> tuple[Array, list[Array]]:
            with np.errstate(all="ignore"):
                return self_entries(NUMPY, self.plan, self.tangent, x[span])

        parts: list[tuple[Array, list[Array]]] = []
        batches = spans(len(x), max(1, _VALUES_PER_BATCH // self._values_per_pair))
        run_all(work, batches, threads=self.threads, finished=parts.append)
        diagonals, variances = zip(*parts, strict=True)
        return _Samples(x, np.concatenate(diagonals), [np.concatenate(step) for step in zip(*variances, strict=True)])

    def tile(self, first: _Samples, second: _Samples, wanted: Array, advance: Advance, out: Array) -> None:
        def work(batch: tuple[slice, slice]) -> int:
            rows, columns = batch
            with np.errstate(all="ignore"):
                out[batch] = pair_entries(NUMPY, self.plan, self.tangent, *first.part(rows), *second.part(columns))
            return int(np.count_nonzero(wanted[batch]))

        side = max(1, math.isqrt(_VALUES_PER_BATCH // self._values_per_pair))
        batches = ((rows, columns) for rows in spans(len(first.x), side) for columns in spans(len(second.x), side))
        run_all(work, (batch for batch in batches if wanted[batch].any()), threads=self.threads, finished=advance)
