"""One batch of pairs, on its way through the stages.

With all pairs of positions, a tensor has the shape (n1, *p, n2, *q). It is then one matrix, in which each sample's map
over its positions is a single product. With p = q alone it is (*p, n1, n2), and for vectors (n1, n2).
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, assert_never

import numpy as np

from widelimit._util.checks import Array
from widelimit.engines.accuracy.guard import Checked
from widelimit.engines.dense.passes import SLACK
from widelimit.engines.dense.stages import Run, Stage, Swap
from widelimit.engines.dense.taps import Table, apply_taps, table, unchanged
from widelimit.engines.mixing import Fixed
from widelimit.engines.operations import Mixing
from widelimit.engines.propagation import holds_all_pairs
from widelimit.networks.maths import NUMPY, Term
from widelimit.networks.plan import (
    Affine,
    Attend,
    Average,
    Collapse,
    Gather,
    Pointwise,
    Resample,
    axis_maps,
    is_integrated,
)


class Samples(NamedTuple):
    checked: Checked
    stages: list[Stage]
    data: list[Array]  # for each stage, with the samples on the last axis but one: a run's fields, or (P, n, P)

    @property
    def diagonal(self) -> Array:
        return self.checked.diagonal


class Batch:
    """It serves one thread for many batches, so that its memory stays in cache."""

    def __init__(self, tangent: bool) -> None:
        self._tangent = tangent
        self._buffers: list[Array] = []
        self._state: list[Term] = []  # Σ and Θ, after those of any waiting branches

    def entries(self, first: Samples, rows: slice, second: Samples, columns: slice) -> Array:
        self._state = []
        self._state = [self._products(first.checked, rows, second.checked, columns), 0.0 if self._tangent else None]
        for stage, other, left, right in zip(first.stages, second.stages, first.data, second.data, strict=True):
            if isinstance(stage, Run):
                self._run(stage, other, left[:, rows], right[:, columns])  # type: ignore[arg-type]
            elif isinstance(stage, Swap):
                self._state[-4:] = self._state[-2:] + self._state[-4:-2]
            else:
                (cov, ntk), data = self._state[-2:], (left[:, rows], right[:, columns])
                self._state[-2] = after = self._mixed(stage, other, cov, *data)
                if isinstance(ntk, np.ndarray):
                    self._state[-1] = after if ntk is cov else self._mixed(stage, other, ntk, *data)
        result = np.broadcast_to(self._state[self._tangent], self._state[0].shape)
        return _blocks(result).transpose(0, 2, 1, 3) if result.ndim > 2 else result

    def _new(self, shape: Sequence[int], *busy: Array) -> Array:
        """In a buffer that neither the state nor `busy` lies in."""
        taken, size = {id(one.base) for one in (*self._state, *busy) if isinstance(one, np.ndarray)}, math.prod(shape)
        at = next((at for at, buffer in enumerate(self._buffers) if id(buffer) not in taken), len(self._buffers))
        if at == len(self._buffers) or len(self._buffers[at]) < size + SLACK:
            self._buffers[at : at + 1] = [np.zeros(size + SLACK)]
        return self._buffers[at][:size].reshape(shape)

    def _kept(self, values: Array, *busy: Array) -> Array:
        (out := self._new(values.shape, *busy))[...] = values
        return out

    def _products(self, first: Checked, rows: slice, second: Checked, columns: slice) -> Array:
        plan = first.plan
        x1, x2 = first.x[rows, ..., : plan.channels], second.x[columns, ..., : plan.channels]
        if holds_all_pairs(plan, second.plan):
            out, left, right = (
                self._new(x1.shape[:-1] + x2.shape[:-1]),
                x1.reshape(1, -1, plan.channels),
                x2.reshape(1, -1, plan.channels),
            )
        else:
            out = self._new((*plan.image * bool(plan.body), len(x1), len(x2)))
            left, right = (x.reshape(len(x), -1, plan.channels).swapaxes(0, 1) for x in (x1, x2))
        # The copy also keeps NumPy from BLAS's syrk, which crashes on very many rows.
        (np.equal if plan.vocabulary else np.matmul)(left, right.mT.copy(), out=_sheets(out))
        return out

    def _run(self, run: Run, other: Run, left: Array, right: Array) -> None:
        cov = self._state[-2]
        shape = _sheets(cov).shape
        if cov.ndim >= 6:
            left, right = left.reshape(len(left), 1, shape[1]), right.reshape(len(right), 1, shape[2])
        else:
            left, right = left.mT, right.mT
        if isinstance(step := run.operations[0], Pointwise) and is_integrated(step):
            return self._in_numpy(step, left, right)

        tensors = list({id(one): one for one in self._state if isinstance(one, np.ndarray)}.values())
        numbers = {id(one): at for at, one in enumerate(tensors)}
        places = (None if one is None else numbers.get(id(one), "zero") for one in self._state)
        code = run.compiled(tuple(places))
        for _ in range(code.outputs):
            tensors.append(self._new(cov.shape, *tensors))
        # Only a sum over all positions differs between the samples, and scales each by its own size.
        own, others = run.settings, other.settings
        settings = own if run is other else np.where(own == others, own, np.sqrt(own * others))
        fields = np.ascontiguousarray(left), np.concatenate([right.ravel(), np.zeros(SLACK)])
        code.program(*fields, settings, *shape, *tensors)
        self._state = [tensors[one] if isinstance(one, int) else one and 0.0 for one in code.after]

    def _in_numpy(self, step: Pointwise, left: Array, right: Array) -> None:
        cov, ntk = self._state[-2:]
        sheets = _sheets(cov), _sheets(ntk) if isinstance(ntk, np.ndarray) else ntk
        results = step.apply(NUMPY, *sheets, tuple(left[..., None]), tuple(right[:, :, None]))
        for at, result in zip((-2, -1), results, strict=True):
            self._state[at] = None if result is None else self._kept(result.reshape(cov.shape))

    def _mixed(self, step: Mixing | Affine, other: Term, tensor: Array, left: Array, right: Array) -> Array:
        match step:
            case Affine() | Average() | Resample():
                for down, across, width in _tables(step, other, tensor.shape):
                    source, tensor = tensor, self._new(down.shape + across.shape, tensor)
                    apply_taps(source, width, down, across, tensor)
                return tensor
            case Attend() | Gather():
                n1, p, n2, q = _blocks(tensor).shape
                half = np.matmul(left.swapaxes(0, 1), tensor.reshape(n1, p, -1), out=self._new((n1, p, n2 * q), tensor))
                out = self._new(tensor.shape, half)
                np.matmul(
                    half.reshape(-1, n2, q).swapaxes(0, 1),
                    right.transpose(1, 2, 0),
                    out=out.reshape(-1, n2, q).swapaxes(0, 1),
                )
                return out
            case Collapse() if tensor.ndim < 6:
                return self._kept(_sheets(tensor).mean(axis=0))
            case Collapse():
                blocks = _blocks(tensor)
                return self._kept(
                    blocks.mean(axis=1).mean(axis=2) if step.all_pairs else blocks.diagonal(0, 1, 3).mean(axis=2)
                )
            case _:
                assert_never(step)


def _tables(step: Fixed, other: Fixed, shape: tuple[int, ...]) -> Iterator[tuple[Table, Table, int]]:
    """One axis at a time, with the width of the matrix that each is applied to."""
    pooled = len(shape) >= 6
    cut = len(shape) // 2 if pooled else -2
    rows, columns = shape[:cut], shape[cut:]
    for axis, (first, second) in enumerate(zip(axis_maps(step), axis_maps(other), strict=True), pooled):
        together = pooled and isinstance(step, Affine)  # shared weights move p and q together
        if not first.is_identity or (together and not second.is_identity):
            down = table(rows, axis, first)
            across = table(columns, axis, second, summed=True) if together else unchanged(columns, len(down.sources))
            yield down, across, math.prod(columns)
            rows, columns = down.shape, across.shape
        if pooled and not (together or second.is_identity):
            across = table(columns, axis, second)
            yield unchanged(rows, len(across.sources)), across, math.prod(columns)
            columns = across.shape


def _blocks(tensor: Array) -> Array:
    """As (n1, P, n2, Q)."""
    half = tensor.ndim // 2
    return tensor.reshape(len(tensor), math.prod(tensor.shape[1:half]), tensor.shape[half], -1)


def _sheets(tensor: Array) -> Array:
    """As matrices whose rows belong to the first samples, and whose columns to the second."""
    if tensor.ndim >= 6:
        return tensor.reshape(1, math.prod(tensor.shape[: tensor.ndim // 2]), -1)
    return tensor.reshape(-1, *tensor.shape[-2:])


def stage_data(stages: list[Stage], checked: Checked) -> Iterator[Array]:
    count, variances, mixers = len(checked.diagonal), iter(checked.variances), iter(checked.mixers)
    for stage in stages:
        if isinstance(stage, Run):
            yield stage.fields(count, variances)
        else:
            yield next(mixers).swapaxes(0, 1) if isinstance(stage, Attend | Gather) else np.empty((0, 0))
