"""One HTML file that shows how a model does on labelled data."""

import html
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.pipeline import Pipeline

from widelimit._util.atomic import check_writable
from widelimit._util.checks import file_path
from widelimit._util.errors import WidelimitError
from widelimit._util.extras import require_extra
from widelimit._util.names import shortened
from widelimit._util.progress import Progress
from widelimit.data.request import Inputs
from widelimit.estimators.scores import accuracy_text, error_score
from widelimit.planning.fit import LARGEST_RIDGE_SEARCH
from widelimit.views import theme
from widelimit.views.classes import ClassScore, class_scores
from widelimit.views.coverage import coverage_warnings, covered
from widelimit.views.evaluation import Classified, Evaluation, Fitted, Model, Regressed, evaluate
from widelimit.views.figures.convergence import convergence, ridge_search
from widelimit.views.figures.scores import LONGEST_TARGET, MOST_WITH_COUNTS, numbered_confusion, predicted_against_true
from widelimit.views.pages import write_page
from widelimit.views.settings import facts, model_code
from widelimit.views.worst import worst_mistakes

_MISTAKES = 12
_MOST_SHARES = 20
_MOST_CLASSES, _CLASSES_OF_TOO_MANY = 100, 20  # in the matrix. The names of more rows could not be read on one sheet
_MOST_PLOTTED_TARGETS, _MOST_LISTED_TARGETS = 6, 50
_PLACES = {
    "line": "are named by their lines in their files",
    "row": "are named by their rows in their sheets",
    "file": "are named by their files' paths, from the class's folder on",
    None: "count from 0 in the data as it was given, without any header or blank line",
}


def report(
    model: Model | Pipeline, x: Inputs, y: ArrayLike, path: str | os.PathLike[str], *, progress: Progress = None
) -> None:
    """Write one self-contained HTML page on how a fitted model does on (x, y).

    It has the score and its standard error, a plot of the predictions, each class's precision and recall, the worst
    mistakes with the training samples that caused them, the ridge search and the solver's convergence, and the model's
    settings. It warns of error bars that hold far fewer or far more of the true values than they claim.

    Args:
        model: A fitted regressor or classifier, or a pipeline that ends in one.
        x: n samples, as the model's `predict` takes them.
        y: Their classes or numbers, of shape (n,), or (n, targets).
        path: A name that ends in `.html` or `.htm`. The file takes about 5 MB, and replaces another only when complete.
        progress: True for a progress bar, or a function of (done, total).

    Examples:
        >>> import pathlib, tempfile
        >>> import widelimit as wl
        >>> model = wl.KernelClassifier(wl.Rbf(1.0), ridge=0.1).fit([[0], [1], [4], [5]], ["a", "a", "b", "b"])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "report.html")
        ...     wl.plot.report(model, [[0.5], [4.5]], ["a", "a"], path)
        ...     "<dt>mistakes</dt><dd>1</dd>" in path.read_text("utf-8")
        True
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
        numbering=_numbering(evaluation),
        fit=_of_the_fit(model),
        facts=facts(model),
        code=model_code(model),
        fit_command=model.auto.command_ if model.auto else None,
        command=command,
        plotly=get_plotlyjs(),
        config=theme.CONFIG,
    )


def _numbering(evaluation: Evaluation) -> str:
    auto, trained = evaluation.model.auto, _PLACES[evaluation.model.training_places.unit]
    if auto and auto.training_rows_ is None:
        trained = "count from 0 among those that the model holds, since it has no record of their places in the data"
    if (tested := _PLACES[evaluation.samples.places.unit]) == trained:
        return f"Test and training samples {tested}."
    return f"The test samples {tested}. The training samples {trained}."


class _Plot(NamedTuple):
    heading: str
    figure: object  # as plain data
    least_width: int  # in pixels, like the height
    height: int


@dataclass
class _Section:
    figures: dict[str, str] = field(default_factory=dict)  # the headline numbers, by what they are
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    plots: list[_Plot] = field(default_factory=list)
    targets: list[tuple[str, dict[str, str]]] = field(default_factory=list)  # the numbers of each, if there are several
    classes: list[ClassScore] = field(default_factory=list)

    def show(self, heading: str, figure: "theme.Figure", least_width: int = 0, height: int = 400) -> None:
        self.plots.append(_Plot(heading, json.loads(figure.to_json()), least_width, height))


def _of_classes(evaluation: Classified) -> _Section:
    truth, predicted, score = evaluation.truth, evaluation.predicted, evaluation.score
    figures = {
        "accuracy ± standard error": accuracy_text(score),
        "mistakes": f"{np.count_nonzero(truth != predicted):,}",
        "samples": f"{len(truth):,}",
    }
    section = _Section(figures, classes=class_scores(evaluation))
    section.notes.append(
        f"Always guessing the commonest class would score {np.bincount(truth).max() / len(truth):.1%}."
    )
    if unseen := np.count_nonzero(truth >= evaluation.probabilities.shape[1]):
        section.notes.append(f"Samples of classes that the model never saw, which count as mistakes: {unseen:,}.")
    most = _MOST_CLASSES if len(section.classes) <= _MOST_CLASSES else _CLASSES_OF_TOO_MANY
    matrix = numbered_confusion(truth, predicted, evaluation.classes, evaluation.class_texts, most)
    section.show("Confusion matrix", matrix, *_room_for(matrix))
    return section


def _room_for(matrix: "theme.Figure") -> tuple[int, int]:
    """The least width and the height at which it can be read. Plotly shrinks all counts until the longest fits."""
    labels, digits = matrix.layout.yaxis.ticktext, max(len(count) for row in matrix.data[0].text for count in row)
    if len(labels) > MOST_WITH_COUNTS:
        return 1000, 100 + round(12.5 * len(labels))
    names = 7 * max(len(html.unescape(label)) for label in labels)
    return max(18, 7 * digits) * len(labels) + names + 130, max(440, 18 * len(labels) + names + 70)


def _of_numbers(evaluation: Regressed) -> _Section:
    section, names = _Section(_errors(evaluation, slice(None)), coverage_warnings(evaluation)), evaluation.targets
    section.figures["samples"] = f"{len(evaluation.truth):,}"
    if evaluation.why_no_std:
        section.notes.append(f"The predictions have no intervals. {evaluation.why_no_std}")
    if len(names) > 1:
        mean = ", and R² is the mean of theirs" * ("R²" in section.figures)
        section.notes.append(f"The RMSE pools all {len(names):,} targets{mean}.")
        section.targets = [(name, _errors(evaluation, at)) for at, name in enumerate(names[:_MOST_LISTED_TARGETS])]
    for most, verb in ((_MOST_LISTED_TARGETS, "listed"), (_MOST_PLOTTED_TARGETS, "plotted")):
        section.notes += [f"The first {most} are {verb}."] * (len(names) > most)
    short, places = shortened(names, LONGEST_TARGET), evaluation.samples.places
    for at, name in enumerate(names[:_MOST_PLOTTED_TARGETS]):
        std = None if evaluation.std is None else evaluation.std[:, at]
        figure = predicted_against_true(evaluation.truth[:, at], evaluation.predicted[:, at], std, name=short[name])
        points = figure.data[0]  # named as the mistakes are
        points.customdata = [theme.literal(places.name(row, "sample")) for row in points.customdata]
        points.hovertemplate = points.hovertemplate.removeprefix("sample ")
        section.show(f"Predicted against true: {name}", figure)
    return section


def _errors(evaluation: Regressed, targets: int | slice) -> dict[str, str]:
    truth, predicted = evaluation.truth[:, targets], evaluation.predicted[:, targets]
    score, number_text = error_score(truth, predicted), evaluation.samples.number_text
    rmse = number_text(score["rmse"] or 0)
    figures = {"RMSE": rmse}
    if (error := score["standard_error"]) is not None:
        figures = {"RMSE ± standard error": f"{rmse} ± {number_text(float(f'{error:.2g}'))}"}
    if score["r2"] is not None:
        figures["R²"] = f"{score['r2']:.4f}".replace("-", "−")
    if evaluation.std is not None:
        figures["inside the 95% interval"] = f"{covered(evaluation)[:, targets].mean():.1%}"
    return figures


def _of_the_fit(model: Fitted) -> _Section:
    section, estimator = _Section(), model.estimator
    solver, history = type(estimator.solver_).__name__, estimator.history_
    if estimator.ridge_search_ is not None:
        part = "a sample of " if len(estimator.support_) > LARGEST_RIDGE_SEARCH else ""
        method = model.search_method.capitalize()
        section.notes.append(f"{method} on {part}the training data chose the ridge {estimator.ridge_:.3g}.")
        section.show("Ridge search", ridge_search(model.last))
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
