"""What leave-one-out tells of a table: its kernel, the error on rows that the search never saw, and stray targets."""

import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import lapack

from widelimit._util.blas import on_one_blas_thread
from widelimit._util.checks import Array
from widelimit._util.progress import Progress, tracked
from widelimit.auto import column_maps
from widelimit.auto.averaging import best_shares, blind_average
from widelimit.auto.holding_out import independent_rows
from widelimit.auto.relevance import USUAL_NOISE, column_weights, even_weights
from widelimit.data.request import listed
from widelimit.data.tables.strays import pulled_in, stray_remedy, usual_ranges
from widelimit.estimators.dependence import Dependence
from widelimit.estimators.leave_one_out import HeldOut, LeaveOneOut
from widelimit.estimators.members import ColumnMap, Member
from widelimit.estimators.regression import Distinct, Regression
from widelimit.estimators.scores import inflation
from widelimit.kernels.classic import Rbf
from widelimit.kernels.neural import Kernel
from widelimit.matrices.base import ArrayGram
from widelimit.networks.activations import Erf, Relu, Rff
from widelimit.networks.layers import Layer
from widelimit.networks.presets import mlp

_log = logging.getLogger(__name__)
SEARCHED_ROWS, _FEWEST_ROWS = 800, 10
_FEWEST_UNSEEN_ROWS = 300
_COMPARED_ROWS = 1500
_ACTIVATIONS, _DEPTHS = (Relu(), Erf(), Rff()), (1, 3)
_STANDARD_ERRORS = 2
_MAPS = {column_maps.curves: None, column_maps.steps: Rbf(1.0), column_maps.metric: None}  # with any kernel of its own
FEWEST_MAPPED_ROWS, _MOST_MAPPED_CELLS = 50, 2_000_000
_MOST_ERRORS, _ROWS_PER_ERROR = 3, 500  # more different strays are a tail, such as large claims, and belong in the mean


class Tuning(NamedTuple):
    weights: Array  # of the columns
    kernel: Kernel
    name: str


class Trial(NamedTuple):
    searched: Array  # rows
    weights: Array  # of the columns, from those rows
    scored: Array  # places among the search's rows, of some that were not searched


class Found(NamedTuple):
    tuning: Tuning
    ridge: float
    curve: Array  # the error at each ridge
    held_out: HeldOut
    optimism: Array  # for each target, the held-out error over the one that the search saw
    members: list[Member]  # to be fitted, and averaged with the kernel


@dataclass(frozen=True)
class TableSearch:
    x: Array
    targets: Array
    weights: Array  # of the rows
    groups: Array
    activation: Layer | None  # None searches for it
    kind: str | None
    ridge: float | None
    dependence: Dependence
    averages: bool  # whether models of learned maps may join the kernel's
    classifies: bool

    def relearned(self, found: Found, rows: Array) -> list[Member]:
        """Its members, with maps that are learned from more rows. `steps` gains most from those, so it always joins."""
        ridges, relevance = {member.name: member.ridge for member in found.members}, found.tuning.weights
        ridges = {"steps": USUAL_NOISE * self.weights.mean()} | ridges if self.averages else {}
        rows = rows[: max(column_maps.LIKELIHOOD_ROWS, _MOST_MAPPED_CELLS // self.x.shape[1])]
        return [
            Member(learn.__name__, 0, tuple(learned.after(relevance)), kernel, ridges[learn.__name__])
            for learn, kernel in _MAPS.items()
            if learn.__name__ in ridges and (learned := self._mapped(learn, rows, relevance))
        ]

    def narrowed(self, left: Array) -> Self:
        """With only the columns that are `left`."""
        return replace(self, x=self.x[:, left], groups=np.unique(self.groups[left], return_inverse=True)[1])

    def needs(self, left: Array, most: int, seed: int) -> bool:
        """Whether held-out rows are clearly predicted worse from only the columns that are `left`."""
        search, rows = self.shuffled(seed)
        rows = rows[: min(most, _COMPARED_ROWS)]
        (scored, errors), (_, without) = (
            each._misses(each._tuned(rows[:SEARCHED_ROWS]), rows) for each in (search, search.narrowed(left))
        )
        return bool(np.mean(without - errors) > search._doubt(scored, without - errors))

    def shuffled(self, seed: int) -> tuple[Self, Array]:
        """The rows that count, and a search in which they have the weights of their copies."""
        rows, weights = independent_rows(self.x, self.targets, self.weights, self.dependence)
        random = np.random.default_rng(seed)
        # Sorted by their values first, so that the order of the file does not matter.
        rows = rows[np.lexsort([self.targets[rows, 0], np.vecdot(self.x, random.random(self.x.shape[1]))[rows]])]
        return replace(self, weights=weights), random.permutation(rows)

    def run(self, rows: Array, progress: Progress) -> Found:
        # Dependent rows beyond the search's are no strangers to it.
        repeats = self.dependence or len(rows) < SEARCHED_ROWS + _FEWEST_UNSEEN_ROWS
        folds = self.dependence.taken(rows).splits(len(rows)) if repeats else []
        averages = self.averages and len(rows) >= FEWEST_MAPPED_ROWS and bool(folds or not repeats)
        unseen, members = slice(0 if repeats else SEARCHED_ROWS, None), list[Member]()
        with tracked(progress, 1 + len(folds) + averages, "Search") as advance:
            tuning = self._tuned(rows[:SEARCHED_ROWS])
            search = self._leave_one_out(tuning, rows)
            ridge, curve = self._ridge(search), search.curve
            seen = search.held_out(ridge)
            del search
            advance(1)
            outputs, flatness = seen.outputs.copy(), seen.flatness.copy()
            trials = [] if repeats else [Trial(rows[:SEARCHED_ROWS], tuning.weights, np.arange(len(rows))[unseen])]
            # To save time, activations that could not beat the usual one on all the rows are not tried again.
            again = replace(self, activation=Relu()) if averages and "Relu" in tuning.name else self
            for fold in folds:
                searched, at = np.delete(rows, fold.hidden)[:SEARCHED_ROWS], np.isin(seen.rows, fold.scored)
                blind = self._blind(blind_tuning := again._tuned(searched), searched, rows)
                outputs[at], flatness[at] = blind.outputs[at], blind.flatness[at]
                trials.append(Trial(searched, blind_tuning.weights, fold.scored))
                advance(1)
            rows = rows[seen.rows]
            alone, hopeful = (self._by_target(rows[unseen], part[unseen]).mean(0) for part in (outputs, seen.outputs))
            if averages and alone.any():
                members, outputs[unseen] = self._averaged(tuning, trials, rows, outputs, unseen)
            advance(averages)
        final, hopeful = self._by_target(rows[unseen], outputs[unseen]).mean(0), np.minimum(alone, hopeful)
        optimism = np.sqrt(np.divide(final, hopeful, out=np.ones(len(final)), where=hopeful > 0))
        held_out = HeldOut(*(part[unseen] for part in seen._replace(rows=rows, outputs=outputs, flatness=flatness)))
        return Found(tuning, ridge, curve, held_out, optimism, members)

    def _averaged(
        self, tuning: Tuning, trials: list[Trial], rows: Array, own: Array, unseen: slice
    ) -> tuple[list[Member], Array]:
        """The members that earn a share beside the kernel's `own` held-out outputs, and the outputs of the average.

        A map flatters the rows that it was learned from, so only others decide its share.
        """
        outputs, ridges = np.repeat(own[..., None], 1 + len(_MAPS), axis=-1), dict[object, float]()
        targets, weights, dependence = self.targets[rows], self.weights[rows], self.dependence.taken(rows)
        for trial, (at, (learn, kernel)) in itertools.product(trials, enumerate(_MAPS.items(), 1)):
            if not (learned := self._mapped(learn, trial.searched, trial.weights)):
                return [], own[unseen]
            z, kernel = learned(self.x[rows]), kernel or tuning.kernel
            if learn in ridges and not dependence:
                blind = _left_out(_matrix(kernel, z), targets, ridges[learn] / weights)
            else:
                search = _leave_one_out(kernel, z, targets, weights, dependence)
                blind = search.predictions(ridges.setdefault(learn, search.best_ridge()))
                del search
            outputs[trial.scored, :, at] = blind[trial.scored]
        scored = outputs[unseen], targets[unseen], weights[unseen], self.classifies
        members = [
            Member(learn.__name__, float(share), tuple(learned.after(tuning.weights)), kernel, ridges[learn])
            for share, (learn, kernel) in zip(best_shares(*scored)[1:], _MAPS.items(), strict=True)
            if share and (learned := self._mapped(learn, rows, tuning.weights))
        ]
        return members, blind_average(*scored, dependence.clusters) if members else own[unseen]

    def _mapped(
        self, learn: Callable[[column_maps.Rows], ColumnMap], rows: Array, relevance: Array
    ) -> ColumnMap | None:
        """None if the rows' targets, or all their columns, are constant."""
        x, y, weights = self.x[rows], self._scaled(self.targets[rows]), self.weights[rows]
        if not (np.ptp(x, axis=0).any() and np.ptp(y, axis=0).any()):
            return None
        with on_one_blas_thread(True):
            return learn(
                column_maps.Rows(x, y - np.average(y, 0, weights), weights / weights.mean(), self.groups, relevance)
            )

    def _blind(self, tuning: Tuning, searched: Array, rows: Array) -> HeldOut:
        """Of `rows`, with the kernel that the `searched` ones chose."""
        if self.dependence.order is None:
            return self._held_out(tuning, rows)
        # The latest rows drift as one, so even a ridge could be fitted to them.
        ridge = self._ridge(self._leave_one_out(tuning, searched))
        return self._leave_one_out(tuning, rows).held_out(ridge)

    def _scaled(self, values: Array) -> Array:
        return values / (np.ptp(self.targets) or 1)

    def _errors(self, rows: Array, outputs: Array) -> Array:
        return self._by_target(rows, outputs).mean(axis=1)

    def _by_target(self, rows: Array, outputs: Array) -> Array:
        """As in the choice of a ridge, no miss counts for more than the range of the targets."""
        return self.weights[rows, None] * self._scaled(outputs - self.targets[rows]).clip(-1, 1) ** 2

    def _ridge(self, search: LeaveOneOut) -> float:
        return search.best_ridge() if self.ridge is None else self.ridge

    def _held_out(self, tuning: Tuning, rows: Array) -> HeldOut:
        """Each row's outputs from a model fitted to the other rows."""
        search = self._leave_one_out(tuning, rows)
        return search.held_out(self._ridge(search))

    def _leave_one_out(self, tuning: Tuning, rows: Array) -> LeaveOneOut:
        x, dependence = self.x[rows] * tuning.weights, self.dependence.taken(rows)
        return _leave_one_out(tuning.kernel, x, self.targets[rows], self.weights[rows], dependence)

    def _misses(self, tuning: Tuning, rows: Array) -> tuple[Array, Array]:
        """The rows that are held out, and their errors."""
        held_out = self._held_out(tuning, rows)
        return rows[held_out.rows], self._errors(rows[held_out.rows], held_out.outputs)

    def _doubt(self, rows: Array, gains: Array) -> float:
        """The standard error of their mean."""
        inflated = inflation(gains, np.ones(len(rows)), self.dependence.taken(rows).clusters)
        return inflated * float(np.std(gains)) / math.sqrt(len(rows))

    def _tuned(self, rows: Array) -> Tuning:
        few = len(rows) < _FEWEST_ROWS
        x, targets = self.x[rows], self._scaled(self.targets[rows])
        weights = even_weights(self.groups) if few else column_weights(x, targets, self.groups, self.weights[rows])
        weights = weights * math.sqrt(len(weights))  # a network's first layer divides by that
        activations = [self.activation] if self.activation else _ACTIVATIONS
        candidates = [
            Tuning(weights, Kernel(_network(depth, activation), kind=kind), f"mlp({depth}) {activation!r} {kind}")
            for activation, depth, kind in itertools.product(
                activations, _DEPTHS, [self.kind] if self.kind else ["nngp", "ntk"]
            )
        ]
        if few:
            return candidates[0]
        if self.dependence:  # the likelihood takes rows as independent, and favours columns that tell groups apart
            even = even_weights(self.groups) * math.sqrt(len(weights))
            weights = min(weights, even, key=lambda w: self._misses(candidates[0]._replace(weights=w), rows)[1].mean())
            candidates = [tuning._replace(weights=weights) for tuning in candidates]
        misses = [self._misses(tuning, rows) for tuning in candidates]
        scored, errors = misses[0][0], np.array([errors for _, errors in misses])
        means = errors.mean(axis=1)
        # The first activation extrapolates best, which leave-one-out cannot see. Another must beat it clearly.
        usual, best = means[: len(candidates) // len(activations)].argmin(), means.argmin()
        doubt = _STANDARD_ERRORS * self._doubt(scored, errors[usual] - errors[best])
        return candidates[best if means[usual] - means[best] > doubt else usual]


def _leave_one_out(
    kernel: Kernel | Rbf, x: Array, targets: Array, weights: Array, dependence: Dependence
) -> LeaveOneOut:
    """In memory, and with no copies merged."""
    regression = Regression(ArrayGram(_matrix(kernel, x), kernel.precision, 1 << 62), weights, 1e-10, centred=True)
    return LeaveOneOut(
        regression, Distinct.of(np.arange(len(x)), targets, weights)._replace(dependence=dependence), True, len(x)
    )


def _matrix(kernel: Kernel | Rbf, x: Array) -> Array:
    """Compiling a dozen kernels would take longer than NumPy does."""
    return (replace(kernel, engine="reference") if isinstance(kernel, Kernel) else kernel)(x)


def _left_out(matrix: Array, targets: Array, noise: Array) -> Array:
    """Leave-one-out's outputs at one ridge, at a fifth of the cost of them all."""
    matrix[np.diag_indices(len(matrix))] += noise + 1e-11 * matrix.diagonal().max()
    root = lapack.dtrtri(lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)[0], lower=True, overwrite_c=True)[0]
    centred, ones = targets - targets.mean(axis=0), root.T @ root.sum(axis=1)
    coef = root.T @ (root @ centred) - np.outer(ones, ones @ centred) / ones.sum()
    return targets - coef / (np.einsum("ij,ij->j", root, root) - ones**2 / ones.sum())[:, None]


def _network(depth: int, activation: Layer) -> Layer:
    return mlp(depth, activation=activation, w_std=math.sqrt(2) if isinstance(activation, Relu) else 1.0, b_std=0.5)


def believable_targets(x: Array, targets: Array, weights: Array) -> Array:
    """Stray ones are pulled in, or one typing error would ruin the fit.

    A stray target stays if the other rows predict it: half of the way to it, or most of the way to its range's end.
    The first is for a rare kind of row, whose members bear each other out, and the second for the end of a steep slope.
    """
    tame = pulled_in(targets, usual_ranges(targets))
    suspect = np.any(tame != targets, axis=1)
    if not suspect.any():
        return targets
    rows = np.random.default_rng(0).permutation(len(x))
    rows = rows[np.argsort(~suspect[rows], kind="stable")][:SEARCHED_ROWS]
    kernel, centre, doubted = Kernel(_network(1, Relu())), np.median(targets, axis=0), tame[rows] != targets[rows]
    for values, share in ((targets[rows] - centre, 0.5), (tame[rows] - centre, 0.75)):
        search = _leave_one_out(kernel, x[rows], values, weights[rows], Dependence())
        doubted &= search.predictions(search.best_ridge()) * np.sign(values) < share * np.abs(values)
    if not len(values := np.unique(targets[rows][doubted])):
        return targets
    numbers = listed([f"{number:g}" for number in values], 3)
    if len(values) > max(_MOST_ERRORS, len(targets) // _ROWS_PER_ERROR):
        _log.warning("Some targets are far from all the others, and decide much of the fit: %s. Check them.", numbers)
        return targets
    _log.warning("Targets far from all the others are fitted as the nearest usual one: %s. %s", numbers, stray_remedy())
    believed = targets.copy()
    believed[rows] = np.where(doubted, tame[rows], targets[rows])
    return believed
