"""A model's training samples, as the Gram matrices that fitting and predicting need."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.memory import require
from widelimit._util.progress import Progress
from widelimit._util.rows import dense, plain
from widelimit.kernels.feature_form import feature_form
from widelimit.kernels.interface import diagonal_of, precision_of
from widelimit.kernels.mirrored import Folded, mirror
from widelimit.matrices.base import Gram
from widelimit.matrices.feature_source import recipe_for, with_features
from widelimit.matrices.source import Source, preprocessed
from widelimit.planning.gram import gram_of
from widelimit.solvers.interface import array_gram

if TYPE_CHECKING:
    from widelimit.cluster.dispatch import Cluster


def commutes_with_mirroring(kernel: Any, step: Any, x: Array) -> bool:
    """Whether a training set with its mirror images reduces to a system of its own size."""
    if step is not None:
        # A fitted step is what it is, so try it: on noise, which has a part in every direction.
        probe = x[:1] + np.random.default_rng(0).standard_normal((2, *x.shape[1:])) * (float(x[:16].std()) or 1)
        x, other = preprocessed(step, probe), preprocessed(step, mirror(probe))
        if x.ndim != 4 or np.abs(mirror(x) - other).max() > 1e-7 * np.abs(x).max():
            return False
    return hasattr(kernel, "_ignores_mirroring") and kernel._ignores_mirroring(x.shape[1:])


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
        return Folded(self.kernel) if self.flips == "folded" else self.kernel

    def _gram(self, new: Array | None, *, reused: bool) -> Gram:
        kernel = self._solved_kernel
        x = np.concatenate([self.x, mirror(self.x)]) if self.flips == "doubled" else self.x
        first, second = (x, None) if new is None else (new, x)
        if self.step is None and hasattr(kernel, "_as_arrays"):
            kernel, first, second = kernel._as_arrays(first, second)
        source = Source(kernel, first, second, self.step)
        allowed = self.memory - (x is not self.x) * x.nbytes
        return gram_of(source, self.store, allowed, reused=reused, cluster=self.cluster, known=self.features)

    @property
    def precision(self) -> float:
        return precision_of(self.kernel)

    def for_columns(self, columns: int) -> Self:
        """With memory set aside for the primal weights of so many targets, through which a product may go."""
        form = feature_form(self.kernel)
        if not form or form.finish:
            return self
        width = recipe_for(form, self.x, self.step, None).blocks[-1].stop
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
        source, form = Source(self._solved_kernel, new, None, self.step), feature_form(self._solved_kernel)
        assert form
        if self.cluster:
            from widelimit.cluster.factory import linear_outputs

            return linear_outputs(self.cluster, source, self.store, weights, progress)
        tables = with_features(source, form, self.store, 0, None)[0]
        tables.allow(self.memory - source.input_bytes)
        return tables.first.times(weights, progress)

    def diagonal(self, new: Array) -> Array:
        if self.cluster:
            from widelimit.cluster.factory import kernel_diagonal

            return kernel_diagonal(self.cluster, Source(self.kernel, new, None, self.step))
        each = Source(self.kernel, new, None, self.step).input_bytes // len(new)
        height = max(1, min(1024, self.memory // (4 * each + 1)))
        batches = (preprocessed(self.step, new[at]) for at in spans(len(new), height))
        return np.concatenate([diagonal_of(self.kernel, batch, self.memory) for batch in batches])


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
