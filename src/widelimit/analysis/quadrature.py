"""A kernel matrix as weighted eigenvalues: all of them, or the few that Lanczos lets stand for the rest."""

from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.memory import require
from widelimit._util.progress import Progress, tracked
from widelimit.matrices.base import Gram
from widelimit.solvers.lanczos import Krylov, krylov_bytes
from widelimit.solvers.spectrum import Spectrum, eigh_bytes
from widelimit.solvers.system import noise_level

_PROBES = 32
_RESIDUAL = 1e-3  # of an eigenvalue that counts as found, as a share of it
_LIVE_BLOCKS = 10  # beside the basis


class Rule(NamedTuple):
    """tr f(K) = Σ counts · f(values), and vᵀ f(K) v = Σ parts² · f(values) for each of the given vectors v."""

    values: Array  # descending, and 0 where they are only rounding error
    counts: Array
    parts: Array  # a column for each vector


class Decomposition(NamedTuple):
    values: Array  # the largest eigenvalues, as far as they are known
    rules: tuple[Rule, ...]  # one that is exact, or two that err to opposite sides
    noise: float  # the size of the eigenvalues that rounding alone produces


def by_eigh(gram: Gram, vectors: Array, memory: int, progress: Progress) -> Decomposition:
    size = gram.shape[0]
    remedy = 'Allow more memory, or use the method "lanczos".'
    require(eigh_bytes(size), memory, f"The eigenvalues of {size:,} rows", remedy)
    matrix = gram.compute(progress=progress)._block(np.arange(size), np.arange(size))
    return _whole(Spectrum.of(matrix, noise_level(matrix.diagonal(), gram.precision)), vectors)


def _whole(spectrum: Spectrum, vectors: Array) -> Decomposition:
    return Decomposition(spectrum.values[::-1], (_rule(spectrum, vectors, len(vectors), len(vectors)),), spectrum.noise)


def lanczos_vectors(columns: int, steps: int) -> int:
    return steps * (_PROBES + columns)


def by_lanczos(gram: Gram, vectors: Array, memory: int, progress: Progress, *, steps: int, seed: int) -> Decomposition:
    """Stochastic Lanczos quadrature (Ubaru et al. 2017), in which the eigenvalues that were found count exactly once.

    Gauss's rule is the matrix's projection on the Krylov space. Radau's is its Nyström approximation from that space.
    """
    size, columns = vectors.shape
    capacity = min(size, lanczos_vectors(columns, steps))
    needed = krylov_bytes(size, capacity) + 8 * capacity**2 + 8 * size * lanczos_vectors(columns, _LIVE_BLOCKS)
    require(needed, memory, f"{steps} steps of Lanczos on {size:,} rows", "Allow more memory, or use fewer steps.")
    start = np.hstack([vectors, np.random.default_rng(seed).standard_normal((size, _PROBES))])
    space = Krylov(gram.compute(progress=progress is True), start, capacity)
    with tracked(progress, capacity, "Lanczos") as advance:
        while space.can_grow:
            advance((image := space.grow()).shape[1])
        advance(capacity - len(space.basis))

    gauss, inside = Spectrum.of(space.projected, noise_level(gram._diagonal(), gram.precision)), space.basis @ start
    if len(inside) == size:
        return _whole(gauss, inside[:, :columns])
    values, leaving = gauss.values[::-1], (space.next.T @ image) @ gauss.vectors[space.last]  # of K · each Ritz vector
    found, counted = _found(values, np.hypot.reduce(leaving, axis=0, initial=0)[::-1], gauss.noise)
    corner = (leaving * gauss.inverse_values(0)) @ leaving.T
    radau = Spectrum.of(np.block([[np.diag(gauss.values), leaving.T], [leaving, corner]]), gauss.noise)
    extended = np.pad(gauss.vectors.T @ inside, ((0, len(corner)), (0, 0)))
    rules = _rule(gauss, inside, counted, size), _rule(radau, extended, counted, size)
    return Decomposition(values[:found], rules, gauss.noise)


def _found(values: Array, residuals: Array, noise: float) -> tuple[int, int]:
    """How many of the largest Ritz values are eigenvalues, and of how many the number of copies is known too.

    Lanczos finds as many copies of an eigenvalue as it has probes, however many there are.
    """
    slack = _RESIDUAL * values + noise
    first_doubtful = np.argmax(np.r_[residuals > slack, True])
    repeated = np.r_[values[: 1 - _PROBES] - values[_PROBES - 1 :] <= 2 * slack[: 1 - _PROBES], [False] * (_PROBES - 1)]
    first_repeated = np.argmax(np.r_[repeated, True])
    return int(min(first_doubtful, first_repeated + _PROBES)), int(min(first_doubtful, first_repeated))


def _rule(spectrum: Spectrum, vectors: Array, counted: int, size: int) -> Rule:
    """The `counted` largest values stand for themselves. For any others, `vectors` must end in the probes."""
    values, parts, counts = spectrum.values[::-1], (spectrum.vectors.T @ vectors)[::-1], np.ones(len(spectrum.values))
    if counted < size:
        parts, shares = parts[:, :-_PROBES], np.square(parts[counted:, -_PROBES:]).sum(axis=1)
        counts[counted:] = (size - counted) * shares / shares.sum()
    return Rule(np.where(values > spectrum.noise, values, 0), counts, parts)
