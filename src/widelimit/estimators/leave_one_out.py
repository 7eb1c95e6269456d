"""Leave-one-out residuals at every ridge, from one eigendecomposition, or at a model's own, from its factor."""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from widelimit._util.checks import Array, spans
from widelimit._util.lazy import lazy_property
from widelimit._util.progress import Progress, tracked
from widelimit.estimators.posterior import Posterior
from widelimit.estimators.regression import Distinct, Regression
from widelimit.matrices.base import ArrayGram
from widelimit.solvers.spectrum import Spectrum

_RIDGES_PER_DECADE, _RIDGES_PER_DECADE_OF_FOLDS = 8, 2  # a fold solves a system for each
_MOST_LEVERAGE = 0.999  # beyond which its distance from 1 has lost too many digits
_ARRAYS_OF_TARGETS = 16


class HeldOut(NamedTuple):
    """Outputs at some of the samples, from models that were not fitted to them."""

    rows: Array
    outputs: Array
    weights: Array
    # What leaving each sample out took from the mean of the targets. It always tells against the sample's own class,
    # so where little else decides, as between classes of equal size, every prediction would be wrong.
    shifts: Array
    flatness: Array  # from 0, for a model that follows each target, to 1, for one that gives their mean
    variances: Array  # of the function, in units of the Gaussian process's scale


class LeaveOneOut:
    """On `count` of the distinct samples, seeded.

    Copies of a sample are left out together: one would predict the other, and make every ridge look too large. So are
    the folds of dependent samples. `y`, `weights` and the results then have only the samples that some fold scores.
    """

    def __init__(self, whole: Regression, distinct: Distinct, offset: bool, count: int) -> None:
        self.partial = count < len(distinct.firsts)
        chosen = np.sort(np.random.default_rng(0).permutation(len(distinct.firsts))[:count])
        y, weights, rows = distinct.targets[chosen], distinct.weights[chosen], distinct.firsts[chosen]
        self._folds, self._in_order = distinct.dependence.taken(rows).folds(), distinct.dependence.order is not None
        self._scored = np.sort(np.concatenate([fold.scored for fold in self._folds] or [np.arange(len(y))]))
        self.y, self.weights, self._rows = y[self._scored], weights[self._scored], rows[self._scored]
        entries = ArrayGram(whole.plain._block(rows, rows), 0, 0)
        part = Regression(entries, weights, 0, centred=whole.gram.centred)
        self._mean, self._reach = part.mean(y) * offset, np.ptp(y if offset else np.vstack([y, 0 * y[0]]), axis=0)
        self._targets = part.scaled(y - self._mean)
        self._shares, self._lift = part.gram.shares * part.gram.centred, part.gram.lift
        self._spectrum = Spectrum.of(part.system(0).dense_kernel(), whole.system(0).noise)
        self._squares = self._spectrum.vectors**2
        self._lowest = max(4 * self._spectrum.noise, max(whole.precision, 1e-12) * self._lift)

    def _inverse(self, ridges: Array) -> tuple[Array, Array]:
        """The eigenvalues and the diagonal of the system's inverse, with a column for each ridge."""
        inverses = np.column_stack(list(map(self._spectrum.inverse_values, ridges)))
        # The intercept's direction was lifted into the spectrum, and is no part of the inverse.
        return inverses, self._squares @ inverses - self._shares[:, None] / (self._lift + ridges)

    def _blocks(self, rows: Array, ridges: Array, inverses: Array) -> Array:
        """Of the system's inverse, as (ridges, rows, rows)."""
        vectors, roots = self._spectrum.vectors[rows], np.sqrt(self._shares[rows])
        return (inverses.T[:, None] * vectors) @ vectors.T - np.outer(roots, roots) / (self._lift + ridges)[
            :, None, None
        ]

    def _scaled_residuals(self, ridges: Array) -> Array:
        """As (samples, ridges, targets). A fold's are its coefficients, divided by its block of the inverse."""
        if len(self._targets) == 1:
            return np.repeat(self._targets[:, None], len(ridges), axis=1)
        (inverses, diagonals), vectors = self._inverse(ridges), self._spectrum.vectors
        parts = inverses[..., None] * (vectors.T @ self._targets)[:, None]
        coef = (vectors @ parts.reshape(len(parts), -1)).reshape(parts.shape)
        if not self._folds:
            return coef / diagonals[..., None]
        for scored, hidden in self._folds:
            for at in spans(len(ridges), max(1, len(coef) // (4 * len(hidden)))):
                blocks = self._blocks(hidden, ridges[at], inverses[:, at])
                parts[scored, at] = np.linalg.solve(blocks, coef[hidden, at].swapaxes(0, 1)).swapaxes(0, 1)[
                    : len(scored)
                ]
        return parts[self._scored]

    def predictions(self, ridge: float) -> Array:
        """Each sample's outputs, from a model fitted to the others."""
        residuals = self._scaled_residuals(np.array([max(ridge, self._lowest)]))[:, 0]
        return self.y - residuals / np.sqrt(self.weights)[:, None]

    def held_out(self, ridge: float) -> HeldOut:
        """The predictions, each at the first copy of its sample."""
        ridge, shares = max(ridge, self._lowest), self._shares[self._scored]
        inverses, diagonal = self._inverse(ridges := np.array([ridge]))
        diagonal, others = diagonal[self._scored, 0], np.maximum(1 - shares, shares.min())
        spreads, flatness = 1 / diagonal.clip(1e-300), ridge * diagonal / others
        # What the latest samples take from the mean is a drift, which new samples will meet too.
        pulls = shares[:, None] * (self.y - self._mean) * (not self._in_order)
        for scored, hidden in self._folds:
            at = np.searchsorted(self._scored, scored)
            spreads[at] = np.linalg.inv(self._blocks(hidden, ridges, inverses)[0]).diagonal()[: len(at)]
            pulls[at], others[at] = pulls[at].sum(axis=0), max(1 - shares[at].sum(), shares.min())
        variances = np.maximum(spreads - ridge, 0) / self.weights
        return HeldOut(self._rows, self.predictions(ridge), self.weights, pulls / others[:, None], flatness, variances)

    @lazy_property
    def curve(self) -> Array:
        """Rows of a ridge and its RMS error, on a grid that depends on the kernel's precision only in where it ends.

        No miss counts for more than the range of the targets. A sample far from the others is missed by far more at
        any useful ridge, and would choose one that flattens the model.
        """
        steps = _RIDGES_PER_DECADE_OF_FOLDS if self._folds else _RIDGES_PER_DECADE
        lowest = min(math.ceil(steps * math.log10(self._lowest / self._lift)), 0)
        ridges = self._lift * 10 ** (np.arange(3 * steps, lowest - 1, -1) / steps)
        unit = np.abs(self._targets).max() or 1
        batches = spans(len(ridges), max(1, len(self.y) // (4 * self.y.shape[1])))  # smaller than the matrix
        worst = (np.sqrt(self.weights)[:, None] * self._reach)[:, None]
        misses = (np.minimum(np.abs(self._scaled_residuals(ridges[at])), worst) for at in batches)
        errors = np.concatenate([np.square(miss / unit).sum((0, 2)) for miss in misses])
        return np.column_stack([ridges, unit * np.sqrt(errors / (self.weights.sum() * self.y.shape[1]))])

    def best_ridge(self, most_freedom: float = math.inf) -> float:
        """Of those that leave the model at most so many degrees of freedom."""
        values = self._spectrum.values
        freedoms = np.sum(values / (values + self.curve[:, :1]), axis=1)
        ridges, errors = self.curve[freedoms <= max(most_freedom, freedoms[0])].T
        # Of ridges that are equally good, the largest is the most stable, and the quickest for an iterative solver.
        return float(ridges[np.argmax(errors <= errors.min() * math.sqrt(1.001 if self.partial else 1 + 1e-6))])


class Omissions(NamedTuple):
    """What follows from leaving out each sample alone, with every view of it that is a row of the system.

    Its copies stay. The inverse is 1 / λ on their differences, which a factor gets right only for a large ridge. So
    it is asked only about their weighted sum, and the rest is added exactly.
    """

    steps: Array  # (views, samples, targets): the residuals, times √w. A prediction loses `Posterior.gains` times them.
    residuals: Array
    variances: Array  # of the function, in units of the Gaussian process's scale
    sums: csr_array  # a unit vector over the copies of each distinct sample

    @staticmethod
    def bytes(y: Array) -> int:
        return _ARRAYS_OF_TARGETS * y.nbytes

    @classmethod
    def of(cls, posterior: Posterior, numbers: Array, y: Array, progress: Progress) -> Self:
        """`numbers` are equal for equal samples."""
        count, ridge, views = len(y), posterior.ridge, len(posterior.weights) // len(y)
        weights = posterior.weights[:count]
        distinct = Distinct.of(numbers, y := y - y[0] * posterior.centred, weights)
        groups, roots = distinct.groups, np.sqrt(weights)[:, None]
        own = weights / distinct.weights[groups]
        sums = csr_array((np.sqrt(own), (groups, np.arange(count))))
        blocks = _inverse_blocks(posterior, distinct, sums, progress)
        if posterior.centred:  # the intercept's direction was lifted into the spectrum, and is no part of the inverse
            lifted = posterior.inverse.solve(direction := np.sqrt(posterior.shares)[:, None])
            parts = sums @ lifted.reshape(views, count).T / np.sqrt(np.vdot(direction, lifted))
            blocks -= parts[:, :, None] * parts[:, None]
        means = distinct.targets[groups]
        scaled = roots * (means - views * posterior.shares[:count] @ means)
        solved = posterior.inverse.solve(np.tile(scaled, (views, 1))).reshape(views, count, -1)
        coef = np.stack([sums.T @ (sums @ part) for part in solved], axis=1)
        blocks = own[:, None, None] * blocks[groups]
        if len(distinct.firsts) < count:  # and so the ridge is above 0
            blocks += ((1 - own) / ridge)[:, None, None] * np.eye(views)
            coef += (roots * (y - means) / ridge)[:, None]
        spreads = np.linalg.inv(blocks)
        steps = (spreads @ coef).swapaxes(0, 1)
        return cls(steps, steps[0] / roots, np.maximum(spreads[:, 0, 0] - ridge, 0) / weights, sums)

    def pooled(self, gains: Array) -> Array:
        """Of shape (views, samples), without the rounding errors by which those of copies differ."""
        return gains if self.sums.shape[0] == gains.shape[1] else (self.sums.T @ (self.sums @ gains.T)).T


def _inverse_blocks(posterior: Posterior, distinct: Distinct, sums: csr_array, progress: Progress) -> Array:
    """Of the system's inverse between the views of each of the `sums`, as (distinct samples, views, views)."""
    (size, count), inverse = sums.shape, posterior.inverse
    views = len(posterior.weights) // count
    blocks, asked = np.empty((size, views, views)), np.arange(size)
    if inverse.primal:  # the time then grows only as the samples do
        own = posterior.weights[distinct.firsts] / distinct.weights
        leverages = inverse.primal.leverages(views)[distinct.firsts] / own[:, None, None]
        blocks = (np.eye(views) - leverages) / posterior.ridge
        asked = np.flatnonzero(np.linalg.eigvalsh(leverages)[:, -1] > _MOST_LEVERAGE)
    with tracked(progress, len(asked), "Leave out") as advance:
        for batch in posterior.batches(len(asked)):
            vectors = sums[at := asked[batch]].toarray().T
            if views == 1:
                blocks[at, 0, 0] = inverse.quadratic(vectors)
            else:
                solved = inverse.solve(np.kron(np.eye(views), vectors)).reshape(views, count, views, -1)
                blocks[at] = np.einsum("nk,unvk->kuv", vectors, solved)
            advance(len(at))
    return blocks
