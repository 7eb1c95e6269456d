"""Further kernel models that a model averages with its own. Each sees the rows through a map of their columns."""

from typing import Any, NamedTuple, Self

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit.estimators.cells import Cuts, by_cell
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


class Local(NamedTuple):
    """A model for each cell of the mapped rows. The fields are part of the file format."""

    column_map: tuple[Any, ...]  # the fields of `ColumnMap`
    cuts: tuple[Array, ...]  # the fields of `Cuts`
    starts: Array  # of each cell in the next two, and their end
    rows: Array  # of the training samples
    coef: Array


class Member(NamedTuple):
    """The fields are part of the file format."""

    name: str  # of its map, if that was learned
    share: float
    column_map: tuple[Any, ...]  # the fields of `ColumnMap`
    kernel: BaseKernel | None  # None is the model's own
    ridge: float
    coef: Array = np.empty(0)
    intercept: Array = np.empty(0)
    centres: Array | None = None  # the training samples that `coef` is for, if not all
    local: tuple[Any, ...] = ()  # the fields of `Local`, whose outputs are added

    def among(self, training: TrainingSet, rows: Array | None) -> TrainingSet:
        """Those of the training samples, mapped, under its kernel."""
        raw, kernel = training.samples.raw, self.kernel or training.kernel
        samples = Samples(ColumnMap(*self.column_map)(raw if rows is None else raw[rows]))
        return TrainingSet(kernel, samples, kernel, samples, None, None, training.memory - samples.raw.nbytes, None)

    def outputs(self, training: TrainingSet, x: Array) -> Array:
        outputs = self._outputs(training, self.centres, self.coef, x) + self.intercept
        return outputs + self.local_outputs(training, x) if self.local else outputs

    def local_outputs(self, training: TrainingSet, x: Array) -> Array:
        column_map, cuts, starts, rows, coef = Local(*self.local)
        mapped, near = ColumnMap(*column_map), self._replace(column_map=column_map)
        cells = np.concatenate([Cuts(*cuts)(mapped(x[at])) for at in spans(len(x), _MAPPED_AT_ONCE)])
        outputs = np.zeros((len(x), coef.shape[1]))
        for cell, places in by_cell(cells):
            if len(rows[own := slice(*starts[cell : cell + 2])]):
                outputs[places] = near._outputs(training, rows[own], coef[own], x[places])
        return outputs

    def scaled(self, factor: Array, offset: Array) -> Self:
        """With outputs that are multiplied and moved by these."""
        local = self.local and tuple(Local(*self.local)._replace(coef=factor * Local(*self.local).coef))
        return self._replace(coef=factor * self.coef, intercept=factor * self.intercept + offset, local=local)

    def _outputs(self, training: TrainingSet, rows: Array | None, coef: Array, x: Array) -> Array:
        mapped, own = ColumnMap(*self.column_map), self.among(training, rows)
        return np.concatenate([own.outputs(mapped(x[at]), coef, None) for at in spans(len(x), _MAPPED_AT_ONCE)])


def averaged(outputs: Array, members: tuple[tuple[Any, ...], ...], training: TrainingSet, x: Array) -> Array:
    """The model's own `outputs` at `x` have the share that the members leave."""
    others = [Member(*fields) for fields in members]
    return sum((member.share * (member.outputs(training, x) - outputs) for member in others), outputs)
