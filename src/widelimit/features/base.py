"""What the kernels made of explicit features share."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, samples
from widelimit._util.memory import Memory, budget, require
from widelimit._util.progress import Progress
from widelimit.cluster.connection import cluster_of
from widelimit.engines.inputs import check_inputs
from widelimit.kernels.algebra import PublicKernel
from widelimit.kernels.base import FLOAT32_PRECISION, BaseKernel, digest
from widelimit.kernels.feature_form import FeatureForm, FeatureMap
from widelimit.kernels.of_network import NetworkKernel
from widelimit.matrices.feature_source import FeatureSource
from widelimit.matrices.feature_table import FeatureTable
from widelimit.matrices.samples import Samples
from widelimit.matrices.source import Source
from widelimit.matrices.store import store_root
from widelimit.networks.activations import own_values
from widelimit.networks.lowering import lower

if TYPE_CHECKING:
    from widelimit.cluster.dispatch import Cluster


def feature_table(
    source: Source, root: Path | None, cluster: "Cluster | None", memory: int, *, holds: bool = False
) -> FeatureTable:
    """The features of the rows' samples. `memory` is for the work, beside those that it `holds`."""
    if cluster:
        from widelimit.cluster.launch import Launch

        return Launch(cluster, source, root).table(0, keeps=holds)
    tables = FeatureSource.of_features(source, root, holds=(holds, holds))
    tables.allow(memory - source.input_bytes)
    return tables.first


def _room(taken: int, memory: int, job: str) -> int:
    require(taken + 1000, memory, job, "Use fewer samples at a time, or allow more memory.")
    return memory - taken


def _feature_matrix(kernel: BaseKernel, x1: Array, x2: Array | None, progress: Progress, memory: int) -> Array:
    """Only a block of the features exists at a time."""
    plain = Source.of(kernel, Samples(x1), None if x2 is None else Samples(x2))
    (height, width), source = plain.shape, FeatureSource.of_features(plain, None, holds=(False, False))
    source.allow(_room(8 * height * width, memory, plain.description))
    return source.block(np.arange(height), np.arange(width), progress)


class FeatureKernel(PublicKernel, FeatureMap):
    """k(x, x') = φ(x)·φ(x')."""

    @property
    def precision(self) -> float:
        """The rounding error of an entry, as a share of the largest entry. Features are computed in float32."""
        return FLOAT32_PRECISION

    def transform(
        self,
        x: ArrayLike,
        *,
        progress: Progress = None,
        memory: Memory = None,
        store: str | os.PathLike[str] | None = None,
        client: object = None,
    ) -> Array:
        """The columns whose inner product this kernel is.

        Args:
            x: The samples.
            progress: True for a bar, or a function of (done, total).
            memory: The most that the call may allocate, such as `"2GB"`.
            store: A folder to which the features are written as they come, so that the same call resumes.
            client: A Dask client or a scheduler's address, whose workers compute the features.

        Returns:
            A float64 array of shape (samples, features).
        """
        self._check_samples("x", checked := samples("x", self._as_arrays(x, None)[1]))
        source, root = Source(self, Samples(checked)), None if store is None else store_root(store)
        shape = len(checked), source.rows.feature_blocks(self._feature_form)[-1].stop
        room = _room(8 * shape[0] * shape[1], budget(memory), f"An array of {shape[0]:,} × {shape[1]:,} features")
        return feature_table(source, root, cluster_of(client, memory), room).gathered(np.float64, progress)

    @property
    def _feature_form(self) -> FeatureForm:
        return FeatureForm(self, _feature_matrix)

    _compute_matrix = _feature_matrix

    def _compute_diagonal(self, x: Array, progress: Progress, memory: int) -> Array:
        room = _room(8 * len(x), memory, "The kernel's diagonal")
        return feature_table(Source(self, Samples(x)), None, None, room).squared_norms(progress)


class NetworkFeatures(FeatureKernel, NetworkKernel):
    """Its columns come from copies of a network."""

    @property
    def fingerprint(self) -> str:
        """Identifies the kernel as a function."""
        return digest(f"{self!r}{own_values(self.net) or ''}")

    def _check_samples(self, name: str, x: Array) -> None:
        super()._check_samples(name, x)
        check_inputs(name, x, partial(lower, self.net))
