"""A network with no convolution: one matrix product, then the fused pass."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from widelimit._util.checks import Array
from widelimit._util.progress import Advance
from widelimit.engines.accuracy.guard import Checked, Guard
from widelimit.engines.cpu.head import Head
from widelimit.networks.plan import Plan


class Vectors(NamedTuple):
    checked: Checked
    fields: Array

    @property
    def diagonal(self) -> Array:
        return self.checked.diagonal


class VectorEvaluator:
    takes_sparse = True

    def __init__(self, plan: Plan, vector_bits: int, *, tangent: bool) -> None:
        self._width, self.guard = plan.channels, Guard(plan, tangent, compiled=True)
        self.head = Head(plan.head, vector_bits, tangent=tangent, carries_ntk=False, scale=1 / plan.channels)
        self.largest_tile = 4096  # after each product, BLAS's idle threads slow the fused pass for a while

    def working_bytes(self, side: int, values: float | None = None) -> int:
        """`values` is the mean count of stored values of sparse samples."""
        shared = 7 * side * (side + 400) + 48 * side * self.head.field_count + self.guard.working_bytes(side)
        if values is None:
            return shared + 16 * side * self._width
        # A sparse product has indices and a dense copy, and its transposed factor an offset for every column.
        return shared + 24 * side * side + int(64 * side * values) + 16 * self._width

    def prepare(self, x: Any) -> Vectors:
        if sparse.issparse(x):
            squares = x.multiply(x).sum(axis=1)
        else:
            x = np.ascontiguousarray(x, np.float64).reshape(len(x), -1)
            squares = np.vecdot(x, x)
        checked = self.guard.checked(x, self.head.own(squares))
        return Vectors(checked, self.head.fields(checked.variances, checked.safe_gaps))

    def tile(self, first: Vectors, second: Vectors, wanted: Array, advance: Advance, out: Array) -> None:
        x1, x2 = first.checked.x, second.checked.x
        if sparse.issparse(x1) or sparse.issparse(x2):
            product = x1 @ x2.T
            out[:] = product.toarray() if sparse.issparse(product) else product
        else:
            np.matmul(x1, x2.T, out=out)
        watched = self.guard.watched(first.checked, second.checked)
        doubtful = self.head.apply(first.fields, second.fields, out, out, wanted, watched)
        self.guard.mend(first.checked, second.checked, doubtful, out)
        advance(int(np.count_nonzero(wanted)))
