"""Leave-one-out residuals at every ridge, from one eigendecomposition."""

import math

import numpy as np

from widelimit.core.checks import Array
from widelimit.core.memory import require
from widelimit.matrices.base import ArrayGram
from widelimit.models.regression import Distinct, Regression
from widelimit.solvers.spectrum import Spectrum, eigh_bytes

_RIDGES_PER_DECADE = 8
_FEWEST_SAMPLES = 50


def samples_that_fit(memory: int) -> int:
    return math.isqrt(max(memory, 0) // (eigh_bytes(1) + 8))


class LeaveOneOut:
    """On at most `most` distinct samples, seeded.

    Copies of a sample are left out together: one would predict the other, and make every ridge look too large.
    """

    def __init__(self, whole: Regression, distinct: Distinct, offset: bool, most: int) -> None:
        system, firsts = whole.system(0), distinct.firsts
        fewest = min(len(firsts), _FEWEST_SAMPLES)
        require(eigh_bytes(fewest) * 6 // 5, system.memory, "Choosing the ridge", "Allow more memory.")
        count = min(len(firsts), most, samples_that_fit(system.memory))
        self.partial = count < len(firsts)
        chosen = np.sort(np.random.default_rng(0).permutation(len(firsts))[:count])

        self.y, self.weights, rows = distinct.targets[chosen], distinct.weights[chosen], firsts[chosen]
        part = Regression(ArrayGram(whole.plain._block(rows, rows), 0, 0), self.weights, 0, centred=whole.gram.centred)
        self._targets = part.scaled(self.y - offset * part.mean(self.y))
        self._shares, self._lift = part.gram.shares * part.gram.centred, part.gram.lift
        self._spectrum = Spectrum.of(part.system(0).dense_kernel(), system.noise)
        self._squares = self._spectrum.vectors**2
        self._lowest = max(4 * self._spectrum.noise, max(whole.precision, 1e-12) * self._lift)

    def _scaled_residuals(self, ridge: float) -> Array:
        if len(self.y) == 1:
            return self._targets
        inverse = self._spectrum.inverse_values(ridge)
        # The intercept's direction was lifted into the spectrum, and is no part of P.
        diagonal = self._squares @ inverse - self._shares / (self._lift + ridge)
        return self._spectrum.apply(inverse, self._targets) / diagonal[:, None]

    def predictions(self, ridge: float) -> Array:
        """Each sample's outputs, from a model fitted to the others."""
        return self.y - self._scaled_residuals(max(ridge, self._lowest)) / np.sqrt(self.weights)[:, None]

    def best_ridge(self) -> float:
        """The least squared error, on a grid that depends on the kernel's precision only in where it ends."""
        lowest = min(math.ceil(_RIDGES_PER_DECADE * math.log10(self._lowest / self._lift)), 0)
        ridges = self._lift * 10 ** (np.arange(3 * _RIDGES_PER_DECADE, lowest - 1, -1) / _RIDGES_PER_DECADE)
        unit = np.abs(self._targets).max() or 1
        errors = np.array([np.square(self._scaled_residuals(ridge) / unit).sum() for ridge in ridges])
        # Of ridges that are equally good, the largest is the most stable, and the quickest for an iterative solver.
        return float(ridges[np.argmax(errors <= errors.min() * (1.001 if self.partial else 1 + 1e-6))])
