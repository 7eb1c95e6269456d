"""From a table's file to typed inputs and a target."""

import logging
import re
from collections.abc import Iterable, Mapping, Set

import numpy as np
import pandas as pd

from widelimit._util.arguments import argument
from widelimit._util.checks import Array
from widelimit._util.errors import ResourceError, WidelimitError
from widelimit.data.request import Conventions, Data, Request, listed
from widelimit.data.tables import delimited
from widelimit.data.tables.columns import check_finite, kind_of, place, typed
from widelimit.data.tables.layout import text_frame
from widelimit.data.tables.spellings import as_period, caseless, cell_text, is_missing, is_value, positions, unpadded

_log = logging.getLogger(__name__)
_NO_CLASS = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "\\N", "?"}  # None and - are often classes


def read_delimited(request: Request) -> Data:
    rows, delimiter = delimited.read_rows(request)
    return table_data(request, text_frame(request, rows, "line"), points=delimiter != ";")


def read_workbook(request: Request) -> Data:
    from widelimit.data.tables import excel  # only here, so that other formats start sooner

    rows, faults = excel.read_rows(request)
    data = table_data(request, text_frame(request, rows, "row"), faults=faults)
    return data if data.cells is None else data._replace(cells=data.cells.map(unpadded))


def table_data(
    request: Request,
    frame: pd.DataFrame,
    *,
    points: bool = True,
    index: Set[str] = frozenset(),
    faults: Mapping[str, str] | None = None,
) -> Data:
    """The columns in `index` label the rows. `faults` has a message for each text that stands in for a cell's value."""
    if request.header == 0 and frame.shape[1] == len(request.input_names):  # no target, so the numbers have shifted
        frame = frame.set_axis(request.input_names, axis=1)
    names = list(frame.columns)

    def named(option: str, wanted: Iterable[str]) -> list[str]:
        return [request.find(name, names, f"column for {option}") for name in wanted]

    target, categorical = request.choose_target(names), named(argument("categorical"), request.categorical)
    groups = positions([request.groups] if request.groups else [], names, caseless)
    categorical += [names[at] for at in groups if at >= 0 and names[at] != target]
    ignored = set(named(argument("ignore"), request.ignore)) - {target}
    found = zip(positions(request.kinds, names, caseless), request.kinds.values(), strict=True)
    kinds = {names[at]: kind for at, kind in found if at >= 0}
    kept = {names[at] for at in positions(request.keep, names, caseless) if at >= 0}
    labels = [name for name in names if name in index and name not in {target, *categorical, *ignored, *kept, *kinds}]
    if labels and not request.kinds:
        _log.info("Leaving out %s: the file's index.", listed(labels))
    # Columns that a model does not use cannot stop its predictions.
    kinds = dict.fromkeys(names if request.kinds else labels, "unused") | dict.fromkeys(categorical, "category") | kinds
    if target is not None and target not in categorical:
        kinds.pop(target, None)
        if kind := request.target_kind or ("class" if _holds_periods(frame[target]) else None):
            kinds[target] = kind
    if faults:
        _refuse_faults(request, frame, {name for name in names if kinds.get(name) != "unused"} - ignored, faults)
    cells = frame
    given, usual = Conventions(request.decimal, request.dates), request.usual_conventions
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
    if y is not None and target not in categorical and y.dtype == object:
        y = y.mask(y.isin(_marks_of_no_class(request, y, cells)))
    frame = frame.astype({name: "category" for name in categorical if name in frame})
    frame = frame.set_index(labels) if labels else frame.reset_index(drop=True)
    lines = cells.index.to_numpy() if (unit := cells.index.name) else None
    if y is None or y.isna().all():
        spelled = cells if request.spelled else None
        return Data(frame, None, conventions=conventions, lines=lines, cells=spelled, unit=unit)
    if (absent := y.isna().to_numpy()).any():
        _log.warning("Skipping %d row(s) with no '%s', first in %s.", absent.sum(), target, place(y, absent.argmax()))
    x = frame[~absent] if labels else frame[~absent].reset_index(drop=True)
    rows = np.flatnonzero(~absent)
    origins = rows, None if lines is None else lines[rows], cells.iloc[rows] if request.spelled else None
    return Data(x, _target_array(request, y[~absent]), target, None, conventions, *origins, unit=unit)


def _refuse_faults(request: Request, frame: pd.DataFrame, used: Set[str], faults: Mapping[str, str]) -> None:
    for name in frame.columns:
        if fault := faults.get(name) or next(filter(None, map(faults.get, frame[name] if name in used else ())), None):
            raise request.problem(fault)


def _texts(column: pd.Series) -> set[str]:
    return {cell for cell in column.tolist() if isinstance(cell, str)} if column.dtype.kind == "O" else set()


def _holds_periods(column: pd.Series) -> bool:
    """Dates cannot be predicted, but months can be classes."""
    present = [text for text in _texts(column) if not is_missing(text)]
    return bool(present) and all(map(as_period, present))


def _marks_of_no_class(request: Request, y: pd.Series, cells: pd.DataFrame) -> list[str]:
    """Those of the classes, such as NA or ?, that stand for a missing cell, as they do among the file's numbers."""
    classes = _texts(y)
    marks = sorted(filter(is_missing, classes))
    if request.classes is not None:  # the training file has settled it
        return [mark for mark in marks if mark in _NO_CLASS and positions([mark], request.classes) == [-1]]
    users: dict[str, object] = {}
    for name in cells.columns.drop(y.name) if classes & _NO_CLASS and len(classes - _NO_CLASS) > 1 else ():
        texts = _texts(cells[name])
        present = [text for text in texts if not is_missing(text)]
        if (found := texts & classes & _NO_CLASS) and present and all(map(is_value, present)):
            users = dict.fromkeys(found, name) | users
    for mark in marks:
        if mark in users:
            message = "%r is missing in '%s', as it is in '%s'. %s keeps it as a class."
            _log.warning(message, mark, y.name, users[mark], argument("categorical", y.name))
        else:
            _log.warning("%r counts as a class of '%s'. If it means no class, empty those cells.", mark, y.name)
    return list(users)


def _target_array(request: Request, column: pd.Series) -> Array:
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
