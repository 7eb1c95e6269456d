"""A low-rank preconditioner, from a randomly pivoted partial Cholesky factorization K ≈ F Fᵀ."""

from collections.abc import Callable

import numpy as np

from widelimit._util.blas import row_products
from widelimit._util.checks import Array, spans
from widelimit._util.threads import interruptible
from widelimit.solvers.system import System

_ROUNDS = 6  # each may cost a pass over a store
_LARGEST_FACTORIZATION = 4096


def nystrom_bytes(size: int, rank: int) -> int:
    return 8 * rank * (3 * size // 2 + 4 * rank)


def preconditioner(system: System, rank: int, seed: int) -> Callable[[Array], Array]:
    """A function that applies the inverse of an approximation of A."""
    if not rank:
        return lambda residual: residual
    factor, left = _pivoted_factor(system, rank, np.random.default_rng(seed))
    if left is None:
        return _whole_inverse(system, factor)
    # Woodbury's identity for F Fᵀ + shift · I. The floor keeps its subtraction from cancelling to nothing.
    shift = left.mean() + system.ridge + 1e-11 * system.gram._diagonal().sum()
    core = interruptible(lambda: _inverse_root(row_products(factor) + shift * np.eye(len(factor))))
    return lambda residual: (residual - factor.T @ (core.T @ (core @ (factor @ residual)))) / shift


def _inverse_root(matrix: Array) -> Array:
    """L⁻¹, where matrix = L Lᵀ. By halves if it is large, since LAPACK's Cholesky calls the syrk that crashes."""
    if len(matrix) <= _LARGEST_FACTORIZATION:
        return np.linalg.inv(np.linalg.cholesky(matrix))
    half, result = len(matrix) // 2, np.zeros_like(matrix)
    result[:half, :half] = top = _inverse_root(matrix[:half, :half])
    below = matrix[half:, :half] @ top.T
    result[half:, half:] = bottom = _inverse_root(matrix[half:, half:] - row_products(below))
    result[half:, :half] = -bottom @ (below @ top)
    return result


def _pivoted_factor(system: System, rank: int, rng: np.random.Generator) -> tuple[Array, Array | None]:
    """Fᵀ, and the diagonal of K − F Fᵀ, which is None if F Fᵀ is all of K."""
    left, everything = np.maximum(system.gram._diagonal(), 0), np.arange(system.size)
    factor, filled = np.empty((rank, system.size)), 0
    while left.sum() > system.noise:
        if filled == rank:
            return factor, left
        count = min(-(-rank // _ROUNDS), rank - filled, int(np.count_nonzero(left / left.sum())))
        pivots = np.sort(rng.choice(system.size, count, replace=False, p=left / left.sum()))
        rows, known = system.gram._block(pivots, everything), factor[:filled, pivots].T
        for span in spans(system.size, 4096):
            rows[:, span] -= known @ factor[:filled, span]
        values, vectors = np.linalg.eigh(rows[:, pivots])
        keep = values > system.noise / 4
        if not keep.any():
            break
        new = factor[filled : filled + np.count_nonzero(keep)]
        np.matmul((vectors[:, keep] / np.sqrt(values[keep])).T, rows, out=new)
        left, filled = np.maximum(left - np.einsum("ij,ij->j", new, new), 0), filled + len(new)
        left[pivots] = 0
    return factor[:filled], None


def _whole_inverse(system: System, factor: Array) -> Callable[[Array], Array]:
    """With no ridge this is the pseudo-inverse, which keeps the iteration inside the range of K."""
    values, vectors = interruptible(lambda: np.linalg.eigh(row_products(factor)))
    keep = values > system.noise
    values, basis = values[keep, None], vectors[:, keep] / np.sqrt(values[keep])
    outside = 0 if system.may_be_singular else 1 / system.ridge

    def apply(residual: Array) -> Array:
        parts = basis.T @ (factor @ residual)
        return factor.T @ (basis @ (parts * (1 / (values + system.ridge) - outside))) + outside * residual

    return apply
