"""Estimators that prepare the data and choose the kernel, as `widelimit fit` does."""

import logging
import os
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, RegressorMixin

from widelimit._util.checks import Array, real_array
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import Memory
from widelimit._util.progress import Progress
from widelimit.auto.backbones import Backbone
from widelimit.auto.base import AutoModel
from widelimit.auto.inputs import plain_labels
from widelimit.auto.table_search import Found
from widelimit.data.limits import MOST_CATEGORIES, at_most
from widelimit.data.request import listed
from widelimit.data.tables.strays import pulled_in, usual_ranges
from widelimit.estimators import scores
from widelimit.estimators.kernel_models import class_labels
from widelimit.estimators.leave_one_out import HeldOut
from widelimit.networks.layers import Layer
from widelimit.solvers.system import Solver

_log = logging.getLogger(__name__)
_GUESSING = "Within its error, the held-out score is no better than guessing %s. More samples or other inputs may help."


class AutoRegressor(RegressorMixin, AutoModel):
    """Predicts numbers from a table, images, sequences or graphs. It prepares the data and chooses the kernel.

    No setting is needed. They are the flags of `widelimit fit`, and None leaves the choice to the model. It also has
    the fitted attributes of `KernelRegressor`, except `x_train_`.

    Args:
        net: A network, or a preset's name such as "mlp", "myrtle5", "pyramid7", "transformer2" or "gnn3".
        activation: That of a preset, such as `Erf()`.
        kind: "nngp" or "ntk".
        features: A number of features that stand in for the exact kernel.
        width: Of the networks behind `features`, or the number of filters of `patches`.
        patches: Use patch features of the images, under an exact layer.
        backbone: A pretrained model that turns images into features: its name, its folder or a `Pretrained`.
        preprocess: "auto", "zca", "standard" or "none".
        size: Resize images to this side, or to (height, width).
        keep: Columns to use even if they look like identifiers, or hold text that does not help.
        ridge: λ, which is absolute. "auto" chooses it on held-out samples.
        solver: Such as `Cholesky()`. The default follows the size and the memory.
        limit: Fit at most so many samples, drawn at random.
        seed: Of the samples of a `limit`, the search's rows, random features and patch filters.
        engine: That of the exact kernel, as in `Kernel`.
        store: A folder that keeps the kernel's entries or features.
        client: A Dask client or a scheduler's address, to compute on a cluster.
        memory: What a call may allocate beyond its inputs, such as "2GB". The default is 80% of what is free.

    Attributes:
        estimator_: The fitted `KernelRegressor`, which takes the prepared samples.
        kernel_name_: The choice, in words.
        held_out_: A dict of `rmse`, its `standard_error`, `r2` and `n`. None if there is no estimate.
        feature_importances_: For a table, each column's share, in the order of X. They are computed on first use.
        training_rows_: The places in X of the samples that were fitted.
        dependence_: Those samples' numbers of their `groups`, and ranks in the `order`. Each is None if not given.
        backbone_: The `Pretrained` kernel of a `backbone`, or None.

    Examples:
        >>> import pandas as pd
        >>> import widelimit as wl
        >>> houses = pd.DataFrame({"area": [30, 40, 50, 60, 70, 80, 90] * 2, "town": ["Ayr"] * 7 + ["Bath"] * 7})
        >>> prices = 2 * houses["area"] + 50 * (houses["town"] == "Bath")
        >>> model = wl.AutoRegressor().fit(houses, prices)
        >>> model.predict(pd.DataFrame({"town": ["Bath"], "area": [55]})).round()
        array([160.])
    """

    _classifies = False

    def predict(
        self, X: object, return_std: bool = False, *, noise: bool = True, progress: Progress = None
    ) -> Array | tuple[Array, Array]:
        """The predictions and, if asked for, their standard deviations.

        Args:
            X: m samples, in a form that `fit` takes. A data frame's columns match by name.
            return_std: Also return the standard deviations, shaped like the predictions.
            noise: Whether they are for new observations, or else for the function.
            progress: True for a progress bar, or a function of (done, total).

        Returns:
            The predictions, of shape (m,) or (m, c) like `y`, or a pair of them and the standard deviations.
        """
        return self._placed().predict(self._inputs(X, progress), return_std, noise=noise, progress=progress)

    def predict_interval(self, X: object, coverage: float = 0.9, *, progress: Progress = None) -> tuple[Array, Array]:
        """Conformal intervals, as in `KernelRegressor`, from the residuals that gave `held_out_`.

        Args:
            X: m samples, in a form that `fit` takes. A data frame's columns match by name.
            coverage: The share of new observations that fall inside, between 0 and 1.
            progress: True for a progress bar, or a function of (done, total).

        Returns:
            `(low, high)`, each shaped like the predictions.
        """
        return self._for_intervals().predict_interval(self._inputs(X, progress), coverage, progress=progress)

    def _for_intervals(self) -> Any:
        estimator = self._placed()
        # Its own leave-one-out would flatter a model that a search has fitted to the same rows.
        if self.held_out_ and estimator.misses_ is None and not estimator._why_no_error_bars():
            raise WidelimitError(
                "This model is from a release that kept no held-out residuals, which intervals need. Fit it again."
            )
        if self._dependence and not self.held_out_:
            raise WidelimitError(
                f"Intervals for {self._dependence} need a held-out estimate, and this fit has none. Use more samples, "
                "and a solver other than a flow."
            )
        return estimator

    def _targets(self, y: ArrayLike) -> Array:
        return real_array("The target of a regression", y).astype(np.float64)

    def _as_numbers(self, y: Array) -> Array:
        return y.reshape(len(y), -1)

    def _judge(
        self, estimator: Any, y: Array, held_out: HeldOut, found: Found | None, clusters: Array | None
    ) -> scores.Score:
        if found:
            estimator.scale_ = estimator.scale_ * found.optimism
        estimator._keep_misses(held_out, y, independent=clusters is None)
        y, outputs, weights = self._as_numbers(y), held_out.outputs, held_out.weights
        tame = pulled_in(y, usual_ranges(y))
        guess = np.broadcast_to(np.average(tame, axis=0, weights=weights), y.shape)
        gains = scores.squared_errors(tame, guess) - scores.squared_errors(tame, outputs)
        most = np.quantile(np.abs(gains), 0.9)  # or a few large targets would make any gain look like luck
        if not scores.beats_guessing(gains.clip(-most, most), weights, clusters):
            _log.warning(_GUESSING, "the mean of the target")
        inflated = scores.inflation(scores.squared_errors(y, outputs), weights, clusters)
        return scores.of_leave_one_out(scores.error_score(y, outputs, weights), inflated)


class AutoClassifier(ClassifierMixin, AutoModel):
    """Predicts classes from a table, images, sequences or graphs. It prepares the data and chooses the kernel.

    No setting is needed. They are the flags of `widelimit fit`, and None leaves the choice to the model. It also has
    the fitted attributes of `AutoRegressor`.

    Args:
        net: A network, or a preset's name such as "mlp", "myrtle5", "pyramid7", "transformer2" or "gnn3".
        activation: That of a preset, such as `Erf()`.
        kind: "nngp" or "ntk".
        features: A number of features that stand in for the exact kernel.
        width: Of the networks behind `features`, or the number of filters of `patches`.
        patches: Use patch features of the images, under an exact layer.
        backbone: A pretrained model that turns images into features: its name, its folder or a `Pretrained`.
        preprocess: "auto", "zca", "standard" or "none".
        size: Resize images to this side, or to (height, width).
        keep: Columns to use even if they look like identifiers, or hold text that does not help.
        flips: Also learn from each image's mirror.
        augment: Average over so many shifted or cropped copies of each image, also at prediction.
        ridge: λ, which is absolute. "auto" chooses it on held-out samples.
        solver: Such as `Cholesky()`. The default follows the size and the memory.
        limit: Fit at most so many samples, drawn at random, in the classes' proportions.
        seed: Of the samples of a `limit`, the search's rows, random features and patch filters.
        engine: That of the exact kernel, as in `Kernel`.
        store: A folder that keeps the kernel's entries or features.
        client: A Dask client or a scheduler's address, to compute on a cluster.
        memory: What a call may allocate beyond its inputs, such as "2GB". The default is 80% of what is free.

    Attributes:
        estimator_: The fitted `KernelClassifier`, which takes the prepared samples.
        held_out_: A dict of `accuracy`, its `standard_error` and `n`. None if there is no estimate.
        classes_: The classes, sorted.
        flips_: As in `KernelClassifier`, or "averaged" for the mirrors of a `backbone`.
        augment_: The number of copies.

    Examples:
        >>> import pandas as pd
        >>> import widelimit as wl
        >>> fruit = pd.DataFrame({"grams": [5.5, 7, 8, 9, 140, 150, 165, 180], "colour": ["red", "yellow"] * 4})
        >>> model = wl.AutoClassifier().fit(fruit, ["cherry"] * 4 + ["apple"] * 4)
        >>> model.predict(pd.DataFrame({"grams": [6, 170], "colour": "red"})).tolist()
        ['cherry', 'apple']
        >>> model.held_out_["accuracy"]
        1.0
    """

    _classifies = True
    _added: ClassVar = {"augment": 0}

    def __init__(
        self,
        *,
        net: str | Layer | None = None,
        activation: Layer | None = None,
        kind: str | None = None,
        features: int | None = None,
        width: int | None = None,
        patches: bool = False,
        backbone: Backbone | None = None,
        preprocess: str = "auto",
        size: int | tuple[int, int] | None = None,
        keep: Sequence[str] = (),
        flips: bool = False,
        augment: int = 0,
        ridge: float | str = "auto",
        solver: Solver | None = None,
        limit: int | None = None,
        seed: int = 0,
        engine: str = "auto",
        store: str | os.PathLike[str] | None = None,
        client: object = None,
        memory: Memory = None,
    ) -> None:
        self._keep_settings(locals())

    def predict(self, X: object, *, progress: Progress = None) -> Array:
        """The class with the largest output.

        Args:
            X: m samples, in a form that `fit` takes. A data frame's columns match by name.
            progress: True for a progress bar, or a function of (done, total).

        Returns:
            One of `classes_` for each sample, in an array of shape (m,).
        """
        return self._placed().predict(self._inputs(X, progress), progress=progress)

    def predict_proba(self, X: object, *, progress: Progress = None) -> Array:
        """A softmax of the outputs, calibrated on the training samples' held-out predictions.

        Args:
            X: m samples, in a form that `fit` takes. A data frame's columns match by name.
            progress: True for a progress bar, or a function of (done, total).

        Returns:
            An array of shape (m, classes), in the order of `classes_`. Each row sums to 1.
        """
        return self._placed().predict_proba(self._inputs(X, progress), progress=progress)

    def decision_function(self, X: object, *, progress: Progress = None) -> Array:
        """The outputs, of which the largest wins.

        Args:
            X: m samples, in a form that `fit` takes. A data frame's columns match by name.
            progress: True for a progress bar, or a function of (done, total).

        Returns:
            An array of shape (m, classes). For two classes, the second's less the first's, of shape (m,).
        """
        return self._placed().decision_function(self._inputs(X, progress), progress=progress)

    def _targets(self, y: ArrayLike) -> Array:
        labels = class_labels(plain_labels(y))
        at_most(MOST_CATEGORIES, len(np.unique(labels)), "classes", "The target", "If they are numbers, regress.")
        _log.info("Classes: %s.", listed(np.unique(labels), 12))
        return labels

    def _as_numbers(self, y: Array) -> Array:
        return (y[:, None] == np.unique(y)).astype(np.float64)

    def _judge(
        self, estimator: Any, y: Array, held_out: HeldOut, found: Found | None, clusters: Array | None
    ) -> scores.Score:
        classes, weights = np.unique(estimator.y_train_) if found else estimator.classes_, held_out.weights
        members = y[:, None] == classes
        if found:
            estimator.sharpness_ = scores.best_sharpness(held_out.outputs, members, weights)
        restored = np.maximum(held_out.flatness, _evenness(members.sum(axis=0)))[:, None] * held_out.shifts
        predicted = classes[(held_out.outputs + restored).argmax(axis=1)]
        right = 1.0 * (predicted == y)
        score = scores.of_leave_one_out(
            scores.accuracy_score(y, predicted, weights), scores.inflation(right, weights, clusters)
        )
        commonest = classes[np.argmax(weights @ members)]
        if not scores.beats_guessing(right - (y == commonest), weights, clusters, score["standard_error"] or 0):
            _log.warning(_GUESSING, f"the commonest class, {listed([commonest])}")
        return score


def _evenness(counts: Array) -> float:
    """1 for classes of equal size, and 0 once they differ as much as random draws do.

    In a random draw, what a class loses by leaving one out just offsets the luck that the model would fit.
    """
    counts = counts[counts > 0]
    return max(0.0, 1 - np.sum(np.square(counts - counts.mean())) / counts.mean() / max(len(counts) - 1, 1))
