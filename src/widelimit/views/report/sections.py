"""The report's scores and plots."""

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from widelimit.estimators.base import LARGEST_RIDGE_SEARCH
from widelimit.estimators.scores import accuracy_text, error_score
from widelimit.views.evaluation import Classified, Evaluation, Regressed
from widelimit.views.figures.convergence import convergence, ridge_search
from widelimit.views.figures.scores import DEVIATIONS_IN_95_PERCENT, numbered_confusion, predicted_against_true
from widelimit.views.fitted import Fitted
from widelimit.views.numbers import number_text

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MOST_CLASSES = 20
_MOST_PLOTTED_TARGETS, _MOST_LISTED_TARGETS = 6, 50


@dataclass
class Section:
    figures: dict[str, str] = field(default_factory=dict)  # the headline numbers, by what they are
    notes: list[str] = field(default_factory=list)
    plots: list[tuple[str, Any]] = field(default_factory=list)  # a heading, and a figure as plain data
    targets: list[tuple[str, dict[str, str]]] = field(default_factory=list)  # the numbers of each, if there are several

    def show(self, heading: str, figure: "Figure") -> None:
        self.plots.append((heading, json.loads(figure.to_json())))


def results(evaluation: Evaluation) -> Section:
    return _of_classes(evaluation) if isinstance(evaluation, Classified) else _of_numbers(evaluation)


def _of_classes(evaluation: Classified) -> Section:
    truth, predicted, score = evaluation.truth, evaluation.predicted, evaluation.score
    section = Section(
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


def _of_numbers(evaluation: Regressed) -> Section:
    section, names = Section(_errors(evaluation, slice(None))), evaluation.targets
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


def fit(model: Fitted) -> Section:
    section, estimator = Section(), model.estimator
    solver, history = type(estimator.solver_).__name__, getattr(estimator, "history_", None)
    if getattr(estimator, "ridge_search_", None) is not None:
        part = "a sample of " if len(estimator.support_) > LARGEST_RIDGE_SEARCH else ""
        section.notes.append(f"Leave-one-out on {part}the training data chose the ridge {estimator.ridge_:.3g}.")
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
