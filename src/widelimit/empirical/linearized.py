"""A module's Taylor expansion in its weights."""

import inspect
import math
from contextlib import suppress
from dataclasses import replace

from torch import Tensor, nn

from widelimit._util.checks import whole_number
from widelimit.empirical.derivatives import backward_derivatives, forward_derivatives, forward_mode
from widelimit.empirical.function import ModuleError, ModuleFunction, Output, Parameters, picked
from widelimit.empirical.working_copy import ChangesTensorsError


def linearize(module: nn.Module, *, output: Output = None, parameters: Parameters = None) -> nn.Module:
    """f₀(x) + ⟨∇f₀(x), θ − θ₀⟩ as a trainable module, around a snapshot of the weights, in evaluation mode.

    It is called like `module`, and returns one tensor. Its parameters θ start at θ₀, and training it leaves `module`
    alone. `output` and `parameters` are those of `empirical_ntk`.
    """
    return taylor(module, 1, output=output, parameters=parameters)


def taylor(module: nn.Module, order: int, *, output: Output = None, parameters: Parameters = None) -> nn.Module:
    """`linearize` to any order: Σₖ (⟨θ − θ₀, ∇⟩ᵏ f₀)(x) / k! for k up to `order`. The cost is exponential in it.

    >>> import torch
    >>> module = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Tanh())
    >>> _ = nn.init.zeros_(module[0].weight)
    >>> cubic = taylor(module, 3)
    >>> _ = nn.init.ones_(cubic.weights[0])
    >>> round(cubic(torch.ones(1, 1)).item(), 4)  # 1 − 1/3
    0.6667
    """
    order = whole_number("order", order, minimum=0)
    return Linearized(ModuleFunction.of(module, output, parameters, lasting=True).with_parameters(), order)


class Linearized(nn.Module):
    order = 1  # older pickles have none

    def __init__(self, function: ModuleFunction, order: int) -> None:
        super().__init__()
        self.order = order
        self.weights = nn.ParameterList(function.state[name].clone() for name in function.names)
        for number, value in enumerate(function.state.values()):  # as buffers, so that .to() and state_dict see them
            self.register_buffer(f"start_{number}", value)
        self._function, self._state_names = replace(function, state={}), tuple(function.state)
        self._forward_signature = inspect.signature(function.module.forward)

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        state = {name: getattr(self, f"start_{number}") for number, name in enumerate(self._state_names)}
        function = replace(self._function, state=state).runnable()

        def step() -> dict[str, Tensor]:  # a write to a weight under jvp reaches its tangent, so each try has its own
            return {name: weight - state[name] for name, weight in zip(function.names, self.weights, strict=True)}

        def outputs(weights: dict[str, Tensor]) -> Tensor:
            copies = tuple(x.clone() if isinstance(x, Tensor) else x for x in args)  # for layers that work in place
            return picked(function.raw(weights, copies, kwargs), function.output)

        def series(derivatives: list[Tensor]) -> Tensor:
            return sum((term / math.factorial(k) for k, term in enumerate(derivatives) if k), derivatives[0])

        with forward_mode(function.module):
            if self.order == 1:
                with suppress(ModuleError, ChangesTensorsError), function.one_run(transformed=True):
                    return series(forward_derivatives(outputs, function.state, step()))
            with function.one_run():
                return series(backward_derivatives(outputs, function.state, step(), self.order))
