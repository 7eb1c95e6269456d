"""Taking a model that was searched for on some rows of a large table to all of them."""

import math
from typing import Any

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.memory import budget
from widelimit._util.progress import Progress, tracked
from widelimit.auto.averaging import best_shares, blind_average
from widelimit.auto.column_maps import lines
from widelimit.auto.table_search import Found, TableSearch
from widelimit.auto.two_stages import PASSES, Sizes, TwoStages
from widelimit.estimators.leave_one_out import HeldOut
from widelimit.estimators.members import Member
from widelimit.planning.fit import target_bytes

_HIDDEN_SHARE, _MOST_SCORED = 0.1, 10_000


def on_all_rows(model: Any, search: TableSearch, rows: Array, found: Found, seed: int, progress: Progress) -> Found:
    """The kernel `model` has solved the first of the shuffled `rows`. Its members now take over its predictions."""
    shown, hidden, scored = _held_back(search, rows, len(model.solved_rows_))
    members, own_share = search.relearned(found, shown), 1 - sum(member.share for member in found.members)
    own = Member("", own_share, tuple(lines(search.x.shape[1])), None, model.ridge_)
    members = [own] * (own_share > 1e-9) + members

    targets = model._targets_of_outputs()
    unit, least = np.ptp(targets, axis=0).max() or 1, targets.min(axis=0)
    targets, weights = (targets - least) / unit, search.weights[scored]
    sizes = plan_sizes(len(rows), targets.shape[1], search.classifies, budget(model.memory))
    stages = TwoStages(model._training_set(), targets, search.weights, shown, hidden, scored, sizes, seed)
    with tracked(progress, PASSES * len(rows) * len(members), "Rows") as advance:
        members, each = zip(*(stages.fitted(member, advance) for member in members), strict=True)  # type: ignore[assignment]

    learned = np.ptp(targets, axis=0) > 0 if search.classifies else slice(None)  # without classes of weight 0
    judged = np.stack(each, axis=-1)[:, learned], targets[scored][:, learned], weights, search.classifies
    shared = zip(members, best_shares(*judged), strict=True)
    members = [member.scaled(unit, least)._replace(share=float(share)) for member, share in shared if share]
    outputs, variances, optimism = blind_average(*judged), np.zeros(len(scored)), 1.0
    if not search.classifies:
        variances = model._mean_and_spread(model.x_train_[scored], False, None, 0)[1]
        expected = weights @ (variances + model.noise_) * np.sum((model.scale_ / unit) ** 2)
        optimism = math.sqrt(weights @ np.square(outputs - judged[1]).sum(axis=1) / expected) if expected else 1.0
        outputs = outputs * unit + least
    model.members_ = tuple(map(tuple, members))
    held_out = HeldOut(scored, outputs, weights, 0 * outputs, np.zeros(len(scored)), variances)
    return found._replace(held_out=held_out, optimism=optimism, members=members)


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
