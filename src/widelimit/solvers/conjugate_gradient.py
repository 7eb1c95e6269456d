"""Preconditioned block conjugate gradients."""

from dataclasses import dataclass

from widelimit._util.checks import Array, real_number, whole_number
from widelimit._util.memory import require
from widelimit.solvers.descent import WORKING_VECTORS, Descent, SearchSpace
from widelimit.solvers.nystrom import nystrom_bytes, preconditioner
from widelimit.solvers.system import Attempt, Solver, System

_REMEMBERED_STEPS = 3  # one is enough in exact arithmetic


def usual_rank(size: int) -> int:
    return min(size, max(400, size // 12), 4000)


@dataclass(frozen=True, kw_only=True)
class ConjugateGradient(Solver):
    """Conjugate gradients on all targets at once, with one product with K per step.

    It stops when each target's relative residual is below `tol`, or after `steps`. The preconditioner is a randomly
    pivoted Cholesky factor of `rank` columns: 0 is none, and None chooses by size and memory.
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

    def _solve(self, system: System, y: Array) -> Attempt:
        size, vector_bytes = system.size, (WORKING_VECTORS + 2 * _REMEMBERED_STEPS) * y.nbytes
        rank = usual_rank(size) if self.rank is None else min(size, self.rank)
        while (
            self.rank is None and rank and nystrom_bytes(size, rank) > system.gatherable(system.memory - vector_bytes)
        ):
            rank = rank * 7 // 8
        job = f"Solving {size:,} rows by conjugate gradients with rank {rank:,}"
        require(
            vector_bytes + nystrom_bytes(size, rank), system.memory, job, "Allow more memory, or use fewer samples."
        )

        precondition = preconditioner(system, rank, self.seed)
        # The residual can rise for hundreds of steps of a healthy solve, so only a singular one is given up.
        descent = Descent(system, y, self.tol, self.steps, 300 if system.may_be_singular else self.steps)
        space = SearchSpace(system, _REMEMBERED_STEPS * y.shape[1], energy=True)
        while not descent.finished and (step := space.best_step(precondition(descent.residual), descent.residual)):
            descent.step(*step)
        return descent.attempt()
