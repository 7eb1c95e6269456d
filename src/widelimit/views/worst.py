"""The worst mistakes of an evaluation, each with the training samples that the kernel finds most like it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from widelimit._util.checks import Array
from widelimit._util.progress import Progress
from widelimit._util.rows import SparseRows, is_sparse, plain
from widelimit.views.evaluation import Classified, Evaluation, Regressed
from widelimit.views.numbers import number_text, similarity_text, value_text
from widelimit.views.pictures import are_pictures, painter

_SIMILAR_PICTURES, _SIMILAR_ROWS = 5, 3
_MOST_COLUMNS = 8


@dataclass(frozen=True)
class Neighbour:
    row: int  # of the training data
    similarity: str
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


def worst_mistakes(evaluation: Evaluation, count: int, progress: Progress) -> list[Mistake]:
    rows, samples, estimator = evaluation.worst(count), evaluation.samples, evaluation.model.estimator
    if not len(rows):
        return []
    inputs = _taken(samples.inputs, rows)
    pictured = are_pictures(inputs.shape[1:])
    similar, similarities = np.empty((len(rows), 0), int), np.empty((len(rows), 0))
    if hasattr(estimator.kernel_, "diag"):
        wanted = min(_SIMILAR_PICTURES if pictured else _SIMILAR_ROWS, len(estimator.support_))
        similar, similarities = estimator.most_similar(inputs, wanted, progress=progress)
    paint = painter(inputs, *estimator.x_train_[similar if similar.size else slice(0)]) if pictured else lambda _: None
    known, training_rows = getattr(estimator, "y_train_", None), evaluation.model.training_rows
    identifiers = getattr(getattr(evaluation.model.last, "encoding_", None), "identifiers", ())

    mistakes = []
    for at, row in enumerate(rows):
        verdict = _of_class(evaluation, row) if isinstance(evaluation, Classified) else _of_number(evaluation, row)
        neighbours = [
            Neighbour(
                int(training_rows[other]),
                similarity_text(similarity),
                None if known is None else verdict.spell(known[other]),
                paint(estimator.x_train_[other]) if pictured else None,
            )
            for other, similarity in zip(similar[at], similarities[at], strict=True)
        ]
        label, cells = samples.labels[row], [] if pictured else _cells(samples.given, row, identifiers)
        name = label if isinstance(label, str) else f"sample {label}"
        truth, predicted, picture = (
            verdict.spell(verdict.truth),
            verdict.spell(verdict.predicted),
            paint(inputs[at]) if pictured else None,
        )
        mistakes.append(Mistake(name, verdict.target, truth, predicted, verdict.confidence, picture, cells, neighbours))
    return mistakes


def _taken(samples: Any, rows: Array) -> Any:
    if is_sparse(plain(samples)):
        return SparseRows.of("x", plain(samples))[rows]
    return samples.iloc[rows] if isinstance(samples, pd.DataFrame) else np.asarray(samples)[rows]


class _Verdict(NamedTuple):
    truth: Any
    predicted: Any
    spell: Callable[[Any], str]  # these two, and the targets of training samples
    confidence: str
    target: str | None = None


def _of_class(evaluation: Classified, row: int) -> _Verdict:
    shares, names = evaluation.probabilities[row], evaluation.classes
    return _Verdict(names[evaluation.truth[row]], names[shares.argmax()], str, f"p = {shares.max():.2f}")


def _of_number(evaluation: Regressed, row: int) -> _Verdict:
    truth, predicted, at = evaluation.truth[row], evaluation.predicted[row], evaluation.relative_errors[row].argmax()
    return _Verdict(
        truth,
        predicted,
        lambda targets: number_text(float(np.ravel(targets)[at]), abs(truth[at] - predicted[at])),
        "" if evaluation.std is None else f"std {number_text(evaluation.std[row, at])}",
        evaluation.targets[at] if len(evaluation.targets) > 1 else None,
    )


def _cells(samples: Any, row: int, identifiers: tuple[str, ...]) -> list[tuple[str, str]]:
    if hasattr(samples, "to_pandas"):  # Arrow and Polars
        samples = samples.to_pandas()
    if isinstance(samples, pd.DataFrame | pd.Series):
        cells = [(str(name), values.iloc[row]) for name, values in pd.DataFrame(samples).items()]
    elif is_sparse(samples):
        entries = samples.tocsr()[[row]]
        cells = [(f"x[{at}]", value) for at, value in zip(entries.indices, entries.data, strict=True)]
    else:
        cells = [(f"x[{at}]", value) for at, value in enumerate(np.asarray(samples[row], object).ravel())]
    cells.sort(key=lambda cell: cell[0] not in identifiers)
    shown = [(name, value_text(value)) for name, value in cells[:_MOST_COLUMNS]]
    return shown + [("…", f"{len(cells) - len(shown):,} more")] * (len(cells) > len(shown))
