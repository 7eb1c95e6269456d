"""The direct solver."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from widelimit._util.blas import row_products
from widelimit._util.checks import Array, spans
from widelimit._util.memory import require
from widelimit.solvers.spectrum import Spectrum, eigh_bytes, eigh_flops
from widelimit.solvers.system import Attempt, Cost, Solver, System, SystemSizes, noise_level

_LARGEST_TILE, _SMALLEST_TILE = 1536, 192
_ROWS_PER_STRIP = 1024  # of features


@dataclass(frozen=True)
class Cholesky(Solver):
    """Factor K + λI in float64. If it is singular at the precision of K, warn and use the pseudo-inverse.

    With far fewer features than samples, it solves the primal problem instead.

    Examples:
        >>> import widelimit as wl
        >>> wl.solve([[2, 1], [1, 2]], [4, 4], ridge=1.0, solver=wl.Cholesky()).coef.round(6)
        array([1., 1.])
    """

    def _solve(self, system: System, y: Array) -> Attempt:
        inverse = factorize(system)
        return Attempt(inverse.solve(y), [], inverse.singular, log_det=inverse.log_det)

    def _cost(self, sizes: SystemSizes, columns: int) -> Cost:
        if is_primal(sizes):
            return Cost(sizes.size * sizes.width**2 + eigh_flops(sizes.width), _primal_bytes(sizes))
        pseudo_inverse = min(eigh_bytes(sizes.size), sizes.memory) * sizes.may_be_singular
        return Cost(sizes.size**3 // 2, max(factor_bytes(sizes.size, _tile_side(sizes)), pseudo_inverse))


class Primal(NamedTuple):
    """What the inverse of ΦΦᵀ + λI offers where Φ is narrow."""

    inside: Callable[[Array], Array]  # solves for a sum of Φ's columns, and drops the rounding errors outside them
    # Of I − λ (ΦΦᵀ + λI)⁻¹, as (samples, views, views), if the rows are so many views of each sample, view by view.
    leverages: Callable[[int], Array]


class Inverse(NamedTuple):
    solve: Callable[[Array], Array]
    singular: bool
    log_det: float | None  # of K + λI, unless it is singular
    factor: "Factor | None" = None
    primal: Primal | None = None

    def quadratic(self, y: Array) -> Array:
        """yᵀ (K + λI)⁻¹ y for each column."""
        return self.factor.quadratic(y) if self.factor else np.vecdot(y.T, self.solve(y).T)


def is_primal(sizes: SystemSizes) -> bool:
    """Whether that form is the cheaper one and fits in memory. An eigendecomposition costs thirty factorizations."""
    return 0 < 3 * sizes.width <= sizes.size and _primal_bytes(sizes) <= sizes.memory


def cholesky_fits(sizes: SystemSizes) -> bool:
    return is_primal(sizes) or dual_bytes(sizes) <= sizes.memory


def dual_bytes(sizes: SystemSizes) -> int:
    """The least with which the other form works."""
    return eigh_bytes(sizes.size) if sizes.may_be_singular else factor_bytes(sizes.size, _SMALLEST_TILE)


def _strip_rows(sizes: SystemSizes) -> int:
    return min(_ROWS_PER_STRIP, max(16, sizes.memory // (200 * sizes.width)))


def _primal_bytes(sizes: SystemSizes) -> int:
    return eigh_bytes(sizes.width) + 24 * sizes.width * _strip_rows(sizes)


def factor_bytes(size: int, side: int = _LARGEST_TILE) -> int:
    return 4 * size * (size + min(size, side)) + 8 * min(size, side) ** 2


def _tile_side(sizes: SystemSizes) -> int:
    size, side = sizes.size, _LARGEST_TILE
    while side > _SMALLEST_TILE and factor_bytes(size, side) > sizes.memory:
        side //= 2
    job = f"Factoring a matrix of {size:,} rows"
    require(factor_bytes(size, side), sizes.memory, job, "Allow more memory, or use conjugate gradients.")
    return -(-size // -(-size // side))


def factorize(system: System) -> Inverse:
    if is_primal(system.sizes):
        return _primal_inverse(system)
    factor = Factor.of(system)
    if factor and (not system.may_be_singular or factor.smallest_eigenvalue() > 2 * system.noise):
        return Inverse(factor.solve, False, factor.log_det(), factor)
    del factor
    remedy = f"Allow more memory, or use a ridge above {2 * system.noise:.1e}."
    job = f"The pseudo-inverse of a singular matrix of {system.size:,} rows"
    require(eigh_bytes(system.size), system.memory, job, remedy)
    spectrum = Spectrum.of(system.dense_kernel(), system.noise)
    values = spectrum.inverse_values(system.ridge)
    log_det = -float(np.log(values).sum()) if values.all() else None
    return Inverse(lambda y: spectrum.apply(values, y), log_det is None, log_det)


def _primal_inverse(system: System) -> Inverse:
    """The inverse of ΦΦᵀ + λI from the small matrix ΦᵀΦ."""
    root = system.gram._root
    assert root

    def strips() -> Iterator[tuple[slice, Array]]:
        return ((rows, root.rows(rows)) for rows in spans(system.size, _strip_rows(system.sizes)))

    moments = np.zeros((root.width, root.width))
    for rows, strip in strips():
        moments += row_products(strip.T)
        system.report(0.7 * rows.stop / system.size)
    spectrum = Spectrum.of(moments, system.noise if system.may_be_singular else noise_level(moments.diagonal(), 0))
    inverse = spectrum.inverse_values(0)

    def filtered(factors: Array, y: Array) -> Array:
        weights = spectrum.apply(factors, sum((strip.T @ y[rows] for rows, strip in strips()), np.zeros(1)))
        return np.concatenate([strip @ weights for _, strip in strips()])

    def inside(y: Array) -> Array:
        return filtered(inverse * spectrum.inverse_values(system.ridge), y)

    def leverages(views: int) -> Array:
        basis, blocks = spectrum.vectors * np.sqrt(spectrum.inverse_values(system.ridge) * (inverse > 0)), []
        for rows in spans(system.size // views, _strip_rows(system.sizes) // views):
            starts = range(0, system.size, system.size // views)
            parts = np.stack([root.rows(slice(at + rows.start, at + rows.stop)) @ basis for at in starts], axis=1)
            blocks.append(np.vecdot(parts[:, None], parts[:, :, None]))
        return np.concatenate(blocks)

    def solve(y: Array) -> Array:
        # Woodbury's identity would divide the rounding error of a good fit by the ridge. Projecting twice removes it.
        outside = y - filtered(inverse, y)
        return inside(y) + (outside - filtered(inverse, outside)) / system.ridge

    if system.may_be_singular:
        return Inverse(inside, True, None)
    log_det = system.size * np.log(system.ridge) + np.log1p(spectrum.values * (inverse > 0) / system.ridge).sum()
    return Inverse(solve, False, float(log_det), primal=Primal(inside, leverages))


class Factor:
    """L in K + λI = L Lᵀ, as tiles. One LAPACK call could overflow 32-bit indices, and would ignore Ctrl-C.

    All arithmetic goes through SciPy. NumPy has a BLAS of its own, and their idle threads would fight for the cores.
    """

    def __init__(self, size: int, side: int) -> None:
        self._size, self._spans = size, list(spans(size, side))
        self._tiles: list[list[Array]] = []

    @classmethod
    def of(cls, system: System) -> "Factor | None":
        factor, indices = cls(system.size, _tile_side(system.sizes)), np.arange(system.size)
        for i, rows in enumerate(factor._spans):
            # The transposes of the tiles above the diagonal are in the column order that BLAS overwrites in place.
            wanted = [(indices[at], indices[rows]) for at in factor._spans[: i + 1]]
            row = [tile.T for tile in system.gram._blocks(wanted)]
            for j, above in enumerate(factor._tiles):
                for k in range(j):
                    row[j] = blas.dgemm(-1.0, row[k], above[k], 1.0, row[j], trans_b=True, overwrite_c=True)
                row[j] = blas.dtrsm(1.0, above[j], row[j], side=1, lower=True, trans_a=True, overwrite_b=True)
                row[i] = blas.dsyrk(-1.0, row[j], 1.0, row[i], lower=True, overwrite_c=True)
            row[i][np.diag_indices_from(row[i])] += system.ridge
            row[i], failed = lapack.dpotrf(row[i], lower=True, clean=False, overwrite_a=True)
            if failed:
                return None
            factor._tiles.append(row)
            system.report((rows.stop / system.size) ** 3)
        return factor

    def packed(self) -> list[Array]:
        """As vectors, with no copies: the side of a tile, and then the tiles."""
        return [np.array([self._spans[0].stop], float), *(tile.ravel("F") for row in self._tiles for tile in row)]

    @classmethod
    def unpacked(cls, size: int, numbers: Array) -> "Factor":
        """From those vectors, end to end."""
        factor, end = cls(size, int(numbers[0])), 1
        sides = [rows.stop - rows.start for rows in factor._spans]
        for i, height in enumerate(sides):
            factor._tiles.append([])
            for width in sides[: i + 1]:
                start, end = end, end + height * width
                factor._tiles[i].append(numbers[start:end].reshape(height, width, order="F"))
        return factor

    def _forward(self, y: Array) -> list[Array]:
        """L⁻¹y, in a part for each row of tiles."""
        parts = [y[rows] for rows in self._spans]
        for i, row in enumerate(self._tiles):
            for j in range(i):
                parts[i] = blas.dgemm(-1.0, row[j], parts[j], 1.0, parts[i])
            parts[i] = blas.dtrsm(1.0, row[i], parts[i], lower=True)
        return parts

    def quadratic(self, y: Array) -> Array:
        """yᵀ (K + λI)⁻¹ y for each column, which is half the work of solving."""
        return np.sum([np.einsum("ij,ij->j", part, part) for part in self._forward(y)], axis=0)

    def solve(self, y: Array) -> Array:
        parts = self._forward(y)
        for i, row in reversed(list(enumerate(self._tiles))):
            parts[i] = blas.dtrsm(1.0, row[i], parts[i], lower=True, trans_a=True)
            for j in range(i):
                parts[j] = blas.dgemm(-1.0, row[j], parts[i], 1.0, parts[j], trans_a=True)
        return np.concatenate(parts)

    def log_det(self) -> float:
        return 2 * float(sum(np.log(row[-1].diagonal()).sum() for row in self._tiles))

    def smallest_eigenvalue(self) -> float:
        """By inverse iteration. A factorization can succeed on a singular matrix, by the luck of rounding."""
        probe = np.random.default_rng(0).standard_normal((self._size, 1))
        for _ in range(4):
            probe = self.solve(probe / np.abs(probe).max())
        return float(1 / np.abs(probe).max())
