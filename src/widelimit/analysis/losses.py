"""Costs of a network's outputs, summed over the samples. Each returns its value and its gradient by the outputs."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from scipy.special import expit, log_softmax

from widelimit._util.checks import Array, one_of
from widelimit._util.errors import WidelimitError

Cost: TypeAlias = Callable[[Array, Array], tuple[float, Array]]


def squared(f: Array, y: Array) -> tuple[float, Array]:
    return float(np.square(f - y).sum() / 2), f - y


def cross_entropy(f: Array, y: Array) -> tuple[float, Array]:
    logs = log_softmax(f, axis=1)
    return float(-(y * logs).sum()), np.exp(logs) - y


def logistic(f: Array, y: Array) -> tuple[float, Array]:
    return float((np.logaddexp(0, f) - y * f).sum()), expit(f) - y


_NAMED: dict[str, Cost] = {cost.__name__: cost for cost in (squared, cross_entropy, logistic)}


def cost_and_targets(loss: str | Cost, y: Array, outputs: int | None, last_width: int) -> tuple[Cost, Array]:
    """The targets come back shaped like the outputs: class numbers become one-hot rows."""
    cost = _checked(loss) if callable(loss) else _NAMED[one_of("loss", loss, _NAMED)]
    if y.ndim > 2 and outputs is None:
        raise WidelimitError(f"y must have shape (n,) or (n, c), not {y.shape}.")
    if cost is cross_entropy and y.ndim == 1:
        classes = outputs or (last_width if last_width > 1 else min(max(2, int(y.max()) + 1), 100_000))
        if classes > 1 and ((y != y.round()).any() or y.min() < 0 or y.max() >= classes):
            raise WidelimitError(f"The cross-entropy needs class numbers from 0 to {classes - 1}, or probabilities.")
        y = (y[:, None] == np.arange(classes)).astype(np.float64)
    if cost is cross_entropy and (y.ndim > 2 or y.shape[1] < 2 or y.min() < 0 or np.abs(y.sum(1) - 1).max() > 1e-4):
        raise WidelimitError(
            "The cross-entropy needs at least two outputs, and class numbers or rows of probabilities that add up to "
            '1. For one output, use loss="logistic".'
        )
    if cost is logistic and (y.min() < 0 or y.max() > 1):
        raise WidelimitError("The logistic loss needs targets from 0 to 1.")
    if outputs is not None and y[0].size != outputs:
        raise WidelimitError(f"The module has {outputs:,} outputs for a sample, but y has {y[0].size:,}.")
    return cost, y


def _checked(loss: Cost) -> Cost:
    if type(loss).__module__.startswith("torch") or getattr(loss, "__module__", "").startswith("torch"):
        raise WidelimitError(
            f"loss must be {', '.join(map(repr, _NAMED))} or a NumPy function that returns (value, gradient), "
            "not PyTorch's."
        )

    def cost(f: Array, y: Array) -> tuple[float, Array]:
        try:
            value, gradient = loss(f.copy(), y.copy())
            value, gradient = float(value), np.asarray(gradient, np.float64)
        except TypeError as error:
            raise WidelimitError(f"loss must map NumPy arrays (f, y) to (value, gradient by f): {error}") from error
        if gradient.shape != f.shape or not np.isfinite(gradient).all():
            raise WidelimitError(f"The loss's gradient must be finite and have f's shape {f.shape}.")
        return value, gradient

    return cost
