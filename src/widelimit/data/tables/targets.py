"""A table's target: which of its cells are classes, and the array that they make."""

import logging
import re

import numpy as np
import pandas as pd

from widelimit._util.arguments import argument
from widelimit._util.checks import Array
from widelimit.data.request import Request
from widelimit.data.tables.columns import kind_of
from widelimit.data.tables.spellings import as_period, cell_text, is_missing, is_value, positions

_log = logging.getLogger(__name__)
_NO_CLASS = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "\\N", "?"}  # None and - are often classes


def _texts(column: pd.Series) -> set[str]:
    return {cell for cell in column.tolist() if isinstance(cell, str)} if column.dtype.kind == "O" else set()


def holds_periods(column: pd.Series) -> bool:
    """Dates cannot be predicted, but months can be classes."""
    present = [text for text in _texts(column) if not is_missing(text)]
    return bool(present) and all(map(as_period, present))


def marks_of_no_class(request: Request, y: pd.Series, cells: pd.DataFrame) -> list[str]:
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


def target_array(request: Request, column: pd.Series) -> Array:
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
