"""Randomly pivoted partial Cholesky factorization (Chen et al. 2025)."""

from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit.matrices.base import Gram

_ROUNDS = 6  # of pivots; each may cost a pass over a store


class Pivoted(NamedTuple):
    """K ≈ F Fᵀ."""

    factor: Array  # Fᵀ
    left: Array | None  # the diagonal of K − F Fᵀ, or None if F Fᵀ is all of K
    pivots: Array  # more than the rank, if some of a round were alike


def pivoted(gram: Gram, noise: float, rank: int, rng: np.random.Generator) -> Pivoted:
    """`noise` is the size of an eigenvalue that rounding alone could make."""
    left, size = np.maximum(gram._diagonal(), 0), gram.shape[0]
    factor, filled, chosen = np.empty((rank, size)), 0, np.empty(0, int)
    while left.sum() > noise:
        if filled == rank:
            return Pivoted(factor, left, chosen)
        count = min(-(-rank // _ROUNDS), rank - filled, int(np.count_nonzero(left / left.sum())))
        pivots = np.sort(rng.choice(size, count, replace=False, p=left / left.sum()))
        rows, known = gram._block(pivots, np.arange(size)), factor[:filled, pivots].T
        for span in spans(size, 4096):
            rows[:, span] -= known @ factor[:filled, span]
        values, vectors = np.linalg.eigh(rows[:, pivots])
        keep = values > noise / 4
        if not keep.any():
            break
        new = factor[filled : filled + np.count_nonzero(keep)]
        np.matmul((vectors[:, keep] / np.sqrt(values[keep])).T, rows, out=new)
        left, filled = np.maximum(left - np.einsum("ij,ij->j", new, new), 0), filled + len(new)
        left[pivots], chosen = 0, np.r_[chosen, pivots]
    return Pivoted(factor[:filled], None, chosen)
