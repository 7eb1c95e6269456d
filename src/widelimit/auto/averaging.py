"""The shares of several models in an average, from their held-out outputs, and the fit of those that get one."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from widelimit._util.checks import Array
from widelimit._util.memory import budget
from widelimit.estimators.kernel_models import KernelRegressor
from widelimit.estimators.members import ColumnMap, Member
from widelimit.estimators.scores import best_sharpness

_HEAD_START, _SPREAD_OF_SHARES = 0.7, 1.5  # the prior on their logarithms, in which the first model is ahead
_SMALLEST_SHARE = 0.08
_PARTS = 5


def best_shares(outputs: Array, targets: Array, weights: Array, classifies: bool) -> Array:
    """For `outputs` of shape (rows, targets, models), by the squared error of the average or of its probabilities."""
    models, reach = outputs.shape[-1], np.ptp(targets) or 1
    sharpness = best_sharpness(outputs.mean(axis=-1), targets, weights) if classifies else 0

    def shares_at(point: Array) -> Array:
        return softmax(_SPREAD_OF_SHARES * point[1:] + _HEAD_START * (np.arange(models) == 0))

    def cost(point: Array) -> float:
        average = outputs @ shares_at(point)
        average = softmax(sharpness * math.exp(point[0]) * average, axis=1) if classifies else average
        errors = np.sum(((average - targets) / reach).clip(-1, 1) ** 2, axis=1) + 1e-30
        # Where a few rows make most of the error, they are all the evidence that there is.
        evidence = 2 * np.sum(weights * errors) ** 2 / np.sum((weights * errors) ** 2)
        return math.log(weights @ errors) + point @ point / min(len(errors), max(evidence, len(errors) / 4))

    start = np.zeros(models + 1)
    shares = shares_at(minimize(cost, start, method="L-BFGS-B", jac="3-point", bounds=[(-5, 5)] * len(start)).x)
    shares[shares < _SMALLEST_SHARE] = 0
    return shares / shares.sum()


def blind_average(
    outputs: Array, targets: Array, weights: Array, classifies: bool, clusters: Array | None = None
) -> Array:
    """Each row's, with the shares that other rows choose, from other `clusters` if there are several."""
    numbers = np.arange(len(targets)) if clusters is None or not np.ptp(clusters) else clusters
    average, parts = np.empty(targets.shape), np.unique(numbers, return_inverse=True)[1] % _PARTS
    for own in (parts == part for part in np.unique(parts)):
        average[own] = outputs[own] @ best_shares(outputs[~own], targets[~own], weights[~own], classifies)
    return average


def add_members(model: Any, members: Iterable[Member]) -> None:
    """Fit them to the samples of a fitted kernel model, which then averages them with itself."""
    fitted = []
    for member in members:
        own = KernelRegressor(member.kernel or model.kernel_, ridge=member.ridge, memory=budget(model.memory) // 2)
        own.fit(ColumnMap(*member.column_map)(model.x_train_), model._targets_of_outputs(), model.weights_)
        fitted.append(tuple(member._replace(coef=own.dual_coef_, intercept=own.intercept_, centres=None, local=())))
    model.members_ = tuple(fitted)
