"""Class probabilities from regression outputs: softmax(sharpness · outputs)."""

import math

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from widelimit.core.checks import Array


def best_sharpness(outputs: Array, shares: Array, weights: Array) -> float:
    """The most likely, given held-out `outputs` and each sample's `shares` of the classes."""
    # As if one more sample were labelled at random (Platt 1999), so that no mistakes does not mean certainty.
    doubt = 1 / (len(shares) + 1)
    targets = (weights / weights.sum())[:, None] * ((1 - doubt) * shares + doubt / shares.shape[1])

    def loss(log_sharpness: float) -> float:
        return -float(np.sum(targets * log_softmax(math.exp(log_sharpness) * outputs, axis=1)))

    return math.exp(minimize_scalar(loss, bounds=(-5, 12), method="bounded", options={"xatol": 1e-9}).x)
