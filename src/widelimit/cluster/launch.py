"""Putting a job on a cluster."""

import math
from functools import partial
from pathlib import Path

from distributed import Future

from widelimit._util.checks import Array
from widelimit._util.memory import require
from widelimit._util.ragged import values_per_sample
from widelimit.cluster import layout
from widelimit.cluster.dispatch import Cluster, Task, usable
from widelimit.cluster.gram import ClusterGram, ClusterTable
from widelimit.cluster.job import Job
from widelimit.cluster.layout import Shard
from widelimit.cluster.shards import Shards, StoredShards
from widelimit.cluster.tasks import KernelDiagonal, own_copy
from widelimit.matrices.base import Gram
from widelimit.matrices.feature_source import FeatureSource
from widelimit.matrices.feature_table import Recipe
from widelimit.matrices.grid import smallest_side
from widelimit.matrices.on_disk import OnDisk, folder_for
from widelimit.matrices.source import Source
from widelimit.matrices.store import make_folder


class Launch:
    """One job. Its samples are sent when the first task needs them."""

    def __init__(self, cluster: Cluster, source: Source, root: Path | None) -> None:
        cluster.check_versions()
        self.cluster, self.source, self.root = cluster, source, root and root.absolute()
        self.job = Job.of(source, cluster.task_bytes)
        self._sent: dict[str | None, Future] = {}

    def sent(self, worker: str | None = None) -> Future:
        """The job, or one worker's own copy. Dask drops the copies that it made itself whenever no task needs them."""
        for gone in self._sent.keys() - {None, *self.cluster.workers}:
            del self._sent[gone]
        if not usable(self._sent.get(worker)):
            self._sent[worker] = (
                self.cluster.submit("samples", [Task(own_copy, [self.sent()], near=worker)])[0]
                if worker
                else self.cluster.send(self.job)
            )
        return self._sent[worker]

    def table(self, side: int, *, keeps: bool, known: Array | None = None) -> ClusterTable:
        form = self.source.kernel._feature_form
        assert form
        recipe = Recipe.of(form.map, self.source.sides[side], self.root if known is None else None)
        if folder := recipe.folder:
            self.job.feature_folders[side] = folder
            make_folder(folder.path)
            folder.make_room()
        strips = layout.strips(
            recipe.shape, side, self.cluster.threads, self.job.task_bytes, folder.height if folder else 1
        )
        shards = Shards(self.cluster, self.sent, strips, keeps=keeps, stores=folder is not None, known=known)
        shards.mention_recomputing("The table of features")
        return ClusterTable(recipe, shards)

    def features(self, known: Array | None) -> FeatureSource:
        second = self.table(len(self.source.sides) - 1, keeps=True, known=known)
        first = second if self.source.symmetric else self.table(0, keeps=True)
        return FeatureSource.of_tables(self.source, [first, second])

    def entries(self, source: Source, spare_bytes: int, *, reused: bool) -> Gram:
        cluster, room, job = self.cluster, self.job.task_bytes, source.description
        width = source.first.shape[1] if isinstance(source, FeatureSource) else 0
        remedy = "Give each worker more memory or fewer threads, or use fewer samples."
        require(64 * smallest_side(source.shape) ** 2, room, f"Each task of this job ({job})", remedy)
        values = max(width, *(values_per_sample(side.raw, room // 32) for side in source.sides))
        largest = min(math.isqrt(room // 64), room // (32 * values))
        fine = self.root is not None or not source.kernel._computes_triangle
        grid = layout.tile_grid(
            source.shape, source.symmetric, cluster.threads, max(largest, smallest_side(source.shape)), fine=fine
        )
        inputs = partial(_strips_of, source, room)
        if self.root is None:
            shards = Shards(cluster, self.sent, layout.panels(grid), inputs, keeps=reused)
            shards.mention_recomputing(job)
            return ClusterGram(source, grid, shards, None, spare_bytes)
        folder = folder_for(source, self.root, grid)
        stored, panels = OnDisk(source, folder, 1), layout.panels(folder.grid)
        self.job.folder, self.job.hashes = folder, stored.hashes
        make_folder(folder.path)
        shards = StoredShards(cluster, self.sent, panels, inputs, folder=folder, precision=source.kernel.precision)
        return ClusterGram(source, folder.grid, shards, stored, spare_bytes)

    def diagonal(self) -> Array:
        x, room = self.source.rows.raw, self.job.task_bytes
        strips = layout.strips((len(x), 4 * values_per_sample(x, room // 64)), 0, self.cluster.threads, room)
        return Shards(self.cluster, self.sent, strips).stacked(KernelDiagonal(), (len(x),), None)


def _strips_of(source: Source, task_bytes: int, panel: Shard) -> list[Future]:
    """The panel's features, if the workers keep them and one task has room for them."""
    if not isinstance(source, FeatureSource):
        return []
    first, last = panel.regions[0], panel.regions[-1]
    if 4 * source.first.shape[1] * (last.bottom - first.top + last.right - first.left) > 2 * task_bytes:
        return []
    assert isinstance(source.first, ClusterTable)
    assert isinstance(source.second, ClusterTable)
    strips = [*source.first.kept_between(first.top, last.bottom), *source.second.kept_between(first.left, last.right)]
    return list({future.key: future for future in strips}.values())
