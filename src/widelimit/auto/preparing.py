"""From the settings of an automatic model and the user's data to a job, before anything costly happens."""

import logging
import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from widelimit._util.arguments import argument
from widelimit._util.checks import Array, has_edges, of_one_shape, one_of, samples
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import Memory, budget
from widelimit._util.progress import Progress
from widelimit._util.ragged import Ragged
from widelimit._util.rows import SparseRows
from widelimit.auto.backbones import Backbone, Embedder, as_pictures
from widelimit.auto.holding_out import checked_dependence
from widelimit.auto.inputs import gathered, token_array, training_array
from widelimit.auto.recipes import STEPS, KernelRecipe
from widelimit.auto.table_plan import TablePlan, plan_table
from widelimit.cluster.connection import cluster_of
from widelimit.data.images.shaping import checked_size
from widelimit.data.preprocessing import ZCA
from widelimit.data.sampling import subsample
from widelimit.data.tables.encoding import TableEncoding
from widelimit.estimators.base import given_ridge, given_target
from widelimit.estimators.dependence import Dependence
from widelimit.estimators.factor_cache import FactorCache
from widelimit.estimators.kernel_models import KernelClassifier, KernelRegressor
from widelimit.estimators.regression import sample_weights
from widelimit.estimators.settings import EstimatorWithClient
from widelimit.kernels.augmentation import Augmentation
from widelimit.kernels.composed import Composed
from widelimit.matrices.fitting import fitted_step
from widelimit.matrices.samples import Samples, Step
from widelimit.networks.layers import Layer
from widelimit.solvers.interface import check_solver
from widelimit.solvers.system import Solver

_log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    """The checked data, and the estimator that suits it."""

    x: Array  # all the samples, as numbers
    y: Array
    weights: Array
    chosen: Array  # none has weight 0
    encoding: TableEncoding | None
    estimator: Any
    kernel_name: str
    table: TablePlan
    token_columns: tuple[str, ...]  # of a data frame
    dependence: Dependence  # of the chosen samples
    embedder: Embedder | None  # with one, `x` is pictures, and the estimator takes their features

    def fit(self, x: Array, y: Array, weights: Array, dependence: Dependence, progress: Progress) -> None:
        matrix, distinct = self.estimator._shaped_like(x)._task(x, y, weights)
        self.estimator._fit(matrix, distinct._replace(dependence=dependence), progress)


class _Encoded(NamedTuple):
    x: Array  # numbers, or a backbone's pictures
    is_final: bool  # it then gets no preprocessing, unless the user asks for some
    encoding: TableEncoding | None = None
    searches: bool = False  # whether a search will choose its kernel
    token_columns: tuple[str, ...] = ()


class AutoSettings(EstimatorWithClient):
    _classifies: bool
    flips = False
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
        backbone: Backbone | None = None,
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

    @property
    def _may_search(self) -> bool:
        return self.net is None and not self.features and self.preprocess == "auto"

    @property
    def _copies(self) -> int:
        return getattr(self, "augment", 0)  # only a classifier has the setting

    @property
    def _kept(self) -> Sequence[str]:
        return [self.keep] if isinstance(self.keep, str) else self.keep

    @property
    def _placement(self) -> dict[str, Any]:
        return {"store": self.store, "client": self.client, "memory": self.memory}

    @property
    def _recipe(self) -> KernelRecipe:
        return KernelRecipe(**{field.name: getattr(self, field.name) for field in fields(KernelRecipe)})

    def _check_settings(self) -> None:
        self._recipe  # noqa: B018
        one_of("preprocess", self.preprocess, ("auto", *STEPS))
        if self.backbone is not None and (self.size is not None or self.preprocess not in ("auto", "none")):
            other = argument("preprocess") if self.size is None else argument("size")
            raise WidelimitError(f"{argument('backbone')} resizes and normalizes images itself. Leave out {other}.")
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
        x = gathered(X, size, unequal=recipe.keeps_sizes) if self.backbone is None else as_pictures(X)
        targets = self._targets(given_target(self, y))
        recipe = recipe.for_graphs() if has_edges(x) else recipe
        self._check_data(x, targets, recipe)
        weights = sample_weights(sample_weight, len(targets))
        encoded = self._encoded(x, targets, weights, recipe)
        x, encoding, chosen = encoded.x, encoded.encoding, np.flatnonzero(weights)
        chosen = chosen[subsample(targets[chosen], self.limit or len(x), seed=self.seed, stratify=self._classifies)]
        shape = "any size" if None in x.shape else f"shape {x.shape[1:]}"
        _log.info("Using %s of %s samples of %s.", f"{len(chosen):,}", f"{len(x):,}", shape)
        if dependence := checked_dependence(groups, order, len(x), chosen):
            _log.info("Holding out %s.", dependence)

        table = TablePlan()
        if encoding and encoded.searches:  # free text may yet be dropped
            free = recipe.is_open and self.ridge == "auto" and self.solver is None
            sizes = len(chosen), x.shape[1] - encoding.text_width, budget(self.memory)
            table = plan_table(*sizes, free=free, ordered=dependence.order is not None)
        count = table.searched_rows if table.is_large else len(chosen)
        estimator, name, embedder = self._chosen_model(encoded, count, recipe)
        tokens = encoded.token_columns
        return Prepared(x, targets, weights, chosen, encoding, estimator, name, table, tokens, dependence, embedder)

    def _check_data(self, x: Any, targets: Array, recipe: KernelRecipe) -> None:
        """Against the targets and the settings."""
        if x.ndim and len(x) != len(targets):
            raise WidelimitError(f"X has {len(x):,} samples and y has {len(targets):,}. Give each sample one target.")
        if (self.flips or self._copies) and x.ndim < 3:
            option = argument("flips", True) if self.flips else argument("augment")
            raise WidelimitError(f"{option} is for classifying images. Leave it out.")
        if (x.ndim == 2 or has_edges(x)) and (self.size or recipe.patches):
            option = argument("size") if self.size else argument("patches", True)
            raise WidelimitError(
                f"{option} needs images, and {'these are graphs' if has_edges(x) else 'this is a table'}. Leave it out."
            )
        if x.ndim == 2 and recipe.embeds and self.preprocess not in ("auto", "none"):
            raise WidelimitError(f"Tokens cannot be preprocessed. Leave out {argument('preprocess')}.")

    def _encoded(self, x: Any, targets: Array, weights: Array, recipe: KernelRecipe) -> _Encoded:
        if x.ndim == 2 and recipe.embeds:
            names = tuple(name for name in getattr(x, "columns", ()) if isinstance(name, str))
            return _Encoded(token_array(x), is_final=True, token_columns=names)
        if isinstance(x, SparseRows | Ragged):
            return _Encoded(samples("X", x), is_final=True)
        searches = x.ndim == 2 and self._may_search
        if searches or isinstance(x, pd.DataFrame) or (x.ndim == 2 and _needs_encoding(x)):
            witnesses = targets if self._classifies else self._as_numbers(targets)
            encoding = TableEncoding.learn(
                x, self._kept, weights, witnesses if self.preprocess == "auto" else None, tries_text=searches
            )
            x = samples("X", encoding.transform(x, warn=False))
            return _Encoded(x, is_final=True, encoding=encoding, searches=searches)
        if self.backbone is None:
            x = training_array(x, checked_size(self.size), may_be_grey=recipe.convolves, shrink=recipe.convolves)
        return _Encoded(x, is_final=False)

    def _chosen_model(self, encoded: _Encoded, count: int, recipe: KernelRecipe) -> tuple[Any, str, Embedder | None]:
        """The estimator that is to solve `count` of the samples, its name, and what gives it its features."""
        x, augmentation = encoded.x, Augmentation.asked(self.flips, self._copies, encoded.x)
        embedder = None if self.backbone is None else Embedder.asked(self.backbone, augmentation)
        freely = self.preprocess == self.engine == "auto"  # otherwise the user has an exact kernel in mind
        room = budget(self.memory) if freely else None
        kernel, name, step, reason = recipe.choose(x, count, augmentation.pairs, room)
        if isinstance(kernel, Composed) and x.shape[-1] == 3 and self._classifies and not self.flips:
            _log.info("If mirroring keeps an image's class, %s gains a little, at no cost.", argument("flips", True))
        name = f"{embedder.backbone.name} under {name}" if embedder else name
        step = self.preprocess if self.preprocess != "auto" else "none" if encoded.is_final else step
        if reason:
            _log.info("%s", reason)
        if encoded.searches:
            _log.info("Trying kernels%s, to see which predicts best.", f" such as {name}" if reason else "")
        else:
            _log.info("Kernel: %s.", name)
        if not encoded.encoding or step != "none":
            _log.info("Preprocessing: %s.", step)
        if step == "zca":
            of_one_shape("X", x, "ZCA")
        settings = {"ridge": self.ridge, "solver": self.solver, "preprocess": recipe.step(step), **self._placement}
        settings |= {"flips": self.flips, "augment": self._copies} if self._classifies and not embedder else {}
        estimator = (KernelClassifier if self._classifies else KernelRegressor)(kernel, **settings)
        estimator._factor_cache = self._factor_cache
        return estimator, name, embedder

    def _suited(self, step: Step, x: Array, fitted: int) -> Step | None:
        """The preprocessing for the samples `x`, of which the model is `fitted` to so many."""
        if isinstance(step, ZCA) and (eps := step._steady_eps(x)) != step.eps:
            _log.info("%s samples are too few to whiten fully, so ZCA's eps is %g.", f"{len(x):,}", eps)
            step.eps = eps
        if fitted == len(x):
            return step
        _log.info("Fitting the preprocessing to all %s samples.", f"{len(x):,}")  # it needs no labels and no kernel
        return fitted_step(step, Samples(Augmentation.asked(self.flips, 0, x).all_views(x)), None, budget(None))

    def _targets(self, y: ArrayLike) -> Array:
        raise NotImplementedError

    def _as_numbers(self, y: Array) -> Array:
        raise NotImplementedError


def taken(values: Array, rows: Array) -> Array:
    """`rows` are sorted and distinct. All of them need no copy."""
    return values if len(rows) == len(values) else values[rows]


def _needs_encoding(rows: Array) -> bool:
    return rows.dtype.kind in "OUSM" or (rows.dtype.kind == "f" and bool(np.isnan(rows).any()))
