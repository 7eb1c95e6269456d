"""From a table's file to typed inputs and a target."""

import logging
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from widelimit.core.checks import Array
from widelimit.core.errors import ResourceError, WidelimitError
from widelimit.data.request import Data, Request
from widelimit.data.tables import delimited, excel
from widelimit.data.tables.columns import Conventions, check_finite, kind_of, place, typed
from widelimit.data.tables.layout import text_frame
from widelimit.data.tables.spellings import caseless, cell_text, positions

_log = logging.getLogger(__name__)


def read_delimited(request: Request) -> Data:
    rows, delimiter = delimited.read_rows(request)
    return table_data(request, text_frame(request, rows, "line"), points=delimiter != ";")


def read_workbook(request: Request) -> Data:
    return table_data(request, text_frame(request, excel.read_rows(request), "row"))


def table_data(request: Request, frame: pd.DataFrame, *, points: bool = True) -> Data:
    if request.header == 0 and frame.shape[1] == len(request.input_names):  # no target, so the numbers have shifted
        frame = frame.set_axis(request.input_names, axis=1)
    names = list(frame.columns)

    def named(flag: str, wanted: Iterable[str]) -> list[str]:
        return [request.find(name, names, f"column for {flag}") for name in wanted]

    target, categorical = request.choose_target(names), named("--categorical", request.categorical)
    ignored = set(named("--ignore", request.ignore)) - {target}
    found = zip(positions(request.kinds, names, caseless), request.kinds.values(), strict=True)
    kinds = {names[at]: kind for at, kind in found if at >= 0}
    # Columns that a model does not use cannot stop its predictions.
    kinds = dict.fromkeys(names if request.kinds else (), "unused") | dict.fromkeys(categorical, "category") | kinds
    if target is not None and target not in categorical:
        kinds.pop(target, None)
        kinds |= {target: request.target_kind} if request.target_kind else {}
    given, usual = Conventions(request.decimal, request.dates), Conventions(*request.usual_conventions)
    try:
        frame, conventions = typed(frame.drop(columns=list(ignored)), kinds, given, usual, points=points)
        for name, column in frame.items():
            if column.dtype.kind == "f" and kinds.get(name) != "unused":
                check_finite(column, column.to_numpy(float, na_value=np.nan))
    except ResourceError:
        raise
    except WidelimitError as error:
        raise request.problem(str(error)) from None
    y = None if target is None else frame.pop(target)
    frame = frame.astype({name: "category" for name in categorical if name in frame})
    if y is None or y.isna().all():
        return Data(frame.reset_index(drop=True), None, conventions=conventions)
    if (absent := y.isna().to_numpy()).any():
        _log.warning("Skipping %d row(s) with no '%s', first in %s.", absent.sum(), target, place(y, absent.argmax()))
    x, targets = frame[~absent].reset_index(drop=True), _targets(request, y[~absent])
    return Data(x, targets, target, conventions=conventions, rows=np.flatnonzero(~absent))


def _targets(request: Request, column: pd.Series) -> Array:
    if column.dtype.kind in "Mm":
        raise request.problem(f"the target '{column.name}' holds dates or durations. Turn it into a number of days.")
    if column.dtype.kind in "biu":
        return np.array(column.tolist())
    if kind_of(column) == "category":
        texts = np.array([cell_text(value) for value in column], str)
        whole = request.target_kind == "class" and all(re.fullmatch(r"0|-?[1-9]\d{0,14}", text) for text in set(texts))
        return texts.astype(np.int64) if whole else texts
    values = column.to_numpy(float)
    if np.all((values == np.round(values)) & (np.abs(values) < 1e15)):
        return values.astype(np.int64)
    return values
