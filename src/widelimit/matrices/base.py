"""The interface of every Gram matrix, and its simplest form."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, real_array, spans
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import budget, require
from widelimit._util.progress import Progress, tracked
from widelimit.matrices.feature_table import FeatureTable
from widelimit.matrices.indexing import as_slice, gathered


class Root(NamedTuple):
    """Φ in K = ΦΦᵀ."""

    width: int
    rows: Callable[[slice], Array]  # a new float64 array


class Gram:
    """A kernel matrix that need not be in memory. `gram` makes one.

    `g @ v` multiplies it by an array of shape (n2,) or (n2, c), and `np.asarray(g)` gives all of it.

    Attributes:
        shape: (n1, n2), the numbers of the rows' and of the columns' samples.

    Examples:
        >>> import widelimit as wl
        >>> g = wl.gram(wl.Rbf(1.0), [[0.0], [1.0], [2.0]])
        >>> g.shape, g.diagonal()
        ((3, 3), array([1., 1., 1.]))
        >>> g.block([0], [1, 2]).round(4)  # e^(−1/2) and e^(−2)
        array([[0.6065, 0.1353]])
    """

    shape: tuple[int, int]
    _symmetric: bool
    _spare_bytes: int  # what its memory budget leaves for a solver
    _most_gathered: int | None = None  # on a cluster: the bytes of entries that a solver may hold here unasked
    _features: FeatureTable | None = None  # of the columns' samples, if the entries come from features

    _known_diagonal: Array | None = None
    __array_ufunc__ = None  # so that `v @ g` is an error, and does not build the whole matrix unasked

    @property
    def precision(self) -> float:
        """The rounding error of its coarsest entries, as a share of the largest entry."""
        raise NotImplementedError

    def compute(self, *others: "Gram", progress: Progress = None) -> Self:
        """Compute now every entry that will be kept, in memory or in the store.

        Args:
            *others: Matrices to compute too. Stored ones of one `SmallNetworks` then share the features of their
                common samples.
            progress: True for a bar, or a function of (done, total).

        Returns:
            This matrix.
        """
        if not all(isinstance(other, Gram) for other in others):
            raise WidelimitError("compute takes other matrices from gram. Pass progress by its name.")
        self._compute(progress, others)
        for at, other in enumerate(others, 1):
            other._compute(progress, others[at:])
        return self

    def diagonal(self) -> Array:
        """The diagonal of the matrix of one set of samples.

        Returns:
            A float64 array of shape (n,).
        """
        if not self._symmetric:
            raise WidelimitError("Only the Gram matrix of one set of samples has a diagonal. Use gram(kernel, x).")
        return self._diagonal().copy()

    def block(self, rows: ArrayLike | slice, columns: ArrayLike | slice) -> Array:
        """The entries at these rows and columns.

        Args:
            rows: A slice, a list of indices or a mask.
            columns: The same.

        Returns:
            A new float64 array of shape (rows, columns).
        """
        try:
            chosen = [np.arange(size)[at].reshape(-1) for size, at in zip(self.shape, (rows, columns), strict=True)]  # type: ignore[index]
        except IndexError as error:
            raise WidelimitError(f"The block is not inside a matrix of shape {self.shape}: {error}.") from None
        size = len(chosen[0]), len(chosen[1])
        remedy = "Multiply with it or solve with it instead, or take a smaller block."
        require(8 * size[0] * size[1], budget(None), f"An array of {size[0]:,} × {size[1]:,} entries", remedy)
        return self._block(*chosen) if all(size) else np.empty(size)

    def __matmul__(self, v: ArrayLike) -> Array:
        vectors = np.asarray(real_array("v", v), np.float64)
        if vectors.ndim > 2 or len(vectors) != self.shape[1]:
            raise WidelimitError(f"A matrix of shape {self.shape} cannot multiply an array of shape {vectors.shape}.")
        return self._product(vectors.reshape(len(vectors), -1)).reshape(self.shape[0], *vectors.shape[1:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.block(slice(None), slice(None)), dtype)

    def __repr__(self) -> str:
        return f"<Gram of shape {self.shape}>"

    @property
    def _root(self) -> Root | None:
        return None

    def _compute(self, progress: Progress, others: Sequence["Gram"] = ()) -> None:
        """It may do some of the work of the `others` on the way."""
        with tracked(progress, 1) as advance:
            advance(1)

    def _diagonal(self) -> Array:
        if self._known_diagonal is None:
            self._known_diagonal = self._compute_diagonal()
        return self._known_diagonal

    def _compute_diagonal(self) -> Array:
        raise NotImplementedError

    def _product(self, vectors: Array, progress: Progress = None) -> Array:
        raise NotImplementedError

    def _blocks(self, requests: Sequence[tuple[Array, Array]]) -> list[Array]:
        """New arrays for several (rows, columns) at once, since each request may cost a pass over a store."""
        raise NotImplementedError

    def _block(self, rows: Array, columns: Array) -> Array:
        return self._blocks([(rows, columns)])[0]


class ArrayGram(Gram):
    """A symmetric matrix that the caller already holds."""

    def __init__(self, matrix: Array, precision: float, spare_bytes: int) -> None:
        self._matrix, self._precision, self._spare_bytes = matrix, precision, spare_bytes
        self.shape, self._symmetric = (len(matrix), len(matrix)), True

    @classmethod
    def checked(cls, name: str, matrix: Array, precision: float, spare_bytes: int) -> Self:
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
            raise WidelimitError(f"{name} must be a square kernel matrix, but has shape {matrix.shape}.")
        tolerance = max(10 * precision, 1e-5) * np.abs(matrix.diagonal().astype(float)).max()
        for rows in spans(len(matrix), 64):
            if np.abs(np.subtract(matrix[rows], matrix[:, rows].T, dtype=float)).max() > tolerance:
                raise WidelimitError(
                    f"{name} is not symmetric. Pass the kernel of the training samples with themselves."
                )
        return cls(matrix, precision, spare_bytes)

    @property
    def precision(self) -> float:
        return self._precision

    def _compute_diagonal(self) -> Array:
        return self._matrix.diagonal().astype(np.float64)

    def _product(self, vectors: Array, progress: Progress = None) -> Array:
        # By strips, so that a float32 matrix is never converted whole.
        return np.concatenate([self._matrix[rows] @ vectors for rows in spans(self.shape[0], 256)])

    def _blocks(self, requests: Sequence[tuple[Array, Array]]) -> list[Array]:
        parts = (gathered(self._matrix, as_slice(rows), as_slice(columns)) for rows, columns in requests)
        return [np.array(part, np.float64, order="C") for part in parts]
