"""`widelimit evaluate` and `widelimit predict`."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

import widelimit as wl
from widelimit._util.checks import Array, real_array
from widelimit.cli.estimates import estimate_prediction
from widelimit.cli.fitting import check_output, read_labelled
from widelimit.cli.output import Outcome, say, score_text
from widelimit.cli.prediction_files import Columns, check_length, format_of, print_columns, save_columns
from widelimit.cli.report_file import ReportFile
from widelimit.cli.saved_model import SavedModel
from widelimit.cli.settings import Placement
from widelimit.data.parquet import DASK_INDEX
from widelimit.data.reading import read_request
from widelimit.data.request import Data, Request
from widelimit.data.tables.spellings import caseless, cell_text, positions
from widelimit.estimators.scores import accuracy_score, error_score
from widelimit.views.evaluation import Samples
from widelimit.views.fitted import class_numbers


def run_evaluate(
    path: Path, request: Request, limit: int | None, seed: int, placement: Placement, report: Path | None
) -> Outcome:
    page = ReportFile(report, path, request, limit, seed, placement) if report else None
    saved = SavedModel.open(path, placement)
    model, data = saved.estimator, read_labelled(saved.asking(request))
    assert data.y is not None
    given, y, chosen = data.x, _comparable(model, data.y, request), np.arange(len(data.y))
    if limit:
        chosen = wl.subsample(data.y, limit, seed=seed, stratify=is_classifier(model))
        given, y = given.take(chosen, axis=0), y[chosen]
    x = saved.inputs(given)
    if placement.dry_run:
        return estimate_prediction(model, x)
    if page:
        rows = chosen if data.rows is None else data.rows[chosen]
        samples = Samples(given, x, [data.files[at] for at in chosen] if data.files else rows)
        score = page.write(saved, samples, data.y[chosen])
        return Outcome([score_text(score)], {**score, "report": str(report)})
    predicted = model.predict(x, progress=True)
    score = (
        accuracy_score(y, np.searchsorted(model.classes_, predicted))
        if is_classifier(model)
        else error_score(y, predicted)
    )
    return Outcome([score_text(score)], score)


def run_predict(path: Path, request: Request, output: Path | None, plain: bool, placement: Placement) -> Outcome | None:
    if output:
        check_output(output, path, request.path)
    saved = SavedModel.open(path, placement)
    data = read_request(saved.asking(request))
    if output:
        check_length(output, len(data.x))
    x = saved.inputs(data.x)
    if placement.dry_run:
        return estimate_prediction(saved.estimator, x)
    columns = _predictions(saved.estimator, x, plain)
    columns = ([("file", data.files)] if data.files else []) + columns + ([] if plain else _identifiers(saved, data))
    if output:
        save_columns(output, columns)
        say(f"Wrote {len(x):,} predictions to {output}, as {format_of(output)}.")
    else:
        print_columns(columns)
    return None


def _predictions(model: Any, x: Array, plain: bool) -> Columns:
    if is_classifier(model):
        shares = model.predict_proba(x, progress=True)
        by_class = [(f"probability_{name}", part.tolist()) for name, part in zip(model.classes_, shares.T, strict=True)]
        return [("prediction", model.classes_[shares.argmax(axis=1)].tolist()), *by_class[: 0 if plain else None]]
    if not plain and (reason := model._why_no_error_bars()):
        say(f"Leaving out the standard deviation. {reason}")
        plain = True
    results = [model.predict(x, progress=True)] if plain else model.predict(x, return_std=True, progress=True)
    return [
        (name if values.size == len(x) else f"{name}_{at}", part.tolist())
        for name, values in zip(("prediction", "std"), results, strict=False)
        for at, part in enumerate(values.reshape(len(x), -1).T)
    ]


def _identifiers(saved: SavedModel, data: Data) -> Columns:
    """The columns that name the rows, by which predictions can be joined to them."""
    encoding = getattr(saved.last, "encoding_", None)
    if not encoding or not isinstance(data.x, pd.DataFrame):
        return []
    names = [data.x.columns[at] for at in positions(encoding.identifiers, list(data.x.columns), caseless) if at >= 0]
    index = [data.x.index.get_level_values(name) for name in data.x.index.names if name not in (None, DASK_INDEX)]
    return [
        (column.name, column.tolist() if column.dtype.kind in "iu" else list(map(cell_text, column)))
        for column in (*(data.x[name] for name in names), *index)
        if column.name not in ("prediction", "std")
    ]


def _comparable(model: Any, y: Array, request: Request) -> Array:
    """The targets, or the numbers of their classes, if the model's predictions can be scored against them."""
    columns = 1 if is_classifier(model) else model.dual_coef_.shape[1]
    if y[0].size != columns:
        raise request.problem(f"it has {y[0].size} targets per sample, but the model predicts {columns}.")
    if not is_classifier(model):
        return real_array(f"The target in {request.path}", y)
    known = model.classes_.tolist()
    numbers, classes = class_numbers(f"The target in {request.path}", y, known, any_spelling=True)
    unknown, count = classes[len(known) :], np.sum(numbers >= len(known))
    if count == len(y):
        raise request.problem(
            f"none of its labels, such as {unknown[0]!r}, is one of the model's classes, such as "
            f"{known[0]!r}. Label it as the training data was, or choose another --target."
        )
    if unknown:
        say(f"Warning: {count:,} samples have a class that the model never saw, such as {unknown[0]!r}.")
    return numbers
