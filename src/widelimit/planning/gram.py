"""`gram`: choosing where a matrix lives."""

import logging
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, sample_pair
from widelimit._util.memory import Memory, budget, format_bytes, require
from widelimit._util.threads import thread_count
from widelimit.cluster.connection import cluster_of
from widelimit.kernels.base import as_kernel
from widelimit.matrices.base import Gram
from widelimit.matrices.feature_source import FeatureGram, FeatureSource
from widelimit.matrices.fitting import fitted_kernel, fitted_step
from widelimit.matrices.grid import LARGEST_SIDE, Grid, smallest_side
from widelimit.matrices.on_disk import OnDisk, folder_for, using_stored_term
from widelimit.matrices.samples import Samples
from widelimit.matrices.source import Source
from widelimit.matrices.store import store_root
from widelimit.matrices.tiled import InMemory, TiledGram

if TYPE_CHECKING:
    from widelimit.cluster.dispatch import Cluster

_log = logging.getLogger(__name__)
LARGEST_KEPT_SHARE = 0.7  # of the memory; a solver needs the rest


def gram(
    kernel: Any,
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    preprocess: Any = None,
    store: str | os.PathLike[str] | None = None,
    client: Any = None,
    memory: Memory = None,
) -> Gram:
    """The matrix k(x1, x2), computed when it is used. Without `x2`, only one triangle is computed.

    With a `store` folder it lives on disk, and the same call resumes it. Otherwise it stays in memory as far as
    `memory` allows, and the rest is computed again each time. `preprocess` is applied to both inputs. If it or the
    kernel has still to be fitted, a copy is fitted on the columns' samples, as in k(new, train). With `client`, a
    Dask client or a scheduler's address, the workers compute the matrix, keep it and multiply with it.

    >>> from widelimit import Rbf
    >>> (gram(Rbf(1.0), [[0.0], [1.0]]) @ [1, 1]).round(4)
    array([1.6065, 1.6065])
    """
    kernel = as_kernel(kernel)
    if preprocess is None:
        kernel, x1, x2 = kernel._as_arrays(x1, x2)
    first, second = sample_pair(x1, x2)
    allowed, root = budget(memory), None if store is None else store_root(store)
    cluster = cluster_of(client, memory)
    sides = [Samples(x) for x in (first, second) if x is not None]
    step = fitted_step(preprocess, sides[-1], root, allowed)
    sides = [side.through(step) for side in sides]
    source = Source.of(fitted_kernel(kernel, sides[-1], root, allowed), sides[0], None if second is None else sides[1])
    return gram_of(source, root, allowed, reused=True, cluster=cluster)


def gram_of(
    source: Source,
    root: Path | None,
    allowed: int,
    *,
    reused: bool,
    cluster: "Cluster | None",
    known: Array | None = None,
) -> Gram:
    """A matrix that is not `reused` keeps no entries in memory. `known` is the features of the columns' samples."""
    job, free, symmetric = source.description, allowed - source.input_bytes, source.symmetric
    if cluster:
        from widelimit.cluster.factory import cluster_gram

        # A few explicit columns, such as `Linear`'s, take less room here than their matrix would anywhere.
        own = None if root or source.kernel._feature_form else _own_feature_gram(source, free)
        return own or cluster_gram(cluster, source, root, allowed, reused=reused, known=known)

    def check(tile_bytes: int) -> None:
        require(source.input_bytes + tile_bytes, allowed, job, "Allow more memory, or use fewer samples.")

    if form := source.kernel._feature_form:
        check(0)
        room, holds = int(free * (0.5 if form.finish else 0.7)), [False, False]
        for at, side in list(zip((1, 0), source.sides[::-1], strict=False))[known is not None :]:
            size = 4 * len(side) * side.feature_blocks(form)[-1].stop
            holds[at] = size <= room
            room, free = room - size * holds[at], free - size * holds[at]
        source = FeatureSource.of_features(source, root, holds=(holds[0], holds[1]), known=known)
        if form.finish is None and _smaller_as_features(source, root, free, reused):
            source.in_float64 = not reused
            return FeatureGram(source, free - source.allow(free // (3 if reused else 2)))

    if root is not None:
        folder = folder_for(source, root, Grid.even(source.shape, symmetric, LARGEST_SIDE, fine=True))
        tile_bytes = folder.grid.largest_tile_bytes
        check(3 * tile_bytes)
        source = source if form else using_stored_term(source, root, folder.grid)
        source.allow(min(free // 2, free - 2 * tile_bytes))
        readers = max(1, min(thread_count(), free // (6 * tile_bytes)))
        return TiledGram(source, folder.grid, OnDisk(source, folder, readers), free - (readers + 1) * tile_bytes)

    check(256 * smallest_side(source.shape) ** 2)
    if not form and (features := _own_feature_gram(source, free)):
        return features
    # A user's own kernel computes the whole square of a diagonal tile, so those must be small.
    fine = symmetric and not source.kernel._computes_triangle
    grid = Grid.even(source.shape, symmetric, min(LARGEST_SIDE, math.isqrt(free // 256)), fine=fine)
    if not reused or grid.bytes <= LARGEST_KEPT_SHARE * free:
        kept = grid.bytes * reused
        spare = source.allow(free - kept)
        if isinstance(source, FeatureSource) and reused and source.suits_one_pass():
            source.in_one_pass = grid
    elif form and grid.bytes // 2 <= LARGEST_KEPT_SHARE * free:  # its entries are no finer than float32 anyway
        spare = source.allow(free - grid.bytes // 2 - 2 * thread_count() * grid.largest_tile_bytes)
        return TiledGram(source, grid, InMemory(source, grid, grid.bytes // 2, np.float32), spare)
    else:
        kept, spare = free // 2, free // 3
        source.allow(free // 6)
        message = "%s takes %s, and only %s fits in memory: the rest is computed again each time. A store avoids that."
        _log.info(message, job, format_bytes(grid.bytes), format_bytes(kept))
    return TiledGram(source, grid, InMemory(source, grid, kept), spare)


def _smaller_as_features(source: FeatureSource, root: Path | None, free: int, reused: bool) -> bool:
    kept = root is not None or (source.first.holds and source.second.holds)
    if not reused or (kept and source.first.shape[1] < min(source.shape)):
        return True
    entry_bytes = Grid.even(source.shape, source.symmetric, LARGEST_SIDE, fine=False).bytes
    if root is not None or entry_bytes <= LARGEST_KEPT_SHARE * free:
        return False
    if not kept:
        _log.info("Neither the features nor their matrix fits in memory, so every step computes the features again.")
    return True


def _own_feature_gram(source: Source, free: int) -> Gram | None:
    """The columns of a kernel's `transform`, where they are the smaller form."""
    if (width := source.column_count(free)) is None:
        return None
    size = 8 * width * (source.shape[0] if source.symmetric else sum(source.shape))
    if 2 * width > max(source.shape) or size > LARGEST_KEPT_SHARE * free:
        return None
    tables = FeatureSource.of_columns(source, free)
    return FeatureGram(tables, free - size - tables.allow((free - size) // 4))
