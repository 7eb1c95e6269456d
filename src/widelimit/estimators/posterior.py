"""The Gaussian process's variance at new samples."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.progress import Progress, tracked
from widelimit.estimators.regression import Regression
from widelimit.estimators.training_set import TrainingSet
from widelimit.matrices.base import Gram
from widelimit.matrices.feature_source import FeatureGram
from widelimit.solvers.cholesky import cholesky_fits, factorize
from widelimit.solvers.conjugate_gradient import ConjugateGradient
from widelimit.solvers.interface import solve_system

_LARGEST_BATCH = 2048
_LARGEST_ITERATIVE_BATCH = 128


class Posterior:
    """It factors the training matrix once if that fits in memory, and otherwise solves for each batch."""

    def __init__(self, regression: Regression, ridge: float) -> None:
        system, gram = regression.system(ridge), regression.gram
        self._roots, self._shares, self._means = gram.roots, gram.shares * gram.centred, gram.means
        self._intercept_variance = gram.centred * ridge / gram.weights.sum()
        self._features = table.held if (table := regression.plain._features) else None
        self._solve: Callable[[Array], Array]
        if cholesky_fits(system.sizes):
            self._solve, largest = factorize(system).solve, _LARGEST_BATCH
        else:
            solver, largest = ConjugateGradient(tol=1e-8), _LARGEST_ITERATIVE_BATCH
            self._solve = lambda y: solve_system(system, y, [solver], None).coef
        self._batch = max(1, min(largest, system.memory // (400 * system.size)))

    def predict(
        self, samples: TrainingSet, new: Array, coef: Array, weights: Array | None, progress: Progress
    ) -> tuple[Array, Array]:
        """k(Z, X) α, and the variance in units of the scale s². `weights` are the primal ones, if there are any."""
        if weights is None and not samples.is_series:
            return self._from_entries(samples.matrix(new).gram(), samples.diagonal(new), coef, progress)
        # Features that are computed again can differ in their last bit, and a small ridge would magnify that.
        if self._features is not None:
            samples = replace(samples, features=self._features, memory=samples.memory - self._features.nbytes)
        cross = samples.streaming.matrix(new).gram().compute(progress=progress is True)
        assert isinstance(cross, FeatureGram)
        outputs, variances = self._from_entries(cross, cross._row_features.squared_norms(), coef, progress)
        return outputs if weights is None else cross._row_features.times(weights), variances

    def _from_entries(self, cross: Gram, diagonal: Array, coef: Array, progress: Progress) -> tuple[Array, Array]:
        outputs, variances, everything = np.empty((cross.shape[0], coef.shape[1])), [], np.arange(cross.shape[1])
        with tracked(progress, cross.shape[0]) as advance:
            for rows in spans(cross.shape[0], self._batch):
                entries = cross._block(np.arange(rows.start, rows.stop), everything)
                np.matmul(entries, coef, out=outputs[rows])
                # In the feature space centred on the training mean, the intercept's share of the variance separates.
                own_means, grand_mean = entries @ self._shares, self._means @ self._shares
                centred = self._roots[:, None] * (entries.T - self._means[:, None] - own_means + grand_mean)
                prior = diagonal[rows] - 2 * own_means + grand_mean + self._intercept_variance
                variances.append(prior - np.vecdot(centred.T, self._solve(centred).T))
                advance(len(entries))
        return outputs, np.maximum(np.concatenate(variances), 0)
