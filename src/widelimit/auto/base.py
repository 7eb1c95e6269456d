"""What the automatic estimators share: from the settings and the data to a fitted kernel model."""

import copy
import logging
from dataclasses import astuple, fields
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from widelimit._util.checks import Array, of_one_shape
from widelimit._util.errors import WidelimitError, as_missing_attribute
from widelimit._util.progress import Progress
from widelimit._util.rows import dense
from widelimit._util.saved import migrated
from widelimit.auto.backbones import Embedder, as_pictures
from widelimit.auto.importance import column_shares
from widelimit.auto.inputs import array_like_training, gathered, token_array
from widelimit.auto.preparing import AutoSettings, taken
from widelimit.auto.recipes import on_engine
from widelimit.auto.table_fit import fit_table
from widelimit.auto.table_search import Found, believable_targets
from widelimit.data.images.pictures import Pictures
from widelimit.data.tables.encoding import TableEncoding
from widelimit.data.validation import record_shape
from widelimit.estimators.dependence import Dependence
from widelimit.estimators.influence import LeftOut
from widelimit.estimators.leave_one_out import HeldOut
from widelimit.estimators.scores import Score
from widelimit.features.pretrained import Pretrained
from widelimit.kernels.augmentation import Augmentation
from widelimit.solvers.flow import GradientFlow

_log = logging.getLogger(__name__)
_OF_THE_ESTIMATOR = (
    *("kernel_", "ridge_", "solver_", "preprocess_", "classes_", "dual_coef_", "intercept_"),
    *("residual_", "converged_", "history_", "ridge_search_", "y_train_", "log_marginal_likelihood_"),
)
_NO_BACKBONE = {"backbone_": None, "backbone_views_": ("none", 0), "thumbnails_": None}
_OF_A_FILE = {
    **dict.fromkeys(("target_name_", "data_name_", "command_", "place_unit_", "training_places_", "target_texts_")),
    "conventions_": (None, None),
    "ignored_": (),
}


class AutoModel(AutoSettings):
    input_shape_: tuple[Any, ...]
    n_features_in_: int
    estimator_: Any
    encoding_: TableEncoding | None
    kernel_name_: str
    held_out_: Score | None
    training_rows_: Array | None
    token_columns_: tuple[str, ...]
    dependence_: tuple[Array | None, Array | None]  # each fitted sample's group and rank in the order, if it has them
    backbone_: Pretrained | None
    backbone_views_: tuple[str, int]  # the fields of its `Augmentation`
    thumbnails_: Array | None  # of the pictures whose features the estimator has, for reports
    target_name_: str | None  # the command line gives this and those below, from the file that it read
    data_name_: str | None
    conventions_: tuple[str | None, ...]
    command_: str | None
    ignored_: tuple[tuple[str, str], ...]  # each column that the fit never saw, and the flag that left it out
    place_unit_: str | None  # `Data.unit`
    training_places_: Array | None  # each fitted sample's line, row or path
    target_texts_: Array | None  # each one's number to predict, as the file spells it
    _added: ClassVar = {
        "keep": (),
        "backbone": None,
        **_NO_BACKBONE,
        "training_rows_": None,
        "token_columns_": (),
        "dependence_": (None, None),
        **_OF_A_FILE,
    }
    _unsaved: ClassVar = ("_factor_cache",)

    def __getattr__(self, name: str) -> Any:
        if name in _OF_THE_ESTIMATOR and "estimator_" in vars(self):
            return getattr(self.estimator_, name)
        if name in ("flips_", "augment_") and "estimator_" in vars(self):
            return self._augmentation.mode if name == "flips_" else self._augmentation.copies
        if name == "feature_names_in_" and (encoding := vars(self).get("encoding_")) and encoding.named:
            return np.array(encoding.all_names, object)
        if name == "feature_importances_" and "estimator_" in vars(self) and self._has_columns:
            return self.__dict__.setdefault(name, self._importances())  # on first use, since most fits never ask
        if name == "leave_one_out_" and "estimator_" in vars(self):
            with as_missing_attribute():
                return self._of_real_samples().leave_one_out_
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, object]:
        """The encoding goes as plain data, so that a pickle names no private class."""
        state = super().__getstate__()
        return state | {"encoding_": vars(encoding)} if (encoding := state.get("encoding_")) else state

    def __setstate__(self, state: dict[str, object]) -> None:
        if isinstance(found := state.get("encoding_"), dict):
            parts: Any = migrated(TableEncoding, [field.name for field in fields(TableEncoding)], found, "This pickle")
            state = state | {"encoding_": TableEncoding(**parts)}
        super().__setstate__(state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = tags.input_tags.sparse = True
        tags.target_tags.multi_output = not self._classifies
        return tags

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        order: ArrayLike | None = None,
        progress: Progress = None,
    ) -> Self:
        """Prepare the data, choose what the settings leave open, and solve. What it chooses, it logs.

        With `groups` or `order`, the choices, `held_out_` and the intervals hold out whole groups, or the latest rows.

        Args:
            X: n samples: a data frame, a sparse matrix, an array of rows or of images (n, height, width, channels), or
                a list of images, sequences or graphs.
            y: A regressor's has shape (n,) or (n, c). A classifier's has a class for each sample: numbers or text.
            sample_weight: A number of at least 0 for each sample. Those of weight 0 are left out.
            groups: Each sample's group, such as its patient.
            order: Each sample's date, or its number in time.
            progress: True for a progress bar, or a function of (done, total).

        Returns:
            The estimator itself.
        """
        job = self._prepared(X, y, sample_weight, groups, order)
        estimator, encoding, name, found = job.estimator, job.encoding, job.kernel_name, None
        # Samples of weight 0 are passed on, so that their classes are known.
        rows = np.union1d(job.chosen, np.flatnonzero(job.weights == 0))
        x, y, weights = (taken(part, rows) for part in (job.x, job.y, job.weights))
        used, flows = np.flatnonzero(weights), isinstance(self.solver, GradientFlow)
        if encoding and self.preprocess == "auto" and not self._classifies:
            y = y.copy()
            y[used] = believable_targets(x[used], self._as_numbers(y[used]), weights[used]).reshape(y[used].shape)
        if encoding and job.table.searched_rows:
            encoding, x, name, found = fit_table(self, job, encoding, x, y, weights, progress)
        else:
            if job.embedder:
                x, thumbnails = job.embedder.embedded(x, self.store, self.memory, progress is True, for_reports=True)
            elif estimator.preprocess is not None:
                seen = taken(job.x, np.flatnonzero(job.weights))
                estimator.preprocess = self._suited(estimator.preprocess, seen, len(used))
            job.fit(x, y, weights, job.dependence, progress)

        if found and self.ridge == "auto" and not flows:
            estimator.ridge_search_ = found.curve
        held_out = found.held_out if found else estimator._held_out
        if job.dependence and not (held_out or flows):  # or the intervals would later leave out single samples
            held_out = estimator._leave_out(job.dependence)
        self.held_out_ = None
        if held_out and len(held_out.rows) > 1 and not flows:
            truth, clusters = job.y[job.chosen[held_out.rows]], job.dependence.taken(held_out.rows).clusters
            self.held_out_ = self._judge(estimator, truth, held_out, found, clusters)
        self._keep(estimator, encoding, name, x, job.chosen, job.token_columns)
        self.dependence_ = job.dependence.groups, job.dependence.order
        if job.embedder:
            self._keep_backbone(job.embedder, thumbnails)
        return self

    def _keep(
        self,
        estimator: Any,
        encoding: TableEncoding | None,
        name: str,
        x: Array,
        rows: Array | None,
        tokens: tuple[str, ...],
    ) -> None:
        self.estimator_, self.encoding_, self.kernel_name_ = estimator, encoding, name
        record_shape(self, np.empty((0, len(encoding.all_names))) if encoding else x)
        self.training_rows_, self.token_columns_ = rows, tokens
        self.__dict__.update(_OF_A_FILE | _NO_BACKBONE, dependence_=(None, None))
        self.__dict__.pop("feature_importances_", None)

    def _keep_backbone(self, embedder: Embedder, thumbnails: Array | None) -> None:
        self.backbone_, self.backbone_views_ = embedder.backbone, astuple(embedder.augmentation)
        self.thumbnails_ = None if thumbnails is None else taken(thumbnails, self.estimator_.support_)
        self.input_shape_ = Pictures.sample_shape
        del self.n_features_in_

    def most_similar(self, X: object, count: int = 5, *, progress: Progress = None) -> tuple[Array, Array]:
        """The training samples that are most like each new one, as in `KernelRegressor`.

        Args:
            X: m samples, in a form that `fit` takes. A data frame's columns match by name.
            count: How many to find for each.
            progress: True for a progress bar, or a function of (done, total).

        Returns:
            `(rows, similarities)`, each of shape (m, count) with the most similar first. `training_rows_[rows]` are
                their places in the X of the fit.
        """
        return self._placed().most_similar(self._inputs(X, progress), count, progress=progress)

    def influence(self, X: object, *, progress: Progress = None) -> Array:
        """What each training sample adds to each prediction, as in `KernelRegressor`. The fit's choices stay fixed.

        Args:
            X: m samples, in a form that `fit` takes. A data frame's columns match by name.
            progress: True for a progress bar, or a function of (done, total).

        Returns:
            An array of shape (m, n), with a last axis where the predictions have one. Column i is for row
                `training_rows_[i]` of the X of the fit.
        """
        return self._of_real_samples().influence(self._inputs(X, progress), progress=progress)

    def _left_out(self, progress: Progress = None) -> LeftOut:
        return self._of_real_samples()._left_out(progress)

    def _of_real_samples(self) -> Any:
        estimator = self._placed()
        if self.training_rows_ is None:
            raise WidelimitError(
                "Leaving a sample out, for influence and leave_one_out_, needs the rows of the training data. This "
                "model's samples are distilled, or it is from a release that did not record them. Fit it to the data."
            )
        return estimator

    @property
    def _dependence(self) -> Dependence:
        return Dependence(*self.dependence_)

    @property
    def _embedder(self) -> Embedder | None:
        return Embedder(self.backbone_, Augmentation(*self.backbone_views_)) if self.backbone_ else None

    @property
    def _augmentation(self) -> Augmentation:
        return self._embedder.augmentation if self._embedder else self.estimator_._augmentation

    @property
    def _has_columns(self) -> bool:
        """Whether it was fitted to the rows of a dense table, and still has them."""
        x, kept = self.estimator_.x_train_, self.training_rows_ is not None and self.y_train_ is not None
        table = isinstance(x, np.ndarray) and x.ndim == 2 and not (self._recipe.embeds or self.backbone_)
        return kept and table and len(x) > 1

    def _importances(self) -> Array:
        sources = self.encoding_.sources if self.encoding_ else np.arange(self.n_features_in_)
        targets = self._as_numbers(self.y_train_)
        return column_shares(self._placed(), targets, sources, self.n_features_in_, self._dependence, self.seed)

    def _ranked_importances(self) -> dict[str, float]:
        """By the columns' names, with the largest first. It is empty if there are none."""
        shares = getattr(self, "feature_importances_", np.empty(0))
        names = self.encoding_.all_names if self.encoding_ else range(len(shares))
        return {str(names[at]): float(shares[at]) for at in np.argsort(-shares, kind="stable")}

    def _inputs(self, X: object, progress: Progress = None) -> Array:
        if self._embedder:
            return self._embedder.embedded(as_pictures(X), self.store, self.memory, progress is True)[0]
        if self.encoding_:
            table = dense(of_one_shape("X", gathered(X, None), "A table's model"), "A table's encoding", self.memory)
            if isinstance(table, np.ndarray) and table.ndim == 2 and table.shape[1] != self.n_features_in_:
                raise WidelimitError(
                    f"X has {table.shape[1]} features, but {type(self).__name__} is expecting {self.n_features_in_} "
                    f"features as input. Reshape your data to (n, {self.n_features_in_}), or pass a data frame."
                )
            return self.encoding_.transform(table, self.conventions_)
        shape = self.input_shape_
        x = gathered(X, shape[:2] if len(shape) == 3 else None, unequal=True)
        return (
            token_array(x, self.token_columns_)
            if self.token_columns_
            else array_like_training(x, self.estimator_.x_train_)
        )

    def _placed(self) -> Any:
        """The fitted estimator, set to run where this one's settings now say."""
        check_is_fitted(self, "estimator_")
        estimator, kernel = self.estimator_, on_engine(self.estimator_.kernel_, self.engine)
        if estimator.kernel_ != kernel or not self._placement.items() <= estimator.get_params(deep=False).items():
            estimator = copy.copy(estimator).set_params(**self._placement)
            estimator.kernel_ = kernel
        return estimator

    def _judge(self, estimator: Any, y: Array, held_out: HeldOut, found: Found | None, clusters: Array | None) -> Score:
        """Score held-out outputs. After a search, they also correct the estimator's confidence."""
        raise NotImplementedError
