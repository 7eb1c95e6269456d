"""scikit-learn's conventions for an estimator's inputs, extended to images."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import validate_data

from widelimit.core.checks import Array, real_array, samples
from widelimit.core.errors import WidelimitError


@contextmanager
def as_widelimit_errors() -> Iterator[None]:
    """scikit-learn's own checks raise a plain ValueError."""
    try:
        yield
    except WidelimitError:
        raise
    except ValueError as error:
        raise WidelimitError(str(error)) from None


@contextmanager
def fitting_samples(estimator: Any, X: ArrayLike) -> Iterator[Array]:
    """Yield the checked samples and record their shape. If the fit fails, the estimator stays as it was."""
    before = dict(vars(estimator))
    try:
        x = _checked(estimator, X, reset=True)
        estimator.input_shape_ = x.shape[1:]
        yield x
    except BaseException:
        estimator.__dict__ = before
        raise


def matching_samples(estimator: Any, X: ArrayLike) -> Array:
    shape = getattr(X, "shape", ())
    if len(shape) <= 2 and len(estimator.input_shape_) == 1:  # scikit-learn's messages suit tables
        return _same_shape(estimator, _checked(estimator, X, reset=False))
    return _same_shape(estimator, samples("X", X))


def _same_shape(estimator: Any, x: Array) -> Array:
    if x.shape[1:] != estimator.input_shape_:
        raise WidelimitError(
            f"{type(estimator).__name__} was fitted on samples of shape {estimator.input_shape_}, but these have "
            f"shape {x.shape[1:]}. Resize or reshape them, with the samples on the first axis."
        )
    return x


def _checked(estimator: Any, X: ArrayLike, *, reset: bool) -> Array:
    if hasattr(X, "toarray") or np.ma.is_masked(X):
        real_array("X", X)  # refuses both, with the remedy
    with as_widelimit_errors():
        return samples("X", validate_data(estimator, X, reset=reset, allow_nd=True, ensure_all_finite=False))
