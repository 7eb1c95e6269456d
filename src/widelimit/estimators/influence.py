"""What a fitted model would predict without each of its training samples, from its factor and with no refit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from widelimit._util.checks import Array
from widelimit._util.errors import ResourceError, WidelimitError
from widelimit._util.memory import budget, require
from widelimit._util.progress import Progress
from widelimit.estimators.factored import Factored
from widelimit.estimators.leave_one_out import Omissions
from widelimit.estimators.members import ColumnMap, Member
from widelimit.estimators.posterior import Posterior, require_factor
from widelimit.estimators.regression import Regression
from widelimit.estimators.training_set import TrainingSet
from widelimit.solvers.cholesky import Cholesky, factor_bytes
from widelimit.solvers.flow import GradientFlow
from widelimit.solvers.system import Solver

_LARGEST_RESIDUAL = 1e-3  # the loosest tolerance that a fit chooses by itself
_SINGULAR = "The kernel matrix is singular at this ridge, so a sample cannot be left out exactly. Use a larger ridge."


class LeftOut(NamedTuple):
    """With a row for each of `x_train_`, from the model that the other rows give."""

    outputs: Array  # a column for each target, or for each of `classes_`, even if they are two
    variances: Array  # of the function, in units of the scale s², and like error bars by the model's own kernel


class _Part(NamedTuple):
    """One of the models that are averaged."""

    share: float
    training: TrainingSet
    posterior: Posterior
    omissions: Omissions
    column_map: ColumnMap | None = None


class Influenced(Factored):
    fit_intercept: bool
    solver_: Solver
    intercept_: Array
    residual_: float
    converged_: bool
    distilled_: bool  # its samples are synthetic, and a classifier's coefficients are not for their labels
    members_: tuple[tuple[Any, ...], ...]  # each the fields of a `Member`; only an automatic model gives it any

    def influence(self, X: ArrayLike, *, progress: Progress = None) -> Array:
        """For each sample, the prediction less the prediction of a model fitted without training sample i.

        A classifier's predictions are here those of `decision_function`. The kernel, the ridge and the preprocessing
        stay as fitted. It is exact, and needs no refit. The first use factors the training matrix, which must fit in
        `memory`.

        Args:
            X: m samples.
            progress: True for a progress bar, or a function of (done, total).

        Returns:
            An array of shape (m, n), for the n rows of `x_train_`, with a last axis where the predictions have one.

        Examples:
            >>> import widelimit as wl
            >>> model = wl.KernelRegressor(wl.Linear(), ridge=1).fit([[0], [1], [2]], [10, 11, 15])
            >>> model.influence([[3]]).round(2)
            array([[ 0.33, -0.5 ,  4.  ]])
            >>> model.leave_one_out_.round(2)
            array([11. , 12.5, 11. ])
        """
        check_is_fitted(self)
        return self._influence(self._matching(X), self._contrast, progress)

    def _targets_of_outputs(self) -> Array:
        """What is regressed on, with a row for each of `support_` and a column for every output."""
        raise NotImplementedError

    @property
    def _contrast(self) -> Array | None:
        """The weights of the outputs, if a prediction is one number."""
        raise NotImplementedError

    def _as_predicted(self, outputs: Array) -> Array:
        return outputs.copy() if self._contrast is None else outputs @ self._contrast

    def _left_out(self, progress: Progress = None) -> LeftOut:
        check_is_fitted(self)
        if "left out" not in self._costly:
            parts = [(part.share, part.omissions) for part in self._parts(0, progress)]
            residuals = sum(share * omissions.residuals for share, omissions in parts)
            self._costly["left out"] = LeftOut(self._targets_of_outputs() - residuals, parts[0][1].variances)
        return self._costly["left out"]

    def _influence(self, x: Array, contrasts: Array | None, progress: Progress) -> Array:
        """On each output, or on their sum with the weights `contrasts`, which may have a row for each sample."""
        shape = len(x), len(self.support_), *(self.intercept_.shape if contrasts is None else ())
        size, job = 8 * int(np.prod(shape)), f"The influence of {shape[1]:,} training samples on {len(x):,} samples"
        require(size, budget(self.memory), job, "Ask for fewer samples at a time, or allow more memory.")
        result = np.zeros(shape)
        for share, training, posterior, omissions, column_map in self._parts(size, progress):
            steps = share * omissions.steps
            for rows, gains in posterior.gains(training, column_map(x) if column_map else x, progress):
                for at, own in enumerate(gains.reshape(len(gains), len(steps), -1), rows.start):
                    seen = steps if contrasts is None else steps @ contrasts[at if contrasts.ndim == 2 else ...]
                    result[at] += np.einsum("vn,vn...->n...", omissions.pooled(own), seen)
        return result

    def _parts(self, taken: int, progress: Progress) -> Iterator[_Part]:
        """The model's own comes first, and is remembered. The caller has `taken` some bytes of the memory."""
        if reason := self._why_no_influence():
            raise WidelimitError(reason)
        # Without an intercept this changes only the outputs that were never learned, which are constant.
        targets = self._targets_of_outputs() - self.intercept_
        training = self._training_set(taken=taken + Omissions.bytes(targets))
        members, kept = [Member(*fields) for fields in self.members_], self._costly
        if not ("posterior" in kept and kept["posterior"].is_factored):
            require_factor(training.matrix().gram(), self.ridge_, self.centred_)
            if not self._posterior(training, progress).is_factored:  # it dates from a smaller `memory`
                del kept["posterior"]
        posterior = _regular(self._posterior(training, progress))
        if "omissions" not in kept:
            kept["omissions"] = Omissions.of(posterior, training.samples.numbers, targets, progress is True)
        yield _Part(1 - sum(member.share for member in members), training, posterior, kept["omissions"])
        for member in members:
            own = member.among(replace(training, memory=training.memory - factor_bytes(len(targets))), None)
            require_factor(gram := own.matrix().gram(), member.ridge, True)
            regression = Regression(gram.compute(), self.weights_, own.kernel.precision, centred=True)
            other = _regular(Posterior.of(regression, member.ridge, None))
            del gram, regression
            omissions = Omissions.of(other, own.samples.numbers, targets, None)
            yield _Part(member.share, own, other, omissions, ColumnMap(*member.column_map))

    def _why_no_influence(self) -> str | None:
        """What can be told before the matrix is computed."""
        start = "Leaving a sample out, for influence and leave_one_out_,"
        if isinstance(self.kernel_, str):
            return f"{start} needs the training matrix, and a precomputed one is not kept. Pass a kernel."
        if getattr(self, "y_train_", None) is None:
            return f"{start} needs the targets, and this model is from a release that kept none. Fit it again."
        if self.solved_rows_ is not None:
            return f"{start} is not built for a large table's centres and local models. Fit fewer rows, with limit."
        if self.distilled_:
            return f"{start} needs real samples, and this model's are distilled. Fit it to the data."
        if len(self.support_) < 2:
            return f"{start} needs at least two training samples."
        offset = self.fit_intercept or self.intercept_.any()  # the setting may have changed since the fit
        if isinstance(self.solver_, GradientFlow) and (self.solver_.time < np.inf or offset):
            return f"{start} is not built for a flow that stops early or has an intercept. Use a ridge instead."
        if not (isinstance(self.solver_, Cholesky) or (self.converged_ and self.residual_ <= _LARGEST_RESIDUAL)):
            stopped = f"{type(self.solver_).__name__} stopped at a residual of {self.residual_:.2g}"
            return f"{start} needs a solved system, and {stopped}. Use a smaller tol, more steps or Cholesky()."
        return _SINGULAR if self._factored_ridge != self.ridge_ else None


def _regular(posterior: Posterior) -> Posterior:
    if not posterior.is_factored:  # only the entries could tell that it may be singular, and needs far more memory
        raise ResourceError(
            "The kernel matrix is nearly singular at this ridge, and its eigenvectors do not fit in memory. Allow "
            "more memory, or use a larger ridge."
        )
    if posterior.inverse.singular:
        raise WidelimitError(_SINGULAR)
    return posterior
