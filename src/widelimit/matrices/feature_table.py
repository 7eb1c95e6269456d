"""The features of one set of samples: held in memory, read from a store, or computed again."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.lazy import lazy_property
from widelimit._util.progress import Progress, tracked
from widelimit._util.rows import SparseRows
from widelimit.kernels.feature_form import FeatureMap
from widelimit.matrices.samples import Samples
from widelimit.matrices.store import FeatureFolder

_ROWS_PER_PIECE = 1024
_COLUMNS_PER_PRODUCT = 4096  # longer float32 sums are added up in float64
_VALUES_IN_CACHE = 1 << 18


@dataclass
class Recipe:
    """How features come from raw samples."""

    map: FeatureMap
    samples: Samples
    folder: FeatureFolder | None = None
    working_bytes: int = 0
    map_bytes: int = 0  # for the map's own work

    @classmethod
    def of(cls, map: FeatureMap, samples: Samples, root: Path | None) -> Self:
        recipe = cls(map, samples)
        if root:
            recipe.folder = FeatureFolder(root, map._fingerprint_on(samples.example), samples, recipe.blocks)
        return recipe

    @lazy_property
    def blocks(self) -> list[slice]:
        return self.map._column_blocks(self.samples.example.shape[1:])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.samples), self.blocks[-1].stop

    @lazy_property
    def widest_block(self) -> int:
        return max(block.stop - block.start for block in self.blocks)

    @lazy_property
    def _inputs(self) -> Array:
        """In float32, as the features are, which halves their memory."""
        samples = self.samples
        if samples.step is None or isinstance(samples.example, SparseRows):
            return samples.preprocessed
        inputs = np.empty((len(samples), *samples.example.shape[1:]), np.float32)
        for rows in spans(len(samples), _ROWS_PER_PIECE):
            inputs[rows] = samples.part(rows)
        return inputs

    @property
    def row_spans(self) -> list[slice]:
        return list(spans(len(self.samples), self.folder.height if self.folder else self._rows_that_fit))

    @property
    def _rows_that_fit(self) -> int:
        values = self.widest_block + self.samples.raw[:1].size
        return min(self.map._most_rows, max(1, self.working_bytes // (64 * values)))

    def computed(self, rows: slice | Array, block: slice) -> Array:
        numbers = np.arange(*rows.indices(len(self.samples))) if isinstance(rows, slice) else rows
        result = np.empty((len(numbers), block.stop - block.start), np.float32)
        for at in spans(len(numbers), self._rows_that_fit):
            result[at] = self.map._columns(self._inputs[numbers[at]], block, self.map_bytes)
        return result

    def piece(self, rows: slice, block: slice) -> Array:
        """For one of `row_spans`."""
        return self.folder.piece(rows, block, self.computed) if self.folder else self.computed(rows, block)

    def fill(self, out: Array, rows: Array, block: slice) -> None:
        if self.folder is None:
            for at in spans(len(rows), self._rows_that_fit):
                out[at] = self.computed(rows[at], block)
            return
        for span in self.row_spans:
            if (inside := (span.start <= rows) & (rows < span.stop)).any():
                out[inside] = self.piece(span, block)[rows[inside] - span.start]


class FeatureTable:
    def __init__(self, source: Recipe | Array, *, holds: bool = True) -> None:
        self.recipe: Recipe | None = source if isinstance(source, Recipe) else None
        self.held: Array | None = None if isinstance(source, Recipe) else source
        self.shape, self.holds, self._prepared = source.shape, holds, self.held is not None

    @property
    def pending(self) -> int:
        """The values that `prepare` has still to hold or store."""
        kept = self.recipe is not None and (self.holds or self.recipe.folder is not None)
        return self.shape[0] * self.shape[1] * (kept and not self._prepared)

    @property
    def widest_block(self) -> int:
        """The fewest columns of a row that `take` must make room for."""
        return 0 if self.recipe is None or self.holds else self.recipe.widest_block

    def prepare(self, progress: Progress = None) -> None:
        if not self.pending:
            return
        if self.holds:
            self.held = self.gathered(np.float32, progress)
        else:
            self.store(progress)
        self._prepared = True

    def gathered(self, dtype: type, progress: Progress) -> Array:
        result: Array = np.empty(self.shape, dtype)
        for rows, block, values in self.pieces(progress):
            result[rows, block] = values
        return result

    def store(self, progress: Progress) -> None:
        for _ in self.pieces(progress):
            pass

    def whole(self, memory: int) -> Array | None:
        """All the values, if they are at hand. Bringing them here may take `memory`."""
        return self.held

    def pieces(self, progress: Progress) -> Iterator[tuple[slice, slice, Array]]:
        """Each piece's rows, columns and values, from the recipe."""
        assert self.recipe
        with tracked(progress, self.shape[0] * self.shape[1], "Features") as advance:
            for block in self.recipe.blocks:
                for rows in self.recipe.row_spans:
                    yield rows, block, (values := self.recipe.piece(rows, block))
                    advance(values.size)

    def column_spans(self, most: int) -> list[slice]:
        """Spans for `take`, of at most `most` columns where the blocks allow it."""
        if self.recipe is None or self.holds:
            return list(spans(self.shape[1], max(16, min(most, _COLUMNS_PER_PRODUCT))))
        merged = [self.recipe.blocks[0]]
        for block in self.recipe.blocks[1:]:
            fits = block.stop - merged[-1].start <= min(most, _COLUMNS_PER_PRODUCT)
            merged[-1:] = [slice(merged[-1].start, block.stop)] if fits else [merged[-1], block]
        return merged

    def take(self, rows: slice | Array, columns: slice) -> Array:
        """`columns` are all of them, or one of `column_spans`. The caller must not change the result."""
        self.prepare()
        if self.held is not None:
            return self.held[rows, columns]
        assert self.recipe
        numbers = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        result = np.empty((len(numbers), columns.stop - columns.start), np.float32)
        for block in self.recipe.blocks:
            if columns.start <= block.start < columns.stop:
                self.recipe.fill(result[:, block.start - columns.start : block.stop - columns.start], numbers, block)
        return result

    def _in_float64(self, progress: Progress) -> Iterator[tuple[slice, slice, Array]]:
        """Every value once. Solvers amplify rounding, so products are in float64, on parts that stay in cache."""
        if self.holds:
            self.prepare(progress)
        whole = (slice(0, self.shape[0]), slice(0, self.shape[1]), self.held)
        for rows, block, values in self.pieces(progress) if self.held is None else [whole]:
            assert values is not None
            for across in spans(values.shape[1], 2048):
                for down in spans(len(values), _VALUES_IN_CACHE // (across.stop - across.start)):
                    yield _within(rows, down), _within(block, across), np.asarray(values[down, across], np.float64)

    def times(self, weights: Array, progress: Progress = None) -> Array:
        result = np.zeros((self.shape[0], *weights.shape[1:]))
        for rows, columns, values in self._in_float64(progress):
            result[rows] += values @ weights[columns]
        return result

    def transposed_times(self, vectors: Array, progress: Progress = None) -> Array:
        result = np.zeros((self.shape[1], *vectors.shape[1:]))
        for rows, columns, values in self._in_float64(progress):
            result[columns] += (vectors[rows].T @ values).T
        return result

    def squared_norms(self, progress: Progress = None) -> Array:
        result = np.zeros(self.shape[0])
        for rows, _, values in self._in_float64(progress):
            result[rows] += np.vecdot(values, values)
        return result


def _within(outer: slice, inner: slice) -> slice:
    return slice(outer.start + inner.start, outer.start + inner.stop)
