"""Running the search for a table, and setting up its estimator with what that finds."""

import logging
from dataclasses import replace

import numpy as np

from widelimit._util.arguments import argument
from widelimit._util.checks import Array
from widelimit._util.progress import Progress
from widelimit.auto.preparing import AutoSettings, Prepared, taken
from widelimit.auto.recipes import on_engine
from widelimit.auto.table_search import Found, TableSearch
from widelimit.data.tables.encoding import TableEncoding
from widelimit.data.tables.spellings import caseless, positions
from widelimit.estimators.base import given_ridge
from widelimit.kernels.neural import Kernel
from widelimit.solvers.flow import GradientFlow

_log = logging.getLogger(__name__)


def searched_table(
    model: AutoSettings, job: Prepared, encoding: TableEncoding, x: Array, y: Array, weights: Array, progress: Progress
) -> tuple[TableEncoding, Array, str, Found]:
    """Give the job's estimator the best kernel and its ridge. The encoding and `x` come back with weighted columns."""
    estimator, exact = job.estimator, isinstance(job.estimator.kernel, Kernel)
    used, y, weights = (taken(part, np.flatnonzero(weights)) for part in (x, y, weights))
    estimator._require_targets(len(y), len(np.unique(y)) if model._classifies else y[0].size)
    given = model.activation, model.kind if exact else "nngp", given_ridge(model.ridge)
    search = TableSearch(
        used, model._as_numbers(y), weights, encoding.groups, *given, job.dependence, job.averages, model._classifies
    )
    kept = {encoding.all_names[at] for at in positions(model._kept, encoding.all_names, caseless)}
    for name in [name for name in encoding.text_names if name not in kept]:  # free text must earn its place
        smaller, left = encoding.without_text(name)
        if not left.any() or search.needs(left, job.searched_rows, model.seed):
            _log.info("Using the free text in %s, as n-grams.", name)
            continue
        if name not in smaller.names:
            _log.warning("Dropping %s: its text does not help. Name it with %s to keep it.", name, argument("keep"))
        encoding, x, search = smaller, x[:, left], replace(search, x=search.x[:, left], groups=smaller.groups)

    found = search.run(job.searched_rows, model.seed, progress)
    best = found.tuning
    estimator.kernel = on_engine(best.kernel, model.engine) if exact else replace(estimator.kernel, net=best.kernel.net)
    if not isinstance(model.solver, GradientFlow):
        estimator.ridge = found.ridge
    name = f"{best.name}, {'exact' if exact else 'by random features'}"
    _log.info("%s chose %s.", "The search" if job.dependence else "Leave-one-out", name)
    return encoding.weighted(best.weights), x * best.weights, name, found
