"""`solve`: choosing a solver, and judging what it returns."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning

from widelimit._util.checks import Array, real_array, real_number
from widelimit._util.errors import AccuracyError, SingularMatrixWarning, WidelimitError
from widelimit._util.memory import Memory, budget, require
from widelimit._util.progress import Progress, forwarding, tracked
from widelimit._util.rows import dense
from widelimit.kernels.base import FLOAT32_PRECISION, FLOAT64_PRECISION
from widelimit.matrices.base import ArrayGram, Gram
from widelimit.solvers.cholesky import Cholesky, cholesky_fits, is_primal
from widelimit.solvers.conjugate_gradient import ConjugateGradient
from widelimit.solvers.flow import GradientFlow
from widelimit.solvers.system import Solver, System, SystemSizes, noise_level

LARGEST_AUTOMATIC_CHOLESKY = 8000
_LARGEST_AUTOMATIC_PRIMAL = 5000
_PROGRESS_UNITS = 1000
_TARGET_COPIES = 6  # arrays of the size of y that solving and judging hold, beside an iterative solver's


@dataclass(frozen=True, eq=False)
class Solution:
    """The coefficients that `solve` found, with their evidence.

    Attributes:
        coef: α, shaped like y.
        residual: ‖(K + λI)α − y‖ / ‖y‖, from a product of its own.
        converged: Whether the solver met its tolerance, or no α could do better.
        history: The residual after each step. A solver that takes no steps has one entry.
        singular: Whether K + λI was found singular, so that α gives the pseudo-inverse's predictions.
        solver: The one that gave α.
        weights: The primal θ = Φᵀα if K was kept as features Φ, and otherwise None.

    Examples:
        >>> import widelimit as wl
        >>> found = wl.solve([[2, 1], [1, 2]], [4, 5])
        >>> found.solver, found.converged, found.residual < 1e-12
        (Cholesky(), True, True)
    """

    coef: Array
    residual: float
    converged: bool
    history: Array
    singular: bool
    solver: Solver
    weights: Array | None = None
    _log_det: float | None = field(default=None, repr=False)


def solve(
    K: ArrayLike | Gram,
    y: ArrayLike,
    *,
    ridge: float = 0.0,
    solver: Solver | None = None,
    precision: float | None = None,
    memory: Memory = None,
    progress: Progress = None,
) -> Solution:
    """α = (K + λI)⁻¹ y.

    Args:
        K: A positive semidefinite array or `Gram`, of shape (n, n).
        y: The targets, of shape (n,) or (n, c).
        ridge: λ, at least 0.
        solver: A `Cholesky`, `ConjugateGradient`, `Boosting` or `GradientFlow`. None chooses by size and memory.
        precision: That of K's entries. A `Gram` knows its own, and an array's is taken from its dtype.
        memory: The most that the call may allocate, such as `"2GB"`. The default is what a `Gram`'s own budget leaves.
        progress: True for a bar, or a function of (done, total).

    Returns:
        α as `coef`, with its residual and whether it has converged.

    Examples:
        >>> import widelimit as wl
        >>> wl.solve([[2, 1], [1, 2]], [4, 5]).coef.round(6)
        array([1., 2.])
    """
    targets, ridge = real_array("y", y), real_number("ridge", ridge, minimum=0)
    check_solver(solver)
    if precision is not None:
        precision = real_number("precision", precision, minimum=0)
    gram = symmetric_gram(K, precision, memory)
    check_rows(targets, gram)
    allowed, reserved = gram._spare_bytes if memory is None else budget(memory), 8 * _TARGET_COPIES * targets.size
    require(reserved, allowed, f"Solving for y of shape {targets.shape}", "Allow more memory, or use fewer targets.")
    noise = noise_level(gram._diagonal(), gram.precision if precision is None else precision)
    system, columns = System(gram, ridge, noise, allowed - reserved), targets.reshape(len(targets), -1)
    solvers = chosen_solvers(solver, system.sizes, ConjugateGradient())
    solution = solve_system(system, np.asarray(columns, float), solvers, progress)
    coef = solution.coef.reshape(targets.shape)
    weights = gram._features.transposed_times(coef) if gram._root and gram._features else None
    return replace(solution, coef=coef, weights=weights)


def check_solver(solver: object) -> None:
    if solver is not None and not isinstance(solver, Solver):
        raise WidelimitError(
            f"solver must be None, Cholesky(), ConjugateGradient(), Boosting() or GradientFlow(), not {solver!r}."
        )


def symmetric_gram(K: ArrayLike | Gram, precision: float | None, memory: Memory) -> Gram:
    K = dense(K, "A solver", memory)
    gram = K if isinstance(K, Gram) else array_gram("K", real_array("K", K), precision, budget(memory))
    if not gram._symmetric:
        raise WidelimitError("K must be the Gram matrix of the training samples with themselves: gram(kernel, x).")
    return gram


def check_rows(y: Array, gram: Gram) -> None:
    if y.ndim > 2 or len(y) != gram.shape[0]:
        raise WidelimitError(f"y must have one row for each of K's {gram.shape[0]}, but its shape is {y.shape}.")


def array_gram(name: str, matrix: Array, precision: float | None, allowed: int) -> Gram:
    by_dtype = {"float16": 1e-3, "float32": FLOAT32_PRECISION}.get(matrix.dtype.name, FLOAT64_PRECISION)
    return ArrayGram.checked(name, matrix, by_dtype if precision is None else precision, allowed)


def chosen_solvers(given: Solver | None, sizes: SystemSizes, iterative: ConjugateGradient) -> tuple[Solver, ...]:
    """Those to try, in order. Unless one is `given`, `iterative` is for large systems."""
    if given or not cholesky_fits(sizes):
        return (given or iterative,)
    if sizes.size <= LARGEST_AUTOMATIC_CHOLESKY or (is_primal(sizes) and sizes.width <= _LARGEST_AUTOMATIC_PRIMAL):
        return (Cholesky(),)
    if sizes.most_gathered:
        return (iterative,)
    return replace(iterative, steps=sizes.size // 100), Cholesky()  # by then, factoring would have been as quick


@contextmanager
def reporting(system: System, progress: Progress, label: str) -> Iterator[System]:
    """The system, with a solver's reports going to `progress`."""
    with tracked(progress, _PROGRESS_UNITS, label) as advance:
        forward = forwarding(advance, _PROGRESS_UNITS)
        yield replace(system, report=lambda share: forward(int(share * (_PROGRESS_UNITS - 1)), _PROGRESS_UNITS))
        forward(1, 1)


def solve_system(system: System, y: Array, solvers: Sequence[Solver], progress: Progress) -> Solution:
    """By the first of the `solvers` that converges."""
    if (diagonal := system.gram._diagonal()).min() < -100 * system.noise:
        raise WidelimitError(f"The matrix is not positive semidefinite: its diagonal holds {diagonal.min():.3g}.")
    with reporting(system, progress, "Solve ") as watched:
        for solver in solvers:
            if (solution := _judged(watched, y, solver)).converged:
                break
    if not solution.converged:
        if isinstance(solution.solver, GradientFlow):
            remedy = 'Allow more memory, add a ridge, or use a shorter time or the method "eigh".'
        else:
            remedy = "At least one target is above tol. Use a larger ridge, more steps or another solver."
        name, residual = type(solution.solver).__name__, solution.residual
        message = f"{name} did not converge: the relative residual is {residual:.3g}. {remedy}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    elif solution.singular and not isinstance(solution.solver, GradientFlow):
        warnings.warn(
            "The kernel matrix is singular at its precision, so the predictions are the pseudo-inverse's. A ridge "
            f"well above {2 * system.noise:.1e} would avoid that.",
            SingularMatrixWarning,
            stacklevel=3,
        )
    return solution


def _judged(system: System, y: Array, solver: Solver) -> Solution:
    solver._cost(system.sizes, y.shape[1])  # refuses what cannot fit
    unit = 2.0 ** math.frexp(np.abs(y).max())[1]  # so that squares of tiny or huge targets stay in range
    y = y / unit
    attempt = solver._solve(system, y)
    if not np.isfinite(attempt.coef).all():
        raise AccuracyError(
            f"{type(solver).__name__} overflowed. Check that K is a kernel, and scale it or add a ridge."
        )
    left = y - system.times(attempt.coef)
    residual = float(np.linalg.norm(left) / (np.linalg.norm(y) or 1))
    converged, singular = attempt.accurate, attempt.singular
    unsolved = np.linalg.norm(left, axis=0) > (attempt.tolerance or 0) * np.linalg.norm(y, axis=0)
    if attempt.tolerance is not None and unsolved.any():
        # No α does better if all that is left lies in the null space.
        converged = singular = system.may_be_singular and _in_null_space(system, left[:, unsolved])
    history = np.array(attempt.history or [residual])
    return Solution(unit * attempt.coef, residual, converged, history, singular, solver, _log_det=attempt.log_det)


def _in_null_space(system: System, vectors: Array) -> bool:
    floor = 2 * system.noise + 1e-10 * system.gram._diagonal().sum()
    return bool((np.linalg.norm(system.times(vectors), axis=0) <= floor * np.linalg.norm(vectors, axis=0)).all())
