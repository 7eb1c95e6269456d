"""What the automatic estimators share: from the settings and the data to a fitted kernel model."""

import copy
import logging
import os
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from widelimit._util.arguments import argument
from widelimit._util.checks import Array, has_edges, of_one_shape, one_of, samples
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import Memory, budget
from widelimit._util.progress import Progress
from widelimit._util.ragged import Ragged
from widelimit._util.rows import SparseRows, dense
from widelimit._util.saved import migrated
from widelimit.auto.averaging import add_members
from widelimit.auto.holding_out import checked_dependence
from widelimit.auto.importance import column_shares
from widelimit.auto.inputs import array_like_training, gathered, token_array, training_array
from widelimit.auto.recipes import STEPS, KernelRecipe, on_engine
from widelimit.auto.table_search import Found, TableSearch, believable_targets, can_average
from widelimit.cluster.connection import cluster_of
from widelimit.data.images.shaping import checked_size
from widelimit.data.preprocessing import ZCA
from widelimit.data.sampling import subsample
from widelimit.data.tables.encoding import TableEncoding
from widelimit.data.tables.spellings import caseless, positions
from widelimit.data.validation import record_shape
from widelimit.estimators.base import given_ridge, given_target
from widelimit.estimators.dependence import Dependence
from widelimit.estimators.factor_cache import FactorCache
from widelimit.estimators.kernel_models import KernelClassifier, KernelRegressor
from widelimit.estimators.leave_one_out import HeldOut
from widelimit.estimators.regression import sample_weights
from widelimit.estimators.scores import Score
from widelimit.estimators.settings import EstimatorWithClient
from widelimit.kernels.flips import Flips
from widelimit.kernels.neural import Kernel
from widelimit.matrices.fitting import fitted_step
from widelimit.matrices.samples import Samples, Step
from widelimit.networks.layers import Layer
from widelimit.planning.fit import plan_kernel_search
from widelimit.solvers.flow import GradientFlow
from widelimit.solvers.interface import check_solver
from widelimit.solvers.system import Solver

_log = logging.getLogger(__name__)
_OF_THE_ESTIMATOR = (
    *("kernel_", "ridge_", "solver_", "preprocess_", "classes_", "flips_", "dual_coef_", "intercept_"),
    *("residual_", "converged_", "history_", "ridge_search_", "y_train_"),
)
_OF_A_FILE = {"target_name_": None, "data_name_": None, "conventions_": (None, None)}


class Prepared(NamedTuple):
    """The checked data, and the estimator that suits it. Nothing costly has happened yet."""

    x: Array  # all the samples, as numbers
    y: Array
    weights: Array
    chosen: Array  # none has weight 0
    encoding: TableEncoding | None
    estimator: Any
    kernel_name: str
    searched_rows: int  # for a table's kernel
    averages: bool  # whether models of learned maps may join it
    token_columns: tuple[str, ...]  # of a data frame
    dependence: Dependence  # of the chosen samples


class AutoModel(EstimatorWithClient):
    _classifies: bool
    flips = False
    input_shape_: tuple[Any, ...]
    n_features_in_: int
    estimator_: Any
    encoding_: TableEncoding | None
    kernel_name_: str
    held_out_: Score | None
    training_rows_: Array | None
    token_columns_: tuple[str, ...]
    dependence_: tuple[Array | None, Array | None]  # each fitted sample's group and rank in the order, if it has them
    target_name_: str | None  # the command line gives these three
    data_name_: str | None
    conventions_: tuple[str | None, ...]
    _added: ClassVar = {
        "keep": (),
        "training_rows_": None,
        "token_columns_": (),
        "dependence_": (None, None),
        **_OF_A_FILE,
    }
    _unsaved: ClassVar = ("_factor_cache",)
    _factor_cache: FactorCache | None = None  # for the estimator of a fit

    def __init__(
        self,
        *,
        net: str | Layer | None = None,
        activation: Layer | None = None,
        kind: str | None = None,
        features: int | None = None,
        width: int | None = None,
        patches: bool = False,
        preprocess: str = "auto",
        size: int | tuple[int, int] | None = None,
        keep: Sequence[str] = (),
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

    def __getattr__(self, name: str) -> Any:
        if name in _OF_THE_ESTIMATOR and "estimator_" in vars(self):
            return getattr(self.estimator_, name)
        if name == "feature_names_in_" and (encoding := vars(self).get("encoding_")) and encoding.named:
            return np.array(encoding.all_names, object)
        if name == "feature_importances_" and "estimator_" in vars(self) and self._has_columns:
            return self.__dict__.setdefault(name, self._importances())  # on first use, since most fits never ask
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
        """`X` is a data frame, an array of rows or images, or a list of images. What it chooses, it logs.

        `groups` names each sample's group, such as its patient, and `order` gives its date or number in time. The
        choices, `held_out_` and the intervals then hold out whole groups, or the latest samples.
        """
        job = self._prepared(X, y, sample_weight, groups, order)
        estimator, encoding, name, found = job.estimator, job.encoding, job.kernel_name, None
        # Samples of weight 0 are passed on, so that their classes are known.
        rows = np.union1d(job.chosen, np.flatnonzero(job.weights == 0))
        x, y, weights = (_taken(part, rows) for part in (job.x, job.y, job.weights))
        used, flows = np.flatnonzero(weights), isinstance(self.solver, GradientFlow)
        if encoding and self.preprocess == "auto" and not self._classifies:
            y = y.copy()
            y[used] = believable_targets(x[used], self._as_numbers(y[used]), weights[used]).reshape(y[used].shape)
        if encoding and job.searched_rows:
            encoding, x = self._with_helpful_text(job, encoding, x, y, weights)
            found = self._search(job, self._table_search(job, encoding, x, y, weights), progress is True)
            x, encoding, name = x * found.tuning.weights, encoding.weighted(found.tuning.weights), found.tuning.name
            name += ", exact" if isinstance(estimator.kernel, Kernel) else ", by random features"
            _log.info("%s chose %s.", "The search" if job.dependence else "Leave-one-out", name)
        elif estimator.preprocess is not None:
            seen = _taken(job.x, np.flatnonzero(job.weights))
            estimator.preprocess = self._suited(estimator.preprocess, seen, len(used))
        matrix, distinct = estimator._shaped_like(x)._task(x, y, weights)
        estimator._fit(matrix, distinct._replace(dependence=job.dependence), progress)
        if found and found.members:
            add_members(estimator, found.members)
            name += f", averaged with learned {', '.join(f'{one.name} ({one.share:.0%})' for one in found.members)}"
            _log.info("Kernel: %s.", name)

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
        self.__dict__.update(_OF_A_FILE, dependence_=(None, None))
        self.__dict__.pop("feature_importances_", None)

    def most_similar(self, X: object, count: int = 5, *, progress: Progress = None) -> tuple[Array, Array]:
        """As `KernelRegressor.most_similar`. After a `limit`, `training_rows_[rows]` are their places in X."""
        return self._placed().most_similar(self._inputs(X), count, progress=progress)

    @property
    def _may_search(self) -> bool:
        return self.net is None and not self.features and self.preprocess == "auto"

    @property
    def _kept(self) -> Sequence[str]:
        return [self.keep] if isinstance(self.keep, str) else self.keep

    @property
    def _dependence(self) -> Dependence:
        return Dependence(*self.dependence_)

    @property
    def _has_columns(self) -> bool:
        """Whether it was fitted to the rows of a dense table, and still has them."""
        x, kept = self.estimator_.x_train_, self.training_rows_ is not None and self.y_train_ is not None
        return kept and isinstance(x, np.ndarray) and x.ndim == 2 and len(x) > 1 and not self._recipe.embeds

    def _importances(self) -> Array:
        sources = self.encoding_.sources if self.encoding_ else np.arange(self.n_features_in_)
        targets = self._as_numbers(self.y_train_)
        return column_shares(self._placed(), targets, sources, self.n_features_in_, self._dependence, self.seed)

    def _ranked_importances(self) -> dict[str, float]:
        """By the columns' names, with the largest first. It is empty if there are none."""
        shares = getattr(self, "feature_importances_", np.empty(0))
        names = self.encoding_.all_names if self.encoding_ else range(len(shares))
        return {str(names[at]): float(shares[at]) for at in np.argsort(-shares, kind="stable")}

    @property
    def _recipe(self) -> KernelRecipe:
        return KernelRecipe(**{field.name: getattr(self, field.name) for field in fields(KernelRecipe)})

    def _check_settings(self) -> None:
        self._recipe  # noqa: B018
        one_of("preprocess", self.preprocess, ("auto", *STEPS))
        check_solver(self.solver)
        cluster_of(self.client, self.memory)
        given_ridge(self.ridge)

    def _prepared(
        self,
        X: object,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: object = None,
        order: object = None,
    ) -> Prepared:
        self._check_settings()
        recipe, size = self._recipe, checked_size(self.size)
        x, targets = gathered(X, size, unequal=recipe.keeps_sizes), self._targets(given_target(self, y))
        recipe = recipe.for_graphs() if has_edges(x) else recipe
        if x.ndim and len(x) != len(targets):
            raise WidelimitError(f"X has {len(x):,} samples and y has {len(targets):,}. Give each sample one target.")
        if self.flips and x.ndim < 3:
            raise WidelimitError(f"{argument('flips', True)} is for classifying images. Leave it out.")
        if (x.ndim == 2 or has_edges(x)) and (size or recipe.patches):
            option = argument("size") if size else argument("patches", True)
            raise WidelimitError(
                f"{option} needs images, and {'these are graphs' if has_edges(x) else 'this is a table'}. Leave it out."
            )
        if (tokens := x.ndim == 2 and recipe.embeds) and self.preprocess not in ("auto", "none"):
            raise WidelimitError(f"Tokens cannot be preprocessed. Leave out {argument('preprocess')}.")
        as_given = tokens or isinstance(x, SparseRows | Ragged)
        searches = x.ndim == 2 and not as_given and self._may_search
        encoding, weights = None, sample_weights(sample_weight, len(targets))
        names = tuple(name for name in getattr(x, "columns", ()) if isinstance(name, str)) if tokens else ()
        if as_given:
            x = token_array(x)
        elif searches or isinstance(x, pd.DataFrame) or (x.ndim == 2 and _needs_encoding(x)):
            witnesses = targets if self._classifies else self._as_numbers(targets)
            encoding = TableEncoding.learn(
                x, self._kept, weights, witnesses if self.preprocess == "auto" else None, tries_text=searches
            )
            x = samples("X", encoding.transform(x, warn=False))
        else:
            x = training_array(x, size, may_be_grey=recipe.convolves, shrink=recipe.convolves)
        chosen = np.flatnonzero(weights)
        chosen = chosen[subsample(targets[chosen], self.limit or len(x), seed=self.seed, stratify=self._classifies)]
        _log.info("Using %s of %s samples of shape %s.", f"{len(chosen):,}", f"{len(x):,}", x.shape[1:])
        if dependence := checked_dependence(groups, order, len(x), chosen):
            _log.info("Holding out %s.", dependence)

        kernel, name, step, reason = recipe.choose(x, len(chosen), Flips.asked(self.flips, x).views)
        step = self.preprocess if self.preprocess != "auto" else "none" if encoding or as_given else step
        if reason:
            net, limit = argument("net"), argument("limit")
            _log.info("%s %s asks for an exact kernel, and %s for fewer samples.", reason, net, limit)
        _log.info("Kernel: %s.", name if not searches else f"{name}, after a search" if reason else "by a search")
        if not encoding or step != "none":
            _log.info("Preprocessing: %s.", step)
        if step == "zca":
            of_one_shape("X", x, "ZCA")
        settings = {"ridge": self.ridge, "solver": self.solver, **self._placement}
        settings |= {"preprocess": recipe.step(step)} | ({"flips": self.flips} if self._classifies else {})
        estimator = (KernelClassifier if self._classifies else KernelRegressor)(kernel, **settings)
        estimator._factor_cache = self._factor_cache
        searched_rows = plan_kernel_search(len(chosen), budget(self.memory)) * searches
        averages = searches and recipe.is_open and self.ridge == "auto" and self.solver is None and not dependence
        averages = averages and can_average(len(chosen), x.shape[1], budget(self.memory))
        return Prepared(
            x, targets, weights, chosen, encoding, estimator, name, searched_rows, averages, names, dependence
        )

    def _suited(self, step: Step, x: Array, fitted: int) -> Step | None:
        """The preprocessing for the samples `x`, of which the model is `fitted` to so many."""
        if isinstance(step, ZCA) and (eps := step._steady_eps(x)) != step.eps:
            _log.info("%s samples are too few to whiten fully, so ZCA's eps is %g.", f"{len(x):,}", eps)
            step.eps = eps
        if fitted == len(x):
            return step
        _log.info("Fitting the preprocessing to all %s samples.", f"{len(x):,}")  # it needs no labels and no kernel
        return fitted_step(step, Samples(Flips.asked(self.flips, x).all_views(x)), None, budget(None))

    def _table_search(self, job: Prepared, encoding: TableEncoding, x: Array, y: Array, weights: Array) -> TableSearch:
        x, y, weights = (_taken(part, np.flatnonzero(weights)) for part in (x, y, weights))
        job.estimator._require_targets(len(y), len(np.unique(y)) if self._classifies else y[0].size)
        kind, ridge = self.kind if isinstance(job.estimator.kernel, Kernel) else "nngp", given_ridge(self.ridge)
        return TableSearch(
            x,
            self._as_numbers(y),
            weights,
            encoding.groups,
            self.activation,
            kind,
            ridge,
            job.dependence,
            job.averages,
            self._classifies,
        )

    def _with_helpful_text(
        self, job: Prepared, encoding: TableEncoding, x: Array, y: Array, weights: Array
    ) -> tuple[TableEncoding, Array]:
        """Each column of free text must earn its place, unless `keep` names it."""
        kept = {encoding.all_names[at] for at in positions(self._kept, encoding.all_names, caseless)}
        for name in [name for name in encoding.text_names if name not in kept]:
            smaller, left = encoding.without_text(name)
            if not left.any() or self._table_search(job, encoding, x, y, weights).needs(
                left, job.searched_rows, self.seed
            ):
                _log.info("Using the free text in %s, as n-grams.", name)
                continue
            if name not in smaller.names:
                _log.warning("Dropping %s: its text does not help. Name it with %s to keep it.", name, argument("keep"))
            encoding, x = smaller, x[:, left]
        return encoding, x

    def _search(self, job: Prepared, search: TableSearch, progress: Progress) -> Found:
        """Give the estimator the best kernel and its ridge."""
        found, kernel = search.run(job.searched_rows, self.seed, progress), job.estimator.kernel
        exact = isinstance(kernel, Kernel)
        best = found.tuning.kernel
        job.estimator.kernel = on_engine(best, self.engine) if exact else replace(kernel, net=best.net)
        if not isinstance(self.solver, GradientFlow):
            job.estimator.ridge = found.ridge
        return found

    def _inputs(self, X: object) -> Array:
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

    @property
    def _placement(self) -> dict[str, Any]:
        return {"store": self.store, "client": self.client, "memory": self.memory}

    def _placed(self) -> Any:
        """The fitted estimator, set to run where this one's settings now say."""
        check_is_fitted(self, "estimator_")
        estimator, kernel = self.estimator_, on_engine(self.estimator_.kernel_, self.engine)
        if estimator.kernel_ != kernel or not self._placement.items() <= estimator.get_params(deep=False).items():
            estimator = copy.copy(estimator).set_params(**self._placement)
            estimator.kernel_ = kernel
        return estimator

    def _targets(self, y: ArrayLike) -> Array:
        raise NotImplementedError

    def _as_numbers(self, y: Array) -> Array:
        raise NotImplementedError

    def _judge(self, estimator: Any, y: Array, held_out: HeldOut, found: Found | None, clusters: Array | None) -> Score:
        """Score held-out outputs. After a search, they also correct the estimator's confidence."""
        raise NotImplementedError


def _taken(values: Array, rows: Array) -> Array:
    """`rows` are sorted and distinct. All of them need no copy."""
    return values if len(rows) == len(values) else values[rows]


def _needs_encoding(rows: Array) -> bool:
    return rows.dtype.kind in "OUSM" or (rows.dtype.kind == "f" and bool(np.isnan(rows).any()))
