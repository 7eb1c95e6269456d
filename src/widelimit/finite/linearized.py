"""A module's first-order model."""

import inspect
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from widelimit.finite.function import ModuleFunction, Output, Parameters, picked


def linearize(module: nn.Module, *, output: Output = None, parameters: Parameters = None) -> nn.Module:
    """f₀(x) + ⟨∇f₀(x), θ − θ₀⟩ as a trainable module, around a snapshot of the weights, in evaluation mode.

    It is called like `module`, and returns one tensor. Its parameters θ start at θ₀, and training it leaves `module`
    alone. `output` and `parameters` are those of `empirical_ntk`.
    """
    return Linearized(ModuleFunction.of(module, output, parameters, lasting=True).with_parameters())


class Linearized(nn.Module):
    def __init__(self, function: ModuleFunction) -> None:
        super().__init__()
        self.weights = nn.ParameterList(function.state[name].clone() for name in function.names)
        for number, value in enumerate(function.state.values()):  # as buffers, so that .to() and state_dict see them
            self.register_buffer(f"start_{number}", value)
        self._function, self._state_names = replace(function, state={}), tuple(function.state)
        self._recurrent = any(isinstance(layer, nn.RNNBase) for layer in function.module.modules())
        self._forward_signature = inspect.signature(function.module.forward)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        state = {name: getattr(self, f"start_{number}") for number, name in enumerate(self._state_names)}
        function = replace(self._function, state=state)
        start = {name: state[name] for name in function.names}
        step = {name: weight - state[name] for name, weight in zip(function.names, self.weights, strict=True)}

        def outputs(weights: dict[str, Tensor]) -> Tensor:
            copies = tuple(x.clone() if isinstance(x, Tensor) else x for x in args)  # for layers that work in place
            return picked(function.raw(weights, copies, kwargs), function.output)

        # oneDNN's recurrent layers have no forward derivative.
        with torch.backends.mkldnn.flags(False, allow_tf32=None) if self._recurrent else nullcontext():
            value, change, *_ = torch.func.jvp(outputs, (start,), (step,))
        return value + change
