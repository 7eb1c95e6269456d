"""Running a module as it was at one moment, on other weights, and leaving no trace in it."""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from widelimit._util.forking import fork_safe_lock

_ONE_CALL_AT_A_TIME = fork_safe_lock()
_DICTS, _LISTS = (dict, OrderedDict, defaultdict), (list, deque)  # a subclass may be frozen
_CONTAINERS = (dict, list, set, deque)
_DEEPEST_CONTAINER = 4  # one may hold itself


def _copied(container: Any, depth: int = 0) -> Any:
    """With the containers inside it. A layer's hold its sublayers, its hooks, and whatever it caches or logs."""
    result = container.copy() if type(container) in _DICTS else copy.copy(container)
    if container and depth < _DEEPEST_CONTAINER and type(container) in _DICTS + _LISTS:
        for key, value in container.items() if isinstance(container, dict) else enumerate(container):
            if isinstance(value, _CONTAINERS):
                result[key] = _copied(value, depth + 1)
    return result


def tensors_in(value: object, depth: int = 0) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (*_CONTAINERS, tuple)) and depth <= _DEEPEST_CONTAINER:
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part, depth + 1)


class Snapshot:
    """The layers' attributes. A deep copy would not do, since a closure in it would still call the original layers."""

    def __init__(self, module: nn.Module) -> None:
        with _ONE_CALL_AT_A_TIME:
            self._layers = [(layer, type(layer), _copied(vars(layer))) for layer in module.modules()]
            self.originals: dict[str, Tensor] = dict(module.named_parameters()) | dict(module.named_buffers())

    def loose_tensors(self) -> dict[int, Tensor]:
        """By id, those of the layers that are neither parameters nor buffers."""
        registered = set(map(id, self.originals.values()))
        held = (value for _, _, recorded in self._layers for value in tensors_in(recorded))
        return {id(value): value for value in held if id(value) not in registered}

    @contextmanager
    def installed(self, state: Mapping[str, Tensor]) -> Iterator[dict[int, Tensor]]:
        """In evaluation mode, with `state` in place of the parameters and buffers. It gives those stand-ins by id."""
        stand_ins = {id(value): state[name] for name, value in self.originals.items()}
        with _ONE_CALL_AT_A_TIME:
            present = [(layer, type(layer), vars(layer)) for layer, _, _ in self._layers]
            try:
                for layer, kind, recorded in self._layers:
                    attributes = _copied(recorded) | {"training": False}  # eval() makes some layers merge weights
                    for group in ("_parameters", "_buffers"):
                        attributes[group] = {key: stand_ins.get(id(old), old) for key, old in recorded[group].items()}
                    _become(layer, kind, attributes)
                yield stand_ins
            finally:
                for before in present:
                    _become(*before)


def _become(layer: nn.Module, kind: type, attributes: dict[str, object]) -> None:
    object.__setattr__(layer, "__class__", kind)  # a parametrization changes it
    object.__setattr__(layer, "__dict__", attributes)
