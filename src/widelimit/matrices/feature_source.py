"""Kernel entries from two tables of features, and the Gram that is kept as those tables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit._util.lazy import lazy_property
from widelimit._util.progress import Progress, forwarding, tracked
from widelimit._util.rows import dense
from widelimit.engines.tiling import copy_lower_triangle
from widelimit.kernels.classic import check_underflow
from widelimit.kernels.feature_form import FeatureForm
from widelimit.matrices.base import Gram, Root
from widelimit.matrices.feature_table import FeatureTable, Recipe
from widelimit.matrices.grid import LARGEST_SIDE, Grid, Region
from widelimit.matrices.indexing import as_slice
from widelimit.matrices.source import Source, SourceGram


@dataclass(kw_only=True)
class FeatureSource(Source):
    first: FeatureTable
    second: FeatureTable
    # With features too many to keep, one pass over their columns adds to every tile of this grid.
    in_one_pass: Grid | None = None
    in_float64: bool = False  # the products, where large coefficients would magnify their rounding
    _summed: dict[Region, Array] = field(default_factory=dict)

    @classmethod
    def of_tables(cls, source: Source, tables: Sequence[FeatureTable]) -> Self:
        """With a table for each of its sides."""
        return cls(source.kernel, source.rows, source.columns, first=tables[0], second=tables[-1])

    @classmethod
    def of_features(
        cls, source: Source, root: Path | None, *, holds: tuple[bool, bool], known: Array | None = None
    ) -> Self:
        """`holds` tells whether memory keeps the rows' and the columns' features. The latter may be `known`."""
        form = source.kernel._feature_form
        assert form
        columns = Recipe.of(form.map, source.sides[-1], root) if known is None else known
        second = FeatureTable(columns, holds=holds[1] or known is not None)
        first = second if source.symmetric else FeatureTable(Recipe.of(form.map, source.rows, root), holds=holds[0])
        return cls.of_tables(source, [first, second])

    @classmethod
    def of_columns(cls, source: Source, memory: int) -> Self:
        """From the kernel's float64 columns, which are computed now."""
        sides = [_joined(source.kernel._column_groups(side.preprocessed, memory)) for side in source.sides]
        with np.errstate(over="ignore"):
            norms = [np.vecdot(side, side) for side in sides]
        if not all(np.isfinite(part).all() for part in norms):
            raise WidelimitError("The kernel overflows float64. Scale the inputs down.")
        check_underflow(sides, norms)
        return cls.of_tables(source, [FeatureTable(side) for side in sides])

    def _migrate(self, old: dict[str, Any]) -> None:
        super()._migrate(old)
        for table, side in zip((self.first, self.second), self.sides, strict=False):
            if was := table.recipe:
                table.recipe = Recipe.of(was.map, side, was.folder.path.parents[1] if was.folder else None)
                table.recipe.working_bytes, table.recipe.map_bytes = was.working_bytes, was.map_bytes

    @lazy_property
    def form(self) -> FeatureForm | None:
        return self.kernel._feature_form

    @property
    def features(self) -> FeatureTable:
        return self.second

    @property
    def _tables(self) -> list[FeatureTable]:
        return [self.first] if self.first is self.second else [self.first, self.second]

    @property
    def unprepared(self) -> bool:
        return self.in_one_pass is not None or any(table.pending for table in self._tables)

    def allow(self, working_bytes: int) -> None:
        for table in self._tables:
            if table.recipe:
                table.recipe.working_bytes = working_bytes // 3
                # Features that are held are computed before any entry, so they have the room to themselves.
                table.recipe.map_bytes = working_bytes * 2 // (3 if table.holds else 6)
        super().allow(working_bytes)

    def suits_one_pass(self) -> bool:
        """Whether features are lost after use, and one block of them fits for all samples."""
        lost = any(table.recipe and not (table.holds or table.recipe.folder) for table in self._tables)
        block_bytes = 4 * sum(table.shape[0] * table.widest_block for table in self._tables)
        return lost and not (self.form and self.form.split is not None) and 3 * block_bytes <= self.working_bytes

    def prepare(self, progress: Progress = None) -> None:
        if not self.unprepared:
            return
        if self.in_one_pass:
            tiles = {region: np.zeros(region.shape) for region in self.in_one_pass}
            self._fill(np.arange(self.shape[0]), np.arange(self.shape[1]), tiles, progress)
            self._summed, self.in_one_pass = tiles, None
            return
        pending = [table.pending for table in self._tables]
        with tracked(progress, sum(pending), "Features") as advance:
            for table, values in zip(self._tables, pending, strict=True):
                table.prepare(forwarding(advance, values))

    def _tile(self, region: Region, progress: Progress) -> Array:
        self.prepare()
        if (values := self._summed.pop(region, None)) is None:
            values = self.block(np.arange(region.top, region.bottom), np.arange(region.left, region.right))
        return values

    def block(self, rows: Array, columns: Array, progress: Progress = None) -> Array:
        result, symmetric = np.zeros((len(rows), len(columns))), self._same(rows, columns)
        widest = max(table.widest_block for table in self._tables)
        # Features that must be computed for this block are shared by as many tiles as memory allows.
        side = max(1, self.working_bytes // (24 * widest)) if widest else max(result.shape)
        tile_side = max(1, min(LARGEST_SIDE, math.isqrt(self.working_bytes // 64)))
        panels = Grid.even(result.shape, symmetric, side, fine=False)
        with tracked(progress, panels.entries) as advance:
            for panel in panels:
                view = result[panel.rows, panel.columns]
                grid = Grid.even(panel.shape, panel.triangular, tile_side, fine=False)
                tiles = {region: view[region.rows, region.columns] for region in grid}
                self._fill(rows[panel.rows], columns[panel.columns], tiles, forwarding(advance, panel.entries))
        if symmetric:
            copy_lower_triangle(result)
        return result

    def _same(self, rows: Array, columns: Array) -> bool:
        return self.first is self.second and np.array_equal(rows, columns)

    def _fill(self, rows: Array, columns: Array, tiles: dict[Region, Array], progress: Progress) -> None:
        """Add the products of these samples' features to tiles of zeros, and then finish each."""
        finish, split = (self.form.finish, self.form.split) if self.form else (None, None)
        sums = [tiles] if split is None else [tiles, {region: np.zeros(region.shape) for region in tiles}]
        norms = np.zeros((len(sums), len(rows))), np.zeros((len(sums), len(columns)))
        leader = max(self._tables, key=lambda table: table.widest_block)  # one that is held can give any span
        same, most = self._same(rows, columns), self.working_bytes // (24 * (len(rows) + len(columns)))
        with tracked(progress, leader.shape[1]) as advance, np.errstate(over="ignore", invalid="ignore"):
            for span in leader.column_spans(most):
                left = self.first.take(as_slice(rows), span)
                right = left if same else self.second.take(as_slice(columns), span)
                if self.in_float64:
                    left, right = np.asarray(left, np.float64), np.asarray(right, np.float64)
                cut = None if split is None else max(split - span.start, 0)
                for group, (at, totals) in enumerate(zip((slice(cut), slice(cut, None)), sums, strict=False)):
                    for total, side in zip(norms, (left[:, at], right[:, at]), strict=True) if finish or same else ():
                        total[group] += np.einsum("ij,ij->i", side, side, dtype=np.float64)
                    for region, total in totals.items():
                        total += left[region.rows, at] @ right[region.columns, at].T
                advance(span.stop - span.start)
                del left, right
        if not all(np.isfinite(total).all() for total in (*norms, *tiles.values())):
            raise WidelimitError("The features' products overflow. Scale the inputs down.")
        for region in tiles:
            parts = [totals[region] for totals in sums]
            for group, part in enumerate(parts if region.triangular else ()):
                np.fill_diagonal(part, norms[0][group, region.rows])  # exactly what `diag` gives
            if finish:
                finish(parts[0], norms[0][:, region.rows].sum(0), norms[1][:, region.columns].sum(0), *parts[1:])
                if region.triangular:  # it rounds (i, j) and (j, i) differently
                    copy_lower_triangle(parts[0])


def _joined(groups: list[Array]) -> Array:
    """One group is often the samples themselves, so it is not copied."""
    arrays = [np.asarray(dense(group, "The kernel's features"), np.float64) for group in groups]
    return np.hstack(arrays) if len(arrays) > 1 else arrays[0]


class FeatureGram(SourceGram):
    """Φ₁Φ₂ᵀ. A product goes through the primal weights Φ₂ᵀv, so no n × n matrix exists."""

    _source: FeatureSource

    @property
    def _row_features(self) -> FeatureTable:
        return self._source.first

    @property
    def _root(self) -> Root:
        table, width = self._source.first, self._source.first.shape[1]
        return Root(width, lambda rows: np.array(table.take(rows, slice(0, width)), np.float64))

    def _compute(self, progress: Progress, others: Sequence[Gram] = ()) -> None:
        if not self._source.unprepared:
            super()._compute(progress)
            return
        self._source.prepare(progress)

    def _compute_diagonal(self) -> Array:
        return self._source.first.squared_norms()

    def _product(self, vectors: Array, progress: Progress = None) -> Array:
        self.compute(progress=progress)
        return self._source.first.times(self._source.second.transposed_times(vectors))

    def _blocks(self, requests: Sequence[tuple[Array, Array]]) -> list[Array]:
        return [self._source.block(rows, columns) for rows, columns in requests]
