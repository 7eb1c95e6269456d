"""A module's Taylor expansion in its weights."""

import inspect
import math
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from widelimit._util.checks import whole_number
from widelimit.empirical.derivatives import Outputs, Weights, backward_derivatives, forward_mode
from widelimit.empirical.function import ModuleError, ModuleFunction, Output, Parameters, picked
from widelimit.empirical.working_copy import ChangesTensorsError


def linearize(module: nn.Module, *, output: Output = None, parameters: Parameters = None) -> nn.Module:
    """f₀(x) + ⟨∇f₀(x), θ − θ₀⟩ as a trainable module, around a snapshot θ₀ of the weights.

    Args:
        module: Any PyTorch module. It runs in evaluation mode, on its own device, and is not changed.
        output: Picks a tensor from what the module returns: a key, a position or a function.
        parameters: Names, parameters or layers to differentiate by. The default is all that require a gradient.

    Returns:
        A module that is called like `module`, and returns one tensor. Its parameters θ start at θ₀.

    Examples:
        >>> import torch, widelimit as wl
        >>> module = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.Tanh())
        >>> _ = torch.nn.init.zeros_(module[0].weight)
        >>> linear = wl.linearize(module)
        >>> _ = torch.nn.init.ones_(*linear.parameters())
        >>> linear(torch.tensor([[3.0]])).item()  # tanh(θx) ≈ θx around θ = 0
        3.0
    """
    return Linearized(ModuleFunction.of(module, output, parameters, lasting=True).with_parameters())


def taylor(module: nn.Module, order: int, *, output: Output = None, parameters: Parameters = None) -> nn.Module:
    """`linearize` to any order: Σₖ (⟨θ − θ₀, ∇⟩ᵏ f₀)(x) / k!.

    Args:
        module: Any PyTorch module. It runs in evaluation mode, on its own device, and is not changed.
        order: The largest k, at least 0. The cost is exponential in it.
        output: Picks a tensor from what the module returns: a key, a position or a function.
        parameters: Names, parameters or layers to differentiate by. The default is all that require a gradient.

    Returns:
        A module that is called like `module`, and returns one tensor. Its parameters θ start at θ₀.

    Examples:
        >>> import torch, widelimit as wl
        >>> module = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.Tanh())
        >>> _ = torch.nn.init.zeros_(module[0].weight)
        >>> cubic = wl.taylor(module, 3)
        >>> _ = torch.nn.init.ones_(*cubic.parameters())
        >>> round(cubic(torch.ones(1, 1)).item(), 4)  # tanh 1 ≈ 1 − 1/3
        0.6667
    """
    order = whole_number("order", order, minimum=0)
    function = ModuleFunction.of(module, output, parameters, lasting=True).with_parameters()
    return Linearized(function) if order == 1 else Expansion(function, order)


class Linearized(nn.Module):
    """Stores know it by the bytecode of its `forward`, so that must stay as it is."""

    def __init__(self, function: ModuleFunction) -> None:
        super().__init__()
        self.weights = nn.ParameterList(function.state[name].clone() for name in function.names)
        for number, value in enumerate(function.state.values()):  # as buffers, so that .to() and state_dict see them
            self.register_buffer(f"start_{number}", value)
        self._function, self._state_names = replace(function, state={}), tuple(function.state)
        self._recurrent = any(isinstance(layer, nn.RNNBase) for layer in function.module.modules())
        self._forward_signature = inspect.signature(function.module.forward)

    def __call__(self, *args: object, **kwargs: object) -> Tensor:
        if not torch.is_inference_mode_enabled():
            return cast(Tensor, super().__call__(*args, **kwargs))
        with torch.inference_mode(False), torch.no_grad():  # plain autograd cannot use that mode's tensors
            args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
            return self(*args, **kwargs)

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


class Expansion(Linearized):
    def __init__(self, function: ModuleFunction, order: int) -> None:
        super().__init__(function)
        self.order = order

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        state = {name: getattr(self, f"start_{number}") for number, name in enumerate(self._state_names)}
        function = replace(self._function, state=state).runnable()
        step = {name: weight - state[name] for name, weight in zip(function.names, self.weights, strict=True)}
        copies = tuple(x.clone() if isinstance(x, Tensor) else x for x in args)

        def outputs(weights: Weights) -> Tensor:
            return picked(function.raw(weights, copies, kwargs), function.output)

        # Not by torch.func: its nested jvp silently loses terms of a custom autograd.Function.
        with forward_mode(function.module), function.one_run():
            return _by_plain_autograd(outputs, function.state, step, self.order)


def _by_plain_autograd(outputs: Outputs, state: Weights, step: Weights, order: int = 1) -> Tensor:
    value, *derivatives = backward_derivatives(outputs, state, step, order)
    return sum((term / math.factorial(k) for k, term in enumerate(derivatives, 1)), value)
