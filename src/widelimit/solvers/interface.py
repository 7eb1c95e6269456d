"""`solve`, and what it returns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from widelimit.core.checks import Array, real_array, real_number, spans
from widelimit.core.errors import WidelimitError
from widelimit.core.kernel import FLOAT64_PRECISION
from widelimit.solvers.cholesky import Cholesky
from widelimit.solvers.spectrum import noise_level


@dataclass(frozen=True, eq=False)
class Solution:
    """The coefficients α, with their evidence."""

    coef: Array  # shaped like y
    residual: float  # ‖(K + λI)α − y‖ / ‖y‖
    converged: bool
    history: Array  # the residual after each step
    singular: bool  # whether α is the pseudo-inverse's


def solve(
    K: ArrayLike, y: ArrayLike, *, ridge: float = 0.0, solver: Cholesky | None = None, precision: float | None = None
) -> Solution:
    """α = (K + λI)⁻¹ y for a symmetric positive semidefinite K of shape (n, n), and y of shape (n,) or (n, c).

    >>> solve([[2, 1], [1, 2]], [3, 3]).coef.round(6)
    array([1., 1.])
    """
    matrix, targets = real_array("K", K), real_array("y", y).astype(np.float64)
    ridge = real_number("ridge", ridge, minimum=0)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise WidelimitError(f"K must be square, but has shape {matrix.shape}.")
    if precision is None:
        precision = 1e-6 if matrix.dtype == np.float32 else FLOAT64_PRECISION
    for rows in spans(len(matrix), 256):
        if not np.allclose(matrix[rows], matrix[:, rows].T, atol=1e-4 * np.abs(matrix.diagonal()).max()):
            raise WidelimitError("K is not symmetric.")
    matrix, columns = np.asarray(matrix, np.float64), targets.reshape(len(targets), -1)
    coef, singular = (solver or Cholesky())._solve(matrix, columns, ridge, noise_level(matrix.diagonal(), precision))
    residual = float(np.linalg.norm(matrix @ coef + ridge * coef - columns) / (np.linalg.norm(columns) or 1))
    return Solution(coef.reshape(targets.shape), residual, True, np.array([residual]), singular)
