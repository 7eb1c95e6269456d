"""How much of a model's skill each of a table's columns gives, by shuffling it in held-out rows."""

import math
from typing import Any

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.memory import budget
from widelimit.auto.averaging import add_members
from widelimit.auto.holding_out import independent_rows, target_units
from widelimit.estimators.dependence import Dependence
from widelimit.estimators.kernel_models import KernelRegressor
from widelimit.estimators.members import Member
from widelimit.planning.fit import plan_kernel_search

_MOST_ROWS, _TRIALS = 1500, 900  # the latter for each column
_MOST_TRIED = 100  # columns


def column_shares(model: Any, targets: Array, sources: Array, count: int, dependence: Dependence, seed: int) -> Array:
    """Of `count` columns, which are the `sources` of those that the fitted kernel `model` takes.

    At its own samples a model has learned the noise too, and any column would seem to matter. So copies of it are
    fitted to part of them, and judged on the others.
    """
    x, random, units = model.x_train_, np.random.default_rng(seed), target_units(targets, model._classifies)
    rows, weights = independent_rows(x, targets, model.weights_, dependence)
    most = plan_kernel_search(_MOST_ROWS, budget(model.memory))
    rows, targets = random.permutation(rows)[:most], targets / units / (np.ptp(targets / units) or 1)
    teams = _teams(x[rows], targets[rows], sources)
    folds = dependence.taken(rows).splits(len(rows)) or Dependence().splits(len(rows))  # they may all be of one group
    harms, changes = [], np.zeros(len(teams))
    copy = KernelRegressor(
        model.kernel_, ridge=model.ridge_ or "auto", preprocess=model.preprocess_, memory=model.memory
    )
    for fold in folds:
        turns = np.arange(math.ceil(_TRIALS / len(folds))) % len(fold.scored)  # few rows are each tried several times
        train, test = np.delete(rows, fold.hidden), rows[fold.scored][turns]
        add_members(copy.fit(x[train], targets[train], weights[train]), (Member(*fields) for fields in model.members_))
        outputs = np.asarray(copy.predict(x[test]))
        donors, by_team = x[random.choice(rows, len(test), p=weights[rows] / weights[rows].sum())], []
        for at, team in enumerate(teams):
            moves = copy.predict(np.where(np.isin(sources, team), donors, x[test])) - outputs
            changes[at] += weights[test] @ np.vecdot(moves, moves)
            by_team.append(np.bincount(turns, weights[test] * np.vecdot(moves, moves + 2 * (outputs - targets[test]))))
        harms.append(by_team)
    # Less a standard error, or many useless columns would add up their luck.
    by_row = np.hstack(harms)
    sure = np.maximum(by_row.sum(axis=1) - by_row.std(axis=1) * math.sqrt(by_row.shape[1]), 0)
    # If no column helps, what moves the predictions is all that can be said.
    choices = sure, changes, np.array(list(map(len, teams)))
    values, shares = next(values for values in choices if values.any()), np.zeros(count)
    for team, value in zip(teams, values, strict=True):
        shares[team] = value / len(team)
    return shares / shares.sum()


def _teams(x: Array, targets: Array, sources: Array) -> list[Array]:
    """The columns that are shuffled together. Of very many, those that go least with the targets share one trial."""
    columns = np.unique(sources)
    if len(columns) <= _MOST_TRIED:
        return list(columns[:, None])
    links = np.square((x - x.mean(axis=0)).T @ targets).sum(axis=1) / x.var(axis=0, dtype=float).clip(1e-300)
    strongest = np.zeros(columns.max() + 1)
    np.maximum.at(strongest, sources, links)
    ranked = columns[np.argsort(-strongest[columns], kind="stable")]
    return [*ranked[:_MOST_TRIED, None], ranked[_MOST_TRIED:]]
