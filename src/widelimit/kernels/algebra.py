"""The operators on kernels, and what they make: sums, products and multiples."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, real_number, spans
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import Memory, require
from widelimit._util.progress import Progress, forwarding, tracked
from widelimit._util.rows import ModuleRows, Rows
from widelimit.engines.tiling import finite
from widelimit.kernels.base import BaseKernel, KernelLike, LearningKernel, digest
from widelimit.kernels.feature_form import FeatureForm
from widelimit.kernels.users import as_kernel

if TYPE_CHECKING:
    from torch import Tensor

_ONE_ROUNDING = 2.0**-53
_DEEPEST = 100  # computing, printing, copying and saving all recurse, and Python's stack is short


class PublicKernel(BaseKernel):
    """The base of every kernel that users hold. It adds `+`, `*` and positive factors to the interface."""

    __array_ufunc__ = None  # so that a NumPy number leaves `number * kernel` to the kernel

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


def _within(part: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(f"{part}."): value for key, value in settings.items() if key.startswith(f"{part}.")}


def _in_all_parts(capability: Callable[[BaseKernel], bool]) -> bool:
    return cast(bool, property(lambda self: all(map(capability, self._parts))))


class CompoundKernel(PublicKernel):
    """A frozen dataclass with kernels among its fields, as the user gave them. It can do what all of them can."""

    _part_names: ClassVar[tuple[str, ...]] = ("kernel",)
    _has_diagonal = _in_all_parts(lambda part: part._has_diagonal)
    _computes_triangle = _in_all_parts(lambda part: part._computes_triangle)
    _allows_card = _in_all_parts(lambda part: part._allows_card)
    _takes_unequal_sizes = _in_all_parts(lambda part: part._takes_unequal_sizes)

    @property
    def _has_dropout(self) -> bool:  # type: ignore[override]
        return any(part._has_dropout for part in self._parts)

    def fit(self, x: ArrayLike, *, memory: Memory = None) -> BaseKernel:
        """Fit those of its parts that need data, such as `PatchFeatures`.

        Args:
            x: The training samples, along the first axis.
            memory: The most that the call may allocate, such as `"2GB"`.

        Returns:
            A kernel of the same form, with those parts fitted. This one stays as it is.
        """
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

    @property
    def _depth(self) -> int:  # type: ignore[override]
        return 1 + max(part._depth for part in self._parts)

    def _with_parts(self, parts: Sequence[BaseKernel]) -> BaseKernel:
        pairs = zip(self._part_names, parts, strict=True)
        changes = {name: part._given for name, part in pairs if part._given is not vars(self)[name]}
        return replace(self, **changes) if changes else self  # type: ignore[type-var]

    def _with_leaves(self, change: Callable[[BaseKernel], BaseKernel]) -> BaseKernel:
        return self._with_parts([part._with_leaves(change) for part in self._parts])

    @property
    def settings(self) -> dict[str, float]:
        """Its own continuous settings, and those of its parts after their names, as in `first.sigma`."""
        parts = zip(self._part_names, self._parts, strict=True)
        inner = {f"{name}.{key}": value for name, part in parts for key, value in part.settings.items()}
        return self._own_settings | inner

    def _changed(self, values: Mapping[str, float]) -> BaseKernel:
        parts = zip(self._part_names, self._parts, strict=True)
        own = {key: values[key] for key in values.keys() & self._own_settings.keys()}
        changed = self._with_own_settings(own) if own else self
        return changed._with_parts([part._with_settings(_within(name, values)) for name, part in parts])

    @property
    def _own_settings(self) -> dict[str, float]:
        return {}

    def _with_own_settings(self, values: Mapping[str, float]) -> "CompoundKernel":
        return replace(self, **values)  # type: ignore[type-var]

    def _check_samples(self, name: str, x: Array) -> None:
        for part in self._parts:
            part._check_samples(name, x)

    def _pairs_per_entry(self, example: Array) -> int:
        return sum(part._pairs_per_entry(example) for part in self._parts)

    def _check_together(self, x1: Array, x2: Array) -> None:
        for part in self._parts:
            part._check_together(x1, x2)

    def _ignores_mirroring(self, input_shape: tuple[int, ...]) -> bool:
        return all(part._ignores_mirroring(input_shape) for part in self._parts)


class _Arithmetic(CompoundKernel):
    """What an operator makes of its two fields, entry by entry. It prints and pickles as that expression."""

    _operation: ClassVar[np.ufunc] = np.multiply
    _takes_any_inputs = _in_all_parts(lambda part: part._takes_any_inputs)

    def __post_init__(self) -> None:
        if self._depth > _DEEPEST:
            raise WidelimitError(
                f"Sums, products and multiples of kernels nest at most {_DEEPEST} deep, and each operator is a level. "
                "Group the terms, as in sum(kernels[:50]) + sum(kernels[50:100])."
            )

    def __repr__(self) -> str:
        left, right = vars(self).values()
        if self._operation is np.add:
            return f"{left!r} + {_bracketed(right, KernelSum)}"
        return f"{_bracketed(left, KernelSum)} * {_bracketed(right, _Arithmetic)}"

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        (left, right), method = vars(self).values(), "add" if self._operation is np.add else "mul"
        if isinstance(left, PublicKernel):
            return methodcaller(f"__{method}__", right), (left,)
        if isinstance(right, PublicKernel):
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

    def _torch(self, x1: Any, x2: Any, settings: Mapping[str, Any] | None, memory: Memory) -> "Tensor":
        from widelimit.kernels.in_torch import checked, finite, setting

        settings, parts = checked(self, settings), zip(self._part_names, self._parts, strict=True)
        own = [setting(self, name, settings) for name in self._own_settings]
        left, right = own + [
            part.torch(x1, x2, settings=_within(name, settings), memory=memory) for name, part in parts
        ]
        return finite(left + right if self._operation is np.add else left * right)

    def _bundled(self, name: str, x: object) -> Rows:
        return self._parts[0]._bundled(name, x)

    def _as_arrays(self, x1: Any, x2: Any) -> tuple[BaseKernel, Any, Any]:
        if not self._takes_any_inputs:
            return self, x1, x2
        parts, firsts, seconds = zip(*(part._as_arrays(x1, x2) for part in self._parts), strict=True)
        if whole := [pair for pair in zip(firsts, seconds, strict=True) if isinstance(pair[0], ModuleRows)]:
            return self, *whole[0]  # features want the samples themselves, and any module's kernel takes those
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

    def _column_groups(self, x: Array, memory: int) -> list[Array]:
        first, second = (part._column_groups(x, memory) for part in self._parts)
        return first and second and first + second


@dataclass(frozen=True, repr=False)
class ScaledKernel(_Arithmetic):
    """`factor * kernel`."""

    factor: float
    kernel: KernelLike

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "factor", real_number("A kernel's factor", self.factor, positive=True))

    @property
    def _own_settings(self) -> dict[str, float]:
        return {"factor": self.factor}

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

    def _column_groups(self, x: Array, memory: int) -> list[Array]:
        return [group * np.sqrt(self.factor) for group in self._parts[0]._column_groups(x, memory)]
