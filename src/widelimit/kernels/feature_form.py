"""Kernels that are a function of explicit features, which cost time per sample and not per pair."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from widelimit._util.checks import Array
from widelimit.engines.tiling import finite

Finish: TypeAlias = Callable[..., object]
_LARGEST_GAIN = 1e12  # of an entry, which leaves the range of float32 room for the features' own size


class FeatureMap:
    _most_rows = 1024  # that it gets at once

    @property
    def _series(self) -> str | None:
        """A name for the maps whose columns are the first of one endless row, over the square root of their number.

        They can compute any run of columns.
        """
        return None

    @property
    def _saved_bytes(self) -> int:
        """Of a value, in a model file."""
        return 4

    @property
    def fingerprint(self) -> str:
        raise NotImplementedError

    def _fingerprint_on(self, example: Array) -> str:
        """What a store files its columns under."""
        return self.fingerprint

    def _column_blocks(self, input_shape: tuple[int, ...]) -> list[slice]:
        """The runs of columns that can be computed on their own."""
        raise NotImplementedError

    def _columns(self, x: Array, block: slice, memory: int) -> Array:
        """One block, in float32. `memory` is for the work, beyond the result."""
        raise NotImplementedError


class FeatureForm(NamedTuple):
    """k(x, x') = finish(φ·φ', φ·φ, φ'·φ'), or just φ·φ'. `finish` overwrites its first argument."""

    map: FeatureMap
    # The matrix of a kernel that has such a form, from the code that streams features, which builds on this folder.
    matrix: Callable[..., Array]
    finish: Finish | None = None
    diagonal: Callable[[Array], Array] = np.asarray  # k(x, x) from φ·φ
    # If set, the products of the columns from this one on are summed apart, and `finish` gets them as well.
    split: int | None = None
    odd_from: int | None = None  # if mirroring an image negates its columns from this one on, and keeps the others

    @property
    def series(self) -> str | None:
        """That of the map, if the kernel is then a mean over its columns."""
        return None if self.finish else self.map._series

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
        if self.finish is None and 1 / _LARGEST_GAIN < factor < _LARGEST_GAIN and not isinstance(self.map, ScaledMap):
            return self._replace(map=ScaledMap(self.map, f"{factor!r} *", factor))
        return self.then(partial(_multiply, factor), partial(np.multiply, factor))


def _multiply(factor: float, cov: Array, var1: Array, var2: Array) -> None:
    finite(np.multiply(cov, factor, out=cov))


@dataclass(frozen=True)
class ScaledMap(FeatureMap):
    """Columns whose inner product is `factor` times that of the first `count`, or of all, of another map's."""

    whole: FeatureMap
    name: str
    factor: float
    count: int | None = None

    @property
    def fingerprint(self) -> str:
        return f"{self.name} {self.whole.fingerprint}"

    def _fingerprint_on(self, example: Array) -> str:
        return f"{self.name} {self.whole._fingerprint_on(example)}"

    @property
    def _series(self) -> str | None:
        return self.whole._series and f"{self.name} {self.whole._series}"

    def _column_blocks(self, input_shape: tuple[int, ...]) -> list[slice]:
        return self.whole._column_blocks(input_shape) if self.count is None else [slice(0, self.count)]

    def _columns(self, x: Array, block: slice, memory: int) -> Array:
        if self.count is not None:
            (block,) = self.whole._column_blocks(x.shape[1:])
        return math.sqrt(self.factor) * self.whole._columns(x, block, memory)[:, : self.count]
