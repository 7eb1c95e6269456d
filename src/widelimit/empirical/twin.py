"""`to_torch`: the finite network that a description stands for.

A store knows a module by the bytecode of each `forward` and by the calls that it makes to PyTorch. So changing those,
here or in a layer's `_value`, loses the stored kernels of twins.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from widelimit._util.checks import one_of, whole_number
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import budget, require
from widelimit.networks.activations import refuse_own_activations
from widelimit.networks.containers import Container, Residual
from widelimit.networks.convolutions import Conv
from widelimit.networks.layers import Dense, Layer, check_layer
from widelimit.networks.lowering import after, count_parameters, sample_shape
from widelimit.networks.plan import Window
from widelimit.networks.torch_maths import TORCH

PARAMETRIZATIONS = ("ntk", "standard", "lecun", "he", "torch")


def to_torch(
    net: Layer,
    input_shape: int | Sequence[int],
    *,
    parametrization: str = "ntk",
    seed: int = 0,
    dtype: torch.dtype | None = None,
    channels_first: bool = False,
) -> nn.Module:
    """A randomly initialized `nn.Module` of `net`, for samples of shape `input_shape`.

    It takes the same inputs as the kernel. With `channels_first`, they and `input_shape` are in PyTorch's order.
    `parametrization` is "ntk", "standard", "lecun", "he" or "torch". Only the first converges to the exact NTK.

    >>> from widelimit import mlp
    >>> to_torch(mlp(2, outputs=3), 5)(np.ones((4, 5))).shape
    torch.Size([4, 3])
    """
    check_layer("net", net)
    refuse_own_activations(net, "to_torch")
    dtype = torch.get_default_dtype() if dtype is None else dtype
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise WidelimitError(f"dtype must be a floating-point type of PyTorch, such as torch.float64, not {dtype!r}.")
    given = sample_shape(input_shape)
    shape = (*given[1:], given[0]) if channels_first else given
    count = count_parameters(net, shape)
    require(count * (8 + dtype.itemsize), budget(None), f"A network of {count:,} parameters", "Use a smaller width.")
    builder = _Builder(
        shape,
        one_of("parametrization", parametrization, PARAMETRIZATIONS),
        whole_number("seed", seed, minimum=0),
        dtype,
    )
    whole = builder.module(net)
    return FiniteNetwork(whole if type(whole) is nn.Sequential else nn.Sequential(whole), given, channels_first, dtype)


class FiniteNetwork(nn.Module):
    like: Tensor

    def __init__(self, layers: nn.Sequential, shape: tuple[int, ...], channels_first: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.layers, self.input_shape, self.channels_first = layers, shape, channels_first
        self.register_buffer("like", torch.empty(0, dtype=dtype), persistent=False)  # follows .to(device, dtype)

    def forward(self, x: ArrayLike | Tensor) -> Tensor:
        x = (x if isinstance(x, Tensor) else torch.from_numpy(np.array(x, np.float64))).to(self.like)
        if x.shape[1:] != self.input_shape:
            raise WidelimitError(
                f"This network was built for samples of shape {self.input_shape}, with the samples on the first axis, "
                f"but its input has shape {tuple(x.shape)}."
            )
        return self.layers(x.movedim(1, -1)).movedim(-1, 1) if self.channels_first else self.layers(x)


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


def convolve(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int = 1) -> Tensor:
    """Channels last, in and out."""
    zeros = []
    for axis, window in enumerate(windows, 1):
        beyond = max(window.after, 0)
        built_in = window.before == beyond and not window.circular
        x = x if built_in else TORCH.pad(x, [axis], window.before, beyond, window.circular)
        zeros.append(window.before * built_in)
    convolution = functional.conv1d if len(windows) == 1 else functional.conv2d
    strides = [window.stride for window in windows]
    return convolution(x.movedim(-1, 1), weight, None, strides, zeros, 1, groups).movedim(1, -1)


class Fixed(nn.Module):
    """A layer with no parameters."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer

    def extra_repr(self) -> str:
        return repr(self.layer)

    def forward(self, x: Tensor) -> Tensor:
        return apply_fixed(self.layer, x)


def apply_fixed(layer: Layer, x: Tensor) -> Tensor:
    return layer._value(TORCH, x)


class Skip(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class _Builder:
    """Follows one sample's shape through the layers."""

    def __init__(self, shape: Iterable[int], parametrization: str, seed: int, dtype: torch.dtype) -> None:
        self._shape, self._parametrization, self._dtype = tuple(shape), parametrization, dtype
        # NumPy draws in float64, so a seed means the same network at every dtype, and PyTorch's generator is untouched.
        self._rng = np.random.default_rng(seed)

    def module(self, layer: Layer) -> nn.Module:
        if isinstance(layer, Container):
            return (Skip if isinstance(layer, Residual) else nn.Sequential)(*map(self.module, layer.layers))
        signal, channels = after(layer, self._shape), self._shape[-1]
        self._shape = signal.shape
        return self._weights(layer, channels, list(signal.windows)) if isinstance(layer, Dense | Conv) else Fixed(layer)

    def _weights(self, layer: Dense | Conv, channels: int, windows: list[Window]) -> Weights:
        shape = (layer.width, channels, *(window.size for window in windows))
        unit, rng = math.prod(shape[1:]) ** -0.5, self._rng.spawn(1)[0]
        stated = (layer.w_std * unit, layer.b_std)
        sizes = {
            "ntk": (1, 1),
            "standard": stated,
            "lecun": (unit, 0),
            "he": (math.sqrt(2) * unit, 0),
            "torch": (unit, unit),
        }[self._parametrization]

        def draw(shape: tuple[int, ...], size: float) -> Tensor:
            values = rng.uniform(-1, 1, shape) if self._parametrization == "torch" else rng.standard_normal(shape)
            return torch.from_numpy(values).mul_(size).to(self._dtype)

        weight, bias = draw(shape, sizes[0]), draw(shape[:1], sizes[1]) if layer.b_std else None
        return Weights(layer, windows, weight, bias, stated if self._parametrization == "ntk" else (1.0, 1.0))
