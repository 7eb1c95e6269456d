"""One HTML file that shows how a model does on labelled data."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from widelimit._util.atomic import check_writable
from widelimit._util.checks import file_path
from widelimit._util.errors import WidelimitError
from widelimit._util.extras import require_extra
from widelimit._util.progress import Progress
from widelimit.data.request import Inputs, listed
from widelimit.estimators.scores import accuracy_text, error_score
from widelimit.planning.fit import LARGEST_RIDGE_SEARCH
from widelimit.views import theme
from widelimit.views.evaluation import Classified, Evaluation, Fitted, Model, Regressed, evaluate
from widelimit.views.figures.convergence import convergence, ridge_search
from widelimit.views.figures.scores import DEVIATIONS_IN_95_PERCENT, numbered_confusion, predicted_against_true
from widelimit.views.pages import write_page
from widelimit.views.theme import number_text
from widelimit.views.worst import worst_mistakes

_MISTAKES = 12
_MOST_CLASSES = _MOST_SHARES = 20
_MOST_PLOTTED_TARGETS, _MOST_LISTED_TARGETS = 6, 50
_PLACEMENT = ("engine", "memory", "store", "client")  # they change no model


def report(
    model: Model | Pipeline, x: Inputs, y: ArrayLike, path: str | os.PathLike[str], *, progress: Progress = None
) -> None:
    """Write one self-contained HTML page on how a fitted model does on (x, y).

    It has the score and its standard error, a plot of the predictions, the worst mistakes with the training
    samples that caused them, the ridge search and the solver's convergence, and the model's settings.
    """
    destination = file_path("path", path)
    check_destination(destination)
    write_report(evaluate(model, x, y, progress), destination, progress)


def check_destination(path: Path) -> None:
    """All that can be refused before the long work."""
    for package in ("plotly", "jinja2"):
        require_extra("plot", package)
    check_writable(path)
    if path.resolve().suffix.lower() not in (".html", ".htm"):
        raise WidelimitError(f"The report is an HTML file, and {path} is not named like one. End the name with .html.")


def write_report(
    evaluation: Evaluation, path: Path, progress: Progress, *, title: str | None = None, command: str | None = None
) -> None:
    from plotly.offline import get_plotlyjs

    model = evaluation.model
    write_page(
        path,
        "report",
        title=title or type(model.last).__name__,
        classifies=isinstance(evaluation, Classified),
        results=_of_classes(evaluation) if isinstance(evaluation, Classified) else _of_numbers(evaluation),
        **worst_mistakes(evaluation, _MISTAKES, progress)._asdict(),
        shares=list(model.auto._ranked_importances().items()) if model.auto else [],
        most_shares=_MOST_SHARES,
        fit=_of_the_fit(model),
        facts=_facts(model),
        code=_model_code(model),
        command=command,
        plotly=get_plotlyjs(),
        config=theme.CONFIG,
    )


@dataclass
class _Section:
    figures: dict[str, str] = field(default_factory=dict)  # the headline numbers, by what they are
    notes: list[str] = field(default_factory=list)
    plots: list[tuple[str, object]] = field(default_factory=list)  # a heading, and a figure as plain data
    targets: list[tuple[str, dict[str, str]]] = field(default_factory=list)  # the numbers of each, if there are several

    def show(self, heading: str, figure: "theme.Figure") -> None:
        self.plots.append((heading, json.loads(figure.to_json())))


def _of_classes(evaluation: Classified) -> _Section:
    truth, predicted, score = evaluation.truth, evaluation.predicted, evaluation.score
    section = _Section(
        {
            "accuracy ± standard error": accuracy_text(score),
            "mistakes": f"{np.count_nonzero(truth != predicted):,}",
            "samples": f"{len(truth):,}",
        }
    )
    if unseen := np.count_nonzero(truth >= evaluation.probabilities.shape[1]):
        section.notes.append(f"Samples of classes that the model never saw, which count as mistakes: {unseen:,}.")
    section.show("Confusion matrix", numbered_confusion(truth, predicted, evaluation.classes, _MOST_CLASSES))
    return section


def _of_numbers(evaluation: Regressed) -> _Section:
    section, names = _Section(_errors(evaluation, slice(None))), evaluation.targets
    section.figures["samples"] = f"{len(evaluation.truth):,}"
    if evaluation.why_no_std:
        section.notes.append(f"The predictions have no intervals. {evaluation.why_no_std}")
    if len(names) > 1:
        section.notes.append(f"The RMSE pools all {len(names):,} targets, and R² is the mean of theirs.")
        section.targets = [(name, _errors(evaluation, at)) for at, name in enumerate(names[:_MOST_LISTED_TARGETS])]
    for most, verb in ((_MOST_LISTED_TARGETS, "listed"), (_MOST_PLOTTED_TARGETS, "plotted")):
        section.notes += [f"The first {most} are {verb}."] * (len(names) > most)
    for at, name in enumerate(names[:_MOST_PLOTTED_TARGETS]):
        std = None if evaluation.std is None else evaluation.std[:, at]
        figure = predicted_against_true(evaluation.truth[:, at], evaluation.predicted[:, at], std, name=name)
        if isinstance(numbers := evaluation.samples.labels, np.ndarray):  # as the mistakes are numbered
            figure.data[0].customdata = numbers[figure.data[0].customdata]
        section.show(f"Predicted against true: {name}", figure)
    return section


def _errors(evaluation: Regressed, targets: int | slice) -> dict[str, str]:
    truth, predicted = evaluation.truth[:, targets], evaluation.predicted[:, targets]
    score = error_score(truth, predicted)
    rmse = number_text(score["rmse"] or 0)
    figures = {"RMSE": rmse}
    if (error := score["standard_error"]) is not None:
        figures = {"RMSE ± standard error": f"{rmse} ± {number_text(float(f'{error:.2g}'))}"}
    if score["r2"] is not None:
        figures["R²"] = f"{score['r2']:.4f}".replace("-", "−")
    if evaluation.std is not None:
        inside = np.abs(predicted - truth) <= DEVIATIONS_IN_95_PERCENT * evaluation.std[:, targets]
        figures["inside the 95% interval"] = f"{inside.mean():.1%}"
    return figures


def _of_the_fit(model: Fitted) -> _Section:
    section, estimator = _Section(), model.estimator
    solver, history = type(estimator.solver_).__name__, estimator.history_
    if estimator.ridge_search_ is not None:
        part = "a sample of " if len(estimator.support_) > LARGEST_RIDGE_SEARCH else ""
        method = f"Holding out {model.auto._dependence}" if model.auto and model.auto._dependence else "Leave-one-out"
        section.notes.append(f"{method} on {part}the training data chose the ridge {estimator.ridge_:.3g}.")
        section.show("Ridge search", ridge_search(estimator))
    else:
        section.notes.append(f"The ridge is {estimator.ridge_:.3g}.")
    outcome = "left" if estimator.converged_ else "did not converge, and left"
    section.notes.append(f"{solver} {outcome} a relative residual of {estimator.residual_:.1e}.")
    if history is None:
        section.notes.append(
            "This model file has no record of its ridge search or its solver's steps. A new fit would."
        )
    elif len(history) > 1:
        section.show("The solver's convergence", convergence({solver: history}))
    return section


def _facts(model: Fitted) -> dict[str, str]:
    """What it takes to fit the model again."""
    estimator, encoding, steps = model.estimator, model.encoding, list(map(_code, model.preprocessing))
    if encoding:
        steps.insert(len(model.steps), "the columns are encoded as numbers, centred and weighted, as the model chose")
    trained = f"{len(estimator.support_):,} samples of shape {model.last.input_shape_}"
    facts = {
        "Training file": model.auto.data_name_ if model.auto else None,
        "Training data": f"{trained}{model.last._augmentation}",
        "Target": model.last.target_name_,
        "Columns": encoding and listed([f"{name} ({kind})" for name, kind in encoding.columns.items()]),
        "Dropped": encoding and listed(encoding.dropped),
        "Holding out": str(model.auto._dependence) if model.auto and model.auto._dependence else None,
        "Preprocessing": listed(steps),
        "Backbone": model.embedder and repr(model.embedder.backbone),
        "Choice of kernel": model.auto.kernel_name_ if model.auto else None,
        "Kernel, on those numbers" if encoding or model.embedder else "Kernel": repr(estimator.kernel_),
        "Ridge": f"{estimator.ridge_:.15g}",
        "Solver": repr(estimator.solver_),
    }
    return {name: text for name, text in facts.items() if text}


def _model_code(model: Fitted) -> str:
    """The Python expression for the unfitted model."""
    parts = [_code(step) for step in (*model.steps, model.last)]
    return f"make_pipeline({', '.join(parts)})" if model.steps else parts[0]


def _code(step: object) -> str:
    if not isinstance(step, BaseEstimator) or not type(step).__module__.startswith("widelimit"):
        return repr(step)
    # scikit-learn's own repr drops the middle of a long network.
    usual, settings = type(step)().get_params(deep=False), step.get_params(deep=False)
    changed = [name for name, value in settings.items() if name not in _PLACEMENT and repr(value) != repr(usual[name])]
    return f"{type(step).__name__}({', '.join(f'{name}={settings[name]!r}' for name in changed)})"
