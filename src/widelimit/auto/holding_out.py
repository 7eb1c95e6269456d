"""The `groups` and `order` of a fit, from any values that name a group or a moment."""

from typing import Any

import numpy as np
import pandas as pd

from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit.data.tables.columns import kind_of, typed
from widelimit.estimators.dependence import Dependence
from widelimit.estimators.regression import Distinct
from widelimit.matrices.samples import Samples

_USUAL_DISAGREEMENT = 0.1  # the share of copies with another target, beyond which they are no typing errors


def checked_dependence(groups: object, order: object, count: int, chosen: Array) -> Dependence:
    """Of the `chosen` ones among `count` samples."""
    numbers = None if groups is None else _numbered(_column("groups", groups, count), "group", chosen)
    ranks = (
        None if order is None else _numbered(_sortable(_column("order", order, count)), "place in the order", chosen)
    )
    dependence = Dependence(numbers, ranks)
    if dependence and not dependence.folds():
        needs = ["two groups"] * (groups is not None) + ["two different places in the order"] * (order is not None)
        raise WidelimitError(
            f"Holding out {dependence} leaves nothing to fit. It takes at least {' and '.join(needs)}."
        )
    return dependence


def _column(name: str, values: Any, count: int) -> pd.Series:
    shape = np.shape(values if hasattr(values, "shape") else np.array(values, object))
    if shape not in ((count,), (count, 1)):
        found = f"has shape {shape}" if shape else f"is {values!r:.60}"
        raise WidelimitError(f"{name} must have a value for each of the {count:,} samples, but it {found}.")
    column = pd.DataFrame(values).iloc[:, 0] if len(shape) == 2 else pd.Series(values)
    return column.reset_index(drop=True).rename(name if column.name in (None, 0) else column.name)


def _sortable(column: pd.Series) -> pd.Series:
    """Text is read as numbers or dates. The alphabet's order would put April first."""
    if isinstance(column.dtype, pd.PeriodDtype) or getattr(column.dtype, "ordered", False) or column.dtype.kind == "b":
        return column
    read = column if kind_of(column) != "category" else typed(column.astype(object).to_frame(), {})[0].iloc[:, 0]
    if kind_of(read) == "category":
        raise WidelimitError(f"The order needs numbers or dates, and '{column.name}' has {column.iloc[0]!r:.60}.")
    return read


def _numbered(column: pd.Series, role: str, chosen: Array) -> Array:
    numbers = pd.factorize(column.iloc[chosen], sort=True)[0]
    if numbers.min() < 0:
        row = chosen[numbers.argmin()]
        raise WidelimitError(
            f"Sample {row} (counting from 0) has no {role} in '{column.name}'. Fill it in, or remove it."
        )
    return numbers


def independent_rows(x: Array, targets: Array, weights: Array, dependence: Dependence) -> tuple[Array, Array]:
    """The rows of a table that may be held out from each other, and a weight for every row.

    Copies of a row would predict each other, so the first takes the weight of all. They stay if they are no accident:
    they often disagree, abound, or come from a table of nothing but categories. They also stay if the user has said
    which rows belong together.
    """
    if dependence or np.all((x == x.min(axis=0)) | (x == x.max(axis=0))):
        return np.arange(len(x)), weights
    distinct = Distinct.of(Samples(x).numbers, targets, weights)
    differs = np.any(targets != targets[distinct.firsts][distinct.groups], axis=1)
    if distinct.abound or differs.sum() > _USUAL_DISAGREEMENT * (len(x) - len(distinct.firsts)):
        return np.arange(len(x)), weights
    alike = np.bincount(distinct.groups, weights * ~differs)[distinct.groups]
    return np.r_[distinct.firsts, np.flatnonzero(differs)], np.where(differs, weights, alike)


def target_units(targets: Array, classifies: bool) -> Array:
    """Divided by these, the targets of a regression have one spread, so that each counts alike in a choice."""
    if classifies or targets.shape[1] == 1:
        return np.ones(targets.shape[1])
    spreads = np.abs(targets - targets.mean(axis=0)).mean(axis=0)
    return np.where(np.ptp(targets, axis=0) > 0, spreads, 1)
