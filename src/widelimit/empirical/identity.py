"""Identifying a module's function, so that a store never serves one module the entries of another."""

import numbers
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from widelimit._util.hashing import data_hash
from widelimit._util.ragged import Ragged
from widelimit.empirical.batches import ModuleInputs
from widelimit.empirical.function import ModuleFunction, differentiating
from widelimit.empirical.working_copy import Args, Kwargs, TorchCall


def digest(value: object) -> str:
    running = xxhash.xxh3_128()
    for part in _parts(value):
        running.update(f"{part};".encode())
    return running.hexdigest()


def _parts(value: Any) -> Iterator[object]:
    if isinstance(value, Tensor):
        dense = value.detach() if value.layout == torch.strided else value.detach().to_dense()
        flat = dense.cpu().contiguous().reshape(-1).view(torch.uint8)
        yield value.dtype, tuple(value.shape), xxhash.xxh3_128_hexdigest(flat.numpy().data)
    elif isinstance(value, Ragged):
        yield from map(xxhash.xxh3_128_hexdigest, value.contents())
    elif getattr(value, "ndim", 0) and value.size and value.dtype.kind in "biuf":
        yield value.dtype.kind, data_hash(value)
    elif isinstance(value, Mapping | tuple | list):
        yield len(value)
        for part in value.items() if isinstance(value, Mapping) else value:
            yield from _parts(part)
    elif isinstance(code := getattr(value, "__code__", value), CodeType):
        yield from _parts((code.co_code, code.co_consts, code.co_names))
    else:  # the repr of another object may hold its address
        plain = value is None or isinstance(value, str | bytes | numbers.Number | slice | torch.dtype)
        yield repr(value) if plain else getattr(value, "__qualname__", type(value).__qualname__)


def description(function: ModuleFunction) -> list[object]:
    """The weights, and each layer's code and settings."""
    with function.snapshot.installed(function.state):
        layers = [
            (name, layer.forward, {key: value for key, value in vars(layer).items() if key[0] != "_"})
            for name, layer in function.module.named_modules()
        ]
        return [function.state, function.names, function.output, repr(function.module), layers]


def operations(function: ModuleFunction, x: ModuleInputs) -> list[object]:
    """What the module does to one sample. It shows the globals, hooks and closures that a description cannot."""
    with differentiating():
        function = function.runnable()
        batch = function.checked("x1", x)
        tensors = batch.tensors([0], function.like)
        with _Tracer([*function.state.values(), *tensors]) as tracer:
            output = function({}, batch.filled(tensors))
    return [[_late_digest(step) if isinstance(step, list) else step for step in tracer.steps], tracer.named(output)]


def _late_digest(value: object) -> object:
    """Of a step inside the module's own use of torch.func, where no tensor can be read. Those of vmap never can."""
    if isinstance(value, list):
        return [_late_digest(part) for part in value]
    try:
        return digest(value)
    except RuntimeError:
        return None


class _Tracer(TorchFunctionMode):
    def __init__(self, known: list[Tensor]) -> None:
        super().__init__()
        self.steps: list[object] = []
        self._known = {id(value): (number, value) for number, value in enumerate(known)}

    def named(self, value: object) -> object:
        """A tensor of this run goes by its number, since its last bits differ between machines."""
        if isinstance(value, tuple | list):
            return [self.named(part) for part in value]
        return f"#{self._known[id(value)][0]}" if id(value) in self._known else value

    def __torch_function__(
        self, func: TorchCall, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        step = [resolve_name(func) or func, self.named([args, list((kwargs or {}).items())])]
        try:
            self.steps.append(digest(step))
        except RuntimeError:
            self.steps.append(step)
        result = func(*args, **(kwargs or {}))
        for part in result if isinstance(result, tuple | list) else [result]:
            if isinstance(part, Tensor):
                self._known.setdefault(id(part), (len(self._known), part))
        return result
