"""Weighted kernel ridge regression with an unpenalized intercept, as a system that any solver can take."""

import numbers
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, real_array
from widelimit._util.errors import WidelimitError
from widelimit.estimators.dependence import Dependence
from widelimit.matrices.adjusted import AdjustedGram
from widelimit.matrices.base import Gram
from widelimit.solvers.system import System, noise_level

_USUAL_COPIES, _FEW_SAMPLES = 4, 10


def sample_weights(sample_weight: ArrayLike | None, count: int) -> Array:
    given = 1.0 if sample_weight is None else sample_weight
    weights = real_array("sample_weight", np.full(count, given) if isinstance(given, numbers.Real) else given)
    if weights.shape != (count,) or weights.min() < 0:
        raise WidelimitError(f"sample_weight must hold a number of at least 0 for each of the {count:,} samples.")
    if not weights.any():
        raise WidelimitError("Every sample weight is zero. At least one must be positive.")
    return weights.astype(float)


class Distinct(NamedTuple):
    """The training samples, with equal ones merged."""

    firsts: Array
    groups: Array  # of each sample
    weights: Array
    targets: Array
    given: tuple[Array, Array]  # each sample's own targets and weight
    dependence: Dependence = Dependence()  # of the samples

    @classmethod
    def of(cls, numbers: Array, y: Array, weights: Array) -> "Distinct":
        """`numbers` are equal for equal samples."""
        _, firsts, groups = np.unique(numbers, return_index=True, return_inverse=True)
        totals, means = np.bincount(groups, weights), y[firsts]
        np.add.at(means, groups, (weights / totals[groups])[:, None] * (y - means[groups]))
        return cls(firsts, groups, totals, means, (y, weights))

    @property
    def abound(self) -> bool:
        """Whether there are too many copies for an accident."""
        return len(self.groups) >= _USUAL_COPIES * len(self.firsts)

    @property
    def disagree(self) -> bool:
        """Whether copies of some sample have different targets."""
        return bool(np.any(self.given[0] != self.given[0][self.firsts][self.groups]))

    @property
    def measurements(self) -> "Distinct":
        """What a likelihood sees. Copies that differ in their targets show the noise, but exact ones would deny it."""
        if (observations := self.observations) is not self:
            return observations
        numbers = np.unique(np.column_stack([self.groups, self.given[0]]), axis=0, return_inverse=True)[1]
        return Distinct.of(numbers.ravel(), *self.given) if self.disagree else self

    @property
    def observations(self) -> "Distinct":
        """What to leave out, one at a time. Each copy is its own where the inputs take few values, since new samples
        will take the same ones, and where the user has said which samples belong together.
        """
        if self.dependence or (self.abound and (len(self.firsts) <= _FEW_SAMPLES or self.disagree)):
            return Distinct.of(np.arange(len(self.groups)), *self.given)._replace(dependence=self.dependence)
        return self


class Regression:
    """Minimize Σ wᵢ (yᵢ − f(xᵢ) − b)² + λ‖f‖². In the scaled and centred terms of `gram`, (K̃ + λI) β = ỹ."""

    def __init__(self, gram: Gram, weights: Array, precision: float, *, centred: bool) -> None:
        self.plain, self.gram = gram, AdjustedGram(gram, weights, centred=centred)
        self.precision = max(precision, gram.precision)
        noise = noise_level(self.gram.plain_diagonal, self.precision)
        self._system = System(self.gram, 0.0, noise, gram._spare_bytes, predictions_only=True)

    def sees_no_differences(self) -> bool:
        """Whether centring would leave only rounding error, as it does when one input has a huge offset."""
        gram, limit = self.gram, 100 * self._system.noise
        if gram.centred:
            return gram._diagonal().sum() - gram.lift < limit
        # The distances from one sample stand in for those from the mean, which would take the whole matrix.
        diagonal = self.plain._diagonal()
        if gram.weights @ (np.sqrt(np.abs(diagonal)) - np.sqrt(abs(diagonal[0]))) ** 2 >= 2 * limit:
            return False
        row = self.plain._block(np.arange(1), np.arange(len(diagonal)))[0]
        return gram.weights @ (diagonal + diagonal[0] - 2 * row) < 2 * limit

    def system(self, ridge: float) -> System:
        return replace(self._system, ridge=ridge)

    def mean(self, y: Array) -> Array:
        return y[0] + self.gram.shares @ (y - y[0])  # exact for a constant target

    def scaled(self, y: Array) -> Array:
        return self.gram.roots[:, None] * y

    def model(self, solution: Array, offset: Array) -> tuple[Array, Array]:
        """α and b, from the β of targets from which `offset` was subtracted."""
        coef = self.scaled(solution)
        if self.gram.centred:  # an inexact solver leaves a sum, which the uncentred kernel would magnify
            coef -= np.outer(self.gram.shares, coef.sum(axis=0))
        return coef, offset - self.gram.means @ coef
