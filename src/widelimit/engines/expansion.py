"""A plan whose activations have long formulas or none: their series where those reach, and else the plan itself."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.progress import Advance
from widelimit.engines.compiled.rewriting import rewritten
from widelimit.engines.evaluator import Block, Evaluator
from widelimit.networks.interface import Activation
from widelimit.networks.plan import Affine, Drop, Join, Normalize, Plan, Pointwise, Scale, Shift, Step, joined, walk
from widelimit.networks.series import Errors, Series
from widelimit.networks.series_fit import FOR_FLOAT32, FOR_FLOAT64, Fitter

# The mean squares of the inputs that the first series are for. Few standardized samples have more. Rows get more room,
# since one outlier has all of them prepared for a second engine, which for each takes as long as a thousand pairs.
_USUAL_PATCH, _USUAL_ROW = 7.5, 15.0
LONGER = 16.0  # times those, for the rest


def expanded(plan: Plan, margin: float = 1.0) -> Plan | None:
    """With series for `margin` times the usual inputs, if it has any and no integrated activation is left."""
    if not any(isinstance(step, Pointwise) and step.activation._expands for step in walk(plan.steps)):
        return None
    errors, usual = (FOR_FLOAT32, _USUAL_PATCH) if rewritten(plan)[1].body else (FOR_FLOAT64, _USUAL_ROW)
    body, var = _with_series(plan.body, margin * usual, errors)
    result = replace(plan, body=body, head=_with_series(plan.head, var, errors)[0])
    return None if result.integrated or result == plan else result


def reach(series: Plan) -> float:
    """The largest variance that one of its series takes."""
    activations = (step.activation for step in walk(series.steps) if isinstance(step, Pointwise))
    return max(one.table.reach for one in activations if isinstance(one, Series)) ** 2


def _with_series(steps: tuple[Step, ...], var: float, errors: Errors) -> tuple[tuple[Step, ...], float]:
    """And roughly the largest variance after them. A wrong guess only sends more samples beyond the reach."""
    result = []
    for step in steps:
        match step:
            case Affine() | Scale():
                var = step.apply(var, None)[0]
            case Drop() | Shift():
                var = step.apply(var, None, 1.0)[0]
            case Join():
                (first, var1), (second, var2) = (_with_series(one, var, errors) for one in (step.first, step.second))
                step, var = Join(first, second, step.how), joined(step.how == "product", var1, None, var2, None)[0]
            case Normalize():
                var = 1.0
            case Pointwise(Activation() as activation):
                if activation._expands and (series := Fitter.of(activation, errors).series(var)):
                    step = Pointwise(series)
                with np.errstate(all="ignore"):
                    var = var if step.activation._integrated else float(step.slopes(np.linspace(0, var, 5)).var.max())
        result.append(step)
    return tuple(result), var


class _Split:
    """A block. Its outliers and its other samples are prepared for the next engine only when that needs them."""

    def __init__(self, x: Block, series: Evaluator, beyond: Callable[[], Evaluator]) -> None:
        self.for_series = series.prepare(x)
        self.diagonal, outlying = self.for_series.diagonal, ~np.isfinite(self.for_series.diagonal)
        self.places = places = {False: np.flatnonzero(~outlying), True: np.flatnonzero(outlying)}
        self.for_beyond = cache(lambda outliers: beyond().prepare(x[places[outliers]]))
        if outlying.any():
            self.diagonal[outlying] = self.for_beyond(True).diagonal


class ExpandedEvaluator(Evaluator[_Split]):
    """Pairs go `beyond` the series to an engine that is made only then: a longer series, or at last the `general`."""

    def __init__(self, series: Evaluator, general: Evaluator, beyond: Callable[[], Evaluator]) -> None:
        self._series, self._general, self._beyond = series, general, cache(beyond)
        self.largest_tile, self.tile_bytes = series.largest_tile, 3 * series.tile_bytes  # they seldom all work
        self.takes_sparse = series.takes_sparse and general.takes_sparse
        self.mends_overflow = series.mends_overflow and general.mends_overflow

    def working_bytes(self, side: int, values: float | None = None) -> int:
        return 2 * self._series.working_bytes(side, values) + self._general.working_bytes(side, values) + 9 * side**2

    def prepare(self, x: Block) -> _Split:
        return _Split(x, self._series, self._beyond)

    def tile(self, first: _Split, second: _Split, wanted: Array, advance: Advance, out: Array) -> None:
        chosen, rows, columns = wanted, first.places[True], second.places[True]
        if len(rows) or len(columns):
            chosen = wanted.copy()
            chosen[rows] = chosen[:, columns] = False
        if chosen.any():  # the outliers stay in their places, so that the tile needs no reordering
            self._series.tile(first.for_series, second.for_series, chosen, advance, out)
        for left, right in ((True, False), (False, True), (True, True)):
            if (chosen := wanted[place := np.ix_(first.places[left], second.places[right])]).any():
                part = np.zeros(chosen.shape)
                self._beyond().tile(first.for_beyond(left), second.for_beyond(right), chosen, advance, part)
                out[place] = part
