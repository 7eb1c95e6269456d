"""A model's score, as text and figures."""

import math
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import r2_score

from widelimit.cli.output import Outcome
from widelimit.core.checks import Array


def score(model: Any, truth: Array, predicted: Array) -> Outcome:
    count = len(truth)
    if is_classifier(model):
        accuracy = float(np.mean(predicted == truth))
        error = math.sqrt(accuracy * (1 - accuracy) / count)
        text = f"Accuracy: {accuracy:.1%} ± {100 * error:.1f} on {count:,} samples"
        return Outcome(text, {"accuracy": accuracy, "standard_error": error, "n": count})
    rmse = math.sqrt(np.mean(np.square(predicted - truth.reshape(predicted.shape))))
    r2 = float(r2_score(truth, predicted)) if count > 1 else None
    text = f"RMSE: {rmse:.4g}{'' if r2 is None else f', R²: {r2:.4f}'} on {count:,} samples"
    return Outcome(text, {"rmse": rmse, "r2": r2, "n": count})
