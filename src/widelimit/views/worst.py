"""The worst mistakes of an evaluation, each with the training samples that the kernel finds most like it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from widelimit.core.checks import Array
from widelimit.core.progress import Progress
from widelimit.views.evaluation import Classified, Evaluation
from widelimit.views.pictures import are_pictures, painter

_SIMILAR_PICTURES, _SIMILAR_ROWS = 5, 3
_MOST_COLUMNS = 8


@dataclass(frozen=True)
class Neighbour:
    row: int  # of x_train_
    similarity: float
    target: str | None  # older model files lack it
    picture: str | None


@dataclass(frozen=True)
class Mistake:
    sample: str
    target: str | None  # the one that is furthest off, if there are several
    truth: str
    predicted: str
    confidence: str  # of the prediction
    picture: str | None
    cells: list[tuple[str, str]]  # the first columns of a table's row
    neighbours: list[Neighbour]


def number_text(value: float) -> str:
    return (f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}").replace("-", "−")


def worst_mistakes(evaluation: Evaluation, count: int, progress: Progress) -> list[Mistake]:
    rows, samples, estimator = evaluation.worst(count), evaluation.samples, evaluation.model.estimator
    if not len(rows):
        return []
    inputs = _taken(samples.inputs, rows)
    pictured = are_pictures(inputs.shape[1:])
    similar, similarities = np.empty((len(rows), 0), int), np.empty((len(rows), 0))
    if hasattr(estimator.kernel_, "diag"):
        wanted = min(_SIMILAR_PICTURES if pictured else _SIMILAR_ROWS, len(estimator.x_train_))
        similar, similarities = estimator.most_similar(inputs, wanted, progress=progress)
    paint = painter(inputs, *estimator.x_train_[similar if similar.size else slice(0)]) if pictured else lambda _: None
    known = getattr(estimator, "y_train_", None)

    mistakes = []
    for at, row in enumerate(rows):
        column = None if isinstance(evaluation, Classified) else int(evaluation.relative_errors[row].argmax())
        neighbours = [
            Neighbour(
                int(other), float(similarity), _target_text(known, other, column), paint(estimator.x_train_[other])
            )
            for other, similarity in zip(similar[at], similarities[at], strict=True)
        ]
        label, cells = samples.labels[row], [] if pictured else _cells(samples.given, row)
        name = label if isinstance(label, str) else f"sample {label}"
        picture = paint(np.asarray(inputs)[at])
        mistakes.append(Mistake(name, *_verdict(evaluation, row, column), picture, cells, neighbours))
    return mistakes


def _taken(samples: Any, rows: Array) -> Any:
    return samples.iloc[rows] if isinstance(samples, pd.DataFrame) else np.asarray(samples)[rows]


def _verdict(evaluation: Evaluation, row: int, column: int | None) -> tuple[str | None, str, str, str]:
    """A mistake's target, truth, prediction and confidence."""
    if isinstance(evaluation, Classified):
        shares, names = evaluation.probabilities[row], evaluation.classes
        return None, str(names[evaluation.truth[row]]), str(names[shares.argmax()]), f"p = {shares.max():.2f}"
    assert column is not None
    truth, predicted = (number_text(values[row, column]) for values in (evaluation.truth, evaluation.predicted))
    spread = "" if evaluation.std is None else f"std {number_text(evaluation.std[row, column])}"
    return evaluation.targets[column] if len(evaluation.targets) > 1 else None, truth, predicted, spread


def _target_text(targets: Array | None, row: int, column: int | None) -> str | None:
    if targets is None:
        return None
    return str(targets[row]) if column is None else number_text(np.ravel(targets[row])[column])


def _cells(samples: Any, row: int) -> list[tuple[str, str]]:
    if hasattr(samples, "to_pandas"):  # Arrow and Polars
        samples = samples.to_pandas()
    if isinstance(samples, pd.DataFrame | pd.Series):
        cells = [(str(name), values.iloc[row]) for name, values in pd.DataFrame(samples).items()]
    else:
        cells = [(f"x[{at}]", value) for at, value in enumerate(np.asarray(samples[row], object).ravel())]
    shown = [(name, _cell_text(value)) for name, value in cells[:_MOST_COLUMNS]]
    return shown + [("…", f"{len(cells) - len(shown):,} more")] * (len(cells) > len(shown))


def _cell_text(value: Any) -> str:
    if pd.isna(value) is True:
        return "missing"
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if float(value).is_integer() and abs(value) < 1e15 else f"{value:.6g}"
    return str(value).removesuffix(" 00:00:00") if isinstance(value, pd.Timestamp) else str(value)
