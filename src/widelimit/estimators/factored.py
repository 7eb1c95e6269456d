"""The factored training matrix of a fitted model. It is made on first use, and is no part of what is saved."""

from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np

from widelimit._util.progress import Progress
from widelimit.estimators.factor_cache import FactorCache
from widelimit.estimators.kept_samples import KeptSamples
from widelimit.estimators.posterior import Posterior, cache_key
from widelimit.estimators.regression import Regression
from widelimit.estimators.training_set import TrainingSet


class Factored(KeptSamples):
    ridge_: float
    _unsaved: ClassVar[Collection[str]] = ("_remembered", "_factor_cache")
    _factor_cache: FactorCache | None = None  # only the command line gives one

    @property
    def _factored_ridge(self) -> float:
        return self.ridge_

    @property
    def _costly(self) -> dict[str, Any]:
        """What has been computed since the fit began: the "regression", the "posterior", and what follows from it."""
        kept = self.__dict__.setdefault("_remembered", {})
        if kept.get("client") != self.client:  # the matrix is on another cluster's workers
            kept.clear()
            kept["client"] = self.client
        return kept

    def _forget(self) -> None:
        self.__dict__.pop("_remembered", None)

    def _posterior(self, training: TrainingSet, progress: Progress) -> Posterior:
        if "posterior" not in (kept := self._costly):
            kept["posterior"] = self._new_posterior(training, kept.pop("regression", None), progress is True)
        return kept["posterior"]

    def _new_posterior(self, training: TrainingSet, regression: Regression | None, progress: bool) -> Posterior:
        cache, weights = self._cache, np.tile(self._solved_weights, self._augmentation.rows)
        system = weights, self.centred_, self._factored_ridge
        key = cache_key(training, *system) if cache else None
        if cache and key and regression is None and (numbers := cache.read(key, training.memory)) is not None:
            return Posterior.unpacked(*system, numbers, training.memory - numbers.nbytes)
        regression = regression or self._regression(training.matrix().gram(), progress)
        posterior = Posterior.of(regression, self._factored_ridge, progress)
        if cache and key and (parts := posterior.packed()):
            cache.write(key, parts)
        return posterior

    @property
    def _cache(self) -> FactorCache | None:
        return cache if (cache := self._factor_cache) and cache.takes(len(self._solved_weights)) else None
