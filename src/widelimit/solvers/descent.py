"""What the iterative solvers share: the best step along new directions, and when to stop."""

import math

import numpy as np

from widelimit._util.blas import row_products
from widelimit._util.checks import Array
from widelimit.solvers.system import Attempt, System

WORKING_VECTORS = 12  # arrays of the shape of y that one step holds


class Descent:
    """The coefficients and residual of an iteration. Every target counts alike, whatever its size.

    It gives up after `patience` steps that gain less than 1%, and returns the best that it has seen. With no
    patience given, it takes all its steps and returns the last.
    """

    def __init__(self, system: System, y: Array, tolerance: float, steps: int, patience: int | None) -> None:
        self._system, self._tolerance, self._steps, self._patience = system, tolerance, steps, patience
        self.coef, self.residual = np.zeros_like(y), y.copy()
        self._sizes = np.linalg.norm(y, axis=0)
        self._history: list[float] = []
        self._best, self._best_coef = math.inf, self.coef
        self._worst, self._moving = float(self._sizes.any()), True
        self._milestone, self._milestone_step = 1.0, 0

    @property
    def finished(self) -> bool:
        steps = len(self._history)
        stalled = self._patience is not None and steps - self._milestone_step >= self._patience
        return not self._tolerance < self._worst < 1e12 or steps >= self._steps or stalled or not self._moving

    def _relative(self, vectors: Array) -> Array:
        return np.linalg.norm(vectors, axis=0) / np.where(self._sizes > 0, self._sizes, np.inf)

    def step(self, change: Array, image: Array) -> None:
        """Add `change` to the coefficients. `image` is A times it."""
        self.coef = self.coef + change
        self.residual -= image
        self._history.append(float(np.linalg.norm(self.residual) / np.linalg.norm(self._sizes)))
        left = self._relative(self.residual)
        self._worst, typical = float(left.max()), math.sqrt(np.mean(left**2))
        self._moving = not 0 < self._relative(image).max() < 1e-13 * typical
        if self._patience is None or typical <= self._best * (1 + 1e-12) or self._worst <= self._tolerance:
            self._best, self._best_coef = typical, self.coef
        if typical < 0.99 * self._milestone:
            self._milestone, self._milestone_step = typical, len(self._history)
        gained = math.log(max(self._milestone, 1e-300)) / math.log(min(max(self._tolerance, 1e-16), 0.5))
        self._system.report(min(1, max(gained, len(self._history) / self._steps)))

    def attempt(self) -> Attempt:
        return Attempt(self._best_coef, self._history, tolerance=self._tolerance)


class SearchSpace:
    """Recent directions, shared by all targets, and their images under A.

    New directions are made conjugate to these, so that one step is the best over all of them: a line search and
    momentum in one. With `energy`, best means the least αᵀAα / 2 − αᵀy, as in conjugate gradients. Otherwise it is
    the least residual, which also exists where A is singular and y is outside its range.
    """

    def __init__(self, system: System, capacity: int, *, energy: bool) -> None:
        self._system, self._energy = system, energy
        self._directions, self._images = np.empty((2, capacity, system.size))
        self._added = 0

    def best_step(self, proposals: Array, residual: Array) -> tuple[Array, Array] | None:
        """The change of coefficients and its image, or None if the proposals hold nothing new."""
        directions = orthonormal(proposals, 1e-10)
        if not directions.shape[1]:
            return None
        images = self._system.times(directions)
        before = np.abs(np.vecdot((directions if self._energy else images).T, images.T)).max()
        old_directions, old_images = self._directions[: self._added], self._images[: self._added]
        for _ in range(2):  # once leaves too much rounding error
            overlap = (old_directions if self._energy else old_images) @ images
            directions, images = directions - old_directions.T @ overlap, images - old_images.T @ overlap
        values, vectors = np.linalg.eigh(row_products((directions if self._energy else images).T, images.T))
        floor = self._system.noise if self._system.may_be_singular else 0
        keep = values > max(1e-14 * before, floor if self._energy else floor**2)
        if not keep.any():
            return None
        basis = vectors[:, keep] / np.sqrt(values[keep])
        directions, images = directions @ basis, images @ basis
        slots = (self._added + np.arange(basis.shape[1])) % len(self._images)
        self._directions[slots], self._images[slots] = directions.T, images.T
        self._added += len(slots)
        amounts = (directions if self._energy else images).T @ residual
        return directions @ amounts, images @ amounts


def orthonormal(vectors: Array, floor: float) -> Array:
    """A basis of the columns' span. Each counts alike, however small; directions weaker than `floor` are dropped."""
    sizes = np.abs(vectors).max(axis=0)
    left, singular, _ = np.linalg.svd(vectors / np.where(sizes > 0, sizes, 1), full_matrices=False)
    return left[:, singular > floor * singular[0]]
