"""A user's function of (x1, x2), wrapped once, at the boundary."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from widelimit._util.checks import Array, real_array, real_number, spans
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import require
from widelimit._util.progress import Progress, tracked
from widelimit._util.ragged import Graph, Ragged
from widelimit._util.rows import SparseRows, dense, plain
from widelimit.kernels.base import FLOAT64_PRECISION, BaseKernel, KernelLike
from widelimit.kernels.feature_form import FeatureForm

_DENSE_BLOCK_BYTES = 1_000_000_000


def as_kernel(value: object) -> BaseKernel:
    """The one place where a user's kernel is judged."""
    if isinstance(value, BaseKernel):
        return value
    if not callable(value) or isinstance(value, type):
        raise WidelimitError(
            f"kernel must be a kernel, such as Kernel(net), Rbf(1.0) or a function of (x1, x2), not {value!r:.80}."
        )
    behind = getattr(getattr(value, "_matrix", None), "__self__", None)
    return _Proxy(value, behind) if isinstance(behind, BaseKernel) else _UsersKernel(value)


@dataclass(frozen=True)
class _UsersKernel(BaseKernel):
    """A function of (x1, x2), which may also have `diag`, `fingerprint`, `precision` and `transform`."""

    function: Any
    _computes_triangle = False
    _takes_unequal_sizes = True

    @property
    def _given(self) -> KernelLike:
        return self.function

    @property
    def fingerprint(self) -> str:
        if isinstance(fingerprint := getattr(self.function, "fingerprint", None), str):
            return fingerprint
        raise WidelimitError("A store needs the kernel to have a `fingerprint`: text that changes whenever it does.")

    @property
    def precision(self) -> float:
        return real_number("The kernel's precision", getattr(self.function, "precision", FLOAT64_PRECISION), minimum=0)

    @property
    def _has_diagonal(self) -> bool:  # type: ignore[override]
        return hasattr(self.function, "diag")

    def _check_together(self, x1: Array, x2: Array) -> None:
        """A function that was written for arrays of one shape might broadcast two shapes in silence."""
        if not (isinstance(x1, Ragged) or isinstance(x2, Ragged)):
            raise WidelimitError("Reshape or resize them to match.")

    def _compute_matrix(self, x1: Array, x2: Array | None, progress: Progress, memory: int) -> Array:
        others = x1 if x2 is None else x2
        down, across = _dense_spans(x1, memory), _dense_spans(others, memory)
        with tracked(progress, len(x1) * len(others)) as advance:
            if len(down) == len(across) == 1:
                advance((entries := self._entries(x1, x2)).size)
                return entries
            entries = np.empty((len(x1), len(others)))
            for rows, columns in itertools.product(down, across):
                entries[rows, columns] = self._entries(x1[rows], others[columns])
                advance(entries[rows, columns].size)
        return entries

    def _entries(self, x1: Array, x2: Array | None) -> Array:
        as_lists = isinstance(x1, Ragged) or isinstance(x2, Ragged)
        first = _as_floats(x1, as_lists)
        second = first if x2 is None else _as_floats(x2, as_lists)
        entries = np.array(real_array("The kernel's result", self.function(first, second)), np.float64, order="C")
        if entries.shape != (len(first), len(second)):
            raise WidelimitError(f"The kernel must return the shape {len(first), len(second)}, not {entries.shape}.")
        return entries

    def _compute_diagonal(self, x: Array, progress: Progress, memory: int) -> Array:
        if not self._has_diagonal:
            raise WidelimitError("This needs the kernel to have a method diag(x), which returns each k(x, x).")
        parts = (self.function.diag(_as_floats(x[rows])) for rows in _dense_spans(x, memory))
        with tracked(progress, len(x)) as advance:
            values = np.concatenate([real_array("The kernel's diagonal", part) for part in parts], dtype=np.float64)
            advance(len(x))
        if values.shape != (len(x),):
            raise WidelimitError("The kernel's diag must return a number of at least 0 for each sample.")
        return values

    def _column_groups(self, x: Array, memory: int) -> list[Array]:
        if not hasattr(self.function, "transform"):
            return []
        return [real_array("The kernel's features", self.function.transform(dense(x, "Your kernel", memory)))]


@dataclass(frozen=True)
class _Proxy(_UsersKernel):
    """An object that passes the attributes that it lacks to one of our kernels, and so has that one's capabilities."""

    behind: BaseKernel

    @property
    def _feature_form(self) -> FeatureForm | None:
        return self.behind._feature_form

    @property
    def _takes_unequal_sizes(self) -> bool:  # type: ignore[override]
        return self.behind._takes_unequal_sizes

    def _check_samples(self, name: str, x: Array) -> None:
        self.behind._check_samples(name, x)

    def _check_together(self, x1: Array, x2: Array) -> None:
        self.behind._check_together(x1, x2)

    def _fingerprint_on(self, example: Array) -> str:
        own = self.fingerprint
        return self.behind._fingerprint_on(example) if own == self.behind.fingerprint else own

    def _ignores_mirroring(self, input_shape: tuple[int, ...]) -> bool:
        return self.behind._ignores_mirroring(input_shape)

    def _with_leaves(self, change: Callable[[BaseKernel], BaseKernel]) -> BaseKernel:
        changed = self.behind._with_leaves(change)
        return self if changed is self.behind else changed


def _dense_spans(x: Array, memory: int) -> list[slice]:
    """A user's kernel gets arrays, so sparse samples go in blocks that leave it room to work."""
    if not isinstance(x, SparseRows):
        return [slice(None)]
    each, job = 64 * x.shape[1], f"Your kernel takes only dense data. Giving it samples of {x.shape[1]:,} values"
    require(each, memory, job, "Allow more memory, or use fewer columns.")
    return list(spans(len(x), min(memory, _DENSE_BLOCK_BYTES) // each or 1))


def _as_floats(x: Array, as_list: bool = False) -> Any:
    """Byte images would overflow in the user's own arithmetic."""
    if as_list or isinstance(x, Ragged):
        return [one if isinstance(one, Graph) else np.asarray(one, np.float64) for one in plain(x)]
    return np.asarray(dense(x, "Your kernel"), np.float64)
