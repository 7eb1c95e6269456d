"""What the regressor and the classifier share."""

import logging
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from widelimit._util.checks import Array, real_number, samples, spans, whole_number
from widelimit._util.equal_samples import sample_numbering
from widelimit._util.errors import SingularMatrixWarning, WidelimitError
from widelimit._util.hashing import data_hash
from widelimit._util.memory import Memory, budget, require
from widelimit._util.progress import Progress, forwarding, tracked
from widelimit._util.rows import is_sparse, plain
from widelimit.cluster.connection import cluster_of
from widelimit.data.preprocessing import ZCA
from widelimit.data.validation import fitting_samples, matching_samples
from widelimit.estimators.leave_one_out import HeldOut, LeaveOneOut
from widelimit.estimators.neighbours import most_similar
from widelimit.estimators.regression import Distinct, Regression
from widelimit.estimators.settings import EstimatorWithParts
from widelimit.estimators.training_set import PrecomputedSet, TrainingSet
from widelimit.estimators.weights import sample_weights
from widelimit.kernels.base import as_kernel, takes_any_inputs
from widelimit.kernels.flips import Flips, mirror
from widelimit.kernels.neural import Kernel
from widelimit.matrices.base import Gram
from widelimit.matrices.fitting import fitted_kernel, fitted_step, is_fitted
from widelimit.matrices.samples import Samples
from widelimit.matrices.store import store_root
from widelimit.networks.presets import mlp
from widelimit.solvers.conjugate_gradient import ConjugateGradient
from widelimit.solvers.flow import GradientFlow
from widelimit.solvers.interface import Solution, check_solver, solve_system
from widelimit.solvers.system import Solver

_log = logging.getLogger(__name__)
LARGEST_RIDGE_SEARCH = 4000  # samples; the eigendecomposition takes ten seconds on two cores
_TARGET_COPIES = 14  # arrays of the targets' size that a fit holds beside the solver's
_OUTPUT_COPIES = 4  # of a batch of outputs, while they are summed and finished


class Fit(NamedTuple):
    """What a fit leaves for the estimator's own finishing steps."""

    regression: Regression
    targets: Array  # as they were solved for
    spread: Array  # of each target from the mean of its sample's copies
    search: LeaveOneOut | None
    solution: Solution


def _are_several_inputs(X: Any, y: Any) -> bool:
    """A tuple or list that has a part for each target holds the samples themselves."""
    if isinstance(X, tuple | list):
        return len(X) not in np.shape(y)[:1] and any(hasattr(part, "shape") for part in X)
    return isinstance(X, Mapping) and not is_sparse(X)


class KernelModel(EstimatorWithParts):
    _tolerance: float  # of conjugate gradients, when they are chosen automatically
    _column_name: str  # of the targets, in messages
    kernel_: Any
    input_shape_: tuple[int, ...]  # empty for a module's several inputs, whose shapes may change
    feature_weights_: Array | None
    features_: Array | None
    ridge_search_: Array | None

    def __init__(
        self,
        kernel: Any = None,
        *,
        ridge: float | str = "auto",
        solver: Solver | None = None,
        fit_intercept: bool = True,
        preprocess: Any = None,
        store: str | os.PathLike[str] | None = None,
        client: Any = None,
        memory: Memory = None,
    ) -> None:
        self.kernel = kernel
        self.ridge = ridge
        self.solver = solver
        self.fit_intercept = fit_intercept
        self.preprocess = preprocess
        self.store = store
        self.client = client
        self.memory = memory

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise, tags.input_tags.sparse = self._precomputed, True
        return tags

    def most_similar(self, X: ArrayLike, count: int = 5, *, progress: Progress = None) -> tuple[Array, Array]:
        """For each sample, `count` rows of `x_train_`, most similar first, and their k(x, z) / √(k(x, x) k(z, z))."""
        check_is_fitted(self)
        if isinstance(self.kernel_, str):
            raise WidelimitError("most_similar needs each k(z, z), which a precomputed matrix lacks. Pass a kernel.")
        return most_similar(self._training_set(), self._matching(X), whole_number("count", count), progress)

    @property
    def _precomputed(self) -> bool:
        return isinstance(self.kernel, str) and self.kernel == "precomputed"

    def _fitting(self, X: Any, y: Any) -> AbstractContextManager[Array]:
        if takes_any_inputs(self.kernel) and _are_several_inputs(X, y):
            X = self.kernel._bundled("X", X)
        return fitting_samples(self, X)

    def _matching(self, X: Any) -> Array:
        return matching_samples(self, X) if self.input_shape_ else self.kernel_._bundled("X", X)

    @property
    def _samples(self) -> Array:
        """`x_train_`, in the form that the checks give."""
        if not self.input_shape_:
            return self._matching(self.x_train_)
        return samples("X", self.x_train_) if is_sparse(self.x_train_) else self.x_train_

    def _support(self, x: Array, y: Array, sample_weight: ArrayLike | None) -> tuple[Array, Array]:
        """The samples whose weight is not 0, and their weights."""
        if len(y) != len(x):
            raise WidelimitError(f"X has {len(x):,} samples and y has {len(y):,}. Give each sample one target.")
        if self._precomputed and x.shape != (len(x), len(x)):
            raise WidelimitError(f"A precomputed kernel must be a square matrix, but X has shape {x.shape}.")
        weights = sample_weights(sample_weight, len(x))
        return np.flatnonzero(weights), weights[weights > 0]

    def _target_bytes(self, rows: int, columns: int) -> int:
        """What a fit needs for its arrays with a column for each target. It is refused if `memory` has no room."""
        needed = 8 * _TARGET_COPIES * rows * columns
        job, remedy = f"Fitting {columns:,} {self._column_name}", "Allow more memory, or use fewer samples."
        require(needed, budget(self.memory), f"{job} to {rows:,} samples", remedy)
        return needed

    def _fit(
        self,
        x: Array,
        targets: Array,
        support: Array,
        weights: Array,
        progress: Progress,
        *,
        flips: bool,
        held_out: int,
    ) -> Fit:
        """`held_out` asks for leave-one-out on so many samples, even if the ridge is given."""
        check_solver(self.solver)
        if isinstance(self.ridge, str) and self.ridge != "auto":
            raise WidelimitError(f'ridge must be "auto" or a number of at least 0, not {self.ridge!r}.')
        flow = isinstance(self.solver, GradientFlow)
        ridge = (0.0 if flow else None) if self.ridge == "auto" else real_number("ridge", self.ridge, minimum=0)

        self.support_, self.weights_ = support, weights
        self._keep_samples(x, flips)
        copies = 2 if self.flips_ == "doubled" else 1
        reserved = self._target_bytes(copies * len(targets), targets.shape[1])
        regression = self._regression(x, progress, reserved, targets.shape[1])
        distinct = Distinct.of(sample_numbering()(x)[support], targets, weights)
        if len(distinct.firsts) > 1 and regression.sees_no_differences():
            scaling = "Centre and scale the inputs, for example with preprocess=Standardize()."
            warnings.warn(
                "To this kernel the samples differ by little more than rounding error, so the model can learn little. "
                + (scaling if self.input_shape_ else "Make the kernel from module.double()."),
                SingularMatrixWarning,
                stacklevel=3,
            )
        search = self.ridge_search_ = None
        if ridge is None or held_out:
            most = LARGEST_RIDGE_SEARCH if ridge is None else held_out
            search = LeaveOneOut(regression, distinct.observations(targets, weights), self.fit_intercept, most)
            if ridge is None:
                ridge, self.ridge_search_ = search.best_ridge(), search.curve
        self._held_out: HeldOut | None = search.held_out(ridge) if search else None

        # Equal samples get their mean target. No prediction changes, and α loses a huge part that K only cancels.
        spread = targets - distinct.targets[distinct.groups]
        targets = distinct.targets[np.tile(distinct.groups, copies)]
        targets -= (offset := regression.mean(targets) * self.fit_intercept)
        system, iterative = regression.system(ridge), ConjugateGradient(tol=self._tolerance)
        solution = solve_system(system, regression.scaled(targets), self.solver, progress is True, iterative)
        self.dual_coef_, self.intercept_ = regression.model(solution.coef, offset)
        self._keep_features(regression.plain, progress is True)
        self.ridge_, self.solver_ = ridge, solution.solver
        self.residual_, self.converged_, self.history_ = solution.residual, solution.converged, solution.history
        return Fit(regression, targets, spread, search, solution)

    def _keep_features(self, gram: Gram, progress: Progress) -> None:
        """What spares a prediction the training samples' features: the primal weights, or else those features."""
        form = None if self._precomputed else as_kernel(self.kernel_)._feature_form
        if form is None or gram._features is None:
            return
        if form.finish is None:
            self.feature_weights_ = gram._features.transposed_times(self.dual_coef_, progress)
        else:
            self.features_ = gram._features.whole(gram._spare_bytes)

    def _keep_samples(self, x: Array, flips: bool) -> None:
        self.kernel_ = Kernel(mlp(3)) if self.kernel is None else self.kernel
        self.centred_ = bool(self.fit_intercept) and not isinstance(self.solver, GradientFlow)
        self.borrowed_hash_: str | None = None
        self.feature_weights_ = self.features_ = None
        self.flips_, self.preprocess_, self.x_train_ = "none", None, np.empty(0)
        if self._precomputed:
            if flips or any(setting is not None for setting in (self.preprocess, self.store, self.client)):
                raise WidelimitError("A precomputed kernel takes no flips, preprocess or store, and no client.")
            return
        kernel = as_kernel(self.kernel_)
        cluster_of(self.client, self.memory)  # a wrong address should not wait for the preprocessing
        if flips and x.ndim != 4:
            raise WidelimitError(
                f"flips needs images of shape (n, height, width, channels), but X has shape {x.shape}."
            )
        if not self.input_shape_ and self.preprocess is not None:
            raise WidelimitError("preprocess takes one array, and X holds a module's several inputs. Leave it out.")
        # A copy protects the model from later changes to X, but is not worth most of a small budget.
        allowed = budget(self.memory)
        if 4 * x.nbytes <= allowed or len(self.support_) < len(x):
            x = x[self.support_]
        else:
            self.borrowed_hash_ = data_hash(x)
        self.x_train_ = plain(x)
        learns = self.preprocess is not None and not is_fitted(self.preprocess)
        root = None if self.store is None else store_root(self.store)
        self.preprocess_ = fitted_step(
            self.preprocess, Samples(np.concatenate([x, mirror(x)]) if flips and learns else x), root, allowed
        )
        if learns and isinstance(self.preprocess_, ZCA):
            self.preprocess_._warn_if_unsteady(len(x) * (1 + flips))
        kernel = fitted_kernel(kernel, train := Samples(x, self.preprocess_), root, allowed)
        self.kernel_, self.flips_ = (
            kernel._given,
            Flips.asked(flips, x).folded_if_possible(kernel, x, train.transform).mode,
        )

    def _training_set(self, matrix: Array | None = None, reserved: int = 0) -> Any:
        """`reserved` bytes of the memory are the caller's."""
        allowed = budget(self.memory)
        if isinstance(self.kernel_, str):
            return PrecomputedSet(self.x_train_ if matrix is None else matrix, self.support_, allowed - reserved)
        x = self._samples
        if self.borrowed_hash_ and self.borrowed_hash_ != data_hash(x):
            raise WidelimitError("X was too large to copy within `memory`, and has changed since the fit. Fit again.")
        root = None if self.store is None else store_root(self.store)
        copied = x.nbytes if 4 * x.nbytes <= allowed else 0
        step = self.preprocess_ if root is None else fitted_step(self.preprocess_, Samples(x), root, allowed)
        features = getattr(self, "features_", None)
        cluster = cluster_of(self.client, self.memory)
        left = allowed - copied - reserved
        return TrainingSet(as_kernel(self.kernel_), step, x, self.flips_, root, left, features, cluster)

    def _regression(self, matrix: Array | None, progress: Progress, reserved: int, columns: int = 0) -> Regression:
        samples = self._training_set(matrix, reserved).for_columns(columns)
        gram = samples.gram().compute(progress=progress)
        weights = np.tile(self.weights_, gram.shape[0] // len(self.weights_))
        return Regression(gram, weights, samples.precision, centred=self.centred_)

    def _require_result(self, size: int, count: int) -> None:
        job = f"Predicting {len(self.intercept_):,} {self._column_name} for {count:,} samples"
        require(size, budget(self.memory), job, "Predict fewer samples at a time, or allow more memory.")

    def _outputs(self, x: Array, progress: Progress, finish: Callable[[Array], Array] = lambda batch: batch) -> Array:
        """What `finish` makes of the outputs. It gets them in batches, if all of them would crowd the memory."""
        example, each = finish(self.intercept_[None]), _OUTPUT_COPIES * self.intercept_.nbytes
        result_bytes = len(x) * example.nbytes
        self._require_result(result_bytes + 2 * each, len(x))
        height = min(len(x), max(1, (budget(self.memory) - result_bytes) // (3 * each)))
        samples, several = self._training_set(reserved=result_bytes + height * each), height < len(x)
        weights = getattr(self, "feature_weights_", None)  # older model files lack the attribute
        result = np.empty((len(x), *example.shape[1:]), example.dtype)
        with tracked(progress if several else None, len(x)) as advance:
            for rows in spans(len(x), height):
                report = forwarding(advance, rows.stop - rows.start) if several else progress
                if weights is None:
                    outputs = samples.outputs(x[rows], self.dual_coef_, report)
                else:
                    outputs = samples.linear_outputs(x[rows], weights, report)
                outputs += self.intercept_
                result[rows] = finish(outputs)
        return result
