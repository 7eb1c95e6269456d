"""One HTML file that shows an audit's suspects, and its duplicates side by side."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from widelimit._util.checks import Array
from widelimit._util.names import shortened
from widelimit.auto.backbones import reduced
from widelimit.data.images.pictures import Pictures
from widelimit.data.request import Data
from widelimit.views.findings import DISPUTED_ERROR, Findings
from widelimit.views.pages import write_page
from widelimit.views.previews import LARGEST_SIDE, first_cells, painter, value_text
from widelimit.views.sheets import are_pictures

_SUSPECTS, _SETS, _MEMBERS, _COLUMNS = 24, 24, 4, 8
_LONGEST_LABEL = 60
_NUMBERING = {
    "line": "A row's number is its line in the file.",
    "row": "Rows have the sheet's numbers.",
    None: "Rows count from 0.",
}


class _Sample(NamedTuple):
    name: str
    label: object
    suggestion: object
    score: float
    target: int
    picture: str | None
    cells: list[tuple[str, str]]


class _Set(NamedTuple):
    number: int
    size: int
    exact: bool
    conflict: bool
    members: list[_Sample]
    columns: list[tuple[str, list[str], bool]]  # a name, the members' cells, and whether those differ
    more_columns: int


def write_audit_page(findings: Findings, path: Path, title: str, kernel: str) -> None:
    data, audit, numbers, names = findings.data, findings.audit, findings.set_numbers, findings.data.places
    suspects = audit.ranking[findings.disputed[audit.ranking]][:_SUSPECTS]
    sets = [np.flatnonzero(numbers == number) for number in range(1, min(numbers.max(), _SETS) + 1)]
    shown = [_telling(rows, findings.labels) for rows in sets]
    on_page = np.unique(np.concatenate([suspects, *shown]))
    pictures = _pictures(data, on_page)

    def sample(row: int) -> _Sample:
        name = names[row] if data.files else f"row {names[row]}"
        verdict = findings.labels[row], findings.suggestions[row], audit.scores[row], audit.targets[row]
        cells = [] if pictures else first_cells(_table(data, np.array([row])), 0, ())
        return _Sample(name, *verdict, pictures.get(row), cells)

    def copies(rows: Array, members: Array) -> _Set:
        columns = [] if pictures else _compared(data, members)
        exact = bool(audit.duplicates.exact[rows].all() and np.all(audit.duplicates.partners[rows[1:]] == rows[0]))
        about = numbers[rows[0]], len(rows), exact, findings.conflicts[rows[0]]
        return _Set(*about, list(map(sample, members)), columns[:_COLUMNS], max(0, len(columns) - _COLUMNS))

    write_page(
        path,
        "audit",
        title=title,
        kernel=kernel,
        audit=audit,
        counts=findings.counts,
        warning=findings.warning,
        several=findings.has_several_targets,
        disputed_error=DISPUTED_ERROR,
        labels=shortened([*findings.labels[on_page], *findings.suggestions[suspects]], _LONGEST_LABEL),
        numbering=_NUMBERING.get(data.unit),
        suspects=list(map(sample, suspects)),
        sets=list(map(copies, sets, shown)),
    )


def _telling(rows: Array, labels: Array) -> Array:
    """A few members of a set, among them one of each label."""
    return np.sort(rows[np.argsort(pd.Series(labels[rows]).duplicated().to_numpy(), kind="stable")[:_MEMBERS]])


def _pictures(data: Data, rows: Array) -> dict[int, str]:
    """The data URLs of these rising rows, if the samples are pictures."""
    x = data.x if data.originals is None else data.originals
    if not len(rows) or not are_pictures(x.shape[1:]):
        return {}
    images = list(reduced(x[rows], LARGEST_SIDE) if isinstance(x, Pictures) else x[rows])
    return dict(zip(rows.tolist(), map(painter(*images), images), strict=True))


def _table(data: Data, rows: Array) -> Array | pd.DataFrame:
    return data.x[rows] if data.cells is None else data.cells.iloc[rows].drop(columns=data.target)


def _compared(data: Data, rows: Array) -> list[tuple[str, list[str], bool]]:
    """The columns of these rows, with those in which they differ first."""
    if not isinstance(table := _table(data, rows), pd.DataFrame):
        if table.dtype == object:  # graphs and sequences, whose copies are exact
            return [(name, [text] * len(rows), False) for name, text in first_cells(table, 0, ())]
        table = pd.DataFrame(table.reshape(len(rows), -1)).rename(columns="x[{}]".format)
    texts = {str(name): list(map(value_text, column)) for name, column in table.items()}
    return sorted(((name, cells, len(set(cells)) > 1) for name, cells in texts.items()), key=lambda one: not one[2])
