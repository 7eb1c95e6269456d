"""Φ₁Φ₂ᵀ, kept as its features. A product goes through the primal weights Φ₂ᵀv, so no n × n matrix exists."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.lazy import lazy_property
from widelimit._util.progress import Progress
from widelimit.kernels.interface import precision_of
from widelimit.matrices.base import Gram, Root
from widelimit.matrices.feature_source import FeatureSource


class FeatureGram(Gram):
    def __init__(self, source: FeatureSource, spare_bytes: int) -> None:
        self._source, self._spare_bytes, self._features = source, spare_bytes, source.second
        self._row_features = source.first
        self.shape, self._symmetric = source.shape, source.first is source.second

    @property
    def _root(self) -> Root:
        table, width = self._source.first, self._source.first.shape[1]
        return Root(width, lambda rows: np.array(table.take(rows, slice(0, width)), np.float64))

    @property
    def precision(self) -> float:
        return precision_of(self._source.kernel)

    def compute(self, *, progress: Progress = None) -> Self:
        if not self._source.unprepared:
            return super().compute(progress=progress)
        self._source.prepare(progress)
        return self

    @lazy_property
    def _squared_norms(self) -> Array:
        return self._source.first.squared_norms()

    def _diagonal(self) -> Array:
        return self._squared_norms

    def _product(self, vectors: Array, progress: Progress = None) -> Array:
        self.compute(progress=progress)
        return self._source.first.times(self._source.second.transposed_times(vectors))

    def _blocks(self, requests: Sequence[tuple[Array, Array]]) -> list[Array]:
        return [self._source.block(rows, columns) for rows, columns in requests]
