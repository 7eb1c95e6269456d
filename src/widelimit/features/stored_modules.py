"""What a model file holds of a user's module: not its code or its weights, but enough to know it again."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit._util.pytorch import nn, torch
from widelimit.empirical.batches import Batch
from widelimit.empirical.datasets import Items
from widelimit.empirical.function import ModuleFunction
from widelimit.empirical.identity import digest
from widelimit.empirical.kernel import EmpiricalKernel
from widelimit.features.gradients import GradientFeatures

_SETTINGS = {EmpiricalKernel: ("reduce",), GradientFeatures: ("n_features", "seed")}
_KERNELS = {kind.__name__: kind for kind in _SETTINGS}


def _weights_hash(function: ModuleFunction) -> str:
    return digest(sorted(function.state.items()))


def described(value: Any, earlier: Iterable[Any]) -> dict[str, object] | None:
    """As plain data, if it is a module's kernel or its samples."""
    if isinstance(value, torch.Tensor):
        values = value.detach().cpu()
        array = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
        return {"kind": "tensor", "values": array, "dtype": str(value.dtype), "requires_grad": value.requires_grad}
    if isinstance(value, Items):
        return {"kind": "items", "groups": [(np.array(rows), inputs) for rows, inputs in value.groups()]}
    if type(value) not in _SETTINGS:
        return None
    function, others = value._function, (other._function.output for other in earlier if type(other) in _SETTINGS)
    if callable(function.output) and any(callable(other) and other != function.output for other in others):
        raise WidelimitError(
            "This model's kernels have different functions as their output, and load takes only one. Wrap each module "
            "in one that returns what is wanted."
        )
    settings = {name: getattr(value, f"_{name}") for name in _SETTINGS[type(value)]} | {"parameters": function.names}
    return {
        "kind": type(value).__name__,
        "settings": settings | ({} if callable(function.output) else {"output": function.output}),
        "module": type(function.module).__name__,
        "weights": _weights_hash(function),
    }


@dataclass
class GivenModules:
    """The `module` and the `output` of `load`."""

    given: object
    output: object
    _kernels: dict[str, object] = field(default_factory=dict)  # a model names its kernel twice

    def rebuilt(self, entry: dict[str, Any]) -> object:
        if entry["kind"] == "tensor":
            dtype = getattr(torch, entry["dtype"].removeprefix("torch."))
            return torch.tensor(entry["values"], dtype=dtype, requires_grad=entry["requires_grad"])
        if entry["kind"] == "items":
            return _items(entry["groups"])
        if (key := repr(entry)) not in self._kernels:
            settings = {"output": self._output(entry)} | entry["settings"]
            self._kernels[key] = _KERNELS[entry["kind"]](self._module(entry), **settings)
        return self._kernels[key]

    def _output(self, entry: dict[str, Any]) -> object:
        if "output" not in entry["settings"] and not callable(self.output):
            raise WidelimitError(
                f"This model's {entry['kind']} had a function as its output, and a file holds no code. Pass it again: "
                "load(path, module=module, output=function)."
            )
        return self.output

    def _module(self, entry: dict[str, Any]) -> nn.Module:
        for module in self.given if isinstance(self.given, list | tuple) else [self.given]:
            if _weights_hash(ModuleFunction.of(module, None, None)) == entry["weights"]:
                return module  # type: ignore[return-value]
        raise WidelimitError(
            f"The module has other weights than the {entry['module']} that this model was fitted with. Load the state "
            "that it had when the kernel was made, with its buffers, names and dtype, or fit again."
        )


def _items(groups: list[tuple[Array, Any]]) -> Items:
    batches = [(rows, Batch.of("The training samples", inputs)) for rows, inputs in groups]
    samples = {int(row): batch.only(at) for rows, batch in batches for at, row in enumerate(rows)}
    return Items.held([samples[row] for row in range(len(samples))])
