"""How well predictions match the truth."""

import math

import numpy as np
from sklearn.metrics import r2_score

from widelimit.core.checks import Array

Score = dict[str, float | None]


def accuracy_score(truth: Array, predicted: Array) -> Score:
    accuracy = float(np.mean(predicted == truth))
    return {"accuracy": accuracy, "standard_error": math.sqrt(accuracy * (1 - accuracy) / len(truth)), "n": len(truth)}


def accuracy_text(score: Score) -> str:
    """With as many decimals as it takes for the standard error to show."""
    error = 100 * (score["standard_error"] or 0)
    decimals = max(1, -math.floor(math.log10(error))) if error else 1
    return f"{score['accuracy']:.{decimals}%} ± {error:.{decimals}f}"


def error_score(truth: Array, predicted: Array) -> Score:
    rmse = math.sqrt(np.mean(np.square(predicted - truth.reshape(predicted.shape))))
    varies = np.any(truth != truth[0], axis=0).all()  # otherwise R² is undefined
    return {"rmse": rmse, "r2": float(r2_score(truth, predicted)) if varies else None, "n": len(truth)}
