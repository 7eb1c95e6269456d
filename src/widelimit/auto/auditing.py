"""Which targets are most likely wrong, judged by models that have seen neither the sample nor its copies."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.base import clone

from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit._util.progress import Progress, tracked
from widelimit._util.ragged import Ragged
from widelimit.auto.averaging import add_members
from widelimit.auto.backbones import as_pictures, reduced
from widelimit.auto.base import AutoModel
from widelimit.auto.holding_out import checked_dependence
from widelimit.data.duplicates import NEIGHBOURS, Duplicates, sketched
from widelimit.data.request import Inputs
from widelimit.data.tables.encoding import as_frame
from widelimit.estimators.dependence import Dependence, dealt
from widelimit.estimators.members import Member
from widelimit.estimators.scores import best_sharpness
from widelimit.matrices.samples import Samples

_log = logging.getLogger(__name__)
_FOLDS, _FOLDS_OF_A_LARGE_TABLE = 5, 2  # half of one is still many rows, and each fold repeats its search
_FEWEST_SAMPLES = 3
_FEWEST_OF_THE_REST = 10  # fewer values beside a common one may all be wrong
_COMPARED_SIDE = 64  # in pixels, which a large picture keeps at least
_DEVIATIONS_IN_A_MEDIAN = 0.6745  # of normal errors' sizes


class Audit(NamedTuple):
    """The arrays have a value for each sample."""

    scores: Array  # 1 less the probability of its class, or its error in units of the usual one
    suggestions: Array  # a class or a number
    targets: Array  # which of several is furthest off, and so has the suggestion
    duplicates: Duplicates
    classifies: bool
    method: str

    @property
    def ranking(self) -> Array:
        return np.argsort(-self.scores, kind="stable")


def audit(model: AutoModel, x: Inputs, y: Array, groups: Any, order: Any, progress: Progress) -> Audit:
    """It fits the model. One member of each set of copies stands for all, or a wrong label would vouch for itself."""
    if len(y) < _FEWEST_SAMPLES:
        raise WidelimitError(f"An audit judges each sample by the others, and needs at least {_FEWEST_SAMPLES}.")
    duplicates = find_duplicates(model, x, y)
    delegates = _delegates(duplicates, y)
    judged = np.unique(delegates)
    if len(judged) < len(y):
        _log.info("%s samples are copies of others, and are held out with them.", f"{len(y) - len(judged):,}")
    weights = 1.0 * (delegates == np.arange(len(y)))
    model.fit(x, y, weights, groups=groups, order=order, progress=progress)
    job = _Job(model, x, y, groups, order, np.unique(y) if model._classifies else None, progress)
    outputs, method = job.held_out(judged)
    outputs = outputs[np.searchsorted(judged, delegates)]
    verdicts = _of_numbers(y, outputs) if job.classes is None else _of_classes(y, outputs, job.classes)
    return Audit(*verdicts, duplicates, model._classifies, method)


def find_duplicates(model: AutoModel, x: Inputs, y: Array) -> Duplicates:
    """In the inputs as the model takes them, so without a table's identifiers. Tokens and graphs must be equal."""
    with _quietly():
        job = model._prepared(x, y)
    if job.encoding:
        used = as_frame(x)[list(job.encoding.names)]
        numbers = used.groupby(list(used), dropna=False, observed=True).ngroup().to_numpy()
        return Duplicates.among(numbers, job.x[:, ~job.encoding.are_ranks])  # a rank jumps where many values are equal
    if job.embedder:
        return Duplicates.among(*sketched(reduced(as_pictures(job.x), _COMPARED_SIDE)))
    if isinstance(job.x, Ragged) or model._recipe.embeds:
        return Duplicates.among(Samples(job.x).numbers, None)
    if job.x.ndim == 4:
        return Duplicates.among(*sketched(job.x))
    return Duplicates.among(Samples(job.x).numbers, job.x.reshape(len(y), -1))


def _delegates(duplicates: Duplicates, y: Array) -> Array:
    """For each sample, the first in its set that has the set's commonest target.

    Many copies are no accident. The inputs then take few values, and each copy is evidence of its own.
    """
    sets, everyone = duplicates.sets, np.arange(len(y))
    targets = np.unique(y.reshape(len(y), -1), axis=0, return_inverse=True)[1].ravel()
    _, alike, counts = np.unique(sets.astype(np.int64) * len(y) + targets, return_inverse=True, return_counts=True)
    ranked = np.lexsort((-counts[alike], sets))
    chosen = ranked[np.unique(sets[ranked], return_index=True)[1]]
    few_values = len(chosen) < _FEWEST_SAMPLES or len(chosen) <= min(NEIGHBOURS, len(y) // 2)
    return np.where((duplicates.sizes > NEIGHBOURS) | few_values, everyone, chosen[sets])


class _Job(NamedTuple):
    model: AutoModel  # fitted
    x: Inputs
    y: Array
    groups: Any
    order: Any
    classes: Array | None
    progress: Progress

    def held_out(self, rows: Array) -> tuple[Array, str]:
        """The outputs at these samples, which include all that were fitted, and how they were found."""
        dependence = checked_dependence(self.groups, self.order, len(self.y), rows)
        large = self.model.estimator_.solved_rows_ is not None
        if not (dependence or large):
            try:
                return self._left_out(rows), "leave-one-out"
            except WidelimitError as error:
                _log.info("Folds stand in for leave-one-out. %s", error)
        parts = _FOLDS_OF_A_LARGE_TABLE if large and dependence.order is None else _FOLDS
        folds, outputs = _folds(dependence, len(rows), parts, self.model.seed), []
        kind = " of whole groups" if dependence.groups is not None else " of successive samples" * bool(dependence)
        _log.info("Holding out each of %s.", method := f"{folds.max() + 1} folds{kind}")
        with tracked(self.progress, folds.max() + 1, "Folds") as advance, _quietly():
            for fold in range(folds.max() + 1):
                outputs.append(self._hidden(rows[folds == fold]))
                advance(1)
        return np.concatenate(outputs)[np.argsort(folds, kind="stable").argsort()], method

    def _left_out(self, rows: Array) -> Array:
        estimator, fitted = self.model.estimator_, np.isin(rows, self._fitted)
        own = self._widened(estimator, estimator._left_out(self.progress).outputs)
        outputs = np.empty((len(rows), own.shape[1]))
        outputs[fitted] = own
        if not fitted.all():  # beyond the limit
            outputs[~fitted] = self._outputs(estimator, self._inputs(self.model, rows[~fitted]))
        return outputs

    def _hidden(self, rows: Array) -> Array:
        """The outputs at these samples, from a fit to the others. It keeps the kernel and the ridge, where it can."""
        whole, shown = self.model.estimator_, ~np.isin(self._fitted, rows)
        if whole.solved_rows_ is not None:  # a large table's centres and local models come from its search
            weights = np.bincount(self._fitted, shown, len(self.y))
            model = clone(self.model).fit(self.x, self.y, weights, groups=self.groups, order=self.order)
            return self._outputs(model.estimator_, self._inputs(model, rows))
        part = clone(whole).set_params(ridge=whole.ridge_).fit(whole.x_train_, whole.y_train_, 1.0 * shown)
        add_members(part, map(Member._make, whole.members_))
        if len(rows) == np.count_nonzero(~shown):  # so a backbone need not see the pictures again
            return self._outputs(part, whole.x_train_[np.flatnonzero(~shown)])
        return self._outputs(part, self._inputs(self.model, rows))

    @property
    def _fitted(self) -> Array:
        assert self.model.training_rows_ is not None
        return self.model.training_rows_

    def _inputs(self, model: AutoModel, rows: Array) -> Array:
        with _quietly():
            return model._inputs(self.x.iloc[rows] if isinstance(self.x, pd.DataFrame) else self.x[rows], self.progress)

    def _outputs(self, estimator: Any, inputs: Array) -> Array:
        return self._widened(estimator, estimator._outputs(estimator._matching(inputs), None))

    def _widened(self, estimator: Any, outputs: Array) -> Array:
        """With a column for each target or class. A class that the fit lacked gets the target of a wrong one."""
        if self.classes is None:
            return outputs
        result = np.full((len(outputs), len(self.classes)), -1 / outputs.shape[1])
        result[:, np.searchsorted(self.classes, estimator.classes_)] = outputs
        return result


def _folds(dependence: Dependence, count: int, parts: int, seed: int) -> Array:
    """Each sample's. Groups are dealt out by size, and an order is cut into periods."""
    if dependence.groups is not None:
        folds = dealt(dependence.groups, parts)
    elif dependence.order is not None:
        folds = dependence.order * parts // (dependence.order.max() + 1)
    else:
        folds = np.random.default_rng(seed).permutation(count) % parts
    return np.unique(folds, return_inverse=True)[1]


def _of_classes(y: Array, outputs: Array, classes: Array) -> tuple[Array, Array, Array]:
    members = y[:, None] == classes
    shares = softmax(best_sharpness(outputs, members, np.ones(len(y))) * outputs, axis=1)
    return np.sum(shares * ~members, axis=1), classes[outputs.argmax(axis=1)], np.zeros(len(y), int)


def _of_numbers(y: Array, outputs: Array) -> tuple[Array, Array, Array]:
    errors = np.abs((y := y.reshape(outputs.shape)) - outputs) * (np.ptp(1.0 * y, axis=0) > 0)
    units = np.maximum(list(map(_usual_error, y.T, errors.T)), 1e-6 * y.std(axis=0))
    errors /= np.where(units > 0, units, 1)
    worst = errors.argmax(axis=1)
    return errors.max(axis=1), outputs[np.arange(len(y)), worst], worst


def _usual_error(y: Array, errors: Array) -> float:
    """From the median, which the wrong values hardly move.

    A value that many samples share, such as 0 for no claim, is often predicted exactly, and is no measure for the rest.
    """
    values, counts = np.unique(y, return_counts=True)
    median, rest = np.median(errors), errors[y != values[counts.argmax()]]
    if _FEWEST_OF_THE_REST <= len(rest) <= len(y) * 3 / 4:
        median = max(median, np.median(rest))
    return float(median) / _DEVIATIONS_IN_A_MEDIAN


@contextmanager
def _quietly() -> Iterator[None]:
    """For work that repeats what the fit says."""
    library = logging.getLogger("widelimit")
    level = library.level
    library.setLevel(logging.ERROR)
    try:
        yield
    finally:
        library.setLevel(level)
