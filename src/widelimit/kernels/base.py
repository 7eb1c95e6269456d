"""The kernel interface, with the kernels that its operators make: sums, products, multiples and a user's function."""

import hashlib
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import Any, ClassVar, Self, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, real_array, real_number, sample_pair, samples, spans
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import Memory, budget, require
from widelimit._util.progress import Progress, forwarding, tracked
from widelimit._util.rows import Rows, SparseRows, dense
from widelimit.engines.evaluator import Evaluator
from widelimit.engines.tiling import finite, kernel_diagonal, kernel_matrix
from widelimit.kernels.feature_form import FeatureForm

KernelLike: TypeAlias = Callable[..., ArrayLike]  # one of our kernels, or a user's function of (x1, x2)

FLOAT64_PRECISION = 1e-14
FLOAT32_PRECISION = 1e-6
_ONE_ROUNDING = 2.0**-53
_DENSE_BLOCK_BYTES = 1_000_000_000


class BaseKernel:
    """All that the library may ask of a kernel. The public members check their input, and the others trust it.

    A kernel defines `_compute_matrix` and `_compute_diagonal`, and overrides the capabilities that it has.
    """

    _has_diagonal = True
    _computes_triangle = True  # the matrix of one set of samples costs half of its entries
    _allows_card = True  # a solver may keep its entries on a GPU
    _takes_any_inputs = False  # its samples may be whatever a PyTorch module takes, and it defines `_bundled`
    __array_ufunc__ = None  # so that a NumPy number leaves `number * kernel` to the kernel

    def __call__(
        self, x1: ArrayLike, x2: ArrayLike | None = None, *, progress: Progress = None, memory: Memory = None
    ) -> Array:
        """The float64 matrix k(x1[i], x2[j]). Without `x2` it is k(x1, x1), and one triangle is computed."""
        kernel, first, second = self._as_arrays(x1, x2)
        return kernel._compute_matrix(*sample_pair(first, second), progress, budget(memory))

    def diag(self, x: ArrayLike, *, progress: Progress = None, memory: Memory = None) -> Array:
        """The entries k(x[i], x[i]), which equal the diagonal of k(x)."""
        kernel, rows, _ = self._as_arrays(x, None)
        return kernel._compute_diagonal(samples("x", rows), progress, budget(memory))

    @property
    def fingerprint(self) -> str:
        """Identifies the kernel as a function, whichever engine computes it."""
        return digest(self._identity())

    @property
    def precision(self) -> float:
        """The most rounding error of an entry k(x, x'), as a share of the larger of k(x, x) and k(x', x')."""
        return 1e-13

    def __add__(self, other: KernelLike) -> "KernelSum":
        if isinstance(other, numbers.Number):
            raise WidelimitError(f"Only a kernel can be added to a kernel, not {other!r}. A number may multiply one.")
        return KernelSum(self, other) if callable(other) else NotImplemented

    def __radd__(self, other: KernelLike | int) -> "BaseKernel":
        if callable(other):
            return KernelSum(other, self)
        # `sum` starts from 0.
        return self if isinstance(other, numbers.Real) and other == 0 else self + other  # type: ignore[operator]

    def __mul__(self, other: KernelLike | float) -> "KernelProduct | ScaledKernel":
        if callable(other):
            return KernelProduct(self, other)
        return ScaledKernel(other, self) if isinstance(other, numbers.Number) else NotImplemented

    def __rmul__(self, other: KernelLike | float) -> "KernelProduct | ScaledKernel":
        return KernelProduct(other, self) if callable(other) else self.__mul__(other)

    def _matrix(self, x1: Array, x2: Array | None, progress: Progress, memory: int) -> Array:
        """The call, for checked samples. A subclass that has replaced the public call still gets to answer."""
        if type(self).__call__ is not BaseKernel.__call__:
            return self(x1, x2, progress=progress, memory=max(memory, 1))
        return self._compute_matrix(x1, x2, progress, max(memory, 1))

    def _diagonal(self, x: Array, progress: Progress, memory: int) -> Array:
        """`diag`, for checked samples."""
        if type(self).diag is not BaseKernel.diag:
            # An override that only a model's error bars ever called need not take the options.
            plain = len(inspect.signature(self.diag).parameters) == 1
            return self.diag(x) if plain else self.diag(x, progress=progress, memory=max(memory, 1))
        return self._compute_diagonal(x, progress, max(memory, 1))

    def _compute_matrix(self, x1: Array, x2: Array | None, progress: Progress, memory: int) -> Array:
        """A new array, which counts towards `memory`. The last report of `progress` is of all the work."""
        raise NotImplementedError

    def _compute_diagonal(self, x: Array, progress: Progress, memory: int) -> Array:
        raise NotImplementedError

    def _identity(self) -> str:
        return repr(self)

    def _fingerprint_on(self, example: Array) -> str:
        """What a store files it under. A user's module is known best by what it does to a sample."""
        return self.fingerprint

    @property
    def _given(self) -> KernelLike:
        """What `as_kernel` made it from."""
        return self

    def _with_leaves(self, change: "Callable[[BaseKernel], BaseKernel]") -> "BaseKernel":
        """With `change` applied to each kernel in it that has no parts."""
        return change(self)

    @property
    def _terms(self) -> "Sequence[BaseKernel]":
        """The kernels whose sum it is, if any."""
        return ()

    @property
    def _feature_form(self) -> FeatureForm | None:
        return None

    def _column_count(self, example: Array, memory: int) -> int | None:
        """If it is the inner product of columns that are cheap enough to compute all at once."""
        return None

    def _float64_columns(self, x: Array, memory: int) -> Array:
        raise NotImplementedError

    def _ignores_mirroring(self, input_shape: tuple[int, ...]) -> bool:
        """Whether k(mirror x, mirror x') = k(x, x') for all images of this shape."""
        return False

    def _bundled(self, name: str, x: object) -> Rows:
        """A module's inputs, checked."""
        raise NotImplementedError

    def _as_arrays(self, x1: Any, x2: Any) -> "tuple[BaseKernel, Any, Any]":
        """A kernel and inputs with the same matrix, where the inputs are no more than arrays."""
        return self, x1, x2


class LearningKernel(BaseKernel):
    """It has to be fitted to samples. What it learns is named arrays, which stores and model files keep."""

    _learned: tuple[tuple[str, Array], ...]  # empty until then

    def fit(self, x: ArrayLike, *, memory: Memory = None) -> Self:
        """A new kernel, which has learned from a seeded sample of these inputs."""
        checked = samples("x", x)
        return self._with(self._learn(checked[self._examples(checked)], budget(memory)))

    def _examples(self, x: Array) -> Array:
        """The rows that it learns from."""
        raise NotImplementedError

    def _learning_bytes(self, x: Array) -> int:
        raise NotImplementedError

    def _learn(self, examples: Array, memory: int) -> dict[str, Array]:
        raise NotImplementedError

    def _with(self, arrays: dict[str, Array]) -> Self:
        raise NotImplementedError


class TiledKernel(BaseKernel):
    """An engine computes it."""

    def _evaluator(self, input_shape: tuple[int, ...]) -> Evaluator:
        raise NotImplementedError

    def _compute_matrix(self, x1: Array, x2: Array | None, progress: Progress, memory: int) -> Array:
        return kernel_matrix(self._evaluator(x1.shape[1:]), x1, x2, progress, memory)

    def _compute_diagonal(self, x: Array, progress: Progress, memory: int) -> Array:
        return kernel_diagonal(self._evaluator(x.shape[1:]), x, progress, memory)


def as_kernel(value: object) -> BaseKernel:
    """The one place where a user's kernel is judged."""
    if isinstance(value, BaseKernel):
        return value
    if not callable(value) or isinstance(value, type):
        raise WidelimitError(
            f"kernel must be a kernel, such as Kernel(net), Rbf(1.0) or a function of (x1, x2), not {value!r:.80}."
        )
    return _UsersKernel(value)


def takes_any_inputs(value: object) -> bool:
    """Of an estimator's setting, which need not be a kernel."""
    return isinstance(value, BaseKernel) and value._takes_any_inputs


@dataclass(frozen=True)
class _UsersKernel(BaseKernel):
    """A function of (x1, x2), which may also have `diag`, `fingerprint`, `precision` and `transform`."""

    function: Any
    _computes_triangle = False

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
        first = _as_floats(x1)
        second = first if x2 is None else _as_floats(x2)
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

    def _column_count(self, example: Array, memory: int) -> int | None:
        return self._float64_columns(example, memory).shape[1] if hasattr(self.function, "transform") else None

    def _float64_columns(self, x: Array, memory: int) -> Array:
        columns = self.function.transform(dense(x, "Your kernel", memory))
        return np.asarray(real_array("The kernel's features", columns), np.float64)


def _dense_spans(x: Array, memory: int) -> list[slice]:
    """A user's kernel gets arrays, so sparse samples go in blocks that leave it room to work."""
    if not isinstance(x, SparseRows):
        return [slice(None)]
    each, job = 64 * x.shape[1], f"Your kernel takes only dense data. Giving it samples of {x.shape[1]:,} values"
    require(each, memory, job, "Allow more memory, or use fewer columns.")
    return list(spans(len(x), min(memory, _DENSE_BLOCK_BYTES) // each or 1))


def _as_floats(x: Array) -> Array:
    """Byte images would overflow in the user's own arithmetic."""
    return np.asarray(dense(x, "Your kernel"), np.float64)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _in_all_parts(capability: Callable[[BaseKernel], bool]) -> bool:
    return cast(bool, property(lambda self: all(map(capability, self._parts))))


class CompoundKernel(BaseKernel):
    """A frozen dataclass with kernels among its fields, as the user gave them. It can do what all of them can."""

    _part_names: ClassVar[tuple[str, ...]] = ("kernel",)
    _has_diagonal = _in_all_parts(lambda part: part._has_diagonal)
    _computes_triangle = _in_all_parts(lambda part: part._computes_triangle)
    _allows_card = _in_all_parts(lambda part: part._allows_card)

    def __post_init__(self) -> None:
        self._parts  # noqa: B018

    def fit(self, x: ArrayLike, *, memory: Memory = None) -> BaseKernel:
        """This kernel, with those of its parts that need data fitted to the samples."""
        return self._with_leaves(lambda leaf: leaf.fit(x, memory=memory) if isinstance(leaf, LearningKernel) else leaf)

    @property
    def fingerprint(self) -> str:
        """Identifies the kernel as a function."""
        return self._fingerprint_from([part.fingerprint for part in self._parts])

    def _fingerprint_on(self, example: Array) -> str:
        return self._fingerprint_from([part._fingerprint_on(example) for part in self._parts])

    def _fingerprint_from(self, parts: list[str]) -> str:
        raise NotImplementedError

    @property
    def _parts(self) -> list[BaseKernel]:
        return [as_kernel(vars(self)[name]) for name in self._part_names]

    def _with_parts(self, parts: Sequence[BaseKernel]) -> BaseKernel:
        pairs = zip(self._part_names, parts, strict=True)
        changes = {name: part._given for name, part in pairs if part._given is not vars(self)[name]}
        return replace(self, **changes) if changes else self  # type: ignore[type-var]

    def _with_leaves(self, change: Callable[[BaseKernel], BaseKernel]) -> BaseKernel:
        return self._with_parts([part._with_leaves(change) for part in self._parts])

    def _ignores_mirroring(self, input_shape: tuple[int, ...]) -> bool:
        return all(part._ignores_mirroring(input_shape) for part in self._parts)


class _Arithmetic(CompoundKernel):
    """What an operator makes of its two fields, entry by entry. It prints and pickles as that expression."""

    _operation: ClassVar[np.ufunc] = np.multiply
    _takes_any_inputs = _in_all_parts(lambda part: part._takes_any_inputs)

    def __repr__(self) -> str:
        left, right = vars(self).values()
        if self._operation is np.add:
            return f"{left!r} + {_bracketed(right, KernelSum)}"
        return f"{_bracketed(left, KernelSum)} * {_bracketed(right, _Arithmetic)}"

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        (left, right), method = vars(self).values(), "add" if self._operation is np.add else "mul"
        if isinstance(left, BaseKernel):
            return methodcaller(f"__{method}__", right), (left,)
        if isinstance(right, BaseKernel):
            return methodcaller(f"__r{method}__", left), (right,)
        return type(self), (left, right)

    @property
    def precision(self) -> float:
        """The rounding error of an entry, as a share of the largest entry. Those of the parts add up."""
        return max(sum(part.precision for part in self._parts), _ONE_ROUNDING)

    def _apply(self, values: Array, other: Array | float) -> Array:
        with np.errstate(over="ignore"):
            self._operation(values, other, out=values)
        finite(np.array([values.min(), values.max()]))  # a mask of all entries would take memory
        return values

    def _bundled(self, name: str, x: object) -> Rows:
        return self._parts[0]._bundled(name, x)

    def _as_arrays(self, x1: Any, x2: Any) -> tuple[BaseKernel, Any, Any]:
        if not self._takes_any_inputs:
            return self, x1, x2
        parts, firsts, seconds = zip(*(part._as_arrays(x1, x2) for part in self._parts), strict=True)
        return self._with_parts(parts), firsts[0], seconds[0]


def _bracketed(value: object, kind: type) -> str:
    return f"({value!r})" if isinstance(value, kind) else repr(value)


@dataclass(frozen=True, repr=False)
class _Pair(_Arithmetic):
    first: KernelLike
    second: KernelLike
    _part_names = ("first", "second")

    def _fingerprint_from(self, parts: list[str]) -> str:
        return digest(f"{self._operation.__name__} {parts}")

    def _compute_matrix(self, x1: Array, x2: Array | None, progress: Progress, memory: int) -> Array:
        """The second kernel comes in tiles, as large as fit beside the first one's matrix."""
        (first, second), others = self._parts, x1 if x2 is None else x2
        size = len(x1) * len(others)
        room, job = memory - 8 * size, f"A {len(x1):,} × {len(others):,} kernel matrix"
        require(8 * size + 32, memory, job, "Use fewer samples at a time, or allow more memory.")
        width = min(len(others), max(math.isqrt(room // 32), room // (32 * len(x1))))
        with tracked(progress, 2 * size) as advance:
            result = first._matrix(x1, x2, forwarding(advance, size), memory)
            for rows in spans(len(x1), width if x2 is None else room // (32 * width)):
                for columns in spans(rows.stop if x2 is None else len(x2), width):
                    tile, square = result[rows, columns], x2 is None and rows == columns
                    twice = x2 is None and not square
                    report = forwarding(advance, tile.size * (1 + twice))
                    self._apply(tile, second._matrix(x1[rows], None if square else others[columns], report, room))
                    if twice:
                        result[columns, rows] = tile.T
        return result

    def _compute_diagonal(self, x: Array, progress: Progress, memory: int) -> Array:
        first, second = self._parts
        with tracked(progress, 2 * len(x)) as advance:
            result = first._diagonal(x, forwarding(advance, len(x)), memory)
            return self._apply(result, second._diagonal(x, forwarding(advance, len(x)), memory - result.nbytes))


class KernelProduct(_Pair):
    """`first * second`."""


class KernelSum(_Pair):
    """`first + second`."""

    _operation = np.add

    @property
    def _terms(self) -> Sequence[BaseKernel]:
        return self._parts

    def _column_count(self, example: Array, memory: int) -> int | None:
        first, second = (part._column_count(example, memory) for part in self._parts)
        return first and second and first + second

    def _float64_columns(self, x: Array, memory: int) -> Array:
        return np.hstack([part._float64_columns(x, memory) for part in self._parts])


@dataclass(frozen=True, repr=False)
class ScaledKernel(_Arithmetic):
    """`factor * kernel`."""

    factor: float
    kernel: KernelLike

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "factor", real_number("A kernel's factor", self.factor, positive=True))

    def _fingerprint_from(self, parts: list[str]) -> str:
        return digest(f"{self.factor!r} * {parts}")

    def _compute_matrix(self, x1: Array, x2: Array | None, progress: Progress, memory: int) -> Array:
        return self._apply(self._parts[0]._matrix(x1, x2, progress, memory), self.factor)

    def _compute_diagonal(self, x: Array, progress: Progress, memory: int) -> Array:
        return self._apply(self._parts[0]._diagonal(x, progress, memory), self.factor)

    @property
    def _feature_form(self) -> FeatureForm | None:
        form = self._parts[0]._feature_form
        return form and form.times(self.factor)

    def _column_count(self, example: Array, memory: int) -> int | None:
        return self._parts[0]._column_count(example, memory)

    def _float64_columns(self, x: Array, memory: int) -> Array:
        return math.sqrt(self.factor) * self._parts[0]._float64_columns(x, memory)
