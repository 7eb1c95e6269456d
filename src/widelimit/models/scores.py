"""How well predictions match the truth."""

import math

import numpy as np
from sklearn.metrics import r2_score

from widelimit.core.checks import Array

Score = dict[str, float | None]


def accuracy_score(truth: Array, predicted: Array) -> Score:
    accuracy = float(np.mean(predicted == truth))
    return {"accuracy": accuracy, "standard_error": math.sqrt(accuracy * (1 - accuracy) / len(truth)), "n": len(truth)}


def error_score(truth: Array, predicted: Array) -> Score:
    rmse = math.sqrt(np.mean(np.square(predicted - truth.reshape(predicted.shape))))
    return {"rmse": rmse, "r2": float(r2_score(truth, predicted)) if len(truth) > 1 else None, "n": len(truth)}
