"""An estimator's nested settings, such as `kernel__sigma`, and what copying or changing them keeps."""

import copy
import dataclasses
import numbers
from typing import Any, Self

from sklearn.base import clone

from widelimit._util.errors import WidelimitError
from widelimit.estimators.on_cluster import EstimatorWithClient
from widelimit.matrices.fitting import is_fitted, is_transformer, step_copy


class EstimatorWithParts(EstimatorWithClient):
    """What its kernel and its preprocessing have learned beforehand is a setting, and no result of `fit`."""

    kernel: Any
    preprocess: Any

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The settings, with those of the kernel and the solver as `kernel__sigma` and the like."""
        params = super().get_params(deep)
        for name in ("kernel", "solver") if deep else ():
            params |= _nested_settings(name, params[name])
        return params

    def set_params(self, **params: Any) -> Self:
        """Kernels and solvers are frozen, so a setting such as `kernel__sigma` replaces them.

        A fitted kernel or step whose settings change is replaced by one that has still to be fitted.
        """
        for name in ("kernel", "solver"):
            value = params.get(name, getattr(self, name))
            if changes := {key: params.pop(key) for key in _nested_settings(name, value) if key in params}:
                params[name] = _with_settings(name, value, changes)
            nested = [key for key in params if key.startswith(f"{name}__")]
            if nested and not hasattr(value, "set_params"):
                raise WidelimitError(f"{nested[0]} is not a setting of the {name} {value!r:.80}.")
        step = params.get("preprocess", self.preprocess)
        if hasattr(step, "get_params") and _has_learned(step):
            current = {f"preprocess__{name}": value for name, value in step.get_params().items()}
            if any(not _same(params[key], current[key]) for key in params.keys() & current.keys()):
                params["preprocess"] = clone(step)
        return super().set_params(**params)

    def __sklearn_clone__(self) -> Self:
        copied = super().__sklearn_clone__()
        if hasattr(self.kernel, "get_params"):  # scikit-learn has reset it, and no fit would teach it again
            copied.kernel = copy.deepcopy(self.kernel)
        if _has_learned(self.preprocess):
            copied.preprocess = step_copy(self.preprocess)
        return copied


def _has_learned(step: Any) -> bool:
    return is_transformer(step) and is_fitted(step)


def _same(first: Any, second: Any) -> bool:
    plain = all(isinstance(value, numbers.Real | str | tuple) for value in (first, second))
    return first is second or (plain and bool(first == second))


def _nested_settings(name: str, value: Any) -> dict[str, Any]:
    settings = {f"{name}__{field}": getattr(value, field) for field in _settings_of(value)}
    inner = f"{name}__kernel"
    return settings | (_nested_settings(inner, settings[inner]) if inner in settings else {})


def _with_settings(name: str, value: Any, changes: dict[str, Any]) -> Any:
    own = {field: changes[key] for field in _settings_of(value) if (key := f"{name}__{field}") in changes}
    if any(key.startswith(f"{name}__kernel__") for key in changes):
        own["kernel"] = _with_settings(f"{name}__kernel", own.get("kernel", value.kernel), changes)
    changed = dataclasses.replace(value, **own)  # it lacks what `value` has learned
    return value if all(_same(getattr(changed, field), getattr(value, field)) for field in own) else changed


def _settings_of(value: Any) -> list[str]:
    frozen_value = dataclasses.is_dataclass(value) and not isinstance(value, type) and not hasattr(value, "get_params")
    return [field.name for field in dataclasses.fields(value) if field.init] if frozen_value else []
