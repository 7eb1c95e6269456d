"""Fitting a table: the search for its kernel, the fit, and the models that join it."""

import logging
from dataclasses import replace

import numpy as np

from widelimit._util.arguments import argument
from widelimit._util.checks import Array
from widelimit._util.progress import Progress
from widelimit.auto.averaging import add_members
from widelimit.auto.large_tables import on_all_rows
from widelimit.auto.preparing import AutoSettings, Prepared, taken
from widelimit.auto.recipes import on_engine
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
    exact, data = isinstance(estimator.kernel, Kernel), (taken(x, used), model._as_numbers(y[used]), weights[used])
    given = model.activation, model.kind if exact else "nngp", given_ridge(model.ridge)
    search = TableSearch(*data, encoding.groups, *given, job.dependence, job.averages, model._classifies)
    encoding, x, search = _with_helpful_text(model, job, encoding, x, search)
    search, rows = search.shuffled(model.seed)
    found = search.run(rows[: job.searched_rows], progress is True)

    best = found.tuning
    estimator.kernel = on_engine(best.kernel, model.engine) if exact else replace(estimator.kernel, net=best.kernel.net)
    if not isinstance(model.solver, GradientFlow):
        estimator.ridge = found.ridge
    method = "by centres and local models" if job.is_large else "exact" if exact else "by random features"
    name = f"{best.name}, {method}"
    _log.info("%s chose %s.", "The search" if job.dependence else "Leave-one-out", name)
    encoding, x = encoding.weighted(best.weights), x * best.weights
    if job.is_large:
        solved = np.sort(rows[: job.searched_rows])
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
    for name in [name for name in encoding.text_names if name not in kept]:
        smaller, left = encoding.without_text(name)
        if not left.any() or search.needs(left, job.searched_rows, model.seed):
            _log.info("Using the free text in %s, as n-grams.", name)
            continue
        if name not in smaller.names:
            _log.warning("Dropping %s: its text does not help. Name it with %s to keep it.", name, argument("keep"))
        encoding, x, search = smaller, x[:, left], replace(search, x=search.x[:, left], groups=smaller.groups)
    return encoding, x, search
