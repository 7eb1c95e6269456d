"""scikit-learn's conventions for an estimator's inputs, extended to images."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import get_tags
from sklearn.utils.validation import validate_data

from widelimit._util.checks import Array, real_array, refuse_dataset, samples
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import Memory
from widelimit._util.ragged import Ragged, as_ragged_if_needed, open_shape
from widelimit._util.rows import Rows, dense, is_sparse, plain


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
def fitting_samples(estimator: BaseEstimator, X: Any, memory: Memory = None) -> Iterator[Array]:
    """Yield the checked samples and record their shape. If the fit fails, the estimator stays as it was."""
    before = dict(vars(estimator))
    try:
        if isinstance(X := as_ragged_if_needed("X", X), Rows) and not is_sparse(X.plain):
            for name in ("n_features_in_", "feature_names_in_"):
                vars(estimator).pop(name, None)
            estimator.input_shape_ = X.shape[1:] if isinstance(X, Ragged) else ()  # only a module can judge its inputs
        else:
            X = _checked(estimator, _detached(X), memory, reset=True)
            estimator.input_shape_ = X.shape[1:]
        yield X
    except BaseException:
        estimator.__dict__ = before
        raise


def record_shape(estimator: BaseEstimator, x: Array) -> None:
    """What a fit does as it checks the samples, for those that are checked already."""
    estimator.input_shape_ = x.shape[1:]
    if isinstance(x, Ragged):
        vars(estimator).pop("n_features_in_", None)
    else:
        estimator.n_features_in_ = x.shape[1]


def matching_samples(estimator: BaseEstimator, X: Any, memory: Memory = None, *, any_size: bool = False) -> Array:
    """With `any_size`, only the number of axes and the channels must be those of the fit."""
    X = as_ragged_if_needed("X", _detached(X))
    table = len(getattr(X, "shape", ())) <= 2 and len(estimator.input_shape_) == 1 and not isinstance(X, Ragged)
    if table and (not any_size or (hasattr(estimator, "feature_names_in_") and hasattr(X, "columns"))):
        return same_shape(estimator, _checked(estimator, X, memory, reset=False))  # scikit-learn's messages suit tables
    return same_shape(estimator, samples("X", X), any_size=any_size)


def requires_grad(X: object) -> bool:
    return getattr(X, "requires_grad", None) is True  # a data frame may have such a column


def _detached(X: Any) -> Any:
    X = X.detach() if requires_grad(X) else X
    return X.float() if str(getattr(X, "dtype", "")) == "torch.bfloat16" else X  # NumPy has no such type


def same_shape(estimator: BaseEstimator, x: Array, *, any_size: bool = False) -> Array:
    found, fitted = (open_shape(shape) if any_size else shape for shape in (x.shape[1:], estimator.input_shape_))
    if found != fitted:
        these = "do not all have one shape" if None in x.shape and not any_size else f"have shape {x.shape[1:]}"
        raise WidelimitError(
            f"{type(estimator).__name__} was fitted on samples of shape {estimator.input_shape_}, but these {these}. "
            "Resize or reshape them, with the samples on the first axis."
        )
    return x


def _checked(estimator: BaseEstimator, X: Any, memory: Memory, *, reset: bool) -> Array:
    if np.ma.is_masked(X):
        real_array("X", X)  # refuses it, with the remedy
    refuse_dataset("X", X)
    if isinstance(X, Mapping) and not is_sparse(X):  # one sparse format is a dict
        raise WidelimitError(
            f"X is a {type(X).__name__} of several inputs, which only a model with an EmpiricalKernel or "
            "GradientFeatures takes, and then in both fit and predict. Pass one array or data frame."
        )
    if hasattr(X, "columns") and hasattr(X, "sparse") and any(kind.fill_value != 0 for kind in X.dtypes):
        X = X.sparse.to_dense()  # pandas can leave out any one value, and SciPy only 0
    if is_sparse(values := plain(X)) and values.ndim != 2:
        values = dense(values, "A kernel of images or sequences", memory)
    sparse = get_tags(estimator).input_tags.sparse
    with as_widelimit_errors():
        checked = validate_data(
            estimator, values, reset=reset, accept_sparse=sparse, allow_nd=True, ensure_all_finite=False
        )
        return samples("X", checked)
