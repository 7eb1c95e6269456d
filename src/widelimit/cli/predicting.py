"""`widelimit evaluate` and `widelimit predict`."""

import csv
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline

import widelimit as wl
from widelimit.cli.choices import check_placement
from widelimit.cli.estimates import estimate_prediction
from widelimit.cli.fitting import check_output, read_labelled
from widelimit.cli.output import Outcome, say
from widelimit.cli.scores import score
from widelimit.cli.settings import Placement
from widelimit.core.atomic import replacing
from widelimit.core.checks import Array, real_array
from widelimit.core.errors import WidelimitError
from widelimit.data.reading import read_request
from widelimit.data.request import Request
from widelimit.models.base import KernelModel

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def run_evaluate(path: Path, request: Request, limit: int | None, seed: int, placement: Placement) -> Outcome:
    steps, model = _open(path, placement)
    x, y = read_labelled(replace(request, target=request.target or getattr(model, "target_name_", None)))
    y = _comparable(model, y, request)
    if limit:
        chosen = wl.subsample(y, limit, seed=seed, stratify=is_classifier(model))
        x, y = x[chosen], y[chosen]
    x = _inputs(steps, model, x)
    return estimate_prediction(model, x) if placement.dry_run else score(model, y, model.predict(x, progress=True))


def run_predict(path: Path, request: Request, output: Path | None, placement: Placement) -> Outcome | None:
    if output:
        check_output(output, path, request.path)
    steps, model = _open(path, placement)
    x = _inputs(steps, model, read_request(request)[0])
    if placement.dry_run:
        return estimate_prediction(model, x)
    predicted = model.predict(x, progress=True)
    if output:
        with replacing(output) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
            _write_csv(file, predicted)
        say(f"Wrote {len(x):,} predictions to {output}.")
    else:
        _write_csv(sys.stdout, predicted)
    return None


def _open(path: Path, placement: Placement) -> tuple[list[Any], Any]:
    """A saved pipeline's leading steps, and its estimator, set to run where the flags say."""
    check_placement(placement)
    *steps, model = _flattened(wl.load(path))
    if not isinstance(model, KernelModel):
        raise WidelimitError(f"{path} holds a {type(model).__name__}, which makes no predictions. Name a fitted model.")
    model.kernel_ = _on_engine(model.kernel_, placement.engine)
    return steps, model.set_params(memory=placement.memory, store=placement.store)


def _on_engine(kernel: Any, engine: str) -> Any:
    if isinstance(kernel, wl.Composed):
        return replace(kernel, kernel=_on_engine(kernel.kernel, engine))
    return replace(kernel, engine=engine) if isinstance(kernel, wl.Kernel) else kernel


def _flattened(model: Any) -> list[Any]:
    if isinstance(model, Pipeline):
        return [leaf for _, step in model.steps if step not in (None, "passthrough") for leaf in _flattened(step)]
    return [model]


def _inputs(steps: list[Any], model: Any, x: Array) -> Array:
    if (*x.shape[1:], 1) == model.input_shape_:
        x = x[..., None]  # as `fit` did
    for step in steps:
        x = step.transform(x)
    return x


def _comparable(model: Any, y: Array, request: Request) -> Array:
    """The targets, if the model's predictions can be scored against them."""
    columns = 1 if is_classifier(model) else model.dual_coef_.shape[1]
    if y[0].size != columns:
        raise request.problem(f"it has {y[0].size} targets per sample, but the model predicts {columns}.")
    if not is_classifier(model):
        return real_array(f"The target in {request.path}", y)
    labels, classes = y.ravel().tolist(), set(model.classes_.tolist())
    unknown = [label for label in labels if label not in classes]
    if len(unknown) == len(labels):
        raise request.problem(
            f"none of its labels, such as {labels[0]!r}, is one of the model's classes, such as "
            f"{model.classes_.tolist()[0]!r}. Label it as the training data was, or choose another --target."
        )
    if unknown:
        say(f"Warning: {len(unknown):,} samples have a class that the model never saw, such as {unknown[0]!r}.")
    return y.ravel()


def _write_csv(file: TextIO, predicted: Array) -> None:
    rows = np.reshape(predicted, (len(predicted), -1))
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["prediction"] if rows.shape[1] == 1 else [f"prediction_{at}" for at in range(rows.shape[1])])
    writer.writerows([_inert(cell) for cell in row] for row in rows.tolist())


def _inert(cell: object) -> object:
    """Keep a spreadsheet from running a class name as a formula."""
    risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if risky else cell
