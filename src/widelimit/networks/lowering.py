"""From a network and an input shape to a checked plan. Every architecture error arises here."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from widelimit._util.checks import whole_number
from widelimit._util.errors import ArchitectureError, WidelimitError
from widelimit.networks.activations import Activation
from widelimit.networks.layers import (
    AvgPool,
    Container,
    Conv,
    Dense,
    Flatten,
    GlobalAvgPool,
    Layer,
    LayerNorm,
    Residual,
    Size,
    leaves,
)
from widelimit.networks.plan import Affine, Average, Collapse, Normalize, Plan, Pointwise, Step, Sum, Window, Windows

_SINGLE = Window(size=1, stride=1, before=0, inputs=1, outputs=1)


def lower(net: Layer, input_shape: int | Sequence[int]) -> Plan:
    signal = _Signal.entering(input_shape)
    height, width = (1, 1, *signal.spatial)[-2:]
    channels = signal.channels
    steps = signal.through_network(net)
    if signal.spatial:
        raise ArchitectureError(
            f"The network still has spatial axes {signal.spatial} after {signal.source}, but a kernel needs it to end "
            "in a vector. Add GlobalAvgPool() or Flatten(), or reshape the inputs to (n, d)."
        )
    end = next((at + 1 for at, step in enumerate(steps) if isinstance(step, Collapse)), 0)
    return Plan((height, width), channels, tuple(steps[:end]), tuple(steps[end:]))


def lower_head(net: Layer) -> tuple[Step, ...]:
    """For the outputs of a Gaussian process: a vector of any length."""
    return tuple(_Signal((), 0, "the inner kernel", not_gaussian_since=None).through_network(net))


def outline(net: Layer) -> tuple[Step, ...]:
    """The steps as far as they are known without an input shape: no windows, pools or sums, and nothing checked."""

    def steps(layer: Layer) -> list[Step]:
        match layer:
            case Dense() | Conv():
                return [Affine(layer.w_std**2, layer.b_std**2)]
            case Activation():
                return [Pointwise(layer)]
            case LayerNorm():
                return [Normalize()]
            case Flatten() | GlobalAvgPool():
                return [Collapse(all_pairs=isinstance(layer, GlobalAvgPool))]
        return []

    return tuple(step for layer in leaves(net) for step in steps(layer))


def shape_after(layer: Layer, shape: tuple[int, ...]) -> tuple[int, ...]:
    """For one layer of a network that has been checked."""
    signal = _Signal(shape[:-1], shape[-1], not_gaussian_since=None)
    signal.through_network(layer)
    return *signal.spatial, signal.channels


def count_parameters(net: Layer, input_shape: int | Sequence[int]) -> int:
    signal = _Signal.entering(input_shape)
    signal.through_network(net)
    return signal.parameters


def sample_shape(input_shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(input_shape) if isinstance(input_shape, Iterable) else (input_shape,)
    if not 1 <= len(sizes) <= 3:
        raise WidelimitError(
            f"input_shape is one sample's: (d,), (length, channels) or (height, width, channels), not {sizes!r}."
        )
    return tuple(whole_number("Each size in input_shape", size) for size in sizes)


def windows_of(layer: Conv, spatial: Sequence[int]) -> list[Window]:
    """One for each spatial axis, for a layer that is known to fit them."""
    sizes, strides = (
        value if isinstance(value, tuple) else (value,) * len(spatial) for value in (layer.size, layer.stride)
    )
    return [_window(*axis, layer.padding) for axis in zip(spatial, sizes, strides, strict=True)]


@dataclass
class _Signal:
    """What is known of the values between two layers."""

    spatial: tuple[int, ...]
    channels: int
    source: str = "the input"  # the last layer, for messages
    not_gaussian_since: str | None = "the input"
    fresh: bool = False  # whether it comes from new weights, and so is uncorrelated with a skip connection
    parameters: int = 0

    @classmethod
    def entering(cls, input_shape: int | Sequence[int]) -> "_Signal":
        *spatial, channels = sample_shape(input_shape)
        return cls(tuple(spatial), channels)

    def through_network(self, net: Layer) -> list[Step]:
        bare = isinstance(net, Residual) or not isinstance(net, Container)
        return self._through(net, "1") if bare else self._through_all(net, "")  # type: ignore[arg-type]

    def _through_all(self, container: Container, prefix: str) -> list[Step]:
        return [step for at, layer in enumerate(container.layers, 1) for step in self._through(layer, f"{prefix}{at}")]

    def _through(self, layer: Layer, number: str) -> list[Step]:
        name = f"{number} ({type(layer).__name__})"
        steps: list[Step]
        match layer:
            case Residual():
                steps = self._residual(layer, number, name)
            case Container():
                return self._through_all(layer, f"{number}.")
            case Dense() | Conv():
                steps = [self._affine(layer, name)]
            case Activation() | LayerNorm():
                if self.not_gaussian_since:
                    raise ArchitectureError(
                        f"Layer {name} needs Gaussian input, but it follows {self.not_gaussian_since}. "
                        "Put a Dense or Conv between them."
                    )
                steps = [Pointwise(layer) if isinstance(layer, Activation) else Normalize()]
            case AvgPool():
                windows = self._slide(name, layer.size, layer.stride or layer.size, "valid")
                steps = [Average(windows)] if windows else []
            case GlobalAvgPool():
                self._need_spatial_axes(name)
                steps, self.spatial = [Collapse(all_pairs=True)], ()
            case Flatten():
                steps = [Collapse(all_pairs=False)] if self.spatial else []
                self.spatial, self.channels = (), self.channels * math.prod(self.spatial)
            case _:
                raise ArchitectureError(f"Layer {name} is not one of widelimit's layers.")
        self.source = f"layer {name}"
        if isinstance(layer, Activation | Flatten):
            self.not_gaussian_since = self.source
        if not isinstance(layer, Residual):
            self.fresh = isinstance(layer, Dense | Conv)
        return steps

    def _affine(self, layer: Dense | Conv, name: str) -> Affine:
        windows = self._slide(name, layer.size, layer.stride, layer.padding) if isinstance(layer, Conv) else None
        fan_in = self.channels * math.prod(window.size for window in windows or ())
        self.parameters += (fan_in + (layer.b_std > 0)) * layer.width
        self.channels, self.not_gaussian_since = layer.width, None
        return Affine(layer.w_std**2, layer.b_std**2, windows)

    def _residual(self, layer: Residual, number: str, name: str) -> list[Step]:
        shape, not_gaussian_since, fresh = (*self.spatial, self.channels), self.not_gaussian_since, self.fresh
        self.fresh = False
        branch = self._through_all(layer, f"{number}.")
        if not self.fresh:
            raise ArchitectureError(
                f"Layer {name} has a branch that does not end in fresh weights, so it is correlated with the skip "
                "connection. End the branch with a Dense or Conv."
            )
        if (*self.spatial, self.channels) != shape and shape != (0,):
            raise ArchitectureError(
                f"Layer {name} adds a branch of shape {(*self.spatial, self.channels)} to an input of shape {shape}. "
                f"Give the branch's last layer width {shape[-1]}, and keep pools, strides and valid padding outside it."
            )
        self.not_gaussian_since, self.fresh = not_gaussian_since, fresh
        return [Sum(tuple(branch))]

    def _need_spatial_axes(self, name: str) -> None:
        if not self.spatial:
            raise ArchitectureError(
                f"Layer {name} needs spatial axes, but {self.source} is a vector. Pass sequences as (n, length, "
                "channels) or images as (n, height, width, channels), and put it before any Flatten or GlobalAvgPool."
            )

    def _slide(self, name: str, size: Size, stride: Size, padding: str) -> Windows | None:
        """Move the shape through a sliding window. None means that the window changes nothing."""
        self._need_spatial_axes(name)
        sizes, strides = (self._per_axis(name, value) for value in (size, stride))
        if padding == "valid" and any(size > length for size, length in zip(sizes, self.spatial, strict=True)):
            raise ArchitectureError(
                f"Layer {name} has a window of {sizes}, which is larger than its input of {self.spatial}. "
                "Use larger inputs, a smaller window or fewer pools."
            )
        windows = [_window(*axis, padding) for axis in zip(self.spatial, sizes, strides, strict=True)]
        self.spatial = tuple(window.outputs for window in windows)
        if all(window.size == window.stride == 1 for window in windows):
            return None
        rows, columns = (_SINGLE, *windows)[-2:]
        return rows, columns

    def _per_axis(self, name: str, value: Size) -> tuple[int, ...]:
        if isinstance(value, int):
            return (value,) * len(self.spatial)
        if len(value) != len(self.spatial):
            raise ArchitectureError(
                f"Layer {name} has a size or stride of {value}, but its input has the spatial axes {self.spatial}. "
                "Give one number, or one for each axis. Grey images need a channel axis: x[..., None]."
            )
        return value


def _window(length: int, size: int, stride: int, padding: str) -> Window:
    outputs = (length - size) // stride + 1 if padding == "valid" else -(-length // stride)
    before = max((outputs - 1) * stride + size - length, 0) // 2
    # Along an axis of length 1 a stride changes nothing, and must not force the slow path.
    return Window(size, stride if length > 1 else 1, before, length, outputs, padding == "circular" and size > 1)
