"""A plan whose activations have no closed form: compiled where their series reach, and integrated elsewhere."""

from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.progress import Advance
from widelimit.engines.evaluator import Block, Evaluator, Prepared
from widelimit.networks.interface import Integrated, is_expandable
from widelimit.networks.plan import Plan, Pointwise, walk
from widelimit.networks.series import Series, series_of


def expanded(plan: Plan) -> Plan | None:
    """With its series in place of each integrated activation, if it has such and all of them have one."""
    if not plan.integrated:
        return None
    result = _with_series(plan)
    return None if result.integrated else result


def reach(series: Plan) -> float:
    """The largest variance that all of its series take."""
    activations = (step.activation for step in walk(series.steps) if isinstance(step, Pointwise))
    return min(one.table.reach for one in activations if isinstance(one, Series)) ** 2


def _with_series(part: Any) -> Any:
    if isinstance(part, Pointwise):
        series = series_of(cast(Integrated, part.activation)) if is_expandable(part) else None
        return Pointwise(series) if series else part
    if type(part) is tuple:
        return tuple(map(_with_series, part))
    if is_dataclass(part) and not isinstance(part, type):
        return replace(part, **{field.name: _with_series(getattr(part, field.name)) for field in fields(part)})
    return part


class _Group:
    """Some samples of a block, which each engine prepares when it first needs them."""

    def __init__(self, x: Block, places: Array, within_reach: bool) -> None:
        self.places, self.within_reach, self._x = places, within_reach, x
        self.ready: dict[Evaluator, Prepared] = {}

    def prepared_by(self, engine: Evaluator) -> Prepared:
        if engine not in self.ready:
            self.ready[engine] = engine.prepare(self._x[self.places])
        return self.ready[engine]


class Groups(NamedTuple):
    groups: list[_Group]
    diagonal: Array


class ExpandedEvaluator(Evaluator[Groups]):
    def __init__(self, series: Evaluator, general: Evaluator) -> None:
        self._engines = {True: series, False: general}
        self.largest_tile = min(series.largest_tile, 4 * general.largest_tile)

    def working_bytes(self, side: int, values: float | None = None) -> int:
        return sum(engine.working_bytes(side) for engine in self._engines.values()) + 9 * side * side

    def prepare(self, x: Block) -> Groups:
        ready = self._engines[True].prepare(x)
        reached, diagonal = np.isfinite(ready.diagonal), np.empty(len(ready.diagonal))
        groups = [_Group(x, at, within) for within in (True, False) if len(at := np.flatnonzero(reached == within))]
        if reached.all():
            groups[0].ready[self._engines[True]] = ready
        for group in groups:
            diagonal[group.places] = group.prepared_by(self._engines[group.within_reach]).diagonal
        return Groups(groups, diagonal)

    def tile(self, first: Groups, second: Groups, wanted: Array, advance: Advance, out: Array) -> None:
        for rows in first.groups:
            for columns in second.groups:
                engine = self._engines[rows.within_reach and columns.within_reach]
                sides = rows.prepared_by(engine), columns.prepared_by(engine)
                if len(first.groups) == len(second.groups) == 1:
                    engine.tile(*sides, wanted, advance, out)
                elif (chosen := wanted[place := np.ix_(rows.places, columns.places)]).any():
                    engine.tile(*sides, chosen, advance, part := np.zeros(chosen.shape))
                    out[place] = part
