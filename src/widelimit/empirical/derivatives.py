"""A module's values, and their derivatives of each order along one direction of its weights."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from widelimit.empirical.function import differentiating, going_backward
from widelimit.empirical.working_copy import Args, Kwargs, TorchCall

Weights: TypeAlias = dict[str, Tensor]
Outputs: TypeAlias = Callable[[Weights], Tensor]


def forward_mode(module: nn.Module) -> AbstractContextManager[object]:
    """oneDNN's recurrent layers have no forward derivative."""
    recurrent = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
    return torch.backends.mkldnn.flags(False, allow_tf32=None) if recurrent else nullcontext()


def forward_derivatives(outputs: Outputs, state: Weights, step: Weights) -> list[Tensor]:
    """To the first order."""
    return list(torch.func.jvp(outputs, ({name: state[name] for name in step},), (step,)))


def backward_derivatives(outputs: Outputs, state: Weights, step: Weights, order: int = 1) -> list[Tensor]:
    """By plain autograd, which runs any module. vᵀJ is linear in v, so its derivative by v gives J · step."""
    wants_graph = torch.is_grad_enabled()
    with differentiating():
        start = {name: state[name].detach().requires_grad_() for name in step}
        with _PlainNormalization() if order > 1 else nullcontext():
            terms = [outputs(start)]
        with going_backward():
            for left in reversed(range(order)):
                terms.append(_along(terms[-1], start, step, graph=wants_graph or left > 0))
    return terms if wants_graph else [term.detach() for term in terms]


def _along(value: Tensor, start: Weights, step: Weights, *, graph: bool) -> Tensor:
    if not value.requires_grad:
        return torch.zeros_like(value)
    probe = torch.zeros_like(value, requires_grad=True)
    pulled = torch.autograd.grad(value, list(start.values()), probe, create_graph=True, allow_unused=True)
    reached = [(part, move) for part, move in zip(pulled, step.values(), strict=True) if part is not None]
    if not reached:
        return torch.zeros_like(value)
    parts, moves = zip(*reached, strict=True)
    return torch.autograd.grad(parts, probe, moves, create_graph=graph)[0]


class _PlainNormalization(TorchFunctionMode):
    """PyTorch's fused normalizations hold their statistics fixed in higher derivatives, which are silently wrong."""

    def __torch_function__(
        self, func: TorchCall, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func is torch._weight_norm:
            v, g, axis = cast(tuple[Tensor, Tensor, int], args)
            return v * (g / torch.norm_except_dim(v, 2, axis))
        if func not in (functional.layer_norm, functional.instance_norm, functional.batch_norm):
            return func(*args, **kwargs)
        given: dict[str, Any] = inspect.signature(func).bind(*args, **kwargs).arguments
        x, weight, bias = given["input"], given.get("weight"), given.get("bias")
        if func is functional.layer_norm:
            axes = list(range(-len(given["normalized_shape"]), 0))
        elif given.get("training") or given.get("use_input_stats"):
            axes = [0] * (func is functional.batch_norm) + list(range(2, x.ndim))
            weight, bias = (part if part is None else part.view(-1, *[1] * (x.ndim - 2)) for part in (weight, bias))
        else:
            return func(*args, **kwargs)
        x = x - x.mean(axes, keepdim=True)
        x = x * (x.square().mean(axes, keepdim=True) + given["eps"]).rsqrt()
        return x * (1 if weight is None else weight) + (0 if bias is None else bias)
