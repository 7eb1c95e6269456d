"""The Gaussian process's variance and covariance at new samples."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from widelimit import __version__
from widelimit._util.blas import row_products
from widelimit._util.checks import Array, spans
from widelimit._util.hashing import data_hash, json_hash
from widelimit._util.progress import Progress, tracked
from widelimit.estimators.regression import Regression
from widelimit.estimators.training_set import TrainingSet
from widelimit.matrices.base import Gram
from widelimit.matrices.feature_source import FeatureGram
from widelimit.matrices.samples import is_unaltered
from widelimit.solvers.cholesky import Factor, cholesky_fits, factorize
from widelimit.solvers.conjugate_gradient import ConjugateGradient
from widelimit.solvers.interface import reporting, solve_system

_LARGEST_BATCH = 2048
_LARGEST_ITERATIVE_BATCH = 128
_BATCH_BYTES = 400  # for each entry of k(Z, X)
_CACHED_FORM = 1  # a change to what `packed` means needs another


@dataclass(frozen=True)
class Posterior:
    """It factors the training matrix once if that fits in memory, and otherwise solves for each batch."""

    weights: Array
    centred: bool
    ridge: float
    means: Array  # of the kernel's rows
    inverse: Factor | Callable[[Array], Array]
    memory: int
    largest_batch: int = _LARGEST_BATCH
    features: Array | None = None

    @classmethod
    def of(cls, regression: Regression, ridge: float, progress: Progress) -> "Posterior":
        system, gram = regression.system(ridge), regression.gram
        features = table.held if (table := regression.plain._features) else None
        made = partial(cls, gram.weights, gram.centred, ridge, gram.means, memory=system.memory, features=features)
        if cholesky_fits(system.sizes):
            with reporting(system, progress, "Factor") as watched:
                inverse = factorize(watched)
            return made(inverse.factor or inverse.solve)
        solvers = [ConjugateGradient(tol=1e-8)]
        return made(lambda y: solve_system(system, y, solvers, None).coef, largest_batch=_LARGEST_ITERATIVE_BATCH)

    def packed(self) -> list[Array] | None:
        """What is costly in it, as vectors, if that is a factor."""
        return [self.means, *self.inverse.packed()] if isinstance(self.inverse, Factor) else None

    @classmethod
    def unpacked(cls, weights: Array, centred: bool, ridge: float, numbers: Array, memory: int) -> "Posterior":
        means, factor = np.split(numbers, [len(weights)])
        return cls(weights, centred, ridge, means, Factor.unpacked(len(weights), factor), memory)

    def predict(
        self, samples: TrainingSet, new: Array, coef: Array, weights: Array | None, joint: bool, progress: Progress
    ) -> tuple[Array, Array]:
        """k(Z, X) α, and the variances or, if `joint`, the covariance matrix, in units of the scale s².

        `weights` are the primal ones, if there are any.
        """
        if weights is None and not samples.is_series:
            prior = samples.among(new) if joint else samples.diagonal(new)
            return self._from_entries(samples.matrix(new).gram(), prior, coef, progress)
        # Features that are computed again can differ in their last bit, and a small ridge would magnify that.
        if self.features is not None:
            samples = replace(samples, features=self.features, memory=samples.memory - self.features.nbytes)
        cross = samples.streaming.matrix(new).gram().compute(progress=progress is True)
        assert isinstance(cross, FeatureGram)
        own = cross._row_features
        prior = row_products(own.gathered(np.float64, None)) if joint else own.squared_norms()
        outputs, spread = self._from_entries(cross, prior, coef, progress)
        return outputs if weights is None else own.times(weights), spread

    def _from_entries(self, cross: Gram, prior: Array, coef: Array, progress: Progress) -> tuple[Array, Array]:
        """`prior` is k(Z, Z) or its diagonal, and is overwritten."""
        (count, size), joint = cross.shape, prior.ndim == 2
        outputs, own_means = np.empty((count, coef.shape[1])), np.empty(count)
        total, batch = self.weights.sum(), min(self.largest_batch, self.memory // (_BATCH_BYTES * size))
        roots, shares, earlier = np.sqrt(self.weights), self.weights / total * self.centred, []
        grand_mean = self.means @ shares
        with tracked(progress, count) as advance:
            for rows in spans(count, max(1, batch)):
                entries = cross._block(np.arange(rows.start, rows.stop), np.arange(size))
                np.matmul(entries, coef, out=outputs[rows])
                # In the feature space centred on the training mean, the intercept's share of the variance separates.
                own_means[rows] = entries @ shares
                centred = roots[:, None] * (entries.T - self.means[:, None] - own_means[rows] + grand_mean)
                if joint:
                    solved = self.inverse.solve(centred) if isinstance(self.inverse, Factor) else self.inverse(centred)
                    earlier.append((rows, centred))
                    for columns, other in earlier:
                        prior[rows, columns] -= solved.T @ other
                else:
                    prior[rows] -= self._explained(centred)
                advance(len(entries))
        offsets = own_means - (grand_mean + self.centred * self.ridge / total) / 2
        if not joint:
            return outputs, np.maximum(prior - 2 * offsets, 0)
        prior -= offsets[:, None] + offsets
        prior = np.where(np.tri(count, dtype=bool), prior, prior.T)
        np.fill_diagonal(prior, np.maximum(prior.diagonal(), 0))
        return outputs, prior

    def _explained(self, centred: Array) -> Array:
        if isinstance(self.inverse, Factor):
            return self.inverse.quadratic(centred)
        return np.vecdot(centred.T, self.inverse(centred).T)


def cache_key(samples: TrainingSet, weights: Array, centred: bool, ridge: float) -> str | None:
    """Of all that decides the factor, or None if it must not be cached.

    Features that are computed again can differ in their last bit, and would not be those that were factored.
    """
    kernel, x = samples.solved_kernel, samples.solved_samples
    if kernel._feature_form or samples.cluster or not (x.step is None or is_unaltered(x.step)):
        return None
    matrix = kernel.fingerprint, kernel.precision, x.hash, x.step_identity
    return json_hash([__version__, _CACHED_FORM, matrix, data_hash(weights), bool(centred), float(ridge)])
