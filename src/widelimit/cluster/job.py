"""What a worker is sent once, and how it makes entries and features from that."""

import itertools
import os
import pickle
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import cloudpickle
import numpy as np
from distributed import get_worker

from widelimit._util.checks import Array
from widelimit._util.errors import ResourceError, WidelimitError
from widelimit._util.progress import Advance, Progress
from widelimit.matrices.feature_source import FeatureSource
from widelimit.matrices.feature_table import FeatureTable, Recipe
from widelimit.matrices.grid import Region
from widelimit.matrices.on_disk import OnDisk
from widelimit.matrices.samples import Samples
from widelimit.matrices.source import Source
from widelimit.matrices.store import FeatureFolder, MatrixFolder

SHARE_THE_STORE = "A cluster's store must be on a shared file system, at the same path on every machine."


@dataclass
class Arrays:
    """A task's result. Dask would look for its own keys inside a plain dictionary."""

    parts: dict[Any, Array]
    side: int | None = None  # as in `Shard`

    def __sizeof__(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    @classmethod
    def summed(cls, groups: Iterable[Iterable[tuple[Hashable, Array]]]) -> Self:
        total: dict[Hashable, Array] = {}
        for key, values in itertools.chain.from_iterable(groups):
            total[key] = total[key] + values if key in total else values
        return cls(total)


@dataclass
class Job:
    code: bytes  # the kernel and the preprocessing; each task has its own copy, as they need not be thread-safe
    sides: list[Array]  # the raw samples of the rows, and of the columns if they differ
    task_bytes: int
    feature_folders: list[FeatureFolder | None] = field(default_factory=lambda: [None, None])
    folder: MatrixFolder | None = None
    hashes: list[Array] | None = None  # of the samples, when the folder was named after them
    entries_per_second: float = 0.0  # as this worker has measured it

    @classmethod
    def of(cls, source: Source, task_bytes: int) -> "Job":
        try:
            code = cloudpickle.dumps((source.kernel, source.rows.step))
        except (pickle.PicklingError, TypeError) as error:
            raise WidelimitError(f"The kernel or its preprocessing cannot be sent to the workers: {error}.") from None
        return cls(code, [side.raw for side in source.sides], task_bytes)

    def __sizeof__(self) -> int:
        return len(self.code) + sum(x.nbytes for x in self.sides)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"entries_per_second": 0.0}

    def source(self, strips: Sequence[Arrays] = ()) -> "WorkerSource":
        for path in (folder.path for folder in (*self.feature_folders, self.folder) if folder):
            # The client has made it. Listing the parent makes a network file system look again.
            if not (path.parent.is_dir() and path.name in os.listdir(path.parent)):
                raise ResourceError(f"The worker {get_worker().address} cannot see {path}. {SHARE_THE_STORE}")
        try:
            kernel, step = pickle.loads(self.code)
        except (ImportError, AttributeError) as error:
            raise WidelimitError(f"The worker {get_worker().address} cannot load the kernel: {error}.") from None
        rows, columns, *_ = *(Samples(x, step) for x in self.sides), None
        return WorkerSource(kernel, rows, columns, self.task_bytes // 2, job=self, strips=strips)


@dataclass(kw_only=True)
class WorkerSource(Source):
    """It preprocesses only the samples that it is asked about."""

    job: Job
    strips: Sequence[Arrays]  # features that the task was given

    def prepare(self, progress: Progress = None) -> None:
        pass

    def _tile(self, region: Region, progress: Progress) -> Array:
        return self.block(np.arange(region.top, region.bottom), np.arange(region.left, region.right), progress)

    def block(self, rows: Array, columns: Array, progress: Progress = None) -> Array:
        if not self.kernel._feature_form:
            return super().block(rows, columns, progress)
        first, top = second, left = self.table(0, slice(rows.min(), rows.max() + 1))
        if not self._same(rows, columns):
            second, left = self.table(len(self.sides) - 1, slice(columns.min(), columns.max() + 1))
        tables = FeatureSource.of_tables(self, [first, second])
        tables.allow(self.working_bytes)
        return tables.block(rows - top, columns - left, progress)

    def store(self, regions: Sequence[Region], advance: Advance) -> None:
        assert self.job.folder
        keeper = OnDisk(self, self.job.folder, 1, self.job.hashes)
        keeper.entries_per_second = self.job.entries_per_second
        for region in regions:
            keeper.tile(region, advance)
        self.job.entries_per_second = keeper.entries_per_second

    def table(self, side: int, rows: slice) -> tuple[FeatureTable, int]:
        """The features of at least these samples, and the number of its first."""
        given = sorted(part for strip in self.strips if strip.side == side for part in strip.parts.items())
        parts = [values[max(rows.start - at.top, 0) : max(rows.stop - at.top, 0)] for at, values in given]
        if sum(map(len, parts)) == rows.stop - rows.start:
            return FeatureTable(np.concatenate(parts)), rows.start
        form, folder = self.kernel._feature_form, self.job.feature_folders[side]
        assert form
        if folder:
            rows = slice(rows.start - rows.start % folder.height, rows.stop + -rows.stop % folder.height)
        room, window = self.working_bytes // 2, folder and folder.window(rows)
        recipe = Recipe(form.map, Samples(self.sides[side].raw[rows], self.rows.step), window, room, room)
        return FeatureTable(recipe, holds=False), rows.start
