"""Making a Gram: its sizes go to `place`, and it is built as that says."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, sample_pair
from widelimit._util.lazy import lazy_property
from widelimit._util.memory import Memory, budget, format_bytes
from widelimit._util.ragged import needs_groups
from widelimit._util.threads import thread_count
from widelimit.cluster.connection import cluster_of
from widelimit.kernels.base import KernelLike
from widelimit.kernels.users import as_kernel
from widelimit.matrices.base import Gram
from widelimit.matrices.feature_source import FeatureGram, FeatureSource
from widelimit.matrices.fitting import fitted_kernel, fitted_step
from widelimit.matrices.grid import LARGEST_SIDE, Grid
from widelimit.matrices.growing import GrowingGram, Means
from widelimit.matrices.on_disk import OnDisk, folder_for, using_stored_term
from widelimit.matrices.samples import Samples, Step
from widelimit.matrices.source import Source
from widelimit.matrices.store import MatrixFolder, store_root
from widelimit.matrices.tiled import InMemory, TiledGram
from widelimit.planning.placement import MatrixSizes, Placement, place

if TYPE_CHECKING:
    from widelimit.cluster.dispatch import Cluster

_log = logging.getLogger(__name__)


def gram(
    kernel: KernelLike,
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    preprocess: Step | None = None,
    store: str | os.PathLike[str] | None = None,
    client: object = None,
    memory: Memory = None,
) -> Gram:
    """The matrix k(x1, x2), computed when it is used.

    Args:
        kernel: Any kernel, or a function of (x1, x2). If it or `preprocess` has still to be fitted, a copy is fitted
            on the columns' samples, as in k(new, train).
        x1: The n1 samples of the rows.
        x2: The n2 samples of the columns. Without them it is k(x1, x1), and only one triangle is computed.
        preprocess: A transformer, such as `ZCA()`, that is applied to both.
        store: A folder in which the matrix lives, so that the same call resumes it.
        client: A Dask client or a scheduler's address, whose workers compute the matrix, keep it and multiply with it.
        memory: The most that it may allocate, such as `"2GB"`. With no store, entries that do not fit are
            computed again each time.

    Returns:
        A matrix of shape (n1, n2).

    Examples:
        >>> import widelimit as wl
        >>> (wl.gram(wl.Rbf(1.0), [[0.0], [1.0]]) @ [1, 1]).round(4)  # 1 + e^(−1/2)
        array([1.6065, 1.6065])
    """
    wrapped = as_kernel(kernel)
    if preprocess is None:
        wrapped, x1, x2 = wrapped._as_arrays(x1, x2)
        first, second = wrapped._sample_pair(x1, x2)
    else:
        first, second = sample_pair(x1, x2, unequal=True)
        if second is not None and first.ndim == 2 and None not in (*first.shape, *second.shape):
            sample_pair(first[:1], second[:1])  # to a step, rows of two lengths are two different tables
    allowed, root = budget(memory), None if store is None else store_root(store)
    cluster, columns = cluster_of(client, memory), Samples(first if second is None else second)
    columns = columns.through(fitted_step(preprocess, columns, root, allowed))
    rows = columns if second is None else Samples(first, columns.step)
    if preprocess is not None:
        wrapped._sample_pair(rows.for_checks, None if rows is columns else columns.for_checks)
    source = Source.of(fitted_kernel(wrapped, columns, root, allowed), rows, columns)
    return Matrix(source, root, cluster, allowed).gram()


@dataclass(frozen=True)
class Matrix:
    """One that is about to be made. Nothing is computed, written or sent before `gram`."""

    source: Source
    root: Path | None
    cluster: "Cluster | None"
    memory: int
    reused: bool = True
    known: Array | None = None  # the features of the columns' samples

    @lazy_property
    def _series(self) -> str | None:
        """If the matrix grows in a store. Features that are fewer than the samples are worth keeping instead."""
        form, source = self.source.kernel._feature_form, self.source
        local = self.root and not self.cluster
        return form.series if form and local and source.rows.feature_blocks(form)[-1].stop >= source.shape[1] else None

    @lazy_property
    def _folder(self) -> MatrixFolder | None:
        if self.root is None or self.cluster:
            return None
        grid = Grid.even(self.source.shape, self.source.symmetric, LARGEST_SIDE, fine=True)
        return folder_for(self.source, self.root, grid, self._series)

    @lazy_property
    def sizes(self) -> MatrixSizes:
        source, form = self.source, self.source.kernel._feature_form
        columnless = form or self.root or needs_groups(source.rows.raw, source.sides[-1].raw)
        groups = [] if columnless else source.kernel._column_groups(source.rows.example, self.memory)
        blocks = source.rows.feature_blocks(form) if form else [slice(0)]
        return MatrixSizes(
            source.shape,
            source.symmetric,
            "cluster" if self.cluster else "store" if self.root else "memory",
            source.input_bytes,
            self.reused,
            features=blocks[-1].stop,
            widest_block=blocks[0].stop,
            finished=bool(form and form.finish),
            grows=self._series is not None,
            known=self.known is not None,
            columns=sum(group.shape[1] for group in groups),
            whole_squares=not source.kernel._computes_triangle,
            stored_grid=self._folder.grid if self._folder else None,
            threads=thread_count(),
        )

    def gram(self, placement: Placement | None = None) -> Gram:
        """`placement` is that of a plan, which has set part of the memory aside."""
        source, plan = self.source, placement or place(self.sizes, self.memory)
        if plan.step and plan.grid and self._folder:
            source.allow(plan.working_bytes)
            means = Means(source, self._folder, plan.readers, plan.step)
            return GrowingGram(source, plan.grid, means, plan.spare_bytes)
        if plan.form == "columns":
            source = FeatureSource.of_columns(source, self.memory - source.input_bytes)
        elif self.cluster:
            return self._on_cluster(self.cluster, plan)
        elif self.sizes.features:
            source = FeatureSource.of_features(source, self.root, holds=plan.holds, known=self.known)
            source.in_float64 = plan.form == "features" and not self.reused
        elif self.root and plan.grid:
            source = using_stored_term(source, self.root, plan.grid)
        source.allow(plan.working_bytes)

        if plan.grid is None:
            assert isinstance(source, FeatureSource)
            if plan.lost_share:
                _log.info("Neither the features nor their matrix fits in memory, so every step computes them again.")
            return FeatureGram(source, plan.spare_bytes)
        if self._folder:
            return TiledGram(source, plan.grid, OnDisk(source, self._folder, plan.readers), plan.spare_bytes)
        if plan.lost_share:
            _log.info(
                "%s takes %s, and only %s fits in memory: the rest is computed again each time. A store avoids that.",
                *(self.sizes.description, format_bytes(plan.grid.bytes), format_bytes(plan.kept_bytes)),
            )
        if isinstance(source, FeatureSource) and plan.kept_bytes == plan.grid.bytes and source.suits_one_pass():
            source.in_one_pass = plan.grid
        keeper = InMemory(source, plan.grid, plan.kept_bytes, np.float32 if plan.in_float32 else np.float64)
        return TiledGram(source, plan.grid, keeper, plan.spare_bytes)

    def _on_cluster(self, cluster: "Cluster", plan: Placement) -> Gram:
        from widelimit.cluster.gram import ClusterFeatureGram
        from widelimit.cluster.launch import Launch

        launch = Launch(cluster, self.source, self.root)
        tables = launch.features(self.known) if self.sizes.features else None
        if tables and plan.form == "features":
            tables.in_float64 = not self.reused
            tables.allow(plan.working_bytes)
            gram: Gram = ClusterFeatureGram(tables, plan.spare_bytes)
        else:
            gram = launch.entries(tables or self.source, plan.spare_bytes, reused=self.reused)
        gram._most_gathered = plan.most_gathered
        return gram
