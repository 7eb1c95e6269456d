"""Block Lanczos with full reorthogonalization: a matrix's projection on a growing Krylov space."""

import numpy as np

from widelimit._util.checks import Array
from widelimit.matrices.base import Gram
from widelimit.solvers.spectrum import eigh_bytes


def krylov_bytes(size: int, capacity: int) -> int:
    """With an eigendecomposition of the projection."""
    return 8 * capacity * (size + capacity) + eigh_bytes(capacity)


class Krylov:
    """The span of the columns of `start`, K · start, K² · start, ..., up to `capacity` vectors."""

    def __init__(self, gram: Gram, start: Array, capacity: int) -> None:
        self._gram, self._basis = gram, np.empty((capacity, gram.shape[0]))
        self._projected = np.zeros((capacity, capacity))
        self.last = slice(0, 0)  # the newest block of the basis
        sizes = np.linalg.norm(start, axis=0)
        self.next = _beyond(self.basis, start / np.where(sizes > 0, sizes, 1), 1e-14)

    @property
    def basis(self) -> Array:
        """Q, as orthonormal rows."""
        return self._basis[: self.last.stop]

    @property
    def projected(self) -> Array:
        """The lower triangle of Q K Qᵀ, which is all that eigh reads."""
        return self._projected[: self.last.stop, : self.last.stop]

    @property
    def is_complete(self) -> bool:
        """Whether K maps the space into itself."""
        return not self.next.shape[1]

    @property
    def can_grow(self) -> bool:
        return not self.is_complete and self.last.stop + self.next.shape[1] <= len(self._basis)

    def grow(self) -> Array:
        """Add the `next` block, and return K times it."""
        self.last = slice(self.last.stop, self.last.stop + self.next.shape[1])
        self._basis[self.last], image = self.next.T, self._gram._product(self.next)
        self.projected[self.last] = (self.basis @ image).T
        floor = 1e-15 * np.abs(self._projected.diagonal()).sum()
        self.next = _beyond(self.basis, image, floor)[:, : len(image) - self.last.stop]
        return image


def _beyond(basis: Array, vectors: Array, floor: float) -> Array:
    """Orthonormal columns for the part of `vectors`, stronger than `floor`, that the rows of `basis` do not span."""
    for least in (floor, 0.5):  # a weak part is mostly rounding error, and no longer orthogonal once it is scaled up
        vectors = vectors - basis.T @ (basis @ vectors)
        left, singular, _ = np.linalg.svd(vectors - basis.T @ (basis @ vectors), full_matrices=False)
        vectors = left[:, singular > least]
    return vectors
