"""Running a module as it was at one moment, on other weights, and leaving no trace in it."""

import copy
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_ONE_CALL_AT_A_TIME = threading.RLock()


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """With their containers, which hold the sublayers, the hooks, and whatever a layer caches."""
    return {
        key: copy.copy(value) if isinstance(value, dict | list | set) else value for key, value in attributes.items()
    }


class Snapshot:
    """The layers' attributes. A deep copy would not do, since a closure in it would still call the original layers."""

    def __init__(self, module: nn.Module) -> None:
        with _ONE_CALL_AT_A_TIME:
            self._layers = [(layer, type(layer), _copied(vars(layer))) for layer in module.modules()]
            self.originals: dict[str, Tensor] = dict(module.named_parameters()) | dict(module.named_buffers())

    @contextmanager
    def installed(self, state: Mapping[str, Tensor]) -> Iterator[None]:
        """In evaluation mode, with `state` in place of the parameters and buffers."""
        stand_ins = {id(value): state[name] for name, value in self.originals.items()}
        with _ONE_CALL_AT_A_TIME:
            present = [(layer, type(layer), vars(layer)) for layer, _, _ in self._layers]
            try:
                for layer, kind, recorded in self._layers:
                    attributes = _copied(recorded) | {"training": False}  # eval() makes some layers merge weights
                    for group in ("_parameters", "_buffers"):
                        attributes[group] = {key: stand_ins.get(id(old), old) for key, old in recorded[group].items()}
                    _become(layer, kind, attributes)
                with _Substituting(stand_ins):
                    yield
            finally:
                for before in present:
                    _become(*before)


def _become(layer: nn.Module, kind: type, attributes: dict[str, Any]) -> None:
    object.__setattr__(layer, "__class__", kind)  # a parametrization changes it
    object.__setattr__(layer, "__dict__", attributes)


class _Substituting(TorchFunctionMode):
    """Reaches the parameters that a module also keeps in a list or a closure."""

    def __init__(self, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def _swapped(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swapped, value))
        return self._stand_ins.get(id(value), value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*self._swapped(args), **{key: self._swapped(value) for key, value in (kwargs or {}).items()})
