"""Leave-one-out residuals at every ridge, from one eigendecomposition."""

import math
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.lazy import lazy_property
from widelimit.estimators.regression import Distinct, Regression
from widelimit.matrices.base import ArrayGram
from widelimit.solvers.spectrum import Spectrum

_RIDGES_PER_DECADE = 8


class HeldOut(NamedTuple):
    """Outputs at some of the samples, from models that were not fitted to them."""

    rows: Array
    outputs: Array
    weights: Array
    # What leaving each sample out took from the mean of the targets. It always tells against the sample's own class,
    # so where little else decides, as between classes of equal size, every prediction would be wrong.
    shifts: Array
    flatness: Array  # from 0, for a model that follows each target, to 1, for one that gives their mean
    variances: Array  # of the function, in units of the Gaussian process's scale


class LeaveOneOut:
    """On `count` of the distinct samples, seeded.

    Copies of a sample are left out together: one would predict the other, and make every ridge look too large.
    """

    def __init__(self, whole: Regression, distinct: Distinct, offset: bool, count: int) -> None:
        self.partial = count < len(distinct.firsts)
        chosen = np.sort(np.random.default_rng(0).permutation(len(distinct.firsts))[:count])
        self.y, self.weights, self._rows = distinct.targets[chosen], distinct.weights[chosen], distinct.firsts[chosen]
        entries = ArrayGram(whole.plain._block(self._rows, self._rows), 0, 0)
        part = Regression(entries, self.weights, 0, centred=whole.gram.centred)
        self._offset, self._mean = offset, part.mean(self.y) * offset
        self._targets = part.scaled(self.y - self._mean)
        self._shares, self._lift = part.gram.shares * part.gram.centred, part.gram.lift
        self._spectrum = Spectrum.of(part.system(0).dense_kernel(), whole.system(0).noise)
        self._squares = self._spectrum.vectors**2
        self._lowest = max(4 * self._spectrum.noise, max(whole.precision, 1e-12) * self._lift)

    def _inverse(self, ridges: Array) -> tuple[Array, Array]:
        """The eigenvalues and the diagonal of the system's inverse, with a column for each ridge."""
        inverses = np.column_stack(list(map(self._spectrum.inverse_values, ridges)))
        # The intercept's direction was lifted into the spectrum, and is no part of the inverse.
        return inverses, self._squares @ inverses - self._shares[:, None] / (self._lift + ridges)

    def _scaled_residuals(self, ridges: Array) -> Array:
        """As (samples, ridges, targets)."""
        if len(self.y) == 1:
            return np.repeat(self._targets[:, None], len(ridges), axis=1)
        (inverses, diagonals), vectors = self._inverse(ridges), self._spectrum.vectors
        parts = inverses[..., None] * (vectors.T @ self._targets)[:, None]
        return (vectors @ parts.reshape(len(parts), -1)).reshape(parts.shape) / diagonals[..., None]

    def predictions(self, ridge: float) -> Array:
        """Each sample's outputs, from a model fitted to the others."""
        residuals = self._scaled_residuals(np.array([max(ridge, self._lowest)]))[:, 0]
        return self.y - residuals / np.sqrt(self.weights)[:, None]

    def held_out(self, ridge: float) -> HeldOut:
        """The predictions, each at the first copy of its sample."""
        ridge, others = max(ridge, self._lowest), np.maximum(1 - self._shares, self._shares.min())
        diagonal = self._inverse(np.array([ridge]))[1][:, 0]
        flatness, variances = ridge * diagonal / others, np.maximum(1 / diagonal.clip(1e-300) - ridge, 0) / self.weights
        shifts = (self._shares / others)[:, None] * (self.y - self._mean)
        return HeldOut(self._rows, self.predictions(ridge), self.weights, shifts, flatness, variances)

    @lazy_property
    def curve(self) -> Array:
        """Rows of a ridge and its RMS error, on a grid that depends on the kernel's precision only in where it ends.

        No miss counts for more than the range of the targets. A sample far from the others is missed by far more at
        any useful ridge, and would choose one that flattens the model.
        """
        lowest = min(math.ceil(_RIDGES_PER_DECADE * math.log10(self._lowest / self._lift)), 0)
        ridges = self._lift * 10 ** (np.arange(3 * _RIDGES_PER_DECADE, lowest - 1, -1) / _RIDGES_PER_DECADE)
        unit = np.abs(self._targets).max() or 1
        batches = spans(len(ridges), max(1, len(self.y) // (4 * self.y.shape[1])))  # smaller than the matrix
        reach = np.ptp(self.y if self._offset else np.vstack([self.y, 0 * self.y[0]]), axis=0)
        worst = (np.sqrt(self.weights)[:, None] * reach)[:, None]
        misses = (np.minimum(np.abs(self._scaled_residuals(ridges[at])), worst) for at in batches)
        errors = np.concatenate([np.square(miss / unit).sum((0, 2)) for miss in misses])
        return np.column_stack([ridges, unit * np.sqrt(errors / (self.weights.sum() * self.y.shape[1]))])

    def best_ridge(self, most_freedom: float = math.inf) -> float:
        """Of those that leave the model at most so many degrees of freedom."""
        values = self._spectrum.values
        freedoms = np.sum(values / (values + self.curve[:, :1]), axis=1)
        ridges, errors = self.curve[freedoms <= max(most_freedom, freedoms[0])].T
        # Of ridges that are equally good, the largest is the most stable, and the quickest for an iterative solver.
        return float(ridges[np.argmax(errors <= errors.min() * math.sqrt(1.001 if self.partial else 1 + 1e-6))])
