"""Layers: frozen values that compare, hash, pickle and print as the code that builds them.

A layer is one class. `_lower` says what it is in the plan's primitives, and `_value` what it does at finite width.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, Field, dataclass, fields, replace
from typing import ClassVar, Self, dataclass_transform

from widelimit._util.checks import one_of, real_number, whole_number
from widelimit._util.errors import ArchitectureError, WidelimitError
from widelimit.networks.lowering import Signal, Size, count_parameters
from widelimit.networks.maths import FiniteMaths, Term
from widelimit.networks.plan import Normalize

DEEPEST_NESTING = 50  # deeper ones would exhaust Python's stack when they are copied or saved


@dataclass_transform(frozen_default=True)
class Layer:
    __dataclass_fields__: ClassVar[dict[str, Field[object]]]

    def __init_subclass__(cls, *, init: bool = True) -> None:
        dataclass(frozen=True, repr=False, init=init)(cls)

    def __repr__(self) -> str:
        arguments = []
        for field in fields(self):
            value = getattr(self, field.name)
            if not field.kw_only:
                arguments.append(repr(value))
            elif value != field.default:
                arguments.append(f"{field.name}={value!r}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _set(self, **checked: object) -> None:
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def _lower(self, signal: Signal) -> None:
        signal.require(False, "is not one of widelimit's layers.")

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        """Of a batch, channels last. Layers with weights and containers have none."""
        raise ArchitectureError(f"{type(self).__name__} has no form at finite width.")


def _size(name: str, value: object) -> Size:
    if not isinstance(value, tuple | list):
        return whole_number(name, value)
    if len(value) not in (1, 2):
        raise WidelimitError(f"{name} must be one number, or one for each of 1 or 2 spatial axes, not {value!r}.")
    return tuple(whole_number(name, part) for part in value)


def _check_weights(layer: "Dense | Conv") -> None:
    name = type(layer).__name__
    layer._set(
        width=whole_number(f"{name}'s width", layer.width),
        w_std=real_number(f"{name}'s w_std", layer.w_std, minimum=0),
        b_std=real_number(f"{name}'s b_std", layer.b_std, minimum=0),
    )


class Dense(Layer):
    """h = w_std · W a / √fan_in + b_std · b, over the channels. With b_std = 0 there is no bias parameter."""

    width: int
    _: KW_ONLY
    w_std: float = 1.0
    b_std: float = 0.0

    def __post_init__(self) -> None:
        _check_weights(self)

    def _lower(self, signal: Signal) -> None:
        signal.weigh(self.width, self.w_std, self.b_std)


class Conv(Layer):
    """A 1-D or 2-D convolution, scaled like `Dense` with fan_in = filter area × channels.

    `padding` is "same" (zeros), "valid" or "circular".
    """

    width: int
    size: Size = 3
    _: KW_ONLY
    stride: Size = 1
    padding: str = "same"
    w_std: float = 1.0
    b_std: float = 0.0

    def __post_init__(self) -> None:
        _check_weights(self)
        self._set(size=_size("Conv's size", self.size), stride=_size("Conv's stride", self.stride))
        one_of("Conv's padding", self.padding, ("same", "valid", "circular"))

    def _lower(self, signal: Signal) -> None:
        signal.weigh(self.width, self.w_std, self.b_std, signal.slide(self.size, self.stride, self.padding))


class _Pool(Layer):
    size: Size = 2
    _: KW_ONLY
    stride: Size | None = None

    def __post_init__(self) -> None:
        name = type(self).__name__
        self._set(size=_size(f"{name}'s size", self.size))
        if self.stride is not None:
            stride = _size(f"{name}'s stride", self.stride)
            self._set(stride=None if stride == self.size else stride)


class AvgPool(_Pool):
    """The mean over each window. `stride` defaults to `size`; an incomplete last window is dropped."""

    def _lower(self, signal: Signal) -> None:
        signal.average(self.size, self.stride or self.size)

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return xp.window_means(z, self.size, self.stride or self.size)


class SumPool(_Pool):
    """The sum over each window, with the arguments of `AvgPool`."""

    def _lower(self, signal: Signal) -> None:
        signal.average(self.size, self.stride or self.size)
        signal.multiply(math.prod(window.size for window in signal.windows))

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        area = math.prod(self.size) if isinstance(self.size, tuple) else self.size ** (z.ndim - 2)
        return area * xp.window_means(z, self.size, self.stride or self.size)


class GlobalAvgPool(Layer):
    """The mean over all positions, which leaves a vector of channels."""

    def _lower(self, signal: Signal) -> None:
        signal.average_all()

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return z.flatten(1, -2).mean(1)


class GlobalSumPool(Layer):
    """The sum over all positions, which leaves a vector of channels."""

    def _lower(self, signal: Signal) -> None:
        positions = math.prod(signal.spatial)
        signal.average_all()
        signal.multiply(positions)

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return z.flatten(1, -2).sum(1)


class Flatten(Layer):
    """All positions and channels as one vector."""

    def _lower(self, signal: Signal) -> None:
        signal.flatten()

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return z.flatten(1)


class LayerNorm(Layer):
    """Normalization over the channels, with no gain, bias or epsilon. It gives 0 at variance 0."""

    def _lower(self, signal: Signal) -> None:
        signal.bend(Normalize())

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        centred = z - z.mean(-1, keepdim=True)
        return centred * xp.reciprocal(xp.sqrt(centred.square().mean(-1, keepdim=True)))


class Container(Layer, init=False):
    layers: tuple[Layer, ...]

    def __init__(self, *layers: Layer) -> None:
        for number, layer in enumerate(layers, 1):
            check_layer(f"Layer {number} of {type(self).__name__}", layer)
        depth = 1 + max((getattr(layer, "_depth", 0) for layer in layers), default=0)
        if depth > DEEPEST_NESTING:
            raise ArchitectureError(
                f"Networks nest at most {DEEPEST_NESTING} deep. Extend one with *net.layers instead."
            )
        self._set(layers=layers, _depth=depth)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.layers))})"

    def _lower(self, signal: Signal) -> None:
        signal.chain(self.layers)

    def with_width(self, width: int) -> Self:
        """This network with every width but the last set to `width`. The exact kernel stays the same.

        Widths that a Residual ties to the last one, or to the input's, stay too.
        """
        width = whole_number("width", width)
        streams: list[int] = []  # for each Dense and Conv, the values that its output is added to; 0 is the input
        last = self._follow_streams(0, streams)
        layers = (layer for layer in leaves(self) if isinstance(layer, Dense | Conv))
        return self._with_widths(
            one.width if at in (0, last) else width for one, at in zip(layers, streams, strict=True)
        )

    def _follow_streams(self, incoming: int, streams: list[int]) -> int:
        current = incoming
        for layer in self.layers:
            if isinstance(layer, Container):
                current = layer._follow_streams(current, streams)
            elif isinstance(layer, Dense | Conv):
                streams.append(current := len(streams) + 1)
        if not isinstance(self, Residual):
            return current
        streams[:] = [incoming if at == current else at for at in streams]
        return incoming

    def _with_widths(self, widths: Iterator[int]) -> Self:
        def rebuilt(layer: Layer) -> Layer:
            if isinstance(layer, Container):
                return layer._with_widths(widths)
            return replace(layer, width=next(widths)) if isinstance(layer, Dense | Conv) else layer

        return type(self)(*map(rebuilt, self.layers))

    def parameter_count(self, input_shape: int | Sequence[int]) -> int:
        """The number of weights and biases of the finite network, for one sample of shape `input_shape`."""
        return count_parameters(self, input_shape)


class Serial(Container, init=False):
    """Layers applied in order.

    >>> Serial(Dense(512, b_std=0.1), LayerNorm(), Dense(1)).with_width(8)
    Serial(Dense(8, b_std=0.1), LayerNorm(), Dense(1))
    """

    def __init__(self, *layers: Layer) -> None:
        super().__init__(*layers)


class Residual(Container, init=False):
    """x + g(x), where g is the given layers. g must keep the shape of x and end in a Dense or Conv."""

    def __init__(self, *layers: Layer) -> None:
        super().__init__(*layers)

    def _lower(self, signal: Signal) -> None:
        signal.add_branch(self.layers)


def check_layer(name: str, layer: object) -> None:
    if isinstance(layer, Layer):
        return
    if isinstance(layer, type) and issubclass(layer, Layer):
        raise ArchitectureError(f"{name} is the class {layer.__name__}. Call it: {layer.__name__}().")
    hint = " Unpack it: Serial(*layers)." if isinstance(layer, list | tuple) else ""
    raise ArchitectureError(f"{name} must be a widelimit layer or network, not a {type(layer).__name__}.{hint}")


def leaves(net: Layer) -> Iterator[Layer]:
    """The layers that are not containers, in order."""
    if isinstance(net, Container):
        for layer in net.layers:
            yield from leaves(layer)
    else:
        yield net
