"""`widelimit evaluate` and `widelimit predict`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

import widelimit as wl
from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import budget
from widelimit._util.ragged import holds_samples
from widelimit.auto.backbones import as_pictures
from widelimit.auto.forecast import forecast_prediction
from widelimit.auto.recipes import on_engine
from widelimit.cli.commands import command_line, engine_flag, reading_flags
from widelimit.cli.estimates import dry_run
from widelimit.cli.fitting import check_output, check_placement, factor_cache, read_labelled, refuse_overwriting
from widelimit.cli.flags import Placement
from widelimit.cli.output import Outcome, say, score_text
from widelimit.cli.prediction_files import Columns, check_length, format_of, print_columns, save_columns
from widelimit.data.parquet import DASK_INDEX
from widelimit.data.reading import read_request
from widelimit.data.request import Conventions, Data, Inputs, Request
from widelimit.data.tables.spellings import caseless, cell_text, positions
from widelimit.estimators.intervals import checked_coverage
from widelimit.estimators.scores import Score, accuracy_score, error_score
from widelimit.saving import load
from widelimit.solvers.spectrum import eigh_bytes
from widelimit.views.coverage import coverage_warnings
from widelimit.views.evaluation import (
    Evaluation,
    Fitted,
    Model,
    Places,
    Predictor,
    Regressed,
    Samples,
    comparable,
    evaluate_samples,
    flattened,
    predictions,
    taken,
)

_MOST_ROWS_FOR_QUICK_BARS = 2000  # of a training table, whose matrix is then factored in a moment
_CHECKED_ROWS = 500  # of the test data, with no report: an error bar costs many times as much as its prediction


def run_evaluate(
    path: Path,
    request: Request,
    limit: int | None,
    seed: int,
    placement: Placement,
    report: Path | None,
    backbone: str | None,
) -> Outcome:
    from widelimit.views.reporting import check_destination, write_report  # only here, so that predict starts sooner

    if report:
        refuse_overwriting("--report", report, path, request.path)
        check_destination(report)
    saved = _opened(path, placement, backbone)
    model = saved.estimator
    data, targets = read_labelled(replace(_as_in_training(saved, request), spelled=bool(report)))
    (y, names), given, chosen = comparable(saved, targets, request.path), data.x, np.arange(len(targets))
    if is_classifier(model) and len(names) > (known := len(model.classes_)):
        say(f"Warning: {np.sum(y >= known):,} samples have a class that the model never saw, such as {names[known]!r}.")
    if limit:
        chosen = wl.subsample(targets, limit, seed=seed, stratify=is_classifier(model))
        given, y = given.iloc[chosen] if isinstance(given, pd.DataFrame) else given[chosen], y[chosen]
    if placement.dry_run:
        return _dry_run(saved, given)
    x = _inputs(saved, given)
    if not report:
        score = _score(model, x, y)
        if _has_quick_error_bars(saved):
            rows = wl.subsample(y, _CHECKED_ROWS, seed=seed, stratify=False)
            some = taken(x, rows)
            _warn(evaluate_samples(saved, Samples(some, some, Places(rows)), y[rows], names, None))
        return Outcome([score_text(score)], score)
    _warn(evaluation := evaluate_samples(saved, Samples.of_file(data, chosen, given, x), y, names, True))
    flags = reading_flags(request) | {"limit": limit, "seed": seed if limit else None}
    flags |= engine_flag(placement.engine) | {"backbone": backbone, "report": report}
    command = command_line("evaluate", [path, request.path], flags)
    write_report(evaluation, report, True, title=f"{path.name} on {request.path.resolve().name}", command=command)
    say(f"Wrote the report to {report}.")
    return Outcome([score_text(evaluation.score)], {**evaluation.score, "report": str(report)})


def _warn(evaluation: Evaluation) -> None:
    for warning in coverage_warnings(evaluation) if isinstance(evaluation, Regressed) else ():
        say(f"Warning: {warning}")


def _has_quick_error_bars(saved: Fitted) -> bool:
    """Others can take as long as the fit, or far longer with no room for a factor, so only a report checks them."""
    model, rows = saved.estimator, len(saved.estimator.support_)
    of_a_table = saved.auto._has_columns if saved.auto else len(model.input_shape_) == 1
    is_small = rows <= _MOST_ROWS_FOR_QUICK_BARS and 2 * eigh_bytes(rows) <= budget(model.memory)
    return of_a_table and is_small and not is_classifier(model)


def _score(model: Predictor, x: Array, y: Array) -> Score:
    predicted = np.asarray(model.predict(x, progress=True))
    if is_classifier(model):
        return accuracy_score(y, np.searchsorted(model.classes_, predicted))
    return error_score(y, predicted.reshape(y.shape))


def run_predict(
    path: Path,
    request: Request,
    output: Path | None,
    plain: bool,
    interval: float | None,
    placement: Placement,
    backbone: str | None,
) -> Outcome | None:
    if output:
        check_output(output, path, request.path)
    saved = _opened(path, placement, backbone)
    if interval is not None:
        checked_coverage("--interval", interval)
        if is_classifier(saved.estimator):
            raise WidelimitError(f"--interval is for numbers, and {path} predicts classes. Leave it out.")
        if isinstance(saved.last, wl.AutoRegressor):
            saved.last._for_intervals()
    data = read_request(replace(_as_in_training(saved, request), labelled=False))
    if output:
        check_length(output, len(data.x))
    if placement.dry_run:
        return _dry_run(saved, data.x)
    x = _inputs(saved, data.x)
    columns = ([("file", data.files)] if data.files else []) + _predictions(saved.estimator, x, plain, interval)
    columns += [] if plain else _identifiers(saved, data, {name for name, _ in columns})
    if output:
        save_columns(output, columns)
        say(f"Wrote {len(x):,} predictions to {output}, as {format_of(output)}.")
    else:
        print_columns(columns)
    return None


def _dry_run(saved: Fitted, x: Inputs) -> Outcome:
    if not (embedder := saved.embedder):
        return dry_run(forecast_prediction(saved.estimator, _inputs(saved, x)))
    rest, stores = forecast_prediction(saved.estimator, embedder.stand_ins(len(x))), saved.estimator.store is not None
    return dry_run(rest.after_embedding(embedder, as_pictures(x), fits=False, stores=stores))


def _opened(path: Path, placement: Placement, backbone: str | None) -> Fitted:
    """With its estimator set to run where the flags say."""
    check_placement(placement)
    if not isinstance(last := flattened(model := load(path))[-1], Model):
        raise WidelimitError(f"{path} holds a {type(last).__name__}, which makes no predictions. Name a model.")
    saved = Fitted.of(model)
    saved.estimator.set_params(**placement.settings).kernel_ = on_engine(saved.estimator.kernel_, placement.engine)
    saved.estimator._factor_cache = factor_cache(placement)
    if saved.auto and (fitted := saved.auto.backbone_):
        moved = backbone and wl.Pretrained(backbone, sha256=fitted.sha256)
        saved.auto.set_params(**placement.settings).backbone_ = moved or fitted
    elif backbone:
        raise WidelimitError(f"{path} was fitted without --backbone. Leave it out.")
    return saved


def _as_in_training(saved: Fitted, request: Request) -> Request:
    """The request, for data that is read as the training data was."""
    shape, encoding = saved.last.input_shape_, saved.encoding
    classes = saved.estimator.classes_ if is_classifier(saved.estimator) else None
    return replace(
        request,
        target=request.target or saved.last.target_name_,
        usual_split="test",
        size=shape[:2] if saved.auto and len(shape) == 3 and not saved.embedder else None,
        lazily=saved.embedder is not None,
        kinds=encoding.columns if encoding and encoding.named else {},
        input_names=encoding.all_names if encoding else (),
        keep=saved.input_names,
        classes=None if classes is None else tuple(map(str, classes)),
        target_kind="number" if classes is None else "category" if classes.dtype.kind in "UO" else None,
        usual_conventions=Conventions(*(saved.auto.conventions_ if saved.auto else ())),
    )


def _inputs(saved: Fitted, x: Inputs) -> Array:
    """What the estimator takes."""
    shape, column = saved.first.input_shape_, saved.last.target_name_ or ""
    if None in shape or holds_samples(x):
        return saved.inputs(x, progress=True)
    if isinstance(x, pd.DataFrame) and saved.first is not saved.auto:
        names = list(saved.input_names)
        x = x[names] if names and set(names) <= set(x.columns) else x
    elif isinstance(x, np.ndarray) and x.shape[1:] == (shape[0] + 1,) and column.lstrip("-").isdigit():
        x = np.delete(x, int(column), axis=1)  # an array that still has its target
    elif (*x.shape[1:], 1) == shape:
        x = x[..., None]  # grey images, or one column
    return saved.inputs(x)


def _predictions(model: Predictor, x: Array, plain: bool, interval: float | None) -> Columns:
    if isinstance(model, wl.KernelClassifier):
        shares = model.predict_proba(x, progress=True)
        by_class = [(f"probability_{name}", part.tolist()) for name, part in zip(model.classes_, shares.T, strict=True)]
        return [("prediction", model.classes_[shares.argmax(axis=1)].tolist()), *by_class[: 0 if plain else None]]
    if interval:
        mean, std, half = (part.reshape(len(x), -1) for part in model._with_intervals(x, interval, True))
        results = {"prediction": mean} | ({} if plain else {"std": std}) | {"low": mean - half, "high": mean + half}
    else:
        if not plain and (reason := model._why_no_error_bars()):
            say(f"Leaving out the standard deviation. {reason}")
            plain = True
        results = dict(zip(("prediction", "std"), predictions(model, x, True, with_std=not plain), strict=False))
    return [
        (name if values.shape[1] == 1 else f"{name}_{at}", part.tolist())
        for name, values in results.items()
        for at, part in enumerate(values.T)
    ]


def _identifiers(saved: Fitted, data: Data, used: set[str]) -> Columns:
    """The columns that name the rows, by which predictions can be joined to them."""
    encoding = saved.encoding
    if not encoding or not isinstance(data.x, pd.DataFrame):
        return []
    names = [data.x.columns[at] for at in positions(encoding.identifiers, list(data.x.columns), caseless) if at >= 0]
    index = [data.x.index.get_level_values(name) for name in data.x.index.names if name not in (None, DASK_INDEX)]
    return [
        (column.name, column.tolist() if column.dtype.kind in "iu" else list(map(cell_text, column)))
        for column in (*(data.x[name] for name in names), *index)
        if column.name not in {"std", *used}
    ]
