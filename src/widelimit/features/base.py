"""What the kernels made of explicit features share."""

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, sample_pair, samples
from widelimit._util.hashing import same_samples
from widelimit._util.memory import Memory, budget, require
from widelimit._util.progress import Progress
from widelimit.kernels.feature_form import FeatureForm
from widelimit.kernels.interface import FLOAT32_PRECISION, OwnKernel
from widelimit.matrices.feature_source import FeatureSource
from widelimit.matrices.feature_table import FeatureTable, Recipe


def _room(taken: int, memory: Memory, job: str) -> int:
    allowed = budget(memory)
    require(taken + 1000, allowed, job, "Use fewer samples at a time, or allow more memory.")
    return allowed - taken


def _streamed(form: FeatureForm, x: Array, room: int) -> FeatureTable:
    return FeatureTable(Recipe(form.map, x, None, working_bytes=room // 3, map_bytes=room // 3), holds=False)


def feature_matrix(form: FeatureForm, x1: ArrayLike, x2: ArrayLike | None, progress: Progress, memory: Memory) -> Array:
    first, second = sample_pair(x1, x2)
    second = None if second is None or same_samples(first, second) else second
    shape = len(first), len(first if second is None else second)
    room = _room(8 * shape[0] * shape[1], memory, f"A {shape[0]:,} × {shape[1]:,} kernel matrix")
    rows = _streamed(form, first, room)
    columns = rows if second is None else _streamed(form, second, room)
    source = FeatureSource(None, first, second, None, room, first=rows, second=columns, form=form)
    return source.block(np.arange(shape[0]), np.arange(shape[1]), progress)


class FeatureKernel(OwnKernel):
    """k(x, x') = φ(x)·φ(x'). A subclass is a `FeatureMap`."""

    @property
    def _feature_form(self) -> FeatureForm:
        return FeatureForm(self)  # type: ignore[arg-type]

    @property
    def precision(self) -> float:
        """The rounding error of an entry, as a share of the largest entry. Features are computed in float32."""
        return FLOAT32_PRECISION

    def __call__(
        self, x1: ArrayLike, x2: ArrayLike | None = None, *, progress: Progress = None, memory: Memory = None
    ) -> Array:
        """The float64 matrix k(x1[i], x2[j]). Only a block of the features exists at a time."""
        return feature_matrix(self._feature_form, x1, x2, progress, memory)

    def diag(self, x: ArrayLike, *, progress: Progress = None, memory: Memory = None) -> Array:
        """The entries k(x[i], x[i])."""
        checked = samples("x", x)
        room = _room(8 * len(checked), memory, "The kernel's diagonal")
        return _streamed(self._feature_form, checked, room).squared_norms(progress)

    def transform(self, x: ArrayLike, *, progress: Progress = None, memory: Memory = None) -> Array:
        """The float64 columns whose inner product this kernel is."""
        checked = samples("x", x)
        shape = _streamed(self._feature_form, checked, 0).shape
        room = _room(8 * shape[0] * shape[1], memory, f"An array of {shape[0]:,} × {shape[1]:,} features")
        result = np.empty(shape)
        for rows, columns, values in _streamed(self._feature_form, checked, room).pieces(progress):
            result[rows, columns] = values
        return result
