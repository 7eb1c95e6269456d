"""An estimator's settings, nested ones such as `kernel__sigma` too, and what copying or changing them keeps."""

import copy
import dataclasses
import numbers
import operator
from collections.abc import Iterator
from typing import Any, Self, TypeGuard

from sklearn.base import BaseEstimator, clone

from widelimit._util.errors import WidelimitError
from widelimit._util.saved import Saved
from widelimit.kernels.algebra import KernelProduct, KernelSum, ScaledKernel
from widelimit.kernels.base import KernelLike
from widelimit.kernels.neural import Kernel
from widelimit.matrices.fitting import is_fitted, is_transformer, step_copy
from widelimit.matrices.samples import Step
from widelimit.networks.layers import Layer
from widelimit.networks.presets import mlp
from widelimit.networks.settings import settings_of, with_settings

DEFAULT_KERNEL = Kernel(mlp(3))


class EstimatorWithClient(Saved, BaseEstimator):
    """A clone shares the client. A pickle or a copy keeps it only if it is an address."""

    client: object = None

    def _keep_settings(self, arguments: dict[str, object]) -> None:
        for name in (name for name in arguments if name != "self"):
            setattr(self, name, arguments[name])

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "client": self.client if isinstance(self.client, str) else None}

    def __sklearn_clone__(self) -> Self:
        clone = BaseEstimator.__sklearn_clone__(copy.copy(self))
        clone.client = self.client
        return clone


class EstimatorWithParts(EstimatorWithClient):
    """What its kernel and its preprocessing have learned beforehand is a setting, and no result of `fit`."""

    kernel: KernelLike | str | None
    preprocess: Step | None

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The settings.

        Args:
            deep: Add those of the kernel, the solver and the preprocessing, as `kernel__sigma` and the like.

        Returns:
            Their values by name.
        """
        params = super().get_params(deep)
        for name in ("kernel", "solver") if deep else ():
            params |= {key: value for key, _, value in _nested_settings(name, name, params[name])}
        return params

    def set_params(self, **params: Any) -> Self:
        """Change settings. Kernels and solvers are frozen, so a setting such as `kernel__sigma` replaces them.

        A fitted kernel or step whose settings change is replaced by one that has still to be fitted.

        Args:
            **params: Values by the names of `get_params`. In a sum or product, `kernel__sigma` stands for
                `kernel__first__sigma` or the like, if only one part has such a setting.

        Returns:
            The estimator itself.
        """
        if params.get("kernel", self.kernel) is None and any(key.startswith("kernel__") for key in params):
            params["kernel"] = DEFAULT_KERNEL
        for name in ("kernel", "solver"):
            value = _with_settings(name, params.get(name, getattr(self, name)), params)
            others = [] if hasattr(value, "set_params") else [key for key in params if key.startswith(f"{name}__")]
            params[name] = _with_settings(name, value, {_in_full(key, name, value): params.pop(key) for key in others})
        step: Any = params.get("preprocess", self.preprocess)
        if _has_learned(step) and hasattr(step, "get_params"):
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


def _has_learned(step: object) -> TypeGuard[Step]:
    return is_transformer(step) and is_fitted(step)


def _same(first: object, second: object) -> bool:
    plain = all(isinstance(value, numbers.Real | str | tuple) for value in (first, second))
    return first is second or (plain and bool(first == second))


def _in_layers(net: Layer, field: str) -> dict[str, float]:
    return {name: value for name, value in settings_of(net).items() if name.rpartition(".")[2] == field}


def _settings_of(value: object) -> dict[str, object]:
    """Those of a frozen kernel or solver. A network has two that stand for all its layers: None where they differ."""
    if isinstance(value, Layer):
        found = {field: set(_in_layers(value, field).values()) for field in ("w_std", "b_std")}
        return {field: values.pop() if len(values) == 1 else None for field, values in found.items() if values}
    if not dataclasses.is_dataclass(value) or isinstance(value, type) or hasattr(value, "get_params"):
        return {}
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}


def _nested_settings(name: str, short_name: str, value: object) -> Iterator[tuple[str, str, object]]:
    """Each one's name, its name without the steps into sums and products, and its value."""
    combines = isinstance(value, KernelSum | KernelProduct | ScaledKernel)
    for field, part in _settings_of(value).items():
        yield f"{name}__{field}", f"{short_name}__{field}", part
        yield from _nested_settings(f"{name}__{field}", short_name if combines else f"{short_name}__{field}", part)


def _in_full(key: str, name: str, value: object) -> str:
    meant = [full for full, short, _ in _nested_settings(name, name, value) if short == key]
    if not meant:
        raise WidelimitError(f"{key} is not a setting of the {name} {value!r:.80}.")
    if len(meant) > 1:
        raise WidelimitError(f"Several parts of the kernel have the setting {key}. Name one: {' or '.join(meant)}.")
    return meant[0]


def _with_settings(name: str, value: Any, changes: dict[str, object]) -> Any:
    """It takes out of `changes` those that it makes."""
    old = _settings_of(value)
    new = {at: _with_settings(f"{name}__{at}", changes.pop(f"{name}__{at}", old[at]), changes) for at in old}
    if all((_same if isinstance(value, Layer) else operator.is_)(new[field], old[field]) for field in old):
        return value
    if isinstance(value, Layer):
        given = (field for field in old if new[field] is not None)
        return with_settings(value, {at: new[field] for field in given for at in _in_layers(value, field)})
    changed = dataclasses.replace(value, **new)  # it lacks what `value` has learned
    return value if all(_same(getattr(changed, field), old[field]) for field in old) else changed
