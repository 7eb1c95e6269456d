"""Kernel ridge regression and classification as scikit-learn estimators."""

import os
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from widelimit._util.checks import Array, real_array, whole_number
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import Memory
from widelimit._util.progress import Progress
from widelimit.data.validation import as_widelimit_errors
from widelimit.estimators.base import Fit, KernelModel
from widelimit.estimators.dependence import Dependence
from widelimit.estimators.intervals import Calibration, Misses, checked_coverage
from widelimit.estimators.leave_one_out import HeldOut, LeaveOneOut
from widelimit.estimators.members import averaged
from widelimit.estimators.posterior import cache_key
from widelimit.estimators.regression import Distinct
from widelimit.estimators.scores import best_sharpness
from widelimit.kernels.base import KernelLike
from widelimit.matrices.samples import Step
from widelimit.planning.fit import plan_kernel_search
from widelimit.solvers.cholesky import cholesky_fits
from widelimit.solvers.flow import GradientFlow
from widelimit.solvers.interface import LARGEST_AUTOMATIC_CHOLESKY
from widelimit.solvers.spectrum import Spectrum, eigh_bytes
from widelimit.solvers.system import Solver


class KernelRegressor(RegressorMixin, KernelModel):
    """Kernel ridge regression, f(z) = k(z, X) α + b, as a scikit-learn estimator.

    It minimizes Σ wᵢ (yᵢ − f(xᵢ))² + λ αᵀKα, so the intercept b is not penalized. The same f is the mean of a Gaussian
    process, which gives the error bars. Below, there are n training samples and c targets.

    Args:
        kernel: A kernel, "precomputed", or None for the NTK of `mlp(3)`.
        ridge: λ, which is absolute. "auto" chooses it by leave-one-out.
        tune: True fits the ridge and the kernel's `settings` by marginal likelihood, starting from those given. A
            number does so on at most that many samples.
        solver: Such as `Cholesky()`. The default follows the size and the memory.
        fit_intercept: Whether there is a b.
        preprocess: A step such as `ZCA()`. It is fitted on X, unless it is fitted already.
        store: A folder that keeps the kernel's entries.
        client: A Dask client or a scheduler's address, to compute on a cluster.
        memory: What a call may allocate beyond its inputs, such as "2GB". The default is 80% of what is free.

    Attributes:
        kernel_: The kernel, as it was fitted or tuned.
        ridge_: The λ of the fit.
        solver_: The solver that gave the result.
        preprocess_: The fitted step, or None.
        dual_coef_: α, of shape (n, c).
        intercept_: b, of shape (c,).
        residual_: The solver's relative residual.
        converged_: Whether the solver met its tolerance.
        history_: Its residuals on the way, as in `Solution`.
        ridge_search_: Rows of a ridge and its leave-one-out RMS error. None if the ridge was given or tuned.
        log_marginal_likelihood_: That of the Gaussian process, at each target's best scale, and summed over the targets
            that vary. Unless the solver was `Cholesky`, the first use factors the matrix. It is None if that is
            singular, or was precomputed and is gone.
        leave_one_out_: Each training sample's prediction by a model of the others, computed on first use.
        x_train_: The n samples whose weight is not 0.
        y_train_: Their targets.

    Examples:
        The ridge shrinks this line's slope from 1 to 2 / (2 + λ), about the mean.

        >>> import widelimit as wl
        >>> model = wl.KernelRegressor(wl.Linear(), ridge=1).fit([[0], [1], [2]], [10, 11, 12])
        >>> model.predict([[1], [4]]).round(4)
        array([11., 13.])
        >>> mean, std = model.predict([[1]], return_std=True)
        >>> std.round(4)
        array([0.6667])
    """

    _classifies = False
    target_shape_: tuple[int, ...]
    y_train_: Array | None
    noise_: float
    scale_: Array | None
    misses_: tuple[Any, ...] | None  # the fields of `Misses`, if the fit held samples out
    _added: ClassVar = {"y_train_": None, "misses_": None}
    _unsaved: ClassVar = ("_calibration",)
    _calibration: Calibration | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _keep_targets(self, x: Array, y: ArrayLike, sample_weight: ArrayLike | None) -> None:
        targets = real_array("y", y)
        if targets.ndim > 2:
            raise WidelimitError(f"y must have shape (n,) or (n, c), not {targets.shape}.")
        self._keep_support(x, targets, sample_weight)
        self._require_targets(len(self.support_), targets[0].size)
        self.target_shape_, self.y_train_ = targets.shape[1:], targets[self.support_].astype(np.float64, copy=False)

    def _targets(self) -> Array:
        assert self.y_train_ is not None
        return self.y_train_.reshape(len(self.support_), -1)

    def _finish(self, fit: Fit) -> None:
        self.noise_, self.scale_ = self._noise_and_scale(fit)
        # A small matrix is kept, so that the first error bars do not compute it again. So is one for the cache.
        if (len(self.support_) <= LARGEST_AUTOMATIC_CHOLESKY or self._cache) and not self._precomputed:
            self._costly["regression"] = fit.regression
        self._keep_misses(self._held_out)

    def _noise_and_scale(self, fit: Fit) -> tuple[float, Array | None]:
        """The noise's variance in units of s², and s = √(yᵀα / (N − 1)) for each target (None for one sample)."""
        system, noise = fit.regression.system(self.ridge_), self.ridge_
        units = np.maximum(np.abs([fit.targets, fit.spread]).max(axis=(0, 1)), 1e-300)  # keeps the squares in range
        squares = np.sum(fit.targets / units * (self.dual_coef_ / units), axis=0)
        unexplained = self.weights_ @ (fit.spread / units) ** 2
        if system.may_be_singular and (fit.solution.singular or unexplained.any()):
            # No function fits, so the data is noisy whatever the ridge says. Take the limit of a small ridge.
            left = fit.regression.scaled(fit.targets) - system.times(fit.solution.coef)
            unexplained, noise = unexplained + np.sum((left / units) ** 2, axis=0), 10 * system.noise
        if noise:
            squares += unexplained / noise
        freedom = len(fit.targets) - self.centred_
        return noise, units * np.sqrt(np.maximum(squares, 0) / freedom) if freedom else None

    def predict(
        self,
        X: ArrayLike,
        return_std: bool = False,
        return_cov: bool = False,
        *,
        noise: bool = True,
        progress: Progress = None,
    ) -> Array | tuple[Array, Array]:
        """The predictions and, if asked for, the Gaussian process's standard deviations or covariance.

        Args:
            X: m samples. For a precomputed kernel, their (m, n) entries with the samples of the fit.
            return_std: Also return the standard deviations, shaped like the predictions.
            return_cov: Also return the covariance, of shape (m, m), with a last axis if `y` has one.
            noise: Whether these two are for new observations, or else for the function.
            progress: True for a progress bar, or a function of (done, total).

        Returns:
            The predictions, of shape (m,) or (m, c) like `y`, or a pair of them and what was asked for.
        """
        check_is_fitted(self)
        if return_std and return_cov:
            raise WidelimitError("Ask for return_std or return_cov, not both. The variances are the latter's diagonal.")
        x = self._matching(X)
        if not (return_std or return_cov):
            return self._outputs(x, progress).reshape(len(x), *self.target_shape_)
        mean, spread = self._mean_and_spread(x, noise, progress, len(x) * bool(return_cov))
        assert self.scale_ is not None
        scaled = spread[..., None] * self.scale_**2 if return_cov else np.sqrt(spread)[:, None] * self.scale_
        return mean.reshape(len(x), *self.target_shape_), scaled.reshape(*spread.shape, *self.target_shape_)

    def sample(
        self, X: ArrayLike, count: int, *, seed: int = 0, noise: bool = False, progress: Progress = None
    ) -> Array:
        """Functions drawn from the Gaussian process's posterior.

        Args:
            X: The m samples at which they are evaluated.
            count: The number of functions.
            seed: Of the draws.
            noise: Draw new observations instead.
            progress: True for a progress bar, or a function of (done, total).

        Returns:
            An array of shape (m, count), with a last axis if `y` has one.
        """
        check_is_fitted(self)
        x, count, seed = self._matching(X), whole_number("count", count), whole_number("seed", seed, minimum=0)
        mean, cov = self._mean_and_spread(x, noise, progress, 3 * count)
        # It is often singular, and its rounding errors have the size of the prior, so no eigenvalue is judged.
        spectrum = Spectrum.of(cov, np.inf)
        normal = np.random.default_rng(seed).standard_normal((len(x), count * mean.shape[1]))
        draws = spectrum.apply(np.sqrt(spectrum.values), normal).reshape(len(x), count, -1) * self.scale_
        return (draws + mean[:, None]).reshape(len(x), count, *self.target_shape_)

    def _mean_and_spread(self, x: Array, noise: bool, progress: Progress, joint_columns: int) -> tuple[Array, Array]:
        """The variances in units of s², or the covariance if the caller makes some columns of it for each target."""
        joint, reserved = joint_columns > 0, (2 + joint_columns) * len(x) * self.intercept_.nbytes
        features = 0 if self.feature_weights_ is None else len(self.feature_weights_)
        reserved += joint * (eigh_bytes(len(x)) + 8 * len(x) * (len(self.dual_coef_) + features))
        self._require_result(reserved, len(x))
        if reason := self._why_no_error_bars():
            raise WidelimitError(reason.replace("return_std", "The covariance") if joint else reason)
        training, coefficients = self._training_set(taken=reserved), (self.dual_coef_, self.feature_weights_)
        mean, spread = self._posterior(training, progress).predict(training, x, *coefficients, joint, progress)
        spread[np.diag_indices(len(x), spread.ndim)] += noise * self.noise_
        return averaged(mean + self.intercept_, self.members_, training, x), spread

    def predict_interval(
        self, X: ArrayLike, coverage: float = 0.9, *, progress: Progress = None
    ) -> tuple[Array, Array]:
        """Conformal intervals: the held-out residuals set the width, which grows where samples are few or noisy.

        Args:
            X: m samples.
            coverage: The share of new observations that fall inside, between 0 and 1.
            progress: True for a progress bar, or a function of (done, total).

        Returns:
            `(low, high)`, each shaped like the predictions.

        Examples:
            >>> import numpy as np
            >>> import widelimit as wl
            >>> x = np.linspace(0, 6, 60)[:, None]
            >>> y = np.sin(x[:, 0]) + np.random.default_rng(0).normal(0, 0.1, 60)
            >>> low, high = wl.KernelRegressor(wl.Rbf(1)).fit(x, y).predict_interval([[np.pi / 2]])
            >>> print(f"{low[0]:.1f} to {high[0]:.1f}")
            0.8 to 1.1
        """
        mean, _, half = self._with_intervals(X, checked_coverage("coverage", coverage), progress)
        return mean - half, mean + half

    def _with_intervals(self, X: ArrayLike, coverage: float, progress: Progress) -> tuple[Array, Array, Array]:
        """The predictions, their standard deviations, and half of each interval."""
        check_is_fitted(self)
        if reason := self._why_no_error_bars():
            raise WidelimitError(reason.replace("return_std", "An interval"))
        x, training = self._matching(X), self._training_set()
        if not self._calibration:
            misses = Misses(*self.misses_) if self.misses_ else self._misses(self._leave_out(Dependence()))
            self._calibration = Calibration.of(misses, training)
        deviations = self._calibration.deviations(training, x, coverage)
        mean, std = self.predict(X, return_std=True, progress=progress)
        return mean, std, std * deviations.reshape(std.shape)

    def _leave_out(self, dependence: Dependence) -> HeldOut:
        """What a fit with a given ridge has spared itself."""
        if self.y_train_ is None:
            raise WidelimitError(
                "This model is from a release that kept no targets, which intervals need. Fit it again."
            )
        training, targets = self._training_set(), self._targets()
        distinct = (
            Distinct.of(training.samples.numbers, targets, self.weights_)._replace(dependence=dependence).observations
        )
        regression = self._costly.get("regression") or self._regression(training.matrix().gram(), None)
        count = plan_kernel_search(len(distinct.firsts), training.memory)
        return LeaveOneOut(regression, distinct, self.fit_intercept, count).held_out(self.noise_)

    def _keep_misses(self, held_out: HeldOut | None, truth: Array | None = None, *, independent: bool = True) -> None:
        self._calibration = self.misses_ = None
        if held_out and self.scale_ is not None:
            self.misses_ = tuple(self._misses(held_out, truth)._replace(independent=independent))

    def _misses(self, held_out: HeldOut, truth: Array | None = None) -> Misses:
        """`truth` is for held-out samples whose targets were changed for the fit."""
        assert self.y_train_ is not None
        truth = self.y_train_[held_out.rows] if truth is None else truth
        errors = np.abs(truth.reshape(held_out.outputs.shape) - held_out.outputs)
        stds = np.sqrt(held_out.variances + self.noise_)[:, None] * self.scale_
        return Misses(held_out.rows, errors / np.where(stds > 0, stds, np.inf), held_out.weights)

    def _why_no_error_bars(self) -> str | None:
        if isinstance(self.kernel_, str):
            return "return_std needs each k(z, z), which a precomputed matrix lacks. Pass a kernel."
        if self.scale_ is None:
            return "return_std needs at least two training samples, and real ones rather than distilled."
        if isinstance(self.solver_, GradientFlow) and self.solver_.time < np.inf:
            return "A flow that stops early has no Gaussian process's error bars. Use a ridge instead."
        return None

    @property
    def _factored_ridge(self) -> float:
        return self.noise_

    @property
    def _contrast(self) -> Array | None:
        return None if self.target_shape_ else np.ones(1)

    def _fill_cache(self, progress: Progress) -> None:
        """Just after a fit, which still has the matrix. One that may be singular could take thirty times as long."""
        if not self._cache or self._why_no_error_bars() or "posterior" in self._costly:
            return
        training, sizes = self._training_set(), self._costly["regression"].system(self.noise_).sizes
        cacheable = cache_key(training, self._solved_weights, self.centred_, self.noise_)
        if cacheable and cholesky_fits(sizes) and not sizes.may_be_singular:
            self._posterior(training, progress)


class KernelClassifier(ClassifierMixin, KernelModel):
    """Kernel ridge regression on centred one-hot labels, as a scikit-learn estimator. The largest output wins.

    It also has the fitted attributes of `KernelRegressor`, with a target for each class. Its `leave_one_out_` and
    `influence` are those of `decision_function`.

    Args:
        kernel: A kernel, "precomputed", or None for the NTK of `mlp(3)`.
        ridge: λ, which is absolute. "auto" chooses it by leave-one-out.
        tune: True, or a number of samples, fits the ridge and the kernel's `settings` by marginal likelihood.
        solver: Such as `Cholesky()`. The default follows the size and the memory.
        fit_intercept: Whether each output has an intercept, which is not penalized.
        preprocess: A step such as `ZCA()`. It is fitted on X, unless it is fitted already.
        flips: Add each image's mirror to the training set.
        augment: A number of shifted or cropped copies of each image, over which the kernel is averaged, also at
            prediction.
        store: A folder that keeps the kernel's entries.
        client: A Dask client or a scheduler's address, to compute on a cluster.
        memory: What a call may allocate beyond its inputs, such as "2GB". The default is 80% of what is free.

    Attributes:
        classes_: The classes, sorted.
        flips_: "none", "folded" if the mirrors are in the kernel, or "doubled" if they are further rows of the system.
        augment_: The number of copies.

    Examples:
        >>> import widelimit as wl
        >>> model = wl.KernelClassifier(wl.Linear(), ridge=2).fit([[-1], [1]], ["left", "right"])
        >>> model.predict([[-0.5], [3]]).tolist()
        ['left', 'right']
        >>> model.decision_function([[-0.5], [3]]).round(4)  # the slope is 2 / (2 + λ)
        array([-0.25,  1.5 ])
    """

    _classifies = True
    classes_: Array
    class_numbers_: Array | None
    sharpness_: float
    _added: ClassVar = {"class_numbers_": None, "augment": 0}

    def __init__(
        self,
        kernel: KernelLike | str | None = None,
        *,
        ridge: float | str = "auto",
        tune: bool | int = False,
        solver: Solver | None = None,
        fit_intercept: bool = True,
        preprocess: Step | None = None,
        flips: bool = False,
        augment: int = 0,
        store: str | os.PathLike[str] | None = None,
        client: object = None,
        memory: Memory = None,
    ) -> None:
        self._keep_settings(locals())

    @property
    def _augments(self) -> tuple[bool, int]:
        return self.flips, self.augment

    def _keep_targets(self, x: Array, y: ArrayLike, sample_weight: ArrayLike | None) -> None:
        labels = class_labels(y)
        self._keep_support(x, labels, sample_weight)
        self.classes_, numbers = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise WidelimitError(f"y has only one class, {self.classes_.tolist()[0]!r}. Add samples of another.")
        self.class_numbers_ = numbers[self.support_]  # a model file would spell out every label
        self._require_targets(len(self.support_), len(self.classes_))

    def _targets(self) -> Array:
        assert self.class_numbers_ is not None
        learned = np.unique(self.class_numbers_)
        return (self.class_numbers_[:, None] == learned) - 1 / len(learned)

    def _targets_of_outputs(self) -> Array:
        assert self.class_numbers_ is not None
        return (self.class_numbers_[:, None] == np.arange(len(self.classes_))) - 1 / len(np.unique(self.class_numbers_))

    def _finish(self, fit: Fit) -> None:
        assert fit.search
        assert self.class_numbers_ is not None
        search, learned = fit.search, np.unique(self.class_numbers_)
        # Stopping a flow at time t shrinks much as a ridge of 1 / t does.
        early = 1 / max(self.solver.rate * self.solver.time, 1e-100) if isinstance(self.solver, GradientFlow) else 0
        outputs = search.predictions(self.ridge_ + early)
        self.sharpness_ = best_sharpness(outputs, search.y + 1 / len(learned), search.weights)
        if len(learned) < len(self.classes_):
            self._add_weightless_classes(learned)

    def _add_weightless_classes(self, learned: Array) -> None:
        """Their output is the target of a wrong class. It is negative, and the others sum to 0, so it never wins."""

        def widened(values: Array, fill: float) -> Array:
            result = np.full((*values.shape[:-1], len(self.classes_)), fill)
            result[..., learned] = values
            return result

        wrong = -1 / len(learned)
        self.dual_coef_, self.intercept_ = widened(self.dual_coef_, 0.0), widened(self.intercept_, wrong)
        if self.feature_weights_ is not None:
            self.feature_weights_ = widened(self.feature_weights_, 0.0)
        if held := self._held_out:
            self._held_out = held._replace(outputs=widened(held.outputs, wrong), shifts=widened(held.shifts, 0.0))

    @property
    def y_train_(self) -> Array | None:
        return None if self.class_numbers_ is None else self.classes_[self.class_numbers_]

    @property
    def _contrast(self) -> Array | None:
        return np.array([-1.0, 1.0]) if len(self.classes_) == 2 else None

    def _class_outputs(self, X: ArrayLike, progress: Progress, finish: Callable[[Array], Array]) -> Array:
        check_is_fitted(self)
        return self._outputs(self._matching(X), progress, finish)

    def decision_function(self, X: ArrayLike, *, progress: Progress = None) -> Array:
        """The outputs, of which the largest wins.

        Args:
            X: m samples. For a precomputed kernel, their (m, n) entries with the samples of the fit.
            progress: True for a progress bar, or a function of (done, total).

        Returns:
            An array of shape (m, classes). For two classes, the second's less the first's, of shape (m,).
        """
        return self._class_outputs(X, progress, lambda out: out[:, 1] - out[:, 0] if out.shape[1] == 2 else out)

    def predict(self, X: ArrayLike, *, progress: Progress = None) -> Array:
        """The class with the largest output.

        Args:
            X: m samples. For a precomputed kernel, their (m, n) entries with the samples of the fit.
            progress: True for a progress bar, or a function of (done, total).

        Returns:
            One of `classes_` for each sample, in an array of shape (m,).
        """
        return self._class_outputs(X, progress, lambda outputs: self.classes_[outputs.argmax(axis=1)])

    def predict_proba(self, X: ArrayLike, *, progress: Progress = None) -> Array:
        """A softmax of the outputs, calibrated on the training samples' leave-one-out predictions.

        Args:
            X: m samples. For a precomputed kernel, their (m, n) entries with the samples of the fit.
            progress: True for a progress bar, or a function of (done, total).

        Returns:
            An array of shape (m, classes), in the order of `classes_`. Each row sums to 1.
        """
        return self._class_outputs(X, progress, self._probabilities)

    def _probabilities(self, outputs: Array) -> Array:
        scores = outputs * self.sharpness_
        if self.class_numbers_ is not None:  # a model without them has no weightless class
            scores[:, np.bincount(self.class_numbers_, minlength=len(self.classes_)) == 0] = -np.inf
        return softmax(scores, axis=1)


def class_labels(y: ArrayLike) -> Array:
    with as_widelimit_errors():
        labels = column_or_1d(y, warn=True)
        if labels.dtype.kind not in "USO":
            real_array("y", labels)
        try:
            check_classification_targets(labels)
        except TypeError:
            raise WidelimitError("y mixes text with numbers or missing values. Make every class text.") from None
    return labels
