"""A module's first-order model."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from widelimit.empirical.function import (
    ModuleError,
    ModuleFunction,
    Output,
    Parameters,
    differentiating,
    going_backward,
    picked,
)
from widelimit.empirical.working_copy import ChangesTensorsError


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

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        state = {name: getattr(self, f"start_{number}") for number, name in enumerate(self._state_names)}
        function = replace(self._function, state=state).runnable()

        def step() -> dict[str, Tensor]:  # a write to a weight under jvp reaches its tangent, so each try has its own
            return {name: weight - state[name] for name, weight in zip(function.names, self.weights, strict=True)}

        def outputs(weights: dict[str, Tensor]) -> Tensor:
            copies = tuple(x.clone() if isinstance(x, Tensor) else x for x in args)  # for layers that work in place
            return picked(function.raw(weights, copies, kwargs), function.output)

        # oneDNN's recurrent layers have no forward derivative.
        with torch.backends.mkldnn.flags(False, allow_tf32=None) if self._recurrent else nullcontext():
            with suppress(ModuleError, ChangesTensorsError), function.one_run(transformed=True):
                start = {name: function.state[name] for name in function.names}
                value, change, *_ = torch.func.jvp(outputs, (start,), (step(),))
                return value + change
            with function.one_run():
                return _by_plain_autograd(outputs, function.state, step())


def _by_plain_autograd(
    outputs: Callable[[dict[str, Tensor]], Tensor], state: dict[str, Tensor], step: dict[str, Tensor]
) -> Tensor:
    """For a module that torch.func cannot run. vᵀJ is linear in v, so its derivative by v gives J · step."""
    wants_graph = torch.is_grad_enabled()
    with differentiating():
        start = {name: state[name].detach().requires_grad_() for name in step}
        value = outputs(start)
        probe = torch.zeros_like(value, requires_grad=True)
        with going_backward():
            pulled = torch.autograd.grad(value, list(start.values()), probe, create_graph=True, allow_unused=True)
            reached = [(part, move) for part, move in zip(pulled, step.values(), strict=True) if part is not None]
            parts, moves = zip(*reached, strict=True)
            (change,) = torch.autograd.grad(parts, probe, moves, create_graph=wants_graph)
    return value + change
