"""Fitting a matrix's preprocessing and its kernel, once for all who share a store.

The last bits of a fit differ between machines and thread counts. Entries from two fits must not meet in one matrix.
"""

import copy
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError, explained
from widelimit._util.hashing import json_hash
from widelimit._util.memory import require
from widelimit._util.ragged import Ragged
from widelimit.kernels.algebra import CompoundKernel
from widelimit.kernels.base import BaseKernel, LearningKernel
from widelimit.matrices.samples import OwnStep, Samples, Step, as_step_takes, is_unaltered
from widelimit.matrices.store import shared_fit


def is_transformer(step: object) -> TypeGuard[Step]:
    return hasattr(step, "fit") and hasattr(step, "transform") and not isinstance(step, type)


def is_fitted(step: object) -> bool:
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    if not is_transformer(step):
        raise WidelimitError(f"preprocess must be a transformer such as ZCA() or Standardize(), not {step!r}.")
    try:
        check_is_fitted(step)
    except NotFittedError:
        return False
    return True


def step_copy(step: Step) -> Step:
    # Our own steps replace their arrays when they are fitted again, so a copy may share them.
    return copy.copy(step) if isinstance(step, OwnStep) else copy.deepcopy(step)


def unfrozen(step: Any) -> Any:
    """A fitted step is never fitted again here, so scikit-learn's wrapper for that adds nothing."""
    from sklearn.frozen import FrozenEstimator

    return step.estimator if isinstance(step, FrozenEstimator) else step


def fitted_step(step: Step | None, samples: Samples, store: Path | None, allowed: int) -> Step | None:
    """A fitted copy of `step`. If it is not fitted yet, it learns from the raw samples."""
    if step is None:
        return None
    ready = is_fitted(step)
    step = step_copy(unfrozen(step) if ready else step)
    x = samples.raw if ready else as_step_takes(step, samples.raw, allowed)
    if not isinstance(step, OwnStep):
        if store is not None:
            raise WidelimitError(
                f"A store cannot keep a {type(step).__name__}. Use ZCA or Standardize, or transform first."
            )
        cause = f"{type(step).__name__} could not be fitted to graphs or samples of unequal size"
        errors = (ValueError, TypeError) if isinstance(samples.raw, Ragged) else ()
        with explained(cause, "Use a step that takes a list of them.", *errors, kind=WidelimitError):
            return step if ready else step.fit(x)
    if ready:
        return _shared(step, None, store) if store else step
    needed = step._fit_bytes(x) + (x is not samples.raw) * x.nbytes
    require(needed, allowed, f"Fitting {step}", "Allow more memory, or fit it beforehand.")
    samples = samples if x is samples.raw else Samples(x)
    return _shared(step, samples, store) if store else _fit(step, samples)


def _fit(step: Step, samples: Samples) -> Any:
    return step._fit_checked(samples.raw, samples.hash) if is_unaltered(step) else step.fit(samples.raw)


def _shared(step: Any, samples: Samples | None, store: Path) -> Step:
    """The store's fit of an `OwnStep`, which has still to learn from `samples` if there are any."""

    def fitted_state() -> tuple[object, dict[str, Array]]:
        fitted = _fit(step, samples) if samples else step
        state = {name: value for name, value in vars(fitted).items() if name.endswith("_")}
        state.pop("feature_names_in_", None)  # a Gram passes plain arrays
        arrays = {name: value for name, value in state.items() if isinstance(value, np.ndarray)}
        return {name: state[name] for name in state.keys() - arrays.keys()}, arrays

    key = step._fingerprint_for(samples.hash) if samples else step.fingerprint_
    plain, arrays = shared_fit(store, "preprocessing", key, lambda found: found.get("fingerprint_"), fitted_state)
    vars(step).update({name: tuple(value) if isinstance(value, list) else value for name, value in plain.items()})
    vars(step).update(arrays)
    return step


def learning_bytes(kernel: BaseKernel, x: Array) -> int:
    if isinstance(kernel, CompoundKernel):
        return max(learning_bytes(part, x) for part in kernel._parts)
    return kernel._learning_bytes(x) if isinstance(kernel, LearningKernel) else 0


def fitted_kernel(kernel: BaseKernel, samples: Samples, store: Path | None, allowed: int) -> BaseKernel:
    """`kernel` itself, unless a part of it has still to learn from the preprocessed samples."""

    def fitted(leaf: BaseKernel) -> BaseKernel:
        if not isinstance(leaf, LearningKernel) or leaf._learned:
            return leaf

        def learn() -> dict[str, Array]:
            return leaf._learn(samples.part(leaf._examples(samples.raw)), allowed)

        if store is None:
            return leaf._with(learn())
        key = json_hash([repr(leaf), samples.hash, samples.step_identity])
        return leaf._with(shared_fit(store, "filters", key, str, lambda: (key, learn()))[1])

    return kernel._with_leaves(fitted)
