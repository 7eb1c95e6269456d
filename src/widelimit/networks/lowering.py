"""From a network and an input shape to a checked plan. Every architecture error arises here."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self, TypeAlias

from widelimit._util.checks import whole_number
from widelimit._util.errors import ArchitectureError, WidelimitError
from widelimit.networks.plan import (
    Affine,
    Average,
    Collapse,
    Nonlinear,
    Normalize,
    Plan,
    Scale,
    Step,
    Sum,
    Window,
    Windows,
)

Size: TypeAlias = int | tuple[int, ...]

_SINGLE = Window(size=1, stride=1, before=0, inputs=1, outputs=1)


class Lowerable(Protocol):
    def _lower(self, signal: "Signal") -> None: ...


def lower(net: Lowerable, input_shape: int | Sequence[int]) -> Plan:
    signal = _entering(shape := sample_shape(input_shape)).through(net)
    if signal.spatial:
        raise ArchitectureError(
            f"The network still has spatial axes {signal.spatial} after {signal.source}, but a kernel needs it to end "
            "in a vector. Add GlobalAvgPool() or Flatten(), or reshape the inputs to (n, d)."
        )
    steps, (height, width) = tuple(signal.steps), (1, 1, *shape)[-3:-1]
    end = next((at + 1 for at, step in enumerate(steps) if isinstance(step, Collapse)), 0)
    return Plan((height, width), shape[-1], steps[:end], steps[end:])


def lower_head(net: Lowerable) -> tuple[Step, ...]:
    """For the outputs of a Gaussian process: a vector of any length."""
    return tuple(Signal((), 0, "the inner kernel", not_gaussian_since=None).through(net).steps)


def outline(net: Lowerable) -> tuple[Step, ...]:
    """The steps as far as they are known without an input shape: no windows, and nothing checked."""
    return tuple(Signal((), 0, checked=False).through(net).steps)


def after(layer: Lowerable, shape: tuple[int, ...]) -> "Signal":
    """For one layer of a network that has been checked."""
    return Signal(shape[:-1], shape[-1], not_gaussian_since=None).through(layer)


def count_parameters(net: Lowerable, input_shape: int | Sequence[int]) -> int:
    return _entering(sample_shape(input_shape)).through(net).parameters


def _entering(shape: tuple[int, ...]) -> "Signal":
    return Signal(shape[:-1], shape[-1])


def sample_shape(input_shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(input_shape) if isinstance(input_shape, Iterable) else (input_shape,)
    if not 1 <= len(sizes) <= 3:
        raise WidelimitError(
            f"input_shape is one sample's: (d,), (length, channels) or (height, width, channels), not {sizes!r}."
        )
    return tuple(whole_number("Each size in input_shape", size) for size in sizes)


@dataclass
class Signal:
    """What is known of the values between two layers. A layer lowers itself by calling these methods."""

    spatial: tuple[int, ...]
    channels: int
    source: str = "the input"  # the last layer, for messages
    not_gaussian_since: str | None = "the input"
    checked: bool = True
    fresh: bool = False  # whether it comes from new weights, and so is uncorrelated with a skip connection
    parameters: int = 0
    windows: tuple[Window, ...] = ()  # of the last convolution or pool, one for each spatial axis
    steps: list[Step] = field(default_factory=list)
    _number: str = ""  # of the layer that is being lowered, such as 3.1
    _name: str = ""

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.spatial, self.channels

    def through(self, layer: Lowerable, number: str = "") -> Self:
        outer = self._number, self._name
        self._number, self._name = number, f"{number or 1} ({type(layer).__name__})"
        layer._lower(self)
        self._number, self._name = outer
        return self

    def require(self, condition: object, otherwise: str) -> None:
        if self.checked and not condition:
            raise ArchitectureError(f"Layer {self._name} {otherwise}")

    def add(self, *steps: Step, fresh: bool = False) -> None:
        self.steps += steps
        self.source, self.fresh = f"layer {self._name}", fresh

    def chain(self, layers: Iterable[Lowerable], prefix: str = "") -> None:
        prefix = f"{self._number}." if self._number else prefix
        for at, layer in enumerate(layers, 1):
            self.through(layer, f"{prefix}{at}")

    def add_branch(self, layers: Iterable[Lowerable]) -> None:
        shape, not_gaussian_since, fresh, start = self.shape, self.not_gaussian_since, self.fresh, len(self.steps)
        self.fresh = False
        self.chain(layers, "1.")
        self.require(
            self.fresh,
            "has a branch that does not end in fresh weights, so it is correlated with the skip connection. End the "
            "branch with a Dense or Conv.",
        )
        self.require(
            shape in (self.shape, (0,)),
            f"adds a branch of shape {self.shape} to an input of shape {shape}. Give the branch's last layer width "
            f"{shape[-1]}, and keep pools, strides and valid padding outside it.",
        )
        self.steps, branch, self.not_gaussian_since = self.steps[:start], self.steps[start:], not_gaussian_since
        self.add(Sum(tuple(branch)), fresh=fresh)

    def weigh(self, width: int, w_std: float, b_std: float, windows: Windows | None = None) -> None:
        fan_in = self.channels * math.prod(window.size for window in windows or ())
        self.parameters += (fan_in + (b_std > 0)) * width
        self.channels, self.not_gaussian_since = width, None
        self.add(Affine(w_std**2, b_std**2, windows), fresh=True)

    def bend(self, step: Nonlinear) -> None:
        since = self.not_gaussian_since
        self.require(not since, f"needs Gaussian input, but it follows {since}. Put a Dense or Conv between them.")
        self.add(step)
        self.not_gaussian_since = None if isinstance(step, Normalize) else self.source

    def average(self, size: Size, stride: Size) -> None:
        windows = self.slide(size, stride, "valid")
        self.add(*[Average(windows)] if windows else [])

    def average_all(self) -> None:
        self._need_spatial_axes()
        self.spatial = ()
        self.add(Collapse(all_pairs=True))

    def multiply(self, factor: float) -> None:
        self.add(Scale(float(factor) ** 2), fresh=self.fresh)

    def flatten(self) -> None:
        self.add(*[Collapse(all_pairs=False)] if self.spatial or not self.checked else [])
        self.spatial, self.channels, self.not_gaussian_since = (), math.prod(self.shape), self.source

    def slide(self, size: Size, stride: Size, padding: str) -> Windows | None:
        """Move the shape through a sliding window. None means that the window changes nothing."""
        if not self.checked:
            return None
        self._need_spatial_axes()
        sizes, strides = self._per_axis(size), self._per_axis(stride)
        self.require(
            padding != "valid" or all(size <= length for size, length in zip(sizes, self.spatial, strict=True)),
            f"has a window of {sizes}, which is larger than its input of {self.spatial}. Use larger inputs, a smaller "
            "window or fewer pools.",
        )
        self.windows = tuple(_window(*axis, padding) for axis in zip(self.spatial, sizes, strides, strict=True))
        self.spatial = tuple(window.outputs for window in self.windows)
        rows, columns = (_SINGLE, *self.windows)[-2:]
        return None if all(window.size == window.stride == 1 for window in self.windows) else (rows, columns)

    def _need_spatial_axes(self) -> None:
        self.require(
            self.spatial,
            f"needs spatial axes, but {self.source} is a vector. Pass sequences as (n, length, channels) or images as "
            "(n, height, width, channels), and put it before any Flatten or GlobalAvgPool.",
        )

    def _per_axis(self, value: Size) -> tuple[int, ...]:
        values = (value,) * len(self.spatial) if isinstance(value, int) else value
        self.require(
            len(values) == len(self.spatial),
            f"has a size or stride of {value}, but its input has the spatial axes {self.spatial}. Give one number, or "
            "one for each axis. Grey images need a channel axis: x[..., None].",
        )
        return values


def _window(length: int, size: int, stride: int, padding: str) -> Window:
    outputs = (length - size) // stride + 1 if padding == "valid" else -(-length // stride)
    before = max((outputs - 1) * stride + size - length, 0) // 2
    # Along an axis of length 1 a stride changes nothing.
    return Window(size, stride if length > 1 else 1, before, length, outputs, padding == "circular" and size > 1)
