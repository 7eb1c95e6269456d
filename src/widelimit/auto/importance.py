"""How much of a model's skill each of a table's columns gives, by shuffling it in held-out rows."""

import math
from typing import Any

import numpy as np

from widelimit._util.checks import Array
from widelimit.estimators.dependence import Dependence
from widelimit.estimators.kernel_models import KernelRegressor

_MOST_ROWS, _TRIALS = 1500, 900  # the latter for each column
_MOST_TRIED = 100  # columns


def column_shares(model: Any, targets: Array, sources: Array, count: int, dependence: Dependence, seed: int) -> Array:
    """Of `count` columns, which are the `sources` of those that the fitted kernel `model` takes.

    At its own samples a model has learned the noise too, and any column would seem to matter. So copies of it are
    fitted to part of them, and judged on the others.
    """
    x, weights, random = model.x_train_, model.weights_, np.random.default_rng(seed)
    rows, targets = random.permutation(len(x))[:_MOST_ROWS], targets / (np.ptp(targets) or 1)
    teams = _teams(x[rows], targets[rows], sources)
    folds, harms, changes = dependence.taken(rows).splits(len(rows)), [], []
    copy = KernelRegressor(
        model.kernel_, ridge=model.ridge_ or "auto", preprocess=model.preprocess_, memory=model.memory
    )
    for fold in folds:
        train, test = np.delete(rows, fold.hidden), np.resize(rows[fold.scored], math.ceil(_TRIALS / len(folds)))
        outputs = np.asarray(copy.fit(x[train], targets[train], weights[train]).predict(x[test]))
        donors = x[random.choice(rows, len(test), p=weights[rows] / weights[rows].sum())]
        moves = (copy.predict(np.where(np.isin(sources, team), donors, x[test])) - outputs for team in teams)
        sums = [
            (weights[test] @ np.vecdot(move, move), weights[test] @ np.vecdot(move, outputs - targets[test]))
            for move in moves
        ]
        changes.append([square for square, _ in sums])
        harms.append([square + 2 * cross for square, cross in sums])
    # If no column helps, what moves the predictions is all that can be said.
    choices = np.maximum(np.sum(harms, axis=0), 0), np.sum(changes, axis=0), np.array(list(map(len, teams)))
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
