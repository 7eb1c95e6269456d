"""Convolutions, over one to three spatial axes."""

import math
from dataclasses import KW_ONLY, field
from typing import TypeAlias

from widelimit._util.checks import one_of, whole_number
from widelimit._util.errors import WidelimitError
from widelimit.networks.geometry import spread, spread_length
from widelimit.networks.layers import NEWER, Weighted
from widelimit.networks.lowering import Signal
from widelimit.networks.plan import Mask

Size: TypeAlias = int | tuple[int, ...]


def checked_size(name: str, value: object, minimum: int = 1) -> Size:
    if not isinstance(value, tuple | list):
        return whole_number(name, value, minimum=minimum)
    if not 1 <= len(value) <= 3:
        raise WidelimitError(f"{name} must be one number, or one for each of 1 to 3 spatial axes, not {value!r}.")
    return tuple(whole_number(name, part, minimum=minimum) for part in value)


def checked_padding(name: str, value: object) -> str | Size:
    if isinstance(value, str):
        return one_of(name, value, ("same", "valid", "circular"))
    return checked_size(name, value, minimum=0)


class _Convolution(Weighted):
    width: int
    size: Size = 3
    _: KW_ONLY
    stride: Size = 1
    padding: str | Size = "same"
    w_std: float = 1.0
    b_std: float = 0.0
    dilation: Size = field(default=1, metadata=NEWER)

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        self._set(
            **{key: checked_size(f"{name}'s {key}", getattr(self, key)) for key in ("size", "stride", "dilation")}
        )
        self._set(padding=checked_padding(f"{name}'s padding", self.padding))


class Conv(_Convolution):
    """A convolution, scaled like `Dense` with `fan_in` = the filter's taps × channels, padded zeros included.

    It maps (n, positions..., channels), with one to three spatial axes, to (n, positions..., width).

    Args:
        width: The number of output channels.
        size: The filter's taps along each axis. Like the other sizes, it is a number or has one for each axis.
        stride: The step between two outputs.
        padding: `"same"` (zeros), `"valid"`, `"circular"`, or the number of zeros at each end. `"same"` and
            `"circular"` give ⌈length / stride⌉ positions.
        w_std: The scale of the weights.
        b_std: The scale of the biases. With 0 there are none.
        dilation: The distance between taps.

    Examples:
        >>> import widelimit as wl
        >>> kernel = wl.Kernel(wl.Conv(64, 2, padding="valid"))
        >>> kernel.spatial([[[1.0], [2.0], [3.0]]])[0, 0].round(4)  # the mean products of the windows (1, 2) and (2, 3)
        array([[2.5, 4. ],
               [4. , 6.5]])
    """

    def _lower(self, signal: Signal) -> None:
        windows = signal.slide(self.size, self.stride, self.padding, self.dilation)
        signal.weigh(self.width, self.w_std, self.b_std, windows)


class ConvLocal(_Convolution):
    """A `Conv` whose every position has weights and biases of its own.

    The shapes are those of `Conv`. So is the kernel at equal positions, and elsewhere it is 0.

    Args:
        width: The number of output channels.
        size: The filter's taps along each axis. Like the other sizes, it is a number or has one for each axis.
        stride: The step between two outputs.
        padding: `"same"` (zeros), `"valid"`, `"circular"`, or the number of zeros at each end.
        w_std: The scale of the weights.
        b_std: The scale of the biases. With 0 there are none.
        dilation: The distance between taps.

    Examples:
        >>> import widelimit as wl
        >>> kernel = wl.Kernel(wl.ConvLocal(64, 2, padding="valid"))
        >>> kernel.spatial([[[1.0], [2.0], [3.0]]])[0, 0].round(4)  # the mean squares of the windows (1, 2) and (2, 3)
        array([[2.5, 0. ],
               [0. , 6.5]])
    """

    def _lower(self, signal: Signal) -> None:
        windows = signal.slide(self.size, self.stride, self.padding, self.dilation)
        signal.weigh(self.width, self.w_std, self.b_std, windows, copies=math.prod(signal.spatial))
        signal.add(Mask())


class ConvTranspose(_Convolution):
    """A `Conv` of the input with stride − 1 zeros between its positions.

    It maps (n, positions..., channels), with one to three spatial axes, to (n, positions..., width).

    Args:
        width: The number of output channels.
        size: The filter's taps along each axis. Like the other sizes, it is a number or has one for each axis.
        stride: The distance between two inputs, once the zeros are in.
        padding: `"same"` and `"circular"` give `stride` times as many positions, and `"valid"` crops nothing. A number
            is cropped from each end, as in PyTorch.
        w_std: The scale of the weights.
        b_std: The scale of the biases. With 0 there are none.
        dilation: The distance between taps.

    Examples:
        >>> import widelimit as wl
        >>> kernel = wl.Kernel(wl.ConvTranspose(64, 2, stride=2))
        >>> kernel.spatial([[[2.0], [4.0]]])[0, 0].diagonal().round(4)  # each window holds one input and a zero
        array([2., 2., 8., 8.])
    """

    def _lower(self, signal: Signal) -> None:
        settings = signal.per_axis(self.size, self.dilation, self.stride, self.padding)
        axes = [(length, (size - 1) * gap + 1, *rest) for length, size, gap, *rest in settings]
        signal.require(
            all(spread_length(*axis) > 0 for axis in axes),
            f"has a padding of {self.padding}, which crops all of its output. Use less.",
        )
        signal.limit_length(spread_length(*axis) + axis[1] for axis in axes)
        signal.resample([spread(*axis) for axis in axes])
        signal.weigh(self.width, self.w_std, self.b_std, signal.slide(self.size, 1, "valid", self.dilation))
