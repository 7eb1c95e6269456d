"""What the regressor and the classifier share."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from widelimit._util.checks import Array, real_number, spans, whole_number
from widelimit._util.errors import WidelimitError, as_missing_attribute
from widelimit._util.memory import Memory, budget, require
from widelimit._util.progress import Progress, forwarding, tracked
from widelimit._util.rows import is_dataset, is_sparse, plain
from widelimit.data.validation import fitting_samples, record_shape
from widelimit.estimators import likelihood
from widelimit.estimators.collapse import warn_if_constant
from widelimit.estimators.influence import Influenced
from widelimit.estimators.leave_one_out import HeldOut, LeaveOneOut
from widelimit.estimators.members import averaged
from widelimit.estimators.regression import Distinct, Regression, sample_weights
from widelimit.estimators.settings import DEFAULT_KERNEL
from widelimit.estimators.training_set import GivenMatrix
from widelimit.estimators.tuning import asked_samples, tuned
from widelimit.kernels.base import KernelLike, takes_any_inputs
from widelimit.kernels.users import as_kernel
from widelimit.matrices.samples import Samples, Step
from widelimit.planning.fit import FitPlan, plan_fit, target_bytes
from widelimit.planning.gram import Matrix
from widelimit.solvers.cholesky import Cholesky, factorize
from widelimit.solvers.flow import GradientFlow
from widelimit.solvers.interface import Solution, check_solver, solve_system
from widelimit.solvers.system import Solver

_OUTPUT_COPIES = 4  # of a batch of outputs, while they are summed and finished


class Fit(NamedTuple):
    """What a fit leaves for the estimator's own finishing steps."""

    regression: Regression
    targets: Array  # as they were solved for
    spread: Array  # of each target from the mean of its sample's copies
    search: LeaveOneOut | None
    solution: Solution


def _are_several_inputs(X: object, y: ArrayLike) -> bool:
    """A tuple or list that has a part for each target holds the samples themselves."""
    if isinstance(X, tuple | list):
        return len(X) not in np.shape(y)[:1] and any(hasattr(part, "shape") for part in X)
    return (isinstance(X, Mapping) and not is_sparse(X)) or is_dataset(X)


def given_target(estimator: object, y: ArrayLike | None) -> ArrayLike:
    if y is None:
        raise WidelimitError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    return y


def given_ridge(ridge: float | str) -> float | None:
    if isinstance(ridge, str) and ridge != "auto":
        raise WidelimitError(f'ridge must be "auto" or a number of at least 0, not {ridge!r}.')
    return None if ridge == "auto" else real_number("ridge", ridge, minimum=0)


class KernelModel(Influenced):
    _classifies: bool
    n_features_in_: int
    feature_names_in_: Array
    ridge_search_: Array | None
    dual_coef_: Array
    feature_weights_: Array | None
    history_: Array | None
    target_name_: str | None  # only in the files of the first command line
    _added: ClassVar = {
        "tune": False,
        "augment_": 0,
        "members_": (),
        "distilled_": False,
        "solved_rows_": None,
        **dict.fromkeys(("feature_weights_", "features_", "history_", "ridge_search_", "target_name_")),
    }
    _unsaved: ClassVar = ("_held_out",)  # the automatic estimators read it just after the fit

    def __init__(
        self,
        kernel: KernelLike | str | None = None,
        *,
        ridge: float | str = "auto",
        tune: bool | int = False,
        solver: Solver | None = None,
        fit_intercept: bool = True,
        preprocess: Step | None = None,
        store: str | os.PathLike[str] | None = None,
        client: object = None,
        memory: Memory = None,
    ) -> None:
        self._keep_settings(locals())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise, tags.input_tags.sparse = self._precomputed, True
        return tags

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None, *, progress: Progress = None) -> Self:
        """Choose what the settings leave open, and solve. If that fails, the estimator stays as it was.

        Args:
            X: n samples that the kernel takes, such as an array with the samples on its first axis, a sparse matrix
                or a list of graphs. For a precomputed kernel, their (n, n) matrix.
            y: A regressor's has shape (n,) or (n, c). A classifier's has a class for each sample: numbers or text.
            sample_weight: A number of at least 0 for each sample. Those of weight 0 are left out.
            progress: True for a progress bar, or a function of (done, total).

        Returns:
            The estimator itself.
        """
        if self._keeps_gradient_flag(X) or (takes_any_inputs(self.kernel) and _are_several_inputs(X, y)):
            X = as_kernel(self.kernel)._bundled("X", X)
        with fitting_samples(self, X, self.memory) as x:
            self._fit(*self._task(x, given_target(self, y), sample_weight), progress)
        return self

    def most_similar(self, X: ArrayLike, count: int = 5, *, progress: Progress = None) -> tuple[Array, Array]:
        """The training samples that are most like each new one, by k(x, z) / √(k(x, x) k(z, z)).

        Args:
            X: m samples.
            count: How many to find for each. There are no more than the training samples.
            progress: True for a progress bar, or a function of (done, total).

        Returns:
            Their row numbers in `x_train_`, most similar first, and their similarities. Both have shape (m, count).
        """
        check_is_fitted(self)
        if isinstance(self.kernel_, str):
            raise WidelimitError("most_similar needs each k(z, z), which a precomputed matrix lacks. Pass a kernel.")
        training = self._training_set()
        training = replace(training, kernel=self._augmentation.averaged(training.kernel))
        return training.most_similar(self._matching(X), whole_number("count", count), progress)

    # These two may factor the matrix. As properties, scikit-learn would evaluate them for `dir` and its HTML display.
    if TYPE_CHECKING:  # or every misspelt name would pass

        @property
        def leave_one_out_(self) -> Array: ...

    else:

        def __getattr__(self, name: str) -> Any:
            with as_missing_attribute():
                if name == "leave_one_out_":
                    return self._as_predicted(self._left_out().outputs)
                if name == "log_marginal_likelihood_":
                    return vars(self).setdefault(name, self._log_marginal_likelihood())
            return object.__getattribute__(self, name)  # it says why a property failed

    def _log_marginal_likelihood(self) -> float | None:
        """After a fit that did not factor the matrix."""
        check_is_fitted(self)
        if isinstance(self.kernel_, str) or getattr(self, "y_train_", None) is None:
            return None
        regression = self._regression(self._training_set().matrix().gram(), None)
        inverse, targets = factorize(regression.system(self.ridge_)), self._targets()
        targets = np.resize(targets, (regression.gram.shape[0], targets.shape[1]))
        targets -= regression.mean(targets) * self.fit_intercept
        coef = regression.scaled(inverse.solve(regression.scaled(targets)))
        return likelihood.of_fit(regression, self.ridge_, inverse.log_det, targets, coef, 0 * targets)

    @property
    def _precomputed(self) -> bool:
        return isinstance(self.kernel, str) and self.kernel == "precomputed"

    def _shaped_like(self, x: Array) -> Self:
        """Record what `fit` does as it checks the samples, for those that are checked already."""
        record_shape(self, x)
        return self

    def _keep_targets(self, x: Array, y: ArrayLike, sample_weight: ArrayLike | None) -> None:
        raise NotImplementedError

    def _targets(self) -> Array:
        """What is regressed on, with a row for each of `support_`."""
        raise NotImplementedError

    def _targets_of_outputs(self) -> Array:
        return self._targets()

    def _finish(self, fit: Fit) -> None:
        raise NotImplementedError

    def _keep_support(self, x: Array, y: Array, sample_weight: ArrayLike | None) -> None:
        if len(y) != len(x):
            raise WidelimitError(f"X has {len(x):,} samples and y has {len(y):,}. Give each sample one target.")
        if self._precomputed and x.shape != (len(x), len(x)):
            raise WidelimitError(f"A precomputed kernel must be a square matrix, but X has shape {x.shape}.")
        weights = sample_weights(sample_weight, len(x))
        self.support_, self.weights_ = np.flatnonzero(weights), weights[weights > 0]

    def _require_targets(self, rows: int, columns: int) -> None:
        """Before they are made, which is before a plan can be."""
        target_bytes(rows, columns, self._classifies, budget(self.memory))

    def _task(self, x: Array, y: ArrayLike, sample_weight: ArrayLike | None) -> tuple[Matrix | GivenMatrix, Distinct]:
        """A fit, up to where the kernel's cost begins."""
        self._keep_targets(x, y, sample_weight)
        targets = self._targets()
        check_solver(self.solver)
        given_ridge(self.ridge)
        asked_samples(self.tune)
        self.__dict__.pop("log_marginal_likelihood_", None)
        self._forget()
        self.centred_ = bool(self.fit_intercept) and not isinstance(self.solver, GradientFlow)
        self.kernel_ = DEFAULT_KERNEL if self.kernel is None else self.kernel
        self.borrowed_hash_ = self.feature_weights_ = self.features_ = self.target_name_ = None
        self.members_, self.solved_rows_, self.distilled_ = (), None, False
        if not self._precomputed:
            training = self._keep_samples(x)
            numbers = training.solved_samples.numbers[: len(targets)]
            return training.matrix(), Distinct.of(numbers, targets, self.weights_)
        if any(self._augments) or any(setting is not None for setting in (self.preprocess, self.store, self.client)):
            raise WidelimitError("A precomputed kernel takes no flips, preprocess or store, no client and no augment.")
        self.flips_, self.augment_, self.preprocess_, self.x_train_ = "none", 0, None, np.empty(0)
        distinct = Distinct.of(Samples(x).numbers[self.support_], targets, self.weights_)
        return GivenMatrix(x, self.support_, budget(self.memory)), distinct

    def _plan(self, matrix: Matrix | GivenMatrix, distinct: Distinct, tuned_ridge: float | None = None) -> FitPlan:
        return plan_fit(
            matrix.sizes,
            matrix.memory,
            targets=distinct.targets.shape[1],
            observations=len(distinct.observations.firsts),
            classifies=self._classifies,
            centred=self.centred_,
            ridge=tuned_ridge or given_ridge(self.ridge),
            solver=self.solver,
        )

    def _tune(self, matrix: Matrix | GivenMatrix, distinct: Distinct, progress: Progress) -> tuple[Any, FitPlan]:
        """The tuned kernel's matrix, and the plan for it at the tuned ridge."""
        job = matrix.tunable() if isinstance(matrix, GivenMatrix) else self._training_set().tunable(self._augmentation)
        options = given_ridge(self.ridge), asked_samples(self.tune), self.fit_intercept, self.centred_
        kernel, ridge = tuned(job, distinct.measurements, *options, progress is True)
        if kernel is not job.kernel:
            self.kernel_ = kernel._given
            matrix = self._training_set().matrix()
        return matrix, self._plan(matrix, distinct, ridge)

    def _fit(self, matrix: Matrix | GivenMatrix, distinct: Distinct, progress: Progress) -> None:
        plan = self._plan(matrix, distinct)  # a fit that is refused should not wait for the tuning
        if self.tune:
            matrix, plan = self._tune(matrix, distinct, progress)
        regression = self._regression(matrix.gram(plan.placement), progress)
        if len(distinct.firsts) > 1:
            warn_if_constant(regression, self.kernel_, takes_arrays=bool(self.input_shape_), tuned=bool(self.tune))
        self.ridge_, self.ridge_search_, search = plan.ridge or 0.0, None, None
        if plan.left_out:
            search = LeaveOneOut(regression, distinct.observations, self.fit_intercept, plan.left_out)
            if plan.ridge is None:
                self.ridge_, self.ridge_search_ = search.best_ridge(), search.curve
        self._held_out: HeldOut | None = search.held_out(self.ridge_) if search else None

        # Equal samples get their mean target. No prediction changes, and α loses a huge part that K only cancels.
        spread = distinct.given[0] - distinct.targets[distinct.groups]
        targets = distinct.targets[np.resize(distinct.groups, regression.gram.shape[0])]
        targets -= (offset := regression.mean(targets) * self.fit_intercept)
        system = regression.system(self.ridge_)
        solvers = plan.solvers_if_singular if system.may_be_singular else plan.solvers
        solution = solve_system(system, regression.scaled(targets), solvers, progress is True)
        self.dual_coef_, self.intercept_ = regression.model(solution.coef, offset)
        self.solver_, self.history_ = solution.solver, solution.history
        self.residual_, self.converged_ = solution.residual, solution.converged
        if isinstance(solution.solver, Cholesky):
            solved = solution._log_det, targets, self.dual_coef_, spread
            self.log_marginal_likelihood_ = likelihood.of_fit(regression, self.ridge_, *solved)

        # The primal weights, or else the features themselves, spare a prediction the training samples' features.
        if plan.matrix.features and (table := regression.plain._features):
            if plan.matrix.finished:
                self.features_ = table.whole(plan.placement.spare_bytes)
            else:
                self.feature_weights_ = table.transposed_times(self.dual_coef_, progress is True)
        self._finish(Fit(regression, targets, spread, search, solution))

    def _add_weights(self, progress: Progress = None) -> None:
        """For a model file. A fit that adds features to a stored matrix has not seen them all."""
        form = None if isinstance(self.kernel_, str) else as_kernel(self.kernel_)._feature_form
        if form and form.series and self.feature_weights_ is None:
            taken = 16 * self._restored_samples().feature_blocks(form)[-1].stop * len(self.intercept_)
            self.feature_weights_ = self._training_set(taken=taken).primal_weights(self.dual_coef_, progress)

    def _keep_unsolved(self, x: Array, y: Array, weights: Array, solved: Array) -> None:
        """After a fit to just the `solved` ones of the samples that have a weight."""
        self._keep_targets(x, y, weights)
        self.x_train_ = x if len(self.support_) == len(x) else x[self.support_]
        self.solved_rows_, self.borrowed_hash_, self.log_marginal_likelihood_ = solved, None, None

    def _require_result(self, size: int, count: int) -> None:
        noun = "classes" if self._classifies else "targets"
        job = f"Predicting {len(self.intercept_):,} {noun} for {count:,} samples"
        require(size, budget(self.memory), job, "Predict fewer samples at a time, or allow more memory.")

    def _outputs(self, x: Array, progress: Progress, finish: Callable[[Array], Array] = lambda batch: batch) -> Array:
        """What `finish` makes of the outputs. It gets them in batches, if all of them would crowd the memory."""
        example, each = finish(self.intercept_[None]), _OUTPUT_COPIES * self.intercept_.nbytes
        result_bytes = len(x) * example.nbytes
        self._require_result(result_bytes + 2 * each, len(x))
        height = min(len(x), max(1, (budget(self.memory) - result_bytes) // (3 * each)))
        several, given = height < len(x), isinstance(self.kernel_, str)
        training = None if given else self._training_set(taken=result_bytes + height * each)
        result = np.empty((len(x), *example.shape[1:]), example.dtype)
        with tracked(progress if several else None, len(x)) as advance:
            for rows in spans(len(x), height):
                batch, report = x[rows], forwarding(advance, rows.stop - rows.start) if several else progress
                if training is None:
                    parts = (plain(batch[at])[:, self.support_] for at in spans(len(batch), 256))
                    outputs = np.concatenate([part @ self.dual_coef_ for part in parts])
                elif self.feature_weights_ is not None:
                    outputs = training.linear_outputs(batch, self.feature_weights_, report)
                else:
                    outputs = training.outputs(batch, self.dual_coef_, report)
                outputs += self.intercept_
                result[rows] = finish(averaged(outputs, self.members_, training, batch) if training else outputs)
        return result
