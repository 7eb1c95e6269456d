"""Class probabilities from regression outputs: softmax(sharpness · outputs)."""

import math

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

from widelimit._util.checks import Array

_LOG_SHARPNESS_RANGE = (-5, 12)
_WIDEST_OUTPUTS = 3


def best_sharpness(outputs: Array, shares: Array, weights: Array) -> float:
    """The most likely, given held-out `outputs` and each sample's `shares` of the classes."""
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
