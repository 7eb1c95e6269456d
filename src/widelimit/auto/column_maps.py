"""Three ways to learn a map of a table's columns, which is the feature learning that an infinite width loses."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve
from scipy.optimize import minimize

from widelimit._util.checks import Array
from widelimit.auto.relevance import SPREAD_OF_NOISE, SPREAD_OF_SCALE, USUAL_NOISE, distances_among, evidence
from widelimit.estimators.members import ColumnMap, Ramps

_BLOCK_ROWS, _STEPS = 800, 20  # blocks count as independent, so the cost grows only as the rows do
LIKELIHOOD_ROWS = 8000
_MOST_RAMPS = 600
_PIECES_OF_CURVES, _PIECES_OF_STEPS = 8, 12
_SPREAD_OF_COLUMNS, _SPREAD_OF_CURVES, _SPREAD_OF_STEPS, _SPREAD_OF_MIXING = 0.7, 0.4, 0.7, 0.3  # of the priors
_LEAVES, _SMALLEST_LEAF, _CLEAR_JUMP = 24, 5, 25  # the last is an F statistic
_METRIC_ROWS, _METRIC_ROUNDS, _METRIC_RIDGE, _METRIC_SIZE = 1500, 3, 0.02, 0.4
_WHITENING_FLOOR, _WHITENING_POWER = 0.03, 0.35


class Rows(NamedTuple):
    x: Array
    y: Array  # centred
    weights: Array  # with a mean of 1
    groups: Array  # of the columns
    relevance: Array  # the columns' weights

    def first(self, count: int) -> "Rows":
        return self._replace(x=self.x[:count], y=self.y[:count], weights=self.weights[:count])


def curves(rows: Rows) -> ColumnMap:
    """A rising curve of each column, and then a matrix that mixes them."""
    rows = rows.first(LIKELIHOOD_ROWS)
    ramps, width = _ramps(rows.x, _PIECES_OF_CURVES, open_ends=True), rows.x.shape[1]
    gains, mixing = _likeliest(rows, ramps, ramps.widths, _SPREAD_OF_CURVES, mixes=True)
    return _standardized(rows.x, ramps, gains[:, None] * mixing[ramps.columns].reshape(-1, width))


def steps(rows: Rows) -> ColumnMap:
    """Each stretch of a column gets an axis of its own, so that rows differ by the thresholds between them."""
    jumps, rows = _jumps(rows), rows.first(LIKELIHOOD_ROWS)
    pieces = _ramps(rows.x, _PIECES_OF_STEPS, open_ends=False)
    ramps = Ramps(*map(np.concatenate, zip(pieces, jumps, strict=True)))
    sizes = np.r_[pieces.widths, np.full(len(jumps.widths), 0.5)] ** 0.25
    values = ramps(rows.x)
    spreads = np.sqrt(np.bincount(ramps.columns, np.var(values * sizes, axis=0), rows.x.shape[1]))
    sizes *= rows.x.std(axis=0)[ramps.columns] / spreads[ramps.columns]
    return ColumnMap(tuple(ramps), values.mean(axis=0), _likeliest(rows, ramps, sizes, _SPREAD_OF_STEPS)[0])


def metric(rows: Rows) -> ColumnMap:
    """From the mean outer product of a Laplace regression's gradients (Radhakrishnan et al. 2024)."""
    rows = rows.first(LIKELIHOOD_ROWS)
    x, y, weights = (part[:_METRIC_ROWS] for part in (rows.x * rows.relevance, rows.y, rows.weights))
    x = x - x.mean(axis=0)
    values, vectors = np.linalg.eigh(x.T @ x)
    whitening = vectors * (values / values.mean() + _WHITENING_FLOOR) ** -_WHITENING_POWER @ vectors.T
    x, root = x @ whitening, np.eye(len(whitening))
    for _ in range(_METRIC_ROUNDS):
        z = x @ root
        z *= _METRIC_SIZE / math.sqrt(z.var(axis=0).sum())
        distances = distances_among(z)
        matrix = np.exp(-distances)
        coef = solve(matrix + np.diag(_METRIC_RIDGE / weights), y, assume_a="pos")
        matrix /= np.where(distances > 1e-5, distances, np.inf)  # the kernel has no slope at its peak
        slopes = (slope @ root.T for slope in radial_slopes(matrix, z, z, coef))
        values, vectors = np.linalg.eigh(sum(slope.T @ slope for slope in slopes))
        if values[-1] > 0:
            root = vectors * (values / values[-1]).clip(1e-8) ** 0.25 @ vectors.T
    return _standardized(rows.x, Ramps(*lines(len(root)).ramps), rows.relevance[:, None] * whitening @ root)


def radial_slopes(pulls: Array, z: Array, points: Array, coef: Array) -> Iterator[Array]:
    """Each output's gradients at the rows `z`, if an entry's is its pull times the way to its point."""
    return (pulls @ (each[:, None] * points) - (pulls @ each)[:, None] * z for each in coef.T)


def lines(width: int) -> ColumnMap:
    """The map that changes nothing."""
    ones = np.ones(width)
    return ColumnMap(tuple(Ramps(np.arange(width), 0 * ones, ones, -np.inf * ones, np.inf * ones)), 0 * ones, ones)


def map_bytes(columns: int) -> int:
    """Of all three maps, for columns of numbers. A ramp has six values, and its row of the matrix."""
    curved, stepped = (min(pieces * columns, _MOST_RAMPS) for pieces in (_PIECES_OF_CURVES, _PIECES_OF_STEPS))
    return 8 * ((curved + columns) * (6 + columns) + 7 * stepped)


def _standardized(x: Array, ramps: Ramps, matrix: Array) -> ColumnMap:
    """With outputs whose mean variance is 1, as a network expects."""
    values = ramps(x)
    return ColumnMap(tuple(ramps), values.mean(axis=0), matrix / math.sqrt(np.var(values @ matrix, axis=0).mean()))


def _ramps(x: Array, pieces: int, *, open_ends: bool) -> Ramps:
    """Between each column's quantiles. A constant column has none."""
    distinct = [np.unique(column) for column in x.T]
    pieces = min(pieces, max(2, _MOST_RAMPS // max(1, sum(len(values) > 2 for values in distinct))))
    levels, end, parts = np.linspace(0, 1, pieces + 1), np.inf if open_ends else 0.0, []
    for at, values in enumerate(distinct):
        knots = values if len(values) <= len(levels) else np.unique(np.quantile(x[:, at], levels, method="nearest"))
        starts, stops = knots[:-1], knots[1:]
        floors, ceilings = np.where(starts == knots[0], -end, 0), np.where(stops == knots[-1], 1 + end, 1)
        parts.append((np.full(len(starts), at), starts, stops - starts, floors, ceilings))
    return Ramps(*map(np.concatenate, zip(*parts, strict=True)))


def _jumps(rows: Rows) -> Ramps:
    """Across the gaps at which a small tree clearly splits. No quantile would hit such a threshold."""
    from sklearn.tree import DecisionTreeRegressor  # only here, so that a prediction starts sooner

    distinct, ranks = zip(*(np.unique(column, return_inverse=True) for column in rows.x.T), strict=True)
    leaves = max(_LEAVES, math.isqrt(len(rows.x)) // 3)
    learner = DecisionTreeRegressor(max_leaf_nodes=leaves, min_samples_leaf=_SMALLEST_LEAF, random_state=0)
    tree = learner.fit(np.column_stack(ranks), rows.y, rows.weights).tree_
    squares = tree.impurity * tree.weighted_n_node_samples
    left = squares[tree.children_left] + squares[tree.children_right]
    clear = (tree.children_left >= 0) & (squares - left > _CLEAR_JUMP * left / tree.n_node_samples)
    splits = sorted(set(zip(tree.feature[clear], tree.threshold[clear].astype(int), strict=True)))
    gaps = [(at, *distinct[at][rank : rank + 2]) for at, rank in splits if len(distinct[at]) > _PIECES_OF_STEPS + 1]
    columns, starts, stops = np.reshape(gaps, (-1, 3)).T
    return Ramps(columns.astype(int), starts, stops - starts, np.zeros(len(gaps)), np.ones(len(gaps)))


def _likeliest(rows: Rows, ramps: Ramps, sizes: Array, spread: float, *, mixes: bool = False) -> tuple[Array, Array]:
    """The ramps' gains near these `sizes`, and a matrix near the identity that `mixes` each column's sum of them."""
    (count, width), groups, values = rows.x.shape, rows.groups[ramps.columns], ramps(rows.x)
    values -= values.mean(axis=0)
    even, sums = sizes / 2 / math.sqrt(groups.max() + 1), np.eye(width)[ramps.columns]
    blocks, freedom = np.array_split(np.arange(count), math.ceil(count / _BLOCK_ROWS)), np.linalg.matrix_rank(rows.y)
    ends = np.cumsum([1, 1, groups.max() + 1, len(sizes), width**2 * mixes])
    mixing_spread = _SPREAD_OF_MIXING / math.sqrt(width)

    def settings(point: Array) -> tuple[Array, Array]:
        _, scale, of_groups, of_ramps, mixing = np.split(point, ends[:-1])
        gains = even * np.exp(SPREAD_OF_SCALE * scale + _SPREAD_OF_COLUMNS * of_groups[groups] + spread * of_ramps)
        return gains, np.eye(width) + (mixing_spread * mixing.reshape(width, width) if mixes else 0)

    def cost(point: Array) -> tuple[float, Array]:
        (gains, mixing), noise = settings(point), USUAL_NOISE * math.exp(SPREAD_OF_NOISE * point[0]) / rows.weights
        scaled = values * gains
        unmixed = scaled @ sums if mixes else scaled
        z = unmixed @ mixing if mixes else unmixed
        # The targets of several classes say much the same, so each counts for less than one.
        parts = (evidence(z[block], rows.y[block], noise[block], math.sqrt(freedom)) for block in blocks)
        costs, by_noise, slopes = zip(*parts, strict=True)
        by_z = np.concatenate(slopes)
        by_gain = np.sum(scaled * ((by_z @ mixing.T)[:, ramps.columns] if mixes else by_z), axis=0)
        slope = np.r_[
            SPREAD_OF_NOISE * sum(by_noise),
            SPREAD_OF_SCALE * by_gain.sum(),
            _SPREAD_OF_COLUMNS * np.bincount(groups, by_gain),
            spread * by_gain,
            mixing_spread * (unmixed.T @ by_z).ravel() if mixes else [],
        ]
        return (sum(costs) + point @ point / 2) * 10 / count, (slope + point) * 10 / count

    bounds, options = [(-4, 3), *[(-5, 5)] * (ends[-1] - 1)], {"maxiter": _STEPS, "maxfun": _STEPS + 5, "ftol": 1e-5}
    return settings(minimize(cost, np.zeros(ends[-1]), jac=True, method="L-BFGS-B", bounds=bounds, options=options).x)
