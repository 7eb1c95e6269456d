"""A model's training samples, as the Gram matrices that fitting and predicting need."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.memory import require
from widelimit._util.progress import Progress
from widelimit._util.rows import dense, plain
from widelimit.kernels.flips import Flips
from widelimit.matrices.base import Gram
from widelimit.matrices.feature_source import FeatureSource
from widelimit.matrices.samples import Samples
from widelimit.matrices.source import Source
from widelimit.planning.gram import gram_of
from widelimit.solvers.interface import array_gram

if TYPE_CHECKING:
    from widelimit.cluster.dispatch import Cluster


@dataclass(frozen=True)
class TrainingSet:
    kernel: Any
    step: Any
    x: Array
    flips: str  # "none", "folded" (into the kernel) or "doubled" (appended to the samples)
    store: Path | None
    memory: int
    features: Array | None = None  # of the samples, where a fit has kept them
    cluster: "Cluster | None" = None

    @property
    def _solved_kernel(self) -> Any:
        return Flips(self.flips).kernel(self.kernel)

    def _gram(self, new: Array | None, *, reused: bool) -> Gram:
        kernel = self._solved_kernel
        x = Flips(self.flips).samples(self.x)
        first, second = (x, None) if new is None else (new, x)
        if self.step is None:
            kernel, first, second = kernel._as_arrays(first, second)
        source = Source.of(kernel, Samples(first, self.step), None if second is None else Samples(second, self.step))
        allowed = self.memory - (x is not self.x) * x.nbytes
        return gram_of(source, self.store, allowed, reused=reused, cluster=self.cluster, known=self.features)

    @property
    def precision(self) -> float:
        return self.kernel.precision

    def for_columns(self, columns: int) -> Self:
        """With memory set aside for the primal weights of so many targets, through which a product may go."""
        form = self.kernel._feature_form
        if not form or form.finish:
            return self
        width = Samples(self.x, self.step).feature_blocks(form)[-1].stop
        needed, job = 16 * width * columns, f"Weighting {width:,} features for {columns:,} outputs"
        require(needed, self.memory, job, "Allow more memory, or use fewer features.")
        return replace(self, memory=self.memory - needed)

    def gram(self) -> Gram:
        return self._gram(None, reused=True)

    def cross(self, new: Array) -> Gram:
        return self._gram(new, reused=False)

    def outputs(self, new: Array, coef: Array, progress: Progress) -> Array:
        return self.for_columns(coef.shape[1]).cross(new)._product(coef, progress)

    def linear_outputs(self, new: Array, weights: Array, progress: Progress) -> Array:
        """φ(new) θ, which needs no training sample."""
        source = Source(self._solved_kernel, Samples(new, self.step))
        if self.cluster:
            from widelimit.cluster.factory import linear_outputs

            return linear_outputs(self.cluster, source, self.store, weights, progress)
        tables = FeatureSource.of_features(source, self.store, holds=(False, False))
        tables.allow(self.memory - source.input_bytes)
        return tables.first.times(weights, progress)

    def diagonal(self, new: Array) -> Array:
        if self.cluster:
            from widelimit.cluster.factory import kernel_diagonal

            return kernel_diagonal(self.cluster, Source(self.kernel, Samples(new, self.step)))
        each = Source(self.kernel, Samples(new, self.step)).input_bytes // len(new)
        height = max(1, min(1024, self.memory // (4 * each + 1)))
        batches = (Samples(new, self.step).part(at) for at in spans(len(new), height))
        return np.concatenate([self.kernel._diagonal(batch, None, self.memory) for batch in batches])


@dataclass(frozen=True)
class PrecomputedSet:
    """The user passes the entries: (n, n) to fit, and (m, n) to predict."""

    x: Array  # empty once the fit is over
    support: Array  # the samples whose weight is not 0
    memory: int
    precision: float = 0.0  # the matrix states its own

    def for_columns(self, columns: int) -> Self:
        return self

    def gram(self) -> Gram:
        matrix = dense(self.x, "A solver", max(self.memory, 1))
        memory = self.memory - (matrix is not self.x) * matrix.nbytes
        if len(self.support) == len(matrix):
            return array_gram("X", matrix, None, memory)
        size = matrix.itemsize * len(self.support) ** 2
        require(size, memory, "Leaving out the samples of weight 0", "Remove them from X, or allow more memory.")
        return array_gram("X", matrix[np.ix_(self.support, self.support)], None, memory - size)

    def outputs(self, new: Array, coef: Array, progress: Progress) -> Array:
        return np.concatenate([plain(new[rows])[:, self.support] @ coef for rows in spans(len(new), 256)])
