"""An automatic model whose training samples are distilled from the data."""

import logging
import math
from typing import Any, NamedTuple

import numpy as np

from widelimit._util.checks import Array, of_one_shape
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import budget
from widelimit.analysis.distillation.descent import distill
from widelimit.auto.base import AutoModel
from widelimit.auto.inputs import gathered, training_array
from widelimit.auto.preparing import Prepared
from widelimit.auto.recipes import SMALLEST_IMAGE
from widelimit.data.images.shaping import checked_size
from widelimit.data.preprocessing import ZCA
from widelimit.estimators import scores
from widelimit.estimators.kernel_models import KernelRegressor
from widelimit.matrices.fitting import fitted_step
from widelimit.matrices.samples import Samples

_log = logging.getLogger(__name__)
_MOST_HELD_OUT, _HELD_OUT_SHARE = 2000, 0.1
_STEPS = 1000


class Distilled(NamedTuple):
    x: Array
    y: Array  # the model is fitted to these, less its intercept
    labels: Array | None  # the class from which each sample started
    steps: int


def fit_distilled(model: AutoModel, X: Any, y: Array, count: int, steps: int | None, **options: Any) -> Distilled:
    """Fit `model` to `count` synthetic samples, or to so many for each class. The `options` are those of `distill`."""
    job = _prepared(model, X, y)
    x, estimator = of_one_shape("X", job.x, "Distilling"), job.estimator
    classes, numbers = np.unique(job.y, return_inverse=True) if model._classifies else (None, np.zeros(len(x), int))
    size, steps = count * (1 if classes is None else len(classes)), _STEPS if steps is None else steps
    used, held = _split(numbers, size, model.seed)
    if isinstance(estimator.preprocess, ZCA):
        # The mean variance. Fuller whitening spreads the descent over faint directions, which it is too short to learn.
        estimator.preprocess.eps = 1 / x[0].size
    step: Any = estimator.preprocess and model._suited(estimator.preprocess, x, len(x))
    step = fitted_step(step, Samples(x), None, budget(model.memory))
    # No sample is then spent on a constant.
    mean = 0.0 if model._classifies else job.y[used].mean(axis=0)
    _log.info("Distilling %s samples into %s, in %s steps.", f"{len(used):,}", f"{size:,}", f"{steps:,}")
    shared = {"ridge": model.ridge, "preprocess": step, "memory": model.memory}
    targets = job.y[used] - mean if classes is None else numbers[used]
    small, wanted = distill(estimator.kernel, x[used], targets, size, steps=steps, seed=model.seed, **shared, **options)

    fitted = KernelRegressor(estimator.kernel, fit_intercept=False, **shared).fit(small, wanted)
    outputs = np.asarray(fitted.predict(x[held])) + mean
    if classes is None:
        estimator, labels, model.held_out_ = fitted, None, scores.error_score(job.y[held], outputs)
        estimator.intercept_, estimator.y_train_, estimator.scale_ = fitted.intercept_ + mean, wanted + mean, None
    else:
        estimator.set_params(fit_intercept=False, **shared).fit(small, labels := classes.repeat(count))
        estimator.dual_coef_, model.held_out_ = (
            fitted.dual_coef_,
            scores.accuracy_score(numbers[held], outputs.argmax(1)),
        )
        estimator.sharpness_ = scores.best_sharpness(outputs, job.y[held, None] == classes, np.ones(len(held)))
    estimator.distilled_ = True
    model._keep(estimator, job.encoding, f"{job.kernel_name}, on distilled samples", small, None, ())
    return Distilled(small, wanted + mean, labels, steps)


def _prepared(model: AutoModel, X: Any, y: Array) -> Prepared:
    """Unless the user has named one, with a network whose gradient is cheap."""
    if model.net is None:
        size = checked_size(model.size)
        if (X := of_one_shape("X", gathered(X, size), "Distilling")).ndim > 2:
            X = training_array(X, size, may_be_grey=True, shrink=True)
        side = min(X.shape[1:3]) if X.ndim == 4 else 0
        model.net = f"convnet{max(1, round(math.log2(side / SMALLEST_IMAGE)))}" if side >= SMALLEST_IMAGE else "mlp"
    return model._prepared(X, y)


def _split(numbers: Array, size: int, seed: int) -> tuple[Array, Array]:
    """The rows to distil, which have every class, and those that then judge the result."""
    order = np.random.default_rng(seed).permutation(len(numbers))
    spare = np.delete(order, np.unique(numbers[order], return_index=True)[1])
    held = spare[: min(_MOST_HELD_OUT, math.ceil(_HELD_OUT_SHARE * len(numbers)))]
    if size > len(numbers) - max(len(held), 1):
        raise WidelimitError(f"Cannot distil {len(numbers):,} samples into {size:,} and hold some out. Ask for fewer.")
    return np.setdiff1d(order, held), np.sort(held)
