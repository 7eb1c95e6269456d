"""The Gaussian process's variance and covariance at new samples, and the weight of each target there."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from widelimit import __version__
from widelimit._util.blas import row_products
from widelimit._util.checks import Array, spans
from widelimit._util.hashing import data_hash, json_hash
from widelimit._util.memory import require
from widelimit._util.progress import Progress, tracked
from widelimit.estimators.regression import Regression
from widelimit.estimators.training_set import TrainingSet
from widelimit.matrices.base import Gram
from widelimit.matrices.feature_source import FeatureGram
from widelimit.matrices.samples import is_unaltered
from widelimit.solvers.cholesky import Factor, Inverse, cholesky_fits, dual_bytes, factorize
from widelimit.solvers.conjugate_gradient import ConjugateGradient
from widelimit.solvers.interface import reporting, solve_system
from widelimit.solvers.system import SystemSizes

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
    inverse: Inverse
    memory: int
    is_factored: bool = True
    features: Array | None = None

    @classmethod
    def of(cls, regression: Regression, ridge: float, progress: Progress) -> "Posterior":
        system, gram = regression.system(ridge), regression.gram
        features = table.held if (table := regression.plain._features) else None
        made = partial(cls, gram.weights, gram.centred, ridge, gram.means, memory=system.memory, features=features)
        if cholesky_fits(system.sizes):
            with reporting(system, progress, "Factor") as watched:
                return made(factorize(watched))
        solvers = [ConjugateGradient(tol=1e-8)]
        return made(Inverse(lambda y: solve_system(system, y, solvers, None).coef, False, None), is_factored=False)

    def packed(self) -> list[Array] | None:
        """What is costly in it, as vectors, if that is a factor."""
        return [self.means, *factor.packed()] if (factor := self.inverse.factor) else None

    @classmethod
    def unpacked(cls, weights: Array, centred: bool, ridge: float, numbers: Array, memory: int) -> "Posterior":
        means, tiles = np.split(numbers, [len(weights)])
        factor = Factor.unpacked(len(weights), tiles)
        return cls(weights, centred, ridge, means, Inverse(factor.solve, False, None, factor), memory)

    @property
    def shares(self) -> Array:
        """Of each row in the mean that the intercept takes out."""
        return self.weights / self.weights.sum() * self.centred

    def batches(self, count: int) -> Iterator[slice]:
        """Of so many vectors to solve for."""
        largest = _LARGEST_BATCH if self.is_factored else _LARGEST_ITERATIVE_BATCH
        return spans(count, max(1, min(largest, self.memory // (_BATCH_BYTES * len(self.weights)))))

    def predict(
        self, samples: TrainingSet, new: Array, coef: Array, weights: Array | None, joint: bool, progress: Progress
    ) -> tuple[Array, Array]:
        """k(Z, X) α, and the variances or, if `joint`, the covariance matrix, in units of the scale s².

        `weights` are the primal ones, if there are any.
        """
        if weights is None and not samples.is_series:
            prior = samples.prior(new) if joint else samples.diagonal(new)
            return self._from_entries(samples.matrix(new).gram(), prior, coef, progress)
        cross = self._cross(samples, new, progress)
        assert isinstance(cross, FeatureGram)
        own = cross._row_features
        prior = row_products(own.gathered(np.float64, None)) if joint else own.squared_norms()
        outputs, spread = self._from_entries(cross, prior, coef, progress)
        return outputs if weights is None else own.times(weights), spread

    def gains(self, samples: TrainingSet, new: Array, progress: Progress) -> Iterator[tuple[slice, Array]]:
        """In batches of the new samples, h(z) in f(z) = Σ hᵢ(z) √wᵢ yᵢ."""
        solve = self.inverse.primal.inside if self.inverse.primal else self.inverse.solve
        for rows, _, centred in self._centred(self._cross(samples, new, progress), progress):
            yield rows, solve(centred).T + self.shares / np.sqrt(self.weights)

    def _cross(self, samples: TrainingSet, new: Array, progress: Progress) -> Gram:
        # Features that are computed again can differ in their last bit, and a small ridge would magnify that.
        if self.features is not None:
            samples = replace(samples, features=self.features, memory=samples.memory - self.features.nbytes)
        cross = samples.streaming.matrix(new).gram()
        return cross.compute(progress=progress is True) if isinstance(cross, FeatureGram) else cross

    def _centred(self, cross: Gram, progress: Progress) -> Iterator[tuple[slice, Array, Array]]:
        """Batches of k(Z, X), and their transposes as the system has its own: centred on the mean, and scaled."""
        (count, size), shares, roots = cross.shape, self.shares, np.sqrt(self.weights)[:, None]
        with tracked(progress, count) as advance:
            for rows in self.batches(count):
                entries = cross._block(np.arange(rows.start, rows.stop), np.arange(size))
                yield rows, entries, roots * (entries.T - self.means[:, None] - entries @ shares + self.means @ shares)
                advance(len(entries))

    def _from_entries(self, cross: Gram, prior: Array, coef: Array, progress: Progress) -> tuple[Array, Array]:
        """`prior` is k(Z, Z) or its diagonal, and is overwritten."""
        count, joint, shares, earlier = cross.shape[0], prior.ndim == 2, self.shares, []
        outputs, own_means = np.empty((count, coef.shape[1])), np.empty(count)
        for rows, entries, centred in self._centred(cross, progress):
            np.matmul(entries, coef, out=outputs[rows])
            own_means[rows] = entries @ shares
            if joint:
                solved = self.inverse.solve(centred)
                earlier.append((rows, centred))
                for columns, other in earlier:
                    prior[rows, columns] -= solved.T @ other
            else:
                prior[rows] -= self.inverse.quadratic(centred)
        # In the feature space centred on the training mean, the intercept's share of the variance separates.
        offsets = own_means - (self.means @ shares + self.centred * self.ridge / self.weights.sum()) / 2
        if not joint:
            return outputs, np.maximum(prior - 2 * offsets, 0)
        prior -= offsets[:, None] + offsets
        prior = np.where(np.tri(count, dtype=bool), prior, prior.T)
        np.fill_diagonal(prior, np.maximum(prior.diagonal(), 0))
        return outputs, prior


def require_factor(gram: Gram, ridge: float, centred: bool) -> None:
    """Before any entry is computed."""
    width = gram._root.width + centred if gram._root else 0
    if not cholesky_fits(sizes := SystemSizes(gram.shape[0], gram._spare_bytes, width, None, ridge == 0)):
        job = f"Leaving samples out factors their matrix of {sizes.size:,} rows. Beside its entries, that"
        require(dual_bytes(sizes), sizes.memory, job, "Allow more memory, or use fewer samples.")


def cache_key(samples: TrainingSet, weights: Array, centred: bool, ridge: float) -> str | None:
    """Of all that decides the factor, or None if it must not be cached.

    Features that are computed again can differ in their last bit, and would not be those that were factored.
    """
    kernel, x = samples.solved_kernel, samples.solved_samples
    if kernel._feature_form or samples.cluster or not (x.step is None or is_unaltered(x.step)):
        return None
    matrix = kernel.fingerprint, kernel.precision, x.hash, x.step_identity
    return json_hash([__version__, _CACHED_FORM, matrix, data_hash(weights), bool(centred), float(ridge)])
