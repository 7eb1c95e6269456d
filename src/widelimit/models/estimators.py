"""Kernel ridge regression and classification as scikit-learn estimators."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
from sklearn.utils.validation import check_is_fitted

from widelimit.core.checks import Array, real_array, real_number
from widelimit.core.memory import Memory, budget, require
from widelimit.core.progress import Progress
from widelimit.data.validation import fitting_samples, matching_samples
from widelimit.kernels.neural import Kernel
from widelimit.models.ridge import fit_ridge
from widelimit.networks.presets import mlp


class KernelModel(BaseEstimator):
    def __init__(
        self,
        kernel: Any = None,
        *,
        ridge: float | str = "auto",
        fit_intercept: bool = True,
        preprocess: Any = None,
        memory: Memory = None,
    ) -> None:
        self.kernel = kernel
        self.ridge = ridge
        self.fit_intercept = fit_intercept
        self.preprocess = preprocess
        self.memory = memory

    def _fit(self, x: Array, targets: Array, progress: Progress) -> None:
        require(48 * len(x) ** 2, budget(self.memory), f"Fitting {len(x):,} samples", "Use fewer samples.")
        self.kernel_ = Kernel(mlp(3)) if self.kernel is None else self.kernel
        step = self.preprocess
        self.preprocess_ = step if step is None or hasattr(step, "input_shape_") else clone(step).fit(x)
        self.x_train_ = x.copy()
        matrix = self.kernel_(self._prepared(x), progress=progress, memory=self.memory)
        ridge = None if self.ridge == "auto" else real_number("ridge", self.ridge, minimum=0)
        self.dual_coef_, self.intercept_, self.ridge_ = fit_ridge(
            matrix, targets, ridge, self.fit_intercept, self.kernel_.precision
        )

    def _prepared(self, x: Array) -> Array:
        return x if self.preprocess_ is None else self.preprocess_.transform(x)

    def _outputs(self, X: ArrayLike, progress: Progress) -> Array:
        check_is_fitted(self)
        x = self._prepared(matching_samples(self, X))
        cross = self.kernel_(x, self._prepared(self.x_train_), progress=progress, memory=self.memory)
        return cross @ self.dual_coef_ + self.intercept_


class KernelRegressor(RegressorMixin, KernelModel):
    """Kernel ridge regression with an unpenalized intercept."""

    def fit(self, X: ArrayLike, y: ArrayLike, *, progress: Progress = None) -> Self:
        with fitting_samples(self, X) as x:
            targets = real_array("y", y).astype(np.float64)
            self.target_shape_ = targets.shape[1:]
            self._fit(x, targets.reshape(len(x), -1), progress)
        return self

    def predict(self, X: ArrayLike, *, progress: Progress = None) -> Array:
        return self._outputs(X, progress).reshape(-1, *self.target_shape_)


class KernelClassifier(ClassifierMixin, KernelModel):
    """Regression on centred one-hot labels; the largest output wins."""

    def fit(self, X: ArrayLike, y: ArrayLike, *, progress: Progress = None) -> Self:
        with fitting_samples(self, X) as x:
            self.classes_, labels = np.unique(np.asarray(y), return_inverse=True)
            self._fit(x, np.eye(len(self.classes_))[labels] - 1 / len(self.classes_), progress)
        return self

    def predict(self, X: ArrayLike, *, progress: Progress = None) -> Array:
        best = self._outputs(X, progress).argmax(axis=1)
        return self.classes_[best]
