"""What every solver receives and returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array
from widelimit.matrices.base import Gram

_USUAL_STEPS = 50  # of an iterative solver
_STEP_FLOPS = 100  # for each entry of a product with ten targets, which runs at the speed of memory


def noise_level(diagonal: Array, precision: float) -> float:
    """The size of the eigenvalues that rounding alone produces.

    Independent errors of size e give eigenvalues up to 2e√N, and a typical error is far below the stated precision.
    The second term is the factorization's own error.
    """
    sizes = np.abs(diagonal)
    entries = precision * sizes.max() * math.sqrt(len(sizes)) / 30
    return float(max(entries, 4 * np.finfo(np.float64).eps * sizes.sum(), 1e-300))


class Cost(NamedTuple):
    flops: float  # or as much time as a matrix product of so many
    bytes: int
    passes: int = 3  # over the matrix


class SystemSizes(NamedTuple):
    """All that the choice of a solver and of its settings depends on. It is known before any entry is."""

    size: int
    memory: int
    width: int  # of Φ, if K is kept as ΦΦᵀ, and otherwise 0
    most_gathered: int | None  # on a cluster: the bytes of entries that a solver may hold here unasked
    may_be_singular: bool

    def gatherable(self, room: int) -> int:
        """How much of `room` may hold entries that merely speed a solver up."""
        return min(room, self.most_gathered or room)

    def iterating(self, columns: int, held_bytes: int) -> Cost:
        step = _STEP_FLOPS * self.size * (2 * self.width or self.size) * max(1, columns / 10)
        return Cost(_USUAL_STEPS * step, held_bytes, _USUAL_STEPS)


@dataclass(frozen=True)
class System:
    """A = K + ridge · I."""

    gram: Gram
    ridge: float
    noise: float
    memory: int  # the bytes that a solver may allocate
    predictions_only: bool = False  # so α may lose any part in the null space of K
    report: Callable[[float], object] = lambda share_done: None

    @property
    def size(self) -> int:
        return self.gram.shape[0]

    @property
    def may_be_singular(self) -> bool:
        return self.ridge <= 2 * self.noise

    @property
    def sizes(self) -> SystemSizes:
        width = root.width if (root := self.gram._root) else 0
        return SystemSizes(self.size, self.memory, width, self.gram._most_gathered, self.may_be_singular)

    def times(self, vectors: Array) -> Array:
        return self.gram._product(vectors) + self.ridge * vectors

    def dense_kernel(self) -> Array:
        everything = np.arange(self.size)
        return self.gram._block(everything, everything)


class Attempt(NamedTuple):
    coef: Array
    history: list[float]  # the relative residual after each step of an iterative solver
    singular: bool = False  # directions of K were left out, as the pseudo-inverse leaves them
    tolerance: float | None = None  # which the true residual must meet
    accurate: bool = True  # for a solver that is not judged by its residual
    log_det: float | None = None  # of K + λI, from a solver that comes by it


class Solver:
    def _solve(self, system: System, y: Array) -> Attempt:
        """`y` has one column for each target."""
        raise NotImplementedError

    def _cost(self, sizes: SystemSizes, columns: int) -> Cost:
        """Of `_solve` for so many targets. It is asked first, and refuses a system that cannot fit in memory."""
        return sizes.iterating(columns, sizes.memory)

    def _set(self, **checked: object) -> None:
        for name, value in checked.items():
            object.__setattr__(self, name, value)
