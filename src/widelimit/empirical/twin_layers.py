"""The modules that a twin is made of. Values are channels last.

A store knows a module by the bytecode of each `forward` and by the calls that it makes to PyTorch. So changing those,
here or in a layer's `_value`, loses the stored kernels of twins.
"""

import math
import operator
from collections.abc import Iterable
from functools import reduce
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from widelimit._util.errors import WidelimitError
from widelimit.empirical.twin_maps import convolve, lowered, moved, patches
from widelimit.networks.layers import Aggregate, Attention, Embedding, Layer, Positions
from widelimit.networks.plan import How, Window
from widelimit.networks.pools import AvgPool, GaussianPool, Resize, Select, SumPool
from widelimit.networks.torch_maths import TORCH

_Layer = TypeVar("_Layer", bound=Layer)


class Samples(NamedTuple):
    """The network's own input, which some layers need beside theirs."""

    values: Tensor
    adjacency: Tensor | None = None


def through(module: nn.Module, x: Tensor, samples: Samples | None) -> Tensor:
    """Like a call, but for any size, and it hands `samples` to the layers that need them."""
    if type(module) is nn.Sequential or type(module) is Skip:
        result = x
        for inner in module:
            result = through(inner, result, samples)
        return x + result if isinstance(module, Skip) else result
    if type(module) is Weights and module.windows and x.shape[1:-1] != tuple(one.inputs for one in module.windows):
        return module.scaled(convolve(x, module.weight, lowered(module.layer, x.shape[1:]).windows), module.bias)
    result = module(x, samples) if getattr(module, "_takes_samples", False) else module(x)
    return result


class _Part(nn.Module, Generic[_Layer]):
    def __init__(self, layer: _Layer) -> None:
        super().__init__()
        self.layer = layer

    def extra_repr(self) -> str:
        return repr(self.layer)


class Fixed(_Part[Layer]):
    """A layer with no parameters."""

    def forward(self, x: Tensor) -> Tensor:
        return apply_fixed(self.layer, x)


def apply_fixed(layer: Layer, x: Tensor) -> Tensor:
    return layer._value(TORCH, x)


class Moved(_Part[Layer]):
    """A fixed linear map, by the steps that it lowers to."""

    def forward(self, x: Tensor) -> Tensor:
        signal = lowered(self.layer, x.shape[1:])
        return moved(x, signal).reshape(len(x), *signal.shape)


def fixed_module(layer: Layer, axes: int) -> Fixed | Moved:
    """For an input with so many spatial axes."""
    if isinstance(layer, AvgPool | SumPool) and (layer.padding != "valid" or axes > 2):
        return Moved(layer)
    return Moved(layer) if isinstance(layer, GaussianPool | Resize | Select) else Fixed(layer)


class Weights(nn.Module):
    """A Dense or Conv: w_scale · W a + b_scale · b. W has PyTorch's layout, (outputs, inputs, *window)."""

    def __init__(
        self, layer: Layer, windows: list[Window], weight: Tensor, bias: Tensor | None, scales: tuple[float, float]
    ) -> None:
        super().__init__()
        self.layer, self.windows, (self.w_scale, self.b_scale) = layer, windows, scales
        self.weight, self.bias = nn.Parameter(weight), None if bias is None else nn.Parameter(bias)

    def extra_repr(self) -> str:
        return f"{self.layer}, w_scale={self.w_scale:.4g}, b_scale={self.b_scale:.4g}"

    def forward(self, x: Tensor) -> Tensor:
        h = convolve(x, self.weight, self.windows) if self.windows else functional.linear(x, self.weight)
        return self.w_scale * h if self.bias is None else self.w_scale * h + self.b_scale * self.bias

    def scaled(self, h: Tensor, bias: Tensor | None) -> Tensor:
        return self.w_scale * h if bias is None else self.w_scale * h + self.b_scale * bias


class Transposed(Weights):
    """W is that of the convolution which follows the spreading of the input."""

    def forward(self, x: Tensor) -> Tensor:
        signal = lowered(self.layer, x.shape[1:])
        return self.scaled(convolve(moved(x, signal), self.weight, signal.windows), self.bias)


class Local(Weights):
    """W is (*positions, outputs, inputs, *window), and b is (*positions, outputs)."""

    def forward(self, x: Tensor) -> Tensor:
        signal = lowered(self.layer, x.shape[1:])
        weight, inputs = _corner(self.weight, signal.spatial), patches(x, signal.windows)
        h = torch.einsum("n...i,...oi->n...o", inputs.flatten(-2), weight.flatten(x.ndim - 1))
        return self.scaled(h, None if self.bias is None else _corner(self.bias, signal.spatial))


def _corner(table: Tensor, spatial: tuple[int, ...]) -> Tensor:
    """A smaller sample gets the weights of the first positions along each axis."""
    if any(map(operator.gt, spatial, table.shape)):
        held = tuple(table.shape[: len(spatial)])
        raise WidelimitError(f"A layer has weights for {held} positions, but this input gives it {tuple(spatial)}.")
    return table[tuple(map(slice, spatial))]


class Lookup(_Part[Embedding]):
    def __init__(self, layer: Embedding, weight: Tensor) -> None:
        super().__init__(layer)
        self.weight = nn.Parameter(weight)

    def forward(self, x: Tensor) -> Tensor:
        return functional.embedding(x.long(), self.weight)


class Offsets(_Part[Positions]):
    def __init__(self, layer: Positions, weight: Tensor, scale: float) -> None:
        super().__init__(layer)
        self.weight, self.scale = nn.Parameter(weight), scale

    def forward(self, x: Tensor) -> Tensor:
        return x + self.scale * _corner(self.weight, x.shape[1:-1])


class Heads(_Part[Attention]):
    def __init__(self, layer: Attention, keys: Weights, values: Weights, output: Weights) -> None:
        super().__init__(layer)
        self.keys, self.values, self.output = keys, values, output

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(1, -2)
        result: Tensor = self.output(attended(self.layer, self.keys(rows), self.values(rows)))
        return result.unflatten(1, x.shape[1:-1])


def attended(layer: Attention, keys: Tensor, values: Tensor) -> Tensor:
    """All three are (..., positions, channels), with the heads side by side."""
    keys, values = (one.unflatten(-1, (layer.heads, -1)).transpose(-2, -3) for one in (keys, values))
    logits = keys @ keys.mT * (layer.qk_std / keys.shape[-1])
    if layer.causal:
        later = torch.ones(logits.shape[-2:], dtype=torch.bool, device=keys.device).triu(1)
        logits = logits.masked_fill(later, -math.inf)
    return (logits.softmax(-1) @ values).transpose(-2, -3).flatten(-2)


class Neighbours(_Part[Aggregate]):
    _takes_samples = True

    def forward(self, x: Tensor, samples: Samples | None = None) -> Tensor:
        if samples is None or (weights := samples.adjacency) is None:
            raise WidelimitError("Aggregate needs edges. Call the whole network, with a list of Graph(nodes, edges).")
        if self.layer.self_loops:
            weights = weights + torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
        if self.layer.normalize:
            inverse = TORCH.reciprocal(weights.abs().sum(-1, keepdim=True))
            root = TORCH.sqrt(inverse)
            weights = weights * inverse if self.layer.normalize == "mean" else weights * root * root.mT
        return weights @ x


class Skip(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class Branches(nn.ModuleList):
    _takes_samples = True

    def __init__(self, branches: Iterable[nn.Module], how: How = "sum") -> None:
        super().__init__(branches)
        self.how = how

    def forward(self, x: Tensor, samples: Samples | None = None) -> Tensor:
        return merged(self.how, [through(branch, x, samples) for branch in self])


def merged(how: How, values: list[Tensor]) -> Tensor:
    if how != "concat":
        return reduce(torch.add if how == "sum" else torch.mul, values)
    leading = torch.broadcast_shapes(*(one.shape[:-1] for one in values))
    return torch.cat([one.expand(*leading, -1) for one in values], -1)
