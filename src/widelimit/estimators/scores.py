"""How well predictions match the truth, and how much confidence that supports."""

import math

import numpy as np
from scipy.linalg import norm
from scipy.optimize import brentq
from scipy.special import softmax

from widelimit._util.checks import Array

Score = dict[str, float | None]
_DEPENDENCE = 1.3  # measured by `make bench-held-out`; if all errors came in pairs, it would be √2
_LOG_SHARPNESS_RANGE = (-5, 12)
_WIDEST_OUTPUTS = 3


def _shares(truth: Array, weights: Array | None) -> Array:
    return np.full(len(truth), 1 / len(truth)) if weights is None else weights / weights.sum()


def standard_error(values: Array, weights: Array | None = None) -> float:
    """Of the weighted mean of at least two values."""
    shares = _shares(values, weights)
    length = norm(shares * (values - shares @ values), check_finite=False)  # which no square can overflow
    return float(length) * math.sqrt(len(values) / (len(values) - 1))


def inflation(values: Array, weights: Array, clusters: Array | None) -> float:
    """The standard error of the mean if only whole `clusters` are independent, over that of independent values."""
    if clusters is None or len(np.unique(clusters)) < 2 or not (plain := standard_error(values, weights)):
        return 1.0
    numbers = np.unique(clusters, return_inverse=True)[1]
    totals = np.bincount(numbers, weights)
    return max(1.0, standard_error(np.bincount(numbers, weights * values) / totals, totals) / plain)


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


def of_leave_one_out(score: Score, inflated: float) -> Score:
    """Each sample helps to predict the others, so their errors are not independent, and their mean is less certain."""
    return score | {"standard_error": _DEPENDENCE * inflated * (score["standard_error"] or 0)}


def beats_guessing(gains: Array, weights: Array, clusters: Array | None, other_error: float = math.inf) -> bool:
    """Whether the mean of the samples' `gains` over a guess is above two standard errors, its own or another."""
    error = standard_error(gains, weights) * inflation(gains, weights, clusters)
    return float(np.average(gains, weights=weights)) > 2 * min(error, other_error)


def squared_errors(truth: Array, predicted: Array) -> Array:
    """One for each sample, whose targets count as one draw."""
    return np.square(predicted - truth.reshape(predicted.shape)).reshape(len(truth), -1).mean(axis=1)


def error_score(truth: Array, predicted: Array, weights: Array | None = None) -> Score:
    """The standard error is the RMSE's, by the delta method: that of the mean square, over twice the root."""
    from sklearn.metrics import r2_score  # only here, so that a prediction starts sooner

    squares = squared_errors(truth, predicted)
    mean = float(np.average(squares, weights=weights))
    error = None if len(truth) < 2 else mean and math.sqrt(mean) * standard_error(squares / mean, weights) / 2
    varies = np.any(truth != truth[0], axis=0).all()  # otherwise R² is undefined
    r2 = float(r2_score(truth, predicted, sample_weight=weights)) if varies else None
    return {"rmse": math.sqrt(mean), "standard_error": error, "r2": r2, "n": len(truth)}


def best_sharpness(outputs: Array, shares: Array, weights: Array) -> float:
    """The likeliest for probabilities softmax(sharpness · outputs), given each sample's `shares` of the classes."""
    # The targets span 1. Outputs that span far more are those of a stray sample, and would outweigh all the others.
    outputs = outputs / np.maximum(np.ptp(outputs, axis=1, keepdims=True) / _WIDEST_OUTPUTS, 1)
    # As if one more sample were labelled at random (Platt 1999), so that no mistakes does not mean certainty.
    doubt = 1 / (len(shares) + 1)
    targets = (weights / weights.sum())[:, None] * ((1 - doubt) * shares + doubt / shares.shape[1])

    def slope(log_sharpness: float) -> float:
        """Of the loss, which is convex. Its root is known to twice the digits of its minimum."""
        probabilities = softmax(math.exp(log_sharpness) * outputs, axis=1)
        return float(np.sum((targets.sum(axis=1, keepdims=True) * probabilities - targets) * outputs))

    low, high = _LOG_SHARPNESS_RANGE
    return math.exp(low if slope(low) >= 0 else high if slope(high) <= 0 else brentq(slope, low, high))
