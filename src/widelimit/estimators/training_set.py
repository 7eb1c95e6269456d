"""A model's training samples, as the Gram matrices that fitting and predicting need."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from widelimit._util.blas import on_one_blas_thread
from widelimit._util.checks import Array, spans
from widelimit._util.memory import require
from widelimit._util.progress import Progress, tracked
from widelimit._util.rows import dense
from widelimit.estimators.ascent import Entries
from widelimit.estimators.tuning import Tunable
from widelimit.features.base import feature_table
from widelimit.kernels.augmentation import Augmentation
from widelimit.kernels.base import BaseKernel
from widelimit.matrices.base import Gram
from widelimit.matrices.feature_table import FeatureTable
from widelimit.matrices.samples import Samples
from widelimit.matrices.source import Source
from widelimit.planning.fit import weight_bytes
from widelimit.planning.gram import Matrix
from widelimit.planning.placement import MatrixSizes, Placement, place
from widelimit.solvers.interface import array_gram

if TYPE_CHECKING:
    from widelimit.cluster.dispatch import Cluster

_NARROW = 256  # values in a sample, up to which its products are a small part of a step of tuning


@dataclass(frozen=True)
class TrainingSet:
    kernel: BaseKernel
    samples: Samples
    solved_kernel: BaseKernel  # these two are the system's, in which a sample may stand for several views of it
    solved_samples: Samples
    store: Path | None
    cluster: "Cluster | None"
    memory: int
    features: Array | None  # of the solved samples, where a fit has kept them

    @property
    def is_series(self) -> bool:
        return bool((form := self.solved_kernel._feature_form) and form.series)

    @property
    def streaming(self) -> "TrainingSet":
        """For work that needs the features themselves. Those of a series would fill the store."""
        return replace(self, store=None) if self.is_series else self

    def _new(self, x: Array) -> Samples:
        return Samples(x, self.samples.step)

    def matrix(self, new: Array | None = None) -> Matrix:
        """k(X, X), or k(new, X), of which no entry is kept."""
        kernel, train = self.solved_kernel, self.solved_samples
        rows, columns = (train, None) if new is None else (self._new(new), train)
        if train.step is None:
            kernel, x1, x2 = kernel._as_arrays(rows.raw, columns and columns.raw)
            if x1 is not rows.raw:
                rows, columns = Samples(x1), None if x2 is None else Samples(x2)
        source = Source.of(kernel, rows, columns)
        return Matrix(source, self.store, self.cluster, self.memory, reused=new is None, known=self.features)

    def of_others(self, x: Array) -> "TrainingSet":
        """Other samples, under the same kernel and preprocessing. None of their entries is stored."""
        samples = self._new(x)
        return replace(
            self, samples=samples, solved_kernel=self.kernel, solved_samples=samples, store=None, features=None
        )

    def prior(self, new: Array) -> Array:
        """k(new, new)."""
        everything = np.arange(len(new))
        return replace(self.of_others(new).matrix(), reused=False).gram()._block(everything, everything)

    def tunable(self, flips: Augmentation) -> Tunable:
        """Its entries are computed on this machine, and are not stored. Doubled flips leave the mirror images out."""

        def entries_of(rows: Array) -> Entries:
            return partial(entries, Source(self.kernel, self._new(self.samples.raw[rows])).rows.preprocessed)

        def entries(x: Array, kernel: BaseKernel) -> Array:
            kernel, x, _ = flips.kernel(kernel)._as_arrays(x, None)
            with on_one_blas_thread(narrow):
                return kernel._matrix(x, None, None, self.memory // 2)

        pairs = self.solved_kernel._pairs_per_entry(self.samples.example)
        narrow = self.samples.example.size <= _NARROW
        return Tunable(self.kernel, entries_of, self.kernel.precision, pairs, self.memory)

    def outputs(self, new: Array, coef: Array, progress: Progress) -> Array:
        matrix = self.matrix(new)
        left = self.memory - weight_bytes(matrix.sizes, coef.shape[1], self.memory)
        return matrix.gram(place(matrix.sizes, left))._product(coef, progress)

    def linear_outputs(self, new: Array, weights: Array, progress: Progress) -> Array:
        """φ(new) θ, which needs no training sample."""
        source = Source(self.solved_kernel, self._new(new))
        return self._streamed(source).times(weights, progress)

    def primal_weights(self, coef: Array, progress: Progress) -> Array:
        """θ, in one pass over the features."""
        return self._streamed(Source(self.solved_kernel, self.solved_samples)).transposed_times(coef, progress)

    def _streamed(self, source: Source) -> FeatureTable:
        return feature_table(source, self.streaming.store, self.cluster, self.memory)

    def diagonal(self, x: Array) -> Array:
        new = self._new(x)
        if self.cluster:
            from widelimit.cluster.launch import Launch

            return Launch(self.cluster, Source(self.kernel, new), None).diagonal()
        height = max(1, min(1024, self.memory // (4 * (new.preprocessed_bytes // len(x)) + 1)))
        return np.concatenate([self.kernel._diagonal(new.part(at), None, self.memory) for at in spans(len(x), height)])

    def most_similar(self, new: Array, count: int, progress: Progress) -> tuple[Array, Array]:
        """The places of `count` samples for each new one, and their cosines under the kernel."""
        size, memory = len(self.samples), self.memory // 2  # the rest is for a batch of entries
        features = None if self.features is None else self.features[:size]
        own = replace(self, solved_kernel=self.kernel, solved_samples=self.samples, memory=memory, features=features)
        cross, form, best, similarities = own.matrix(new).gram(), self.kernel._feature_form, [], []
        with tracked(progress, len(new), "Similar") as advance:
            if form and features is not None:
                norms = np.sqrt(form.diagonal(FeatureTable(features).squared_norms()))
            else:
                norms = np.sqrt(own.diagonal(self.samples.raw))
            new_norms = np.sqrt(own.diagonal(new))
            for rows in spans(len(new), max(1, min(2048, memory // (40 * size)))):
                lengths = np.outer(new_norms[rows], norms)
                entries = cross._block(np.arange(rows.start, rows.stop), np.arange(size))
                cosines = np.divide(entries, lengths, out=lengths, where=lengths > 0)
                best.append(np.argsort(-cosines, axis=1, kind="stable")[:, :count].copy())
                similarities.append(np.take_along_axis(cosines, best[-1], axis=1).clip(-1, 1))
                advance(len(entries))
        return np.concatenate(best), np.concatenate(similarities)


class GivenMatrix:
    """The user's own entries between the samples of `support`, in place of a `Matrix`."""

    def __init__(self, x: Array, support: Array, memory: int) -> None:
        self.memory, self._entries = memory, dense(x, "A solver", memory)
        copied = (self._entries is not x) * self._entries.nbytes
        if len(support) < len(x):
            size, remedy = self._entries.itemsize * len(support) ** 2, "Remove them from X, or allow more memory."
            require(size, memory - copied, "Leaving out the samples of weight 0", remedy)
            self._entries, copied = self._entries[np.ix_(support, support)], copied + size
        self.sizes = MatrixSizes(self._entries.shape, True, "caller", copied)

    def tunable(self) -> Tunable:
        """As a kernel with no settings."""

        def entries(rows: Array, kernel: BaseKernel) -> Array:
            return np.asarray(self._entries[np.ix_(rows, rows)], np.float64)

        precision = array_gram("X", self._entries, None, self.memory).precision
        return Tunable(BaseKernel(), lambda rows: partial(entries, rows), precision, 1, self.memory)

    def gram(self, placement: Placement) -> Gram:
        return array_gram("X", self._entries, None, placement.spare_bytes)
