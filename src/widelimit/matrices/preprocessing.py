"""Fitting a Gram's preprocessing, once for all who share a store.

ZCA's last bits differ between machines and thread counts. Entries from two such fits must not meet in one matrix.
"""

import copy
from pathlib import Path
from typing import Any

import numpy as np

from widelimit._util.array_files import read_arrays, write_arrays
from widelimit._util.checks import Array
from widelimit._util.errors import DamagedFileError, WidelimitError
from widelimit._util.hashing import OwnStep, data_hash, fit_fingerprint, json_hash, settings_of
from widelimit._util.memory import require
from widelimit.matrices.source import as_step_takes
from widelimit.matrices.store import writing

_FORMAT = "widelimit-preprocessing"
_VERSION = 1


def is_transformer(step: Any) -> bool:
    return hasattr(step, "fit") and hasattr(step, "transform") and not isinstance(step, type)


def is_fitted(step: Any) -> bool:
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    if not is_transformer(step):
        raise WidelimitError(f"preprocess must be a transformer such as ZCA() or Standardize(), not {step!r}.")
    try:
        check_is_fitted(step)
    except NotFittedError:
        return False
    return True


def step_copy(step: Any) -> Any:
    # Our own steps replace their arrays when they are fitted again, so a copy may share them.
    return copy.copy(step) if isinstance(step, OwnStep) else copy.deepcopy(step)


def unfrozen(step: Any) -> Any:
    """A fitted step is never fitted again here, so scikit-learn's wrapper for that adds nothing."""
    from sklearn.frozen import FrozenEstimator

    return step.estimator if isinstance(step, FrozenEstimator) else step


def fitted_step(step: Any, x: Array, store: Path | None, allowed: int) -> Any:
    """A fitted copy of `step`. If it is not fitted yet, it learns from `x`."""
    if step is None:
        return None
    ready = is_fitted(step)
    if not ready:
        given, x = x, as_step_takes(step, x, allowed)
        if isinstance(step, OwnStep):
            needed = step._fit_bytes(x) + (x is not given) * x.nbytes
            require(needed, allowed, f"Fitting {step}", "Allow more memory, or fit it beforehand.")
    step = step_copy(unfrozen(step) if ready else step)
    if store is None:
        return step if ready else step.fit(x)
    if not isinstance(step, OwnStep):
        raise WidelimitError(
            f"A store cannot keep a {type(step).__name__}. Use ZCA or Standardize, or transform first."
        )
    return _shared(step, ready, x, store)


def _shared(step: Any, ready: bool, x: Array, store: Path) -> Any:
    fingerprint = step.fingerprint_ if ready else fit_fingerprint(step, x)
    path = store / "preprocessing" / f"{fingerprint}.safetensors"
    if path.exists():
        try:
            return _restored(step, path, fingerprint)
        except DamagedFileError:
            path.unlink(missing_ok=True)
    state = {name: value for name, value in vars(step if ready else step.fit(x)).items() if name.endswith("_")}
    state.pop("feature_names_in_", None)  # a Gram passes plain arrays
    arrays = {name: value for name, value in state.items() if isinstance(value, np.ndarray)}
    with writing(path, first_wins=True) as temporary:
        write_arrays(temporary, _FORMAT, _VERSION, {name: state[name] for name in state.keys() - arrays.keys()}, arrays)
    return _restored(step, path, fingerprint)


def _restored(step: Any, path: Path, fingerprint: str) -> Any:
    plain, arrays = read_arrays(path, _FORMAT, _VERSION)
    if plain.get("fingerprint_") != fingerprint:
        raise DamagedFileError(f"{path} belongs to other data.")
    vars(step).update(
        {name: tuple(value) if isinstance(value, list) else value for name, value in plain.items()}, **arrays
    )
    return step


def identity(step: Any) -> dict[str, Any] | None:
    """What a manifest records of a fitted step. Its exact bits count, in case the stored fit had to be replaced."""
    if step is None:
        return None
    bits = [
        data_hash(value)
        for _, value in sorted(vars(step).items())
        if np.ndim(value) and np.asarray(value).dtype == float
    ]
    return {
        "type": type(step).__name__,
        "settings": settings_of(step),
        "fit": step.fingerprint_,
        "bits": json_hash(bits),
    }
