"""Keeping tiles in a store, in pieces small enough that a crash loses little."""

import math
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.progress import Advance, Progress, tracked
from widelimit.engines.tiling import finite
from widelimit.matrices.grid import Grid, Region
from widelimit.matrices.samples import check_unchanged
from widelimit.matrices.source import Source
from widelimit.matrices.store import MatrixFolder

_SECONDS_PER_SAVE = 20.0  # well under a minute, since some inputs are three times slower than others
_SHORTEST_TIMING = 0.25  # a shorter call measures its overhead more than its speed


def folder_for(source: Source, root: Path, grid: Grid, series: str | None = None) -> MatrixFolder:
    """The kernels of a `series` share one."""
    matrix = {
        "kernel": f"series {series}" if series else source.kernel._fingerprint_on(source.rows.example),
        "shape": list(source.shape),
        "rows": source.rows.hash,
        "columns": source.columns and source.columns.hash,
        "preprocessing": source.rows.step_identity,
    }
    return MatrixFolder(root, matrix, grid)


def using_stored_term(source: Source, root: Path, grid: Grid) -> Source:
    """The same entries. If the kernel is a sum, they come from those of its terms that the store has."""
    terms = [replace(source, kernel=term) for term in source.kernel._terms]
    folders = [folder_for(term, root, grid) for term in terms]
    if not any(folder.path.exists() for folder in folders):
        return source
    return _StoredSum(source.kernel, source.rows, source.columns, terms=list(zip(terms, folders, strict=True)))


@dataclass(kw_only=True)
class _StoredSum(Source):
    terms: list[tuple[Source, MatrixFolder]]

    def _tile(self, region: Region, progress: Progress) -> Array:
        total = np.zeros(region.shape)
        with tracked(progress, len(self.terms) * region.entries) as advance:
            for term, folder in self.terms:
                term.allow(self.working_bytes)
                if not _add_stored(total, region, folder, term.kernel.precision):
                    total += term.tile(region, advance)
        return finite(total)


def _add_stored(total: Array, region: Region, folder: MatrixFolder, precision: float) -> bool:
    whole = next((tile for tile in folder.grid if tile.contains(region)), None)
    if whole is None or (values := folder.usable(whole, precision, folder.new_buffer())) is None:
        return False
    total += values[region.within(whole)]
    return True


class _PerThread(threading.local):
    buffer: Array | None = None  # fresh pages for every tile would cost more than reading it


class OnDisk:
    def __init__(self, source: Source, folder: MatrixFolder, readers: int, hashes: list[Array] | None = None) -> None:
        """`hashes` are the sides' `row_hashes` from when the folder was named after them, if that was elsewhere."""
        self._source, self._folder, self._precision = source, folder, source.kernel.precision
        self.entries_per_second, self.readers, self._thread = 0.0, readers, _PerThread()
        self.hashes = hashes or [side.row_hashes for side in source.sides]

    @property
    def precision(self) -> float:
        """A tile that is missing, or coarser than this kernel, will be computed by this kernel."""
        stored = (self._folder.precision(region) for region in self._folder.grid)
        return max(found if found is not None and 0 <= found < self._precision else self._precision for found in stored)

    def keeps(self, region: Region) -> bool:
        return True

    def ready(self, region: Region) -> Array | None:
        if self._thread.buffer is None:
            self._thread.buffer = self._folder.new_buffer()
        return self._folder.usable(region, self._precision, self._thread.buffer)

    def tile(self, region: Region, advance: Advance | None = None) -> Array:
        return self._obtain(region, advance or (lambda units: None), part=False)[0]

    def _obtain(self, region: Region, advance: Advance, *, part: bool) -> tuple[Array, float]:
        stored = self._folder.read(region, part=part)
        if stored and stored[1] <= self._precision:
            advance(region.entries)
            return stored
        if not self.entries_per_second:
            self._folder.make_room()
            self._probe(region)
        started = any(saved.shape != region.shape for saved in self._folder.parts_of(region))
        if region.entries > 1 and (started or not self._small_enough(region)):
            values, precision = self._from_halves(region, advance)
            if part:  # its halves are on disk already
                return values, precision
            self._folder.write(region, values, precision, part=False)
        else:
            values, precision = self._timed(region)[0], self._precision
            self._check_unchanged(region)
            self._folder.write(region, values, precision, part=part)
            advance(region.entries)
        if not part:
            self._folder.drop_parts(region)
        return values, precision

    def _check_unchanged(self, region: Region) -> None:
        for side, at in ((0, region.rows), (-1, region.columns)):
            check_unchanged(self._source.sides[side].raw[at], self.hashes[side][at])

    def _from_halves(self, region: Region, advance: Advance) -> tuple[Array, float]:
        values, precisions = np.empty(region.shape), []
        for half in region.halves():
            rows, columns = half.within(region)
            values[rows, columns], precision = self._obtain(half, advance, part=True)
            if region.triangular and not half.triangular:
                values[columns, rows] = values[rows, columns].T
            precisions.append(precision)
        return values, max(precisions)

    def _small_enough(self, region: Region) -> bool:
        quick = region.entries <= _SECONDS_PER_SAVE * self.entries_per_second
        return quick and 2 * region.bytes <= self._source.working_bytes

    def _timed(self, region: Region) -> tuple[Array, float]:
        self._source.prepare()  # it happens once, and is not the kernel's time
        start = time.perf_counter()
        values = self._source.tile(region)
        seconds = max(time.perf_counter() - start, 1e-6)
        speed = region.entries / seconds
        self.entries_per_second = speed if seconds > _SHORTEST_TIMING else max(speed, self.entries_per_second)
        return values, seconds

    def _probe(self, region: Region) -> None:
        """Measure the speed on corners that are thrown away, so that a fast kernel's pieces never depend on timing."""
        largest = max(1, math.isqrt(self._source.working_bytes // 16))
        for turn, side in enumerate((1, 4, 16, 64, 256)):
            height, width = (min(side, size, largest) for size in region.shape)
            _, seconds = self._timed(region._replace(bottom=region.top + height, right=region.left + width))
            if self._small_enough(region) or (turn and seconds > _SHORTEST_TIMING):  # the first may compile
                return
