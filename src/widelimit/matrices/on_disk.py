"""Keeping tiles in a store, in pieces small enough that a crash loses little."""

import math
import threading
import time
from pathlib import Path

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.hashing import data_hash, sample_hashes
from widelimit._util.progress import Advance
from widelimit.kernels.interface import fingerprint_of, precision_of
from widelimit.matrices.grid import Grid, Region
from widelimit.matrices.preprocessing import identity
from widelimit.matrices.source import Source, preprocessed
from widelimit.matrices.store import MatrixFolder, check_unchanged

_SECONDS_PER_SAVE = 20.0  # well under a minute, since some inputs are three times slower than others
_SHORTEST_TIMING = 0.25  # a shorter call measures its overhead more than its speed


def folder_for(source: Source, root: Path, grid: Grid) -> MatrixFolder:
    matrix = {
        "kernel": fingerprint_of(source.kernel, preprocessed(source.step, source.x1[:1])),
        "shape": list(source.shape),
        "rows": data_hash(source.x1),
        "columns": None if source.x2 is None else data_hash(source.x2),
        "preprocessing": identity(source.step),
    }
    return MatrixFolder(root, matrix, grid)


class OnDisk:
    def __init__(self, source: Source, folder: MatrixFolder, readers: int, hashes: list[Array] | None = None) -> None:
        self._source, self._folder, self._precision = source, folder, precision_of(source.kernel)
        self.entries_per_second, self.readers, self._thread = 0.0, readers, threading.local()
        self._samples = [source.x1, source.x1 if source.x2 is None else source.x2]
        self.hashes = hashes or [sample_hashes(x) for x in self._samples]

    @property
    def precision(self) -> float:
        """A tile that is missing, or coarser than this kernel, will be computed by this kernel."""
        stored = (self._folder.precision(region) for region in self._folder.grid)
        return max(found if found is not None and 0 <= found < self._precision else self._precision for found in stored)

    def keeps(self, region: Region) -> bool:
        return True

    def ready(self, region: Region) -> Array | None:
        if not hasattr(self._thread, "buffer"):  # fresh pages for every tile would cost more than reading it
            self._thread.buffer = np.empty(self._folder.grid.largest_tile_bytes // 8, "<f8")
        stored = self._folder.read(region, part=False, buffer=self._thread.buffer)
        return stored[0] if stored and stored[1] <= self._precision else None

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
        for x, hashes, at in zip(self._samples, self.hashes, (region.rows, region.columns), strict=True):
            check_unchanged(x[at], hashes[at])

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
