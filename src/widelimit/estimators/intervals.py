"""Conformal intervals: a new sample is missed by as many standard deviations as the held-out ones were."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from widelimit._util.checks import Array, real_number
from widelimit._util.errors import WidelimitError
from widelimit.estimators.leave_one_out import LeaveOneOut
from widelimit.estimators.regression import Distinct, Regression
from widelimit.estimators.training_set import TrainingSet
from widelimit.planning.fit import plan_kernel_search
from widelimit.solvers.cholesky import Cholesky
from widelimit.solvers.interface import solve_system

_FEWEST_SMOOTHED, _MOST_SMOOTHED = 100, 1000
# Close samples predict each other, and so share a miss. A regression with more freedom would learn that from them.
_SAMPLES_PER_FREEDOM = 25
_LARGEST_MISS, _SMALLEST_SIZE = 5, 0.3  # in mean misses


class Misses(NamedTuple):
    rows: Array  # of the training samples
    sizes: Array  # in standard deviations, with a column for each target
    weights: Array
    independent: bool = True


def checked_coverage(name: str, coverage: object) -> float:
    if not 0 < (share := real_number(name, coverage)) < 1:
        raise WidelimitError(f"{name} must lie between 0 and 1, such as 0.9, not {coverage!r}.")
    return share


@dataclass(frozen=True)
class LocalSize:
    """How large the misses are near a sample, beside their mean: a smooth regression with the model's own kernel.

    The Gaussian process knows where samples are few, but takes the noise to be the same everywhere.
    """

    rows: Array
    coef: Array
    intercept: Array

    def at(self, training: TrainingSet, x: Array) -> Array:
        near = training.of_others(training.samples.raw[self.rows])
        return np.maximum(near.outputs(x, self.coef, None) + self.intercept, _SMALLEST_SIZE)


@dataclass(frozen=True)
class Calibration:
    scores: Array  # the misses, each over a local size that did not see it
    weights: Array
    local: LocalSize | None

    @classmethod
    def of(cls, misses: Misses, training: TrainingSet) -> Self:
        count = plan_kernel_search(min(len(misses.rows), _MOST_SMOOTHED), training.memory)
        if count < _FEWEST_SMOOTHED or not misses.independent:
            return cls(misses.sizes, misses.weights, None)
        used, others = np.split(np.random.default_rng(0).permutation(len(misses.rows)), [count])
        sizes, weights = np.minimum(_over_mean(misses.sizes), _LARGEST_MISS), misses.weights[used]
        sizes, rows = _over_mean(sizes)[used], misses.rows[used]
        gram = training.of_others(training.samples.raw[rows]).matrix().gram().compute()
        regression = Regression(gram, weights, training.kernel.precision, centred=True)
        search = LeaveOneOut(regression, Distinct.of(np.arange(count), sizes, weights), True, count)
        ridge, mean = search.best_ridge(most_freedom=count / _SAMPLES_PER_FREEDOM), regression.mean(sizes)
        solution = solve_system(regression.system(ridge), regression.scaled(sizes - mean), [Cholesky()], None)
        local, expected = LocalSize(rows, *regression.model(solution.coef, mean)), np.empty_like(misses.sizes)
        expected[used] = np.maximum(search.predictions(ridge), _SMALLEST_SIZE)
        if len(others):
            expected[others] = local.at(training, training.samples.raw[misses.rows[others]])
        return cls(misses.sizes / expected, misses.weights, local)

    def deviations(self, training: TrainingSet, x: Array, coverage: float) -> Array:
        """Half of each sample's interval for each target, in standard deviations."""
        count = len(self.scores)
        # The new sample counts as one more, which may have the largest score.
        if (share := coverage * (count + 1) / count - 1e-12) > 1:
            raise WidelimitError(
                f"A coverage of {coverage:g} needs {math.ceil(coverage / (1 - coverage) - 1e-9):,} held-out samples, "
                f"and this model has {count:,}. Ask for less, or fit it to more samples."
            )
        order = np.argsort(self.scores, axis=0)
        below = np.sum(np.cumsum(self.weights[order], axis=0) < share * self.weights.sum(), axis=0, keepdims=True)
        quantiles = np.take_along_axis(self.scores, np.take_along_axis(order, below.clip(max=count - 1), 0), 0)
        return quantiles * (self.local.at(training, x) if self.local else np.ones((len(x), 1)))


def _over_mean(sizes: Array) -> Array:
    means = sizes.mean(axis=0)
    return sizes / np.where(means > 0, means, 1)
