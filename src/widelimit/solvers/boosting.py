"""Block boosting (Vinnichenko 2020)."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array, real_number, spans, whole_number
from widelimit._util.memory import require
from widelimit.matrices.base import ArrayGram
from widelimit.solvers.cholesky import factorize
from widelimit.solvers.descent import WORKING_VECTORS, Descent, SearchSpace
from widelimit.solvers.spectrum import eigh_bytes
from widelimit.solvers.system import Attempt, Cost, Solver, System, SystemSizes

_REMEMBERED_STEPS = 30
_PATIENCE = 50


class _Blocks(NamedTuple):
    size: int
    together: int  # that one pass over the matrix fetches
    remembered_steps: int
    bytes: int


@dataclass(frozen=True)
class Boosting(Solver):
    """Each step splits the samples into fresh random blocks, fits each block to its residuals, and averages the fits.

    Args:
        block_size: The samples in a block. Those that fill no block sit the step out. None chooses by size and memory.
        steps: The most to take.
        rate: A step adds this multiple of the average, as published, and any rate below 2 converges. By default it is
            the step that leaves the least residual, over the average and the recent steps.
        tol: It stops when each target's relative residual is below this.
        seed: Of the blocks.

    Examples:
        >>> import widelimit as wl
        >>> K = [[2, 1, 0, 0], [1, 2, 1, 0], [0, 1, 2, 1], [0, 0, 1, 2]]
        >>> wl.solve(K, [3, 4, 4, 3], solver=wl.Boosting(block_size=2)).coef.round(2)
        array([1., 1., 1., 1.])
    """

    block_size: int | None = None
    _: KW_ONLY
    steps: int = 1000
    rate: float | None = None
    tol: float = 1e-4
    seed: int = 0

    def __post_init__(self) -> None:
        self._set(
            block_size=None if self.block_size is None else whole_number("block_size", self.block_size),
            steps=whole_number("steps", self.steps),
            rate=None if self.rate is None else real_number("rate", self.rate, positive=True),
            tol=real_number("tol", self.tol, minimum=0),
            seed=whole_number("seed", self.seed, minimum=0),
        )

    def _blocks(self, sizes: SystemSizes, columns: int) -> _Blocks:
        rows, vector_bytes = sizes.size, 8 * sizes.size * columns
        remembered = max(1, min(_REMEMBERED_STEPS, sizes.memory // (8 * vector_bytes))) if self.rate is None else 0
        needed = (WORKING_VECTORS + 2 * remembered) * vector_bytes
        # With blocks of √N, their solves and the product with K both cost N² per step.
        largest = min(max(256, 16 * math.isqrt(rows)), math.isqrt(max(sizes.memory - needed, 0) // (8 + eigh_bytes(1))))
        size = rows // -(-rows // max(largest, 1)) if self.block_size is None else min(self.block_size, rows)
        needed += 8 * size**2 + eigh_bytes(size)
        job = f"Boosting {rows:,} rows in blocks of {size:,}"
        require(needed, sizes.memory, job, "Allow more memory, or use a smaller block size.")
        others = min(sizes.gatherable(sizes.memory - needed) // (8 * size**2), rows // size - 1)
        return _Blocks(size, 1 + others, remembered, needed + 8 * others * size**2)

    def _cost(self, sizes: SystemSizes, columns: int) -> Cost:
        return sizes.iterating(columns, self._blocks(sizes, columns).bytes)

    def _solve(self, system: System, y: Array) -> Attempt:
        block_size, together, remembered, _ = self._blocks(system.sizes, y.shape[1])
        rng = np.random.default_rng(self.seed)
        descent = Descent(system, y, self.tol, self.steps, None if self.rate else _PATIENCE)
        space = SearchSpace(system, remembered * y.shape[1], energy=False)
        while not descent.finished:
            count = system.size // block_size
            blocks = np.sort(rng.permutation(system.size)[: count * block_size].reshape(count, block_size), axis=1)
            average = _fit_blocks(system, blocks, descent.residual, together) / count
            if self.rate is not None:
                descent.step(self.rate * average, self.rate * system.times(average))
            elif step := space.best_step(average, descent.residual):
                descent.step(*step)
            elif block_size < system.size:  # other blocks may find something
                descent.step(0 * y, 0 * y)
            else:
                break
        return descent.attempt()


def _fit_blocks(system: System, blocks: Array, residual: Array, together: int) -> Array:
    coef = np.zeros_like(residual)
    for group in spans(len(blocks), together):
        matrices = system.gram._blocks([(block, block) for block in blocks[group]])
        for block in blocks[group][::-1]:
            small = System(ArrayGram(matrices.pop(), 0, 0), system.ridge, system.noise, system.memory)
            coef[block] = factorize(small).solve(residual[block])
    return coef
