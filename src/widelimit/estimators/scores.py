"""How well predictions match the truth."""

import math

import numpy as np
from sklearn.metrics import r2_score

from widelimit._util.checks import Array

Score = dict[str, float | None]
_DEPENDENCE = 1.3  # measured by `make bench-held-out`; if all errors came in pairs, it would be √2


def _shares(truth: Array, weights: Array | None) -> Array:
    return np.full(len(truth), 1 / len(truth)) if weights is None else weights / weights.sum()


def standard_error(values: Array, weights: Array | None = None) -> float:
    """Of the weighted mean of at least two values."""
    shares = _shares(values, weights)
    return math.sqrt(np.sum(np.square(shares * (values - shares @ values))) * len(values) / (len(values) - 1))


def accuracy_score(truth: Array, predicted: Array, weights: Array | None = None) -> Score:
    accuracy, count = float(np.average(predicted == truth, weights=weights)), 1 / np.sum(_shares(truth, weights) ** 2)
    # Seeing no mistake does not show that there are none, so the error is at least that of one.
    rarer = max(min(accuracy, 1 - accuracy), min(1 / count, 0.5))
    return {"accuracy": accuracy, "standard_error": math.sqrt(rarer * (1 - rarer) / count), "n": len(truth)}


def accuracy_text(score: Score) -> str:
    """With as many decimals as it takes for the standard error to show."""
    error = 100 * (score["standard_error"] or 0)
    decimals = max(1, -math.floor(math.log10(error))) if error else 1
    return f"{score['accuracy']:.{decimals}%} ± {error:.{decimals}f}"


def of_leave_one_out(score: Score) -> Score:
    """Each sample helps to predict the others, so their errors are not independent, and their mean is less certain."""
    return score | {"standard_error": _DEPENDENCE * (score["standard_error"] or 0)}


def beats_guessing(gains: Array, weights: Array, other_error: float = math.inf) -> bool:
    """Whether the mean of the samples' `gains` over a guess is above two standard errors, its own or another."""
    return float(np.average(gains, weights=weights)) > 2 * min(standard_error(gains, weights), other_error)


def squared_errors(truth: Array, predicted: Array) -> Array:
    """One for each sample, whose targets count as one draw."""
    return np.square(predicted - truth.reshape(predicted.shape)).reshape(len(truth), -1).mean(axis=1)


def error_score(truth: Array, predicted: Array, weights: Array | None = None) -> Score:
    """The standard error is the RMSE's, by the delta method: that of the mean square, over twice the root."""
    squares = squared_errors(truth, predicted)
    mean = float(np.average(squares, weights=weights))
    error = None if len(truth) < 2 else mean and math.sqrt(mean) * standard_error(squares / mean, weights) / 2
    varies = np.any(truth != truth[0], axis=0).all()  # otherwise R² is undefined
    r2 = float(r2_score(truth, predicted, sample_weight=weights)) if varies else None
    return {"rmse": math.sqrt(mean), "standard_error": error, "r2": r2, "n": len(truth)}
