"""Eigendecompositions of kernel matrices, and the level below which an eigenvalue is only rounding error."""

import math
from dataclasses import dataclass

import numpy as np

from widelimit.core.checks import Array
from widelimit.core.errors import WidelimitError
from widelimit.core.threads import interruptible

EIGH_COPIES = 4  # LAPACK's copy of the matrix, the eigenvectors and twice that of workspace


def noise_level(diagonal: Array, precision: float) -> float:
    """The size of the eigenvalues that rounding alone produces.

    Independent errors of size e give eigenvalues up to 2e√N, and a typical error is far below the stated precision.
    The second term is the factorization's own error.
    """
    entries = precision * np.abs(diagonal).max() * math.sqrt(len(diagonal)) / 30
    return float(max(entries, 4 * np.finfo(np.float64).eps * np.abs(diagonal).sum()))


@dataclass(frozen=True)
class Spectrum:
    values: Array  # ascending; those that are only noise are 0
    vectors: Array
    noise: float

    @classmethod
    def of(cls, matrix: Array, noise: float) -> "Spectrum":
        values, vectors = interruptible(lambda: np.linalg.eigh(matrix))
        if -values[0] > max(1e-4 * values[-1], 100 * noise):
            raise WidelimitError(
                f"The matrix is not positive semidefinite: its eigenvalues run from {values[0]:.3g} to "
                f"{values[-1]:.3g}. Check that it comes from a kernel."
            )
        noise = max(noise, -2 * values[0])  # a negative eigenvalue shows how large the errors really are
        return cls(np.maximum(values, 0), vectors, noise)

    def inverse_values(self, ridge: float) -> Array:
        """The eigenvalues of the pseudo-inverse of K + ridge · I."""
        shifted = self.values + ridge
        return 1 / np.where(shifted > self.noise, shifted, np.inf)

    def apply(self, factors: Array, y: Array) -> Array:
        """The matrix with these eigenvalues, times y."""
        return self.vectors @ (factors[:, None] * (self.vectors.T @ y))
