"""Taking a model that was searched for on some rows of a large table to all of them."""

from dataclasses import replace
from typing import Any

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.memory import budget
from widelimit._util.progress import Progress, tracked
from widelimit.auto.averaging import best_shares, blind_average
from widelimit.auto.column_maps import lines
from widelimit.auto.refining import refined
from widelimit.auto.table_search import Found, TableSearch
from widelimit.auto.two_stages import PASSES, USUAL_CENTRES, Sizes, TwoStages
from widelimit.estimators.cells import by_cell
from widelimit.estimators.leave_one_out import HeldOut
from widelimit.estimators.members import Member
from widelimit.planning.fit import target_bytes

_HIDDEN_SHARE, _MOST_SCORED = 0.1, 100_000
_MOST_MISSES = 10_000  # of a regression, since each needs its variance
_SEARCHED_OF_A_CLASS = 25


def with_every_class(rows: Array, targets: Array, searched: int) -> Array:
    """The shuffled `rows`, of which the first so many now have some of each class, but at most half of a rare one."""
    most = min(_SEARCHED_OF_A_CLASS, searched // (2 * targets.shape[1]))
    wanted = np.zeros(len(rows), bool)
    for _, places in by_cell(targets[rows].argmax(axis=1)):
        wanted[places[: min(most, (len(places) + 1) // 2)]] = True
    rows = rows[np.argsort(~wanted, kind="stable")]
    return np.r_[np.random.default_rng(0).permutation(rows[:searched]), rows[searched:]]


def on_all_rows(model: Any, search: TableSearch, rows: Array, found: Found, seed: int, progress: Progress) -> Found:
    """The kernel `model` has solved the first of the shuffled `rows`. Its members now take over its predictions."""
    targets = model._targets_of_outputs()
    least, ranges = targets.min(axis=0), np.ptp(targets, axis=0)
    units = np.where(ranges, ranges, 1)
    targets = (targets - least) / units
    shown, hidden, scored = _held_back(search, rows, len(model.solved_rows_))
    members = _candidates(search, found, model.ridge_, shown)
    sizes = plan_sizes(len(rows), targets.shape[1], search.classifies, budget(model.memory))
    stages = TwoStages(model._training_set(), targets, search.weights, shown, hidden, scored, sizes, seed)
    fits = _fitted(stages, members, progress)

    learned = ranges > 0 if search.classifies else slice(None)  # without classes of weight 0
    each, weights = np.stack([outputs[:, learned] for _, outputs in fits], axis=-1), search.weights[scored]
    judged = each, targets[scored][:, learned], weights, search.classifies
    shared = zip(fits, best_shares(*judged), strict=True)
    members = [member.scaled(units, least)._replace(share=float(share)) for (member, _), share in shared if share]
    outputs, zeros = blind_average(*judged, search.dependence.taken(scored).clusters), np.zeros(len(scored))
    held_out, optimism = HeldOut(scored, outputs, weights, 0 * outputs, zeros, zeros), np.ones(1)
    if not search.classifies:
        held_out, optimism = _for_error_bars(model, held_out, targets, units, least)
    model.members_ = tuple(map(tuple, members))
    return found._replace(held_out=held_out, optimism=optimism, members=members)


def _candidates(search: TableSearch, found: Found, ridge: float, shown: Array) -> list[Member]:
    """The model's own kernel is one, if the search left it a share."""
    own = Member("", 1 - sum(member.share for member in found.members), tuple(lines(search.x.shape[1])), None, ridge)
    return [own] * (own.share > 1e-9) + search.relearned(found, shown)


def _fitted(stages: TwoStages, members: list[Member], progress: Progress) -> list[tuple[Member, Array]]:
    """Each with its outputs at the scored rows."""
    smaller = replace(stages, sizes=stages.sizes.at_most(USUAL_CENTRES))  # only a refined map repays more
    with tracked(progress, PASSES * (len(stages.shown) + len(stages.hidden)) * len(members), "Rows") as advance:
        # A refined map suits what the centres can learn, and squeezes the directions of the finer detail.
        return [
            stages.fitted(refined(stages, one), one, advance) if one.kernel else smaller.fitted(one, one, advance)
            for one in members
        ]


def _for_error_bars(model: Any, held_out: HeldOut, targets: Array, units: Array, least: Array) -> tuple[HeldOut, Array]:
    """Some of the rows, in the data's own units and with their variances, and their error over the one expected."""
    held_out = HeldOut(*(part[:_MOST_MISSES] for part in held_out))
    variances = model._mean_and_spread(model.x_train_[held_out.rows], False, None, 0)[1]
    missed = np.sqrt(held_out.weights @ np.square(held_out.outputs - targets[held_out.rows])) * units
    expected = np.sqrt(held_out.weights @ (variances + model.noise_)) * model.scale_
    optimism = missed / np.where(expected > 0, expected, 1)
    return held_out._replace(outputs=held_out.outputs * units + least, variances=variances), optimism


def plan_sizes(rows: int, targets: int, classifies: bool, memory: int) -> Sizes:
    return Sizes.of(rows, memory - target_bytes(rows, targets, classifies, memory))


def _held_back(search: TableSearch, rows: Array, searched: int) -> tuple[Array, Array, Array]:
    """The rows that a trial model sees, those that it does not, and some of the latter that the search never saw."""
    if folds := search.dependence.taken(rows).splits(len(rows)) if search.dependence else []:
        scored, hidden = folds[0]
    else:
        scored = hidden = np.arange(int(len(rows) * (1 - _HIDDEN_SHARE)), len(rows))
    unseen = scored[scored >= searched]
    return np.delete(rows, hidden), rows[hidden], rows[unseen if len(unseen) > 1 else scored][:_MOST_SCORED]
