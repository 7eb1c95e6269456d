"""Kernel entries from two tables of features."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.errors import WidelimitError
from widelimit._util.progress import Advance, Progress, forwarding, tracked
from widelimit.kernels.feature_form import FeatureForm
from widelimit.matrices.feature_files import FeatureFolder
from widelimit.matrices.feature_table import FeatureTable, Recipe
from widelimit.matrices.grid import LARGEST_SIDE, Grid, Region
from widelimit.matrices.indexing import as_slice
from widelimit.matrices.source import Source

_HELD_SHARE_ALONE, _HELD_SHARE_BESIDE_ENTRIES = 0.7, 0.5  # of the memory


@dataclass(kw_only=True)
class FeatureSource(Source):
    first: FeatureTable
    second: FeatureTable
    form: FeatureForm | None  # None for plain inner products
    # With features too many to keep, one pass over their columns adds to every tile of this grid.
    in_one_pass: Grid | None = None
    in_float64: bool = False  # the products, where large coefficients would magnify their rounding
    _summed: dict[Region, Array] = field(default_factory=dict)

    @property
    def features(self) -> FeatureTable:
        return self.second

    @property
    def _tables(self) -> list[FeatureTable]:
        return [self.first] if self.first is self.second else [self.first, self.second]

    @property
    def unprepared(self) -> bool:
        return self.in_one_pass is not None or any(table.pending for table in self._tables)

    def allow(self, working_bytes: int) -> int:
        for table in self._tables:
            if table.recipe:
                table.recipe.working_bytes = working_bytes // 3
                # Features that are held are computed before any entry, so they have the room to themselves.
                table.recipe.map_bytes = working_bytes * 2 // (3 if table.holds else 6)
        return super().allow(working_bytes)

    def suits_one_pass(self) -> bool:
        """Whether features are lost after use, and one block of them fits for all samples."""
        lost = any(table.recipe and not (table.holds or table.recipe.folder) for table in self._tables)
        block_bytes = 4 * sum(table.shape[0] * table.widest_block for table in self._tables)
        return lost and not (self.form and self.form.odd_from is not None) and 3 * block_bytes <= self.working_bytes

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

    def tile(self, region: Region, advance: Advance | None = None) -> Array:
        self.prepare()
        if (values := self._summed.pop(region, None)) is None:
            values = self.block(np.arange(region.top, region.bottom), np.arange(region.left, region.right))
        if advance:
            advance(region.entries)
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
        for strip in spans(len(result) * symmetric, 128):
            result[: strip.start, strip] = result[strip, : strip.start].T
            corner = result[strip, strip]
            corner[:] = np.where(np.tri(len(corner), dtype=bool), corner, corner.T)
        return result

    def _same(self, rows: Array, columns: Array) -> bool:
        return self.first is self.second and np.array_equal(rows, columns)

    def _fill(self, rows: Array, columns: Array, tiles: dict[Region, Array], progress: Progress) -> None:
        """Add the products of these samples' features to tiles of zeros, and then finish each."""
        finish, odd_from = (self.form.finish, self.form.odd_from) if self.form else (None, None)
        sums = [tiles] if odd_from is None else [tiles, {region: np.zeros(region.shape) for region in tiles}]
        norms = np.zeros((len(sums), len(rows))), np.zeros((len(sums), len(columns)))
        leader = max(self._tables, key=lambda table: table.widest_block)
        same, most = self._same(rows, columns), self.working_bytes // (24 * (len(rows) + len(columns)))
        with tracked(progress, leader.shape[1]) as advance, np.errstate(over="ignore", invalid="ignore"):
            for span in leader.column_spans(most):
                left = self.first.take(as_slice(rows), span)
                right = left if same else self.second.take(as_slice(columns), span)
                if self.in_float64:
                    left, right = np.asarray(left, np.float64), np.asarray(right, np.float64)
                cut = None if odd_from is None else max(odd_from - span.start, 0)
                for parity, (at, totals) in enumerate(zip((slice(cut), slice(cut, None)), sums, strict=False)):
                    for total, side in zip(norms, (left[:, at], right[:, at]), strict=True):
                        total[parity] += np.einsum("ij,ij->i", side, side, dtype=np.float64)
                    for region, total in totals.items():
                        total += left[region.rows, at] @ right[region.columns, at].T
                advance(span.stop - span.start)
                del left, right
        if not all(np.isfinite(total).all() for total in (*norms, *tiles.values())):
            raise WidelimitError("The features' products overflow. Scale the inputs down.")
        for region in tiles:
            parts = [totals[region] for totals in sums]
            for parity, part in enumerate(parts if region.triangular else ()):
                np.fill_diagonal(part, norms[0][parity, region.rows])  # exactly what `diag` gives
            if len(parts) == 2:  # even + odd, and even − odd
                parts[0] += parts[1]
                parts[1] *= -2
                parts[1] += parts[0]
            for part in parts if finish else ():
                finish(part, norms[0][:, region.rows].sum(0), norms[1][:, region.columns].sum(0))  # type: ignore[misc]
            if len(parts) == 2:
                parts[0] += parts[1]
            if region.triangular and finish:  # a head rounds (i, j) and (j, i) differently
                parts[0][:] = np.where(np.tri(len(parts[0]), dtype=bool), parts[0], parts[0].T)


def recipe_for(form: FeatureForm, x: Array, step: Any, root: Path | None) -> Recipe:
    recipe = Recipe(form.map, x, step)
    if root is not None:
        recipe.folder = FeatureFolder(root, form.map.fingerprint, x, step, recipe.blocks)
    return recipe


def with_features(
    source: Source, form: FeatureForm, root: Path | None, free: int, known: Array | None
) -> tuple[FeatureSource, int]:
    """The same entries, from features, and the bytes of those that it will hold."""
    room = held = int(free * (_HELD_SHARE_ALONE if form.finish is None else _HELD_SHARE_BESIDE_ENTRIES))

    def table(x: Array) -> FeatureTable:
        nonlocal room
        recipe = recipe_for(form, x, source.step, root)
        width = recipe.blocks[-1].stop
        holds = 4 * len(x) * width <= room
        room -= 4 * len(x) * width * holds
        return FeatureTable(recipe, holds=holds)

    second = table(source.x1 if source.x2 is None else source.x2) if known is None else FeatureTable(known)
    first = second if source.x2 is None else table(source.x1)
    tables = FeatureSource(source.kernel, source.x1, source.x2, source.step, first=first, second=second, form=form)
    return tables, held - room
