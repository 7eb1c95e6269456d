"""Further kernel models that a model averages with its own. Each sees the rows through a map of their columns."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit.estimators.training_set import TrainingSet
from widelimit.kernels.base import BaseKernel
from widelimit.matrices.samples import Samples

_MAPPED_AT_ONCE = 4096  # new rows


class Ramps(NamedTuple):
    """Each rises from 0 to 1 over a stretch of one column, and is flat beyond that unless its end is open."""

    columns: Array
    starts: Array
    widths: Array
    floors: Array  # 0, or −∞ for an open end
    ceilings: Array

    def __call__(self, x: Array) -> Array:
        return ((x[:, self.columns] - self.starts) / self.widths).clip(self.floors, self.ceilings)


class ColumnMap(NamedTuple):
    """A linear map of ramps. The fields are part of the file format."""

    ramps: tuple[Any, ...]  # the fields of `Ramps`
    mean: Array
    matrix: Array  # with one axis, it is diagonal

    def __call__(self, x: Array) -> Array:
        centred = Ramps(*self.ramps)(x) - self.mean
        return centred * self.matrix if self.matrix.ndim == 1 else centred @ self.matrix

    def after(self, weights: Array) -> Self:
        """The same map, for columns that have been multiplied by these."""
        ramps = Ramps(*self.ramps)
        factors = weights[ramps.columns]
        return self._replace(ramps=tuple(ramps._replace(starts=ramps.starts * factors, widths=ramps.widths * factors)))


class Member(NamedTuple):
    """The fields are part of the file format."""

    name: str
    share: float
    column_map: tuple[Any, ...]  # the fields of `ColumnMap`
    kernel: BaseKernel | None  # None is the model's own
    ridge: float
    coef: Array = np.empty(0)
    intercept: Array = np.empty(0)

    def outputs(self, training: TrainingSet, x: Array) -> Array:
        mapped, kernel = ColumnMap(*self.column_map), self.kernel or training.kernel
        samples = Samples(mapped(training.samples.raw))
        own = replace(training, kernel=kernel, solved_kernel=kernel, samples=samples, solved_samples=samples)
        own = replace(own, store=None, cluster=None, memory=training.memory - samples.raw.nbytes)
        parts = [own.outputs(mapped(x[rows]), self.coef, None) for rows in spans(len(x), _MAPPED_AT_ONCE)]
        return np.concatenate(parts) + self.intercept


def averaged(outputs: Array, members: tuple[tuple[Any, ...], ...], training: TrainingSet, x: Array) -> Array:
    """The model's own `outputs` at `x` have the share that the members leave."""
    others = [Member(*fields) for fields in members]
    return sum((member.share * (member.outputs(training, x) - outputs) for member in others), outputs)
