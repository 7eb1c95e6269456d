"""Samples that are not one array. They have as much of an array's interface as cutting them into tiles needs."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from widelimit._util.errors import WidelimitError
from widelimit._util.memory import Memory, budget, require

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Picks: TypeAlias = slice | list[int] | np.ndarray


class Rows:
    """An index picks samples, and a single number gives a set of one."""

    ndim = 2

    @property
    def plain(self) -> Any:
        """The samples in the form that users know."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        raise NotImplementedError

    def contents(self) -> Iterator[bytes]:
        """For each sample, bytes that are equal just where the values are."""
        raise NotImplementedError

    def _picked(self, rows: Picks) -> Self:
        raise NotImplementedError

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | np.integer | Picks) -> Self:
        return self._picked([int(rows)] if isinstance(rows, int | np.integer) else rows)

    def copy(self) -> Self:
        return self[np.arange(len(self))]


class ModuleRows(Rows):
    """Whatever a PyTorch module takes. Only the module can judge them."""

    def groups(self) -> Iterator[tuple[Picks, Any]]:
        """Samples that can be one batch: their places, and that batch."""
        yield slice(None), self.plain


@dataclass(frozen=True, eq=False)
class SparseRows(Rows):
    """`np.asarray` makes them dense, so code that knows only arrays is right on them, a block at a time."""

    matrix: "csr_array"  # in float64, with sorted indices, no duplicates and no stored 0

    @classmethod
    def of(cls, name: str, values: object) -> Self:
        """From any format. `values` stays as it is, and shares its arrays if they are in the right form."""
        from scipy.sparse import csr_array

        try:
            matrix = csr_array(values)
            matrix.check_format()  # SciPy's loops trust the indices
        except ValueError as error:
            raise WidelimitError(f"{name} is not a valid sparse matrix: {error}.") from None
        if not (matrix.has_canonical_format and matrix.data.all()):
            matrix = matrix.copy()
            matrix.sum_duplicates()
            matrix.eliminate_zeros()
        return cls(matrix.astype(np.float64, copy=False))

    @property
    def plain(self) -> "csr_array":
        return self.matrix

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.matrix.shape[0]), int(self.matrix.shape[1])

    @property
    def nbytes(self) -> int:
        return self.matrix.data.nbytes + self.matrix.indices.nbytes + self.matrix.indptr.nbytes

    def contents(self) -> Iterator[bytes]:
        edges, columns, values = self.matrix.indptr.tolist(), self.matrix.indices, self.matrix.data
        return (nonzero_content(columns[at], values[at]) for at in map(slice, edges, edges[1:]))

    def _picked(self, rows: Picks) -> Self:
        return type(self)(self.matrix[rows])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(dense(self, "This"), dtype)


def nonzero_content(columns: np.ndarray, values: np.ndarray) -> bytes:
    return columns.astype("<i8").tobytes() + values.tobytes()


def real_numbers(place: str, values: object) -> np.ndarray:
    """A part of one sample, in its own dtype."""
    if np.ma.is_masked(values):
        raise WidelimitError(f"{place} has masked values. Fill them in.")
    try:
        array = np.asarray(values)
        array = array.astype(np.float64) if array.dtype == object else array
    except (ValueError, TypeError, RuntimeError) as error:
        raise WidelimitError(f"{place} must be an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise WidelimitError(f"{place} must hold real numbers, not {array.dtype.name} values. Convert it first.")
    return array


def not_finite(name: str, value: float, sample: int) -> WidelimitError:
    return WidelimitError(
        f"{name} contains {'NaN' if np.isnan(value) else 'infinity'}, first in sample {sample} (counting from 0). "
        "Remove those samples or fill in the values."
    )


def is_sparse(values: object) -> bool:
    """Whether it is one of SciPy's sparse matrices or arrays."""
    if not hasattr(values, "toarray"):  # spares the import
        return False
    from scipy.sparse import issparse

    return issparse(values)


def is_dataset(values: object) -> bool:
    """Whether it is one of PyTorch's Datasets or DataLoaders."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(values, data.Dataset | data.DataLoader)


def plain(x: Any) -> Any:
    return x.plain if isinstance(x, Rows) else x


def dense(x: Any, user: str, memory: Memory = None) -> Any:
    """`x`, as an array if it is sparse. `user` names what cannot do without that."""
    if not is_sparse(matrix := plain(x)):
        return x
    job = f"{user} takes only dense data. The sparse matrix of {' × '.join(f'{size:,}' for size in x.shape)} values"
    size, remedy = matrix.dtype.itemsize * math.prod(map(int, x.shape)), "Allow more memory, or use fewer columns."
    require(size, budget(memory), f"{job}, made dense,", remedy)
    return matrix.toarray(order="C") if matrix.ndim == 2 else matrix.toarray()
