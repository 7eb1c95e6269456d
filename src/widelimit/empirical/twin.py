"""`to_torch`: the finite network that a description stands for."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from widelimit._util.checks import one_of, whole_number
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import budget, require
from widelimit.empirical.twin_dropout import Masks
from widelimit.empirical.twin_layers import (
    Branches,
    Heads,
    Local,
    Lookup,
    Neighbours,
    Offsets,
    Skip,
    Transposed,
    Weights,
    fixed_module,
)
from widelimit.empirical.twin_layers import Fixed as Fixed  # older pickles look for it here
from widelimit.empirical.twin_network import FiniteNetwork, GeneralNetwork
from widelimit.networks.activations import refuse_elementwise
from widelimit.networks.containers import Container, Residual, Serial, leaves
from widelimit.networks.convolutions import Conv, ConvLocal, ConvTranspose
from widelimit.networks.layers import Aggregate, Attention, Dense, Dropout, Embedding, Layer, Positions, check_layer
from widelimit.networks.lowering import after, count_parameters, sample_shape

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
    """The finite network that `net` describes, randomly initialized.

    Args:
        net: The network, whose widths now count.
        input_shape: That of one sample. The module takes the same inputs as the kernel, up to this size.
        parametrization: "ntk", "standard", "lecun", "he" or "torch". The first two converge to a `Kernel`'s NTK.
        seed: Of the weights. PyTorch's own generator is left alone.
        dtype: A floating-point type. The default is PyTorch's.
        channels_first: Whether `input_shape`, the inputs and the outputs are in PyTorch's order.

    Returns:
        An ordinary, trainable module.

    Examples:
        >>> import numpy as np, widelimit as wl
        >>> wl.to_torch(wl.mlp(2, outputs=3), 5)(np.ones((4, 5))).shape
        torch.Size([4, 3])
    """
    check_layer("net", net)
    refuse_elementwise(net, "to_torch")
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
    general = any(isinstance(layer, Embedding | Aggregate | Dropout) for layer in leaves(net))
    layers = whole if type(whole) is nn.Sequential else nn.Sequential(whole)
    return (GeneralNetwork if general else FiniteNetwork)(net, layers, given, channels_first, dtype)


class _Builder:
    """Follows one sample's shape through the layers."""

    def __init__(self, shape: Iterable[int], parametrization: str, seed: int, dtype: torch.dtype) -> None:
        self._shape, self._parametrization, self._dtype = tuple(shape), parametrization, dtype
        # NumPy draws in float64, so a seed means the same network at every dtype, and PyTorch's generator is untouched.
        self._rng = np.random.default_rng(seed)

    def module(self, layer: Layer) -> nn.Module:
        if isinstance(layer, Container):
            return self._container(layer)
        shape, self._shape = self._shape, after(layer, self._shape).shape
        match layer:
            case Dense() | Conv() | ConvTranspose() | ConvLocal():
                return self._weights(layer, shape)
            case Attention():
                return Heads(layer, *map(self._weights, layer._projections, (shape, shape, (layer._inner_width,))))
            case Embedding(vocabulary, width):
                return Lookup(layer, self._normal((vocabulary, width), 1.0))
            case Positions(std):
                size, scale = (1.0, std) if self._parametrization == "ntk" else (std, 1.0)
                return Offsets(layer, self._normal(shape, size), scale)
            case Aggregate():
                return Neighbours(layer)
            case Dropout():
                return Masks(layer, int(self._rng.integers(1 << 62)))  # it spawns none, so the weights stay the same
        return fixed_module(layer, len(shape) - 1)

    def _container(self, layer: Container) -> nn.Module:
        if isinstance(layer, Serial) or (isinstance(layer, Residual) and layer.shortcut is None):
            return (Skip if isinstance(layer, Residual) else nn.Sequential)(*map(self.module, layer.layers))
        shape, branches, ends = self._shape, [], []
        for path in layer._paths:
            self._shape = shape
            branches.append(self.module(path[0] if len(path) == 1 else Serial(*path)))
            ends.append(self._shape)
        self._shape = layer._joined_shape(ends)
        return Branches(branches, layer._how)

    def _normal(self, shape: tuple[int, ...], size: float) -> Tensor:
        return torch.from_numpy(self._rng.spawn(1)[0].standard_normal(shape)).mul_(size).to(self._dtype)

    def _weights(self, layer: Dense | Conv | ConvTranspose | ConvLocal, given: tuple[int, ...]) -> Weights:
        signal = after(layer, given)
        inputs = (given[-1], *(window.size for window in signal.windows))
        outputs = signal.shape if isinstance(layer, ConvLocal) else (layer.width,)
        unit, rng = math.prod(inputs) ** -0.5, self._rng.spawn(1)[0]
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

        weight, bias = draw(outputs + inputs, sizes[0]), draw(outputs, sizes[1]) if layer.b_std else None
        kind = Transposed if isinstance(layer, ConvTranspose) else Local if isinstance(layer, ConvLocal) else Weights
        return kind(layer, list(signal.windows), weight, bias, stated if self._parametrization == "ntk" else (1.0, 1.0))
