"""A network with no convolution: one matrix product, then the fused pass."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from widelimit._util.checks import Array
from widelimit._util.progress import Advance
from widelimit.engines.accuracy.guard import Checked, Guard, Watched
from widelimit.engines.compiled.head import Head
from widelimit.engines.evaluator import Block, Evaluator
from widelimit.networks.plan import Plan


class Vectors(NamedTuple):
    checked: Checked
    fields: Array

    @property
    def diagonal(self) -> Array:
        return self.checked.diagonal


class VectorEvaluator(Evaluator[Vectors]):
    takes_sparse = mends_overflow = True
    largest_tile = 4096

    def __init__(self, plan: Plan, tangent: bool, head: Head) -> None:
        self._width, self.head, self._guard = plan.channels, head, Guard(plan, tangent, compiled=True)

    def working_bytes(self, side: int, values: float | None = None) -> int:
        shared = 5 * side * (side + 560) + 48 * side * self.head.field_count + self._guard.working_bytes(side)
        if values is None:
            return shared + 16 * side * self._width
        # A sparse product has indices and a dense copy, and its transposed factor an offset for every column.
        return shared + 24 * side * side + int(64 * side * values) + 16 * self._width

    def prepare(self, x: Block) -> Vectors:
        if isinstance(x, sparse.csr_array):
            squares = x.multiply(x).sum(axis=1)
        else:
            x = np.ascontiguousarray(x, np.float64).reshape(len(x), -1)
            squares = np.vecdot(x, x)
        checked = self._guard.checked(x, self.head.own(squares))
        return Vectors(checked, self.head.fields(checked.variances, checked.safe_gaps))

    def tile(self, first: Vectors, second: Vectors, wanted: Array, advance: Advance, out: Array) -> list[Array]:
        """Returns which entries the generated code made."""
        doubtful = self._fill(first, second, wanted, self._guard.watched(first.checked, second.checked), out)
        made = wanted if doubtful is None else wanted & ~doubtful
        self._guard.mend(first.checked, second.checked, doubtful, out)
        advance(int(np.count_nonzero(wanted)))
        return [made]

    def _fill(self, first: Vectors, second: Vectors, wanted: Array, watched: Watched, out: Array) -> Array | None:
        x1, x2 = first.checked.x, second.checked.x
        if not (sparse.issparse(x1) or sparse.issparse(x2)):
            return self.head.apply_to_products(x1, x2, first.fields, second.fields, out, wanted, watched)
        product = x1 @ x2.T
        out[:] = product.toarray() if isinstance(product, sparse.sparray) else product
        return self.head.apply(first.fields, second.fields, out, out, wanted, watched)
