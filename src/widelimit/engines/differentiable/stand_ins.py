"""Tensors in the place of a network's settings, followed through lowering and rewriting."""

from __future__ import annotations

import copy
import numbers
import operator
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from widelimit._util.errors import WidelimitError
from widelimit._util.pytorch import Tensor, torch
from widelimit.networks.layers import Layer
from widelimit.networks.settings import with_settings, with_stand_ins

Part = TypeVar("Part")


def _tracking(operation: Callable[[Any, Any], Tensor]) -> Callable[[Tracked, Any], Any]:
    def method(self: Tracked, other: Any) -> Any:
        if isinstance(other, Tracked):
            return Tracked(operation(self.tensor, other.tensor), self.names | other.names)
        return Tracked(operation(self.tensor, other), self.names) if isinstance(other, numbers.Real) else NotImplemented

    return method


class Tracked(float):
    """A number to any code that compares it or branches on it. Arithmetic also happens to its tensor."""

    tensor: Tensor
    names: frozenset[str]  # of the settings that it is made from

    def __new__(cls, tensor: Tensor, names: frozenset[str]) -> Tracked:
        self = super().__new__(cls, tensor.item())
        self.tensor, self.names = tensor, names
        return self

    __mul__ = __rmul__ = _tracking(operator.mul)
    __add__ = __radd__ = _tracking(operator.add)
    __sub__, __rsub__ = _tracking(operator.sub), _tracking(lambda x, y: y - x)
    __truediv__, __rtruediv__ = _tracking(operator.truediv), _tracking(lambda x, y: y / x)
    __pow__ = _tracking(operator.pow)  # type: ignore[assignment]

    def __neg__(self) -> float:
        return -1 * self


def plain_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With numbers in the place of tensors."""
    if not isinstance(settings, Mapping):
        raise WidelimitError(f"settings must be a dict from names of kernel.settings, not a {type(settings).__name__}.")
    tensors = {name: value for name, value in settings.items() if isinstance(value, Tensor)}
    for name, tensor in tensors.items():
        if tensor.numel() != 1 or tensor.is_complex():
            raise WidelimitError(f"The setting {name!r} must be one real number, not {tensor!r:.80}.")
    return {**settings, **{name: tensor.item() for name, tensor in tensors.items()}}


def in_forward_mode(x: Tensor) -> bool:
    return torch.autograd.forward_ad.unpack_dual(x).tangent is not None


def tracked_network(net: Layer, settings: Mapping[str, Any]) -> tuple[Layer, list[Tracked]]:
    """With these values, and those of them that need a gradient."""
    net = with_settings(net, plain_settings(settings))
    stand_ins = {
        name: Tracked(tensor.to("cpu", torch.float64).view(()), frozenset([name]))
        for name, tensor in settings.items()
        if isinstance(tensor, Tensor) and (tensor.requires_grad or in_forward_mode(tensor))
    }
    return with_stand_ins(net, stand_ins), list(stand_ins.values())


def _replaced(part: Any, change: Callable[[Tracked], object]) -> Any:
    if isinstance(part, Tracked):
        return change(part)
    if type(part) is tuple:
        return tuple(_replaced(one, change) for one in part)
    if is_dataclass(part):
        changes = {field.name: _replaced(getattr(part, field.name), change) for field in fields(part)}
        vars(part := copy.copy(part)).update(changes)  # which no constructor would accept
    return part


def in_floats(part: Part) -> Part:
    return _replaced(part, float)


def in_tensors(part: Part) -> Part:
    return _replaced(part, lambda one: one.tensor)


def tracked_in(part: object) -> list[Tracked]:
    _replaced(part, (found := list[Tracked]()).append)
    return found
