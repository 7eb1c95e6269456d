"""Preconditioned block conjugate gradients."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from widelimit._util.blas import row_products
from widelimit._util.checks import Array, real_number, whole_number
from widelimit._util.memory import require
from widelimit._util.threads import interruptible
from widelimit.solvers.descent import WORKING_VECTORS, Descent, SearchSpace
from widelimit.solvers.pivoting import pivoted
from widelimit.solvers.system import Attempt, Cost, Solver, System, SystemSizes

_REMEMBERED_STEPS = 3  # one is enough in exact arithmetic
_LARGEST_FACTORIZATION = 4096


@dataclass(frozen=True, kw_only=True)
class ConjugateGradient(Solver):
    """Conjugate gradients on all targets at once, with one product with K per step.

    Args:
        tol: It stops when each target's relative residual is below this.
        rank: The columns of the preconditioner, a randomly pivoted Cholesky factor. 0 is none, and None chooses by
            size and memory.
        steps: The most to take.
        seed: Of the pivots.

    Examples:
        >>> import widelimit as wl
        >>> found = wl.solve([[2, 1], [1, 2]], [4, 5], solver=wl.ConjugateGradient(rank=0))
        >>> found.coef.round(6), len(found.history)  # a step for each eigenvalue
        (array([1., 2.]), 2)
    """

    tol: float = 1e-6
    rank: int | None = None
    steps: int = 1000
    seed: int = 0

    def __post_init__(self) -> None:
        self._set(
            tol=real_number("tol", self.tol, minimum=0),
            rank=None if self.rank is None else whole_number("rank", self.rank, minimum=0),
            steps=whole_number("steps", self.steps),
            seed=whole_number("seed", self.seed, minimum=0),
        )

    def _rank_and_bytes(self, sizes: SystemSizes, columns: int) -> tuple[int, int]:
        size, vector_bytes = sizes.size, 8 * (WORKING_VECTORS + 2 * _REMEMBERED_STEPS) * sizes.size * columns
        rank = min(size, min(max(400, size // 12), 4000) if self.rank is None else self.rank)
        while self.rank is None and rank and _nystrom_bytes(size, rank) > sizes.gatherable(sizes.memory - vector_bytes):
            rank = rank * 7 // 8
        needed = vector_bytes + _nystrom_bytes(size, rank)
        job = f"Solving {size:,} rows by conjugate gradients with rank {rank:,}"
        require(needed, sizes.memory, job, "Allow more memory, or use fewer samples.")
        return rank, needed

    def _cost(self, sizes: SystemSizes, columns: int) -> Cost:
        return sizes.iterating(columns, self._rank_and_bytes(sizes, columns)[1])

    def _solve(self, system: System, y: Array) -> Attempt:
        precondition = _preconditioner(system, self._rank_and_bytes(system.sizes, y.shape[1])[0], self.seed)
        # The residual can rise for hundreds of steps of a healthy solve, so only a singular one is given up.
        descent = Descent(system, y, self.tol, self.steps, 300 if system.may_be_singular else self.steps)
        space = SearchSpace(system, _REMEMBERED_STEPS * y.shape[1], energy=True)
        while not descent.finished and (step := space.best_step(precondition(descent.residual), descent.residual)):
            descent.step(*step)
        return descent.attempt()


def _nystrom_bytes(size: int, rank: int) -> int:
    return 8 * rank * (3 * size // 2 + 4 * rank)


def _preconditioner(system: System, rank: int, seed: int) -> Callable[[Array], Array]:
    """It applies the inverse of an approximation of A, from a randomly pivoted partial factorization K ≈ F Fᵀ."""
    if not rank:
        return lambda residual: residual
    factor, left, _ = pivoted(system.gram, system.noise, rank, np.random.default_rng(seed))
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
