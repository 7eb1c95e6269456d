"""Eigendecompositions of kernel matrices that know which eigenvalues are only rounding error."""

from dataclasses import dataclass

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit._util.threads import interruptible


def eigh_bytes(size: int) -> int:
    """The matrix, LAPACK's copy of it, the eigenvectors, and two more for workspace."""
    return 5 * 8 * size * size


def eigh_flops(size: int) -> int:
    """Those of a matrix product that takes as long."""
    return 10 * size**3


@dataclass(frozen=True)
class Spectrum:
    values: Array  # ascending, and not negative
    vectors: Array
    noise: float

    @classmethod
    def of(cls, matrix: Array, noise: float) -> "Spectrum":
        values, vectors = interruptible(lambda: np.linalg.eigh(matrix), quick=len(matrix) < 1000)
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
