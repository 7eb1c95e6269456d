"""A network's continuous settings. Each is named by its path, as `layers.0.w_std` is `net.layers[0].w_std`."""

import copy
import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np

from widelimit._util.errors import WidelimitError
from widelimit.networks.containers import Container
from widelimit.networks.interface import Activation
from widelimit.networks.layers import Layer

Net = TypeVar("Net", bound=Layer)


def settings_of(net: Layer) -> dict[str, float]:
    """In the order in which the layers run."""
    found: dict[str, float] = {}
    _mapped(net, "", lambda name, value: found.setdefault(name, float(value)))
    return found


def with_settings(net: Net, values: Mapping[str, float]) -> Net:
    """A copy in which these settings have other values, which the layers check."""
    check_names(values, settings_of(net))
    return _mapped(net, "", values.get)


def with_stand_ins(net: Net, values: Mapping[str, float]) -> Net:
    """With these very objects, unchecked. A user's activation keeps its numbers, which are part of its code."""

    def holding(layer: Any, **changes: object) -> Any:
        if not (isinstance(layer, Activation) and layer._defines("value")):
            (layer := copy.copy(layer))._set(**changes)
        return layer

    return _mapped(net, "", values.get, holding)


def check_names(names: Collection[str], known: Collection[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        listed = ", ".join(list(known)[:12]) + ", …" * (len(known) > 12)
        raise WidelimitError(f"There is no continuous setting named {unknown[0]!r}. There are: {listed or 'none'}.")


def _mapped(layer: Net, path: str, change: Callable[[str, float], float], rebuilt: Callable[..., Net] = replace) -> Net:
    if isinstance(layer, Container):
        names = ["shortcut"] * (len(layer._parts) - len(layer.layers))
        names += (f"layers.{at}" for at in range(len(layer.layers)))
        parts = zip(names, layer._parts, strict=True)
        return layer._with_parts(*(_mapped(part, f"{path}{name}.", change, rebuilt) for name, part in parts))
    changes: dict[str, Any] = {}
    for field in fields(layer):
        old = new = getattr(layer, field.name)
        # A user's activation may hold a whole number where it declares a float.
        if isinstance(old, float) or (field.type in (float, "float") and isinstance(old, numbers.Real)):
            new = change(path + field.name, old)  # type: ignore[arg-type]
        elif isinstance(old, tuple) and all(isinstance(one, float) for one in old):
            new = tuple(change(f"{path}{field.name}.{at}", one) for at, one in enumerate(old))
        if new is not old and (rebuilt is not replace or not np.array_equal(new, old)):
            changes[field.name] = new
    return rebuilt(layer, **changes) if changes else layer
