"""Kernels that are a function of explicit features, which cost time per sample and not per pair."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from widelimit._util.checks import Array
from widelimit.engines.tiling import finite

Finish: TypeAlias = Callable[[Array, Array, Array], object]
_LARGEST_GAIN = 1e12  # of an entry, which leaves the range of float32 room for the features' own size


class FeatureMap(Protocol):
    @property
    def fingerprint(self) -> str: ...

    @property
    def _odd_from(self) -> int | None:
        """If mirroring an image negates its columns from this one on, and leaves the others alone."""

    def _column_blocks(self, input_shape: tuple[int, ...]) -> list[slice]:
        """The runs of columns that can be computed on their own."""

    def _columns(self, x: Array, block: slice, memory: int) -> Array:
        """One block, in float32. `memory` is for the work, beyond the result."""


class FeatureForm(NamedTuple):
    """k(x, x') = finish(φ·φ', φ·φ, φ'·φ'), or just φ·φ'. `finish` overwrites its first argument."""

    map: FeatureMap
    # The matrix of a kernel that has such a form, from the code that streams features, which builds on this folder.
    matrix: Callable[..., Array]
    finish: Finish | None = None
    diagonal: Callable[[Array], Array] = np.asarray  # k(x, x) from φ·φ
    # If set, the kernel has a second term, in which the columns of x' from this one on are negated.
    odd_from: int | None = None

    def then(self, finish: Finish, diagonal: Callable[[Array], Array]) -> "FeatureForm":
        """The form of a function of this kernel's entry and its two diagonal entries."""
        if self.finish is None:
            return self._replace(finish=finish, diagonal=diagonal)
        return self._replace(finish=partial(self._finish_then, finish), diagonal=partial(self._diagonal_then, diagonal))

    def _finish_then(self, outer: Finish, cov: Array, var1: Array, var2: Array) -> None:
        assert self.finish
        self.finish(cov, var1, var2)
        outer(cov, self.diagonal(var1), self.diagonal(var2))

    def _diagonal_then(self, outer: Callable[[Array], Array], norms: Array) -> Array:
        return outer(self.diagonal(norms))

    def times(self, factor: float) -> "FeatureForm":
        inner, gain = (
            (self.map.inner, factor * self.map.factor) if isinstance(self.map, _Scaled) else (self.map, factor)
        )
        if self.finish is None and 1 / _LARGEST_GAIN < gain < _LARGEST_GAIN:
            return self._replace(map=_Scaled(inner, gain))
        return self.then(partial(_multiply, factor), partial(np.multiply, factor))

    def plus(self, other: "FeatureForm") -> "FeatureForm | None":
        return None if self.finish or other.finish else self._replace(map=_Joined(self.map, other.map))


def _multiply(factor: float, cov: Array, var1: Array, var2: Array) -> None:
    finite(np.multiply(cov, factor, out=cov))


@dataclass(frozen=True)
class _Scaled:
    inner: FeatureMap
    factor: float

    @property
    def fingerprint(self) -> str:
        return f"{self.factor!r} * ({self.inner.fingerprint})"

    @property
    def _odd_from(self) -> int | None:
        return self.inner._odd_from

    def _column_blocks(self, input_shape: tuple[int, ...]) -> list[slice]:
        return self.inner._column_blocks(input_shape)

    def _columns(self, x: Array, block: slice, memory: int) -> Array:
        return math.sqrt(self.factor) * self.inner._columns(x, block, memory)


@dataclass(frozen=True)
class _Joined:
    first: FeatureMap
    second: FeatureMap
    _odd_from = None

    @property
    def fingerprint(self) -> str:
        return f"({self.first.fingerprint}) + ({self.second.fingerprint})"

    def _column_blocks(self, input_shape: tuple[int, ...]) -> list[slice]:
        blocks = self.first._column_blocks(input_shape)
        return blocks + [_shifted(block, blocks[-1].stop) for block in self.second._column_blocks(input_shape)]

    def _columns(self, x: Array, block: slice, memory: int) -> Array:
        if block.start < (width := self.first._column_blocks(x.shape[1:])[-1].stop):
            return self.first._columns(x, block, memory)
        return self.second._columns(x, _shifted(block, -width), memory)


def _shifted(block: slice, by: int) -> slice:
    return slice(block.start + by, block.stop + by)
