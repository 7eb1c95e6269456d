"""Fitting a table: the search for its kernel, the fit, and the models that join it."""

import logging
from dataclasses import replace

import numpy as np

from widelimit._util.arguments import argument
from widelimit._util.checks import Array
from widelimit._util.progress import Progress
from widelimit.auto.averaging import add_members
from widelimit.auto.holding_out import target_units
from widelimit.auto.large_tables import on_all_rows, with_every_class
from widelimit.auto.preparing import AutoSettings, Prepared, taken
from widelimit.auto.recipes import on_engine
from widelimit.auto.table_plan import MOST_MAPPED_COLUMNS
from widelimit.auto.table_search import Found, TableSearch
from widelimit.data.tables.encoding import TableEncoding
from widelimit.data.tables.spellings import caseless, positions
from widelimit.estimators.base import given_ridge
from widelimit.kernels.neural import Kernel
from widelimit.solvers.flow import GradientFlow

_log = logging.getLogger(__name__)


def fit_table(
    model: AutoSettings, job: Prepared, encoding: TableEncoding, x: Array, y: Array, weights: Array, progress: Progress
) -> tuple[TableEncoding, Array, str, Found]:
    """The encoding and `x` come back with the columns that the estimator takes, and the name says what it is."""
    estimator, used = job.estimator, np.flatnonzero(weights)
    estimator._require_targets(len(used), len(np.unique(y[used])) if model._classifies else y[0].size)
    exact, targets = isinstance(estimator.kernel, Kernel), model._as_numbers(y[used])
    data = taken(x, used), targets / (units := target_units(targets, model._classifies)), weights[used]
    given = model.activation, model.kind if exact else "nngp", given_ridge(model.ridge)
    search = TableSearch(*data, encoding.groups, *given, job.dependence, job.table.averages, model._classifies)
    encoding, x, search = _with_helpful_text(model, job, encoding, x, search)
    search, rows = replace(search, averages=search.averages and x.shape[1] <= MOST_MAPPED_COLUMNS).shuffled(model.seed)
    if job.table.is_large and model._classifies:
        rows = with_every_class(rows, targets, job.table.searched_rows)
    found = search.run(rows[: job.table.searched_rows], progress is True)
    found = found._replace(held_out=found.held_out._replace(outputs=found.held_out.outputs * units))

    best = found.tuning
    estimator.kernel = on_engine(best.kernel, model.engine) if exact else replace(estimator.kernel, net=best.kernel.net)
    if not isinstance(model.solver, GradientFlow):
        estimator.ridge = found.ridge
    method = "by centres and local models" if job.table.is_large else "exact" if exact else "by random features"
    name = f"{best.name}, {method}"
    encoding, x = encoding.weighted(best.weights), x * best.weights
    if job.table.is_large:
        solved = np.sort(rows[: job.table.searched_rows])
        job.fit(x, y, weights * np.isin(np.arange(len(x)), used[solved]), job.dependence.taken(solved), None)
        estimator._keep_unsolved(x, y, weights, solved)
        found = on_all_rows(estimator, search, rows, found, model.seed, progress)
    else:
        job.fit(x, y, weights, job.dependence, progress)
        add_members(estimator, found.members)
    if learned := [f"{member.name} ({member.share:.0%})" for member in found.members if member.name]:
        name += f", averaged with learned {', '.join(learned)}"
    _log.info("Kernel: %s.", name)
    return encoding, x, name, found


def _with_helpful_text(
    model: AutoSettings, job: Prepared, encoding: TableEncoding, x: Array, search: TableSearch
) -> tuple[TableEncoding, Array, TableSearch]:
    """Each column of free text must earn its place, unless `keep` names it."""
    kept = {encoding.all_names[at] for at in positions(model._kept, encoding.all_names, caseless)}
    undecided = [name for name in encoding.text_names if name not in kept]
    while undecided:
        name, tried, trial = undecided.pop(0), encoding, search
        if x.shape[1] > encoding.text_width:  # among other useless text, the gain of any would be a matter of luck
            for later in undecided:
                tried, left = tried.without_text(later)
                trial = trial.narrowed(left)
        smaller, left = encoding.without_text(name)
        if not left.any() or trial.needs(tried.without_text(name)[1], job.table.searched_rows, model.seed):
            _log.info("Using the free text in %s, as n-grams.", name)
            continue
        if name not in smaller.names:
            _log.warning("Dropping %s: its text does not help. Name it with %s to keep it.", name, argument("keep"))
        encoding, x, search = smaller, x[:, left], search.narrowed(left)
    return encoding, x, search
