"""Fixed linear maps over the positions."""

import math
import numbers
from dataclasses import KW_ONLY, field
from typing import Any, Self, TypeAlias

from widelimit._util.checks import one_of
from widelimit._util.errors import WidelimitError
from widelimit.networks.convolutions import Size, checked_padding, checked_size
from widelimit.networks.geometry import blurred, picked, resized
from widelimit.networks.layers import NEWER, Layer
from widelimit.networks.lowering import Signal
from widelimit.networks.maths import FiniteMaths, Term

Bounds: TypeAlias = tuple[int | None, ...]  # of a slice, which itself has no hash


class _Pool(Layer):
    size: Size = 2
    _: KW_ONLY
    stride: Size | None = None
    padding: str | Size = field(default="valid", metadata=NEWER)

    def __post_init__(self) -> None:
        name = type(self).__name__
        self._set(size=checked_size(f"{name}'s size", self.size))
        self._set(padding=checked_padding(f"{name}'s padding", self.padding))
        if self.stride is not None:
            stride = checked_size(f"{name}'s stride", self.stride)
            self._set(stride=None if stride == self.size else stride)


class AvgPool(_Pool):
    """The mean over each window, padded zeros included.

    It shrinks the one to three spatial axes of (n, positions..., channels), and keeps the channels.

    Args:
        size: The window's side: a number, or one for each spatial axis.
        stride: The step between two windows. The default is `size`.
        padding: As in `Conv`. With `"valid"`, an incomplete last window is dropped.

    Examples:
        >>> import widelimit as wl
        >>> kernel = wl.Kernel(wl.Serial(wl.AvgPool(2), wl.Dense(1)))
        >>> kernel.spatial([[[1.0], [3.0], [5.0], [7.0]]])[0, 0].diagonal().round(4)  # the means are 2 and 6
        array([ 4., 36.])
    """

    def _lower(self, signal: Signal) -> None:
        signal.average(self.size, self.stride or self.size, self.padding)

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return xp.window_means(z, self.size, self.stride or self.size)


class SumPool(_Pool):
    """The sum over each window.

    It shrinks the one to three spatial axes of (n, positions..., channels), and keeps the channels.

    Args:
        size: The window's side: a number, or one for each spatial axis.
        stride: The step between two windows. The default is `size`.
        padding: As in `Conv`. With `"valid"`, an incomplete last window is dropped.

    Examples:
        >>> import widelimit as wl
        >>> kernel = wl.Kernel(wl.Serial(wl.SumPool(2), wl.Dense(1)))
        >>> kernel.spatial([[[1.0], [3.0], [5.0], [7.0]]])[0, 0].diagonal().round(4)  # the sums are 4 and 12
        array([ 16., 144.])
    """

    def _lower(self, signal: Signal) -> None:
        signal.average(self.size, self.stride or self.size, self.padding)
        signal.multiply(math.prod(window.size for window in signal.windows))

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        area = math.prod(self.size) if isinstance(self.size, tuple) else self.size ** (z.ndim - 2)
        return area * xp.window_means(z, self.size, self.stride or self.size)


class GlobalAvgPool(Layer):
    """The mean over all positions, from (n, positions..., channels) to (n, channels).

    Examples:
        >>> import widelimit as wl
        >>> kernel = wl.Kernel(wl.Serial(wl.GlobalAvgPool(), wl.Dense(1)))
        >>> kernel([[[1.0], [3.0]]]).round(4)  # the mean is 2
        array([[4.]])
    """

    def _lower(self, signal: Signal) -> None:
        signal.average_all()

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return z.flatten(1, -2).mean(1)


class GlobalSumPool(Layer):
    """The sum over all positions, from (n, positions..., channels) to (n, channels).

    Examples:
        >>> import widelimit as wl
        >>> kernel = wl.Kernel(wl.Serial(wl.GlobalSumPool(), wl.Dense(1)))
        >>> kernel([[[1.0], [3.0]]]).round(4)  # the sum is 4
        array([[16.]])
    """

    def _lower(self, signal: Signal) -> None:
        positions = math.prod(signal.spatial)
        signal.average_all()
        signal.multiply(positions)

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return z.flatten(1, -2).sum(1)


class Flatten(Layer):
    """All positions and channels as one vector, from (n, positions..., channels) to (n, d).

    The kernel is the mean over equal positions.

    Examples:
        >>> import widelimit as wl
        >>> kernel = wl.Kernel(wl.Serial(wl.Flatten(), wl.Dense(1)))
        >>> kernel([[[1.0], [3.0]]]).round(4)  # (1² + 3²) / 2
        array([[5.]])
    """

    def _lower(self, signal: Signal) -> None:
        signal.flatten()

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return z.flatten(1)


class GaussianPool(Layer):
    """A Gaussian blur of standard deviation stride / √2, over 2 · stride + 1 taps, at every stride-th position.

    The first window is centred on the first position, and padded zeros count.

    Args:
        stride: A number, or one for each spatial axis. An axis keeps ⌈length / stride⌉ positions.

    Examples:
        >>> import widelimit as wl
        >>> kernel = wl.Kernel(wl.Serial(wl.GaussianPool(1), wl.Dense(1)))
        >>> kernel.spatial([[[1.0]]])[0, 0].diagonal().round(4)  # the middle tap is 1 / (1 + 2 / e)
        array([0.3319])
    """

    stride: Size

    def __post_init__(self) -> None:
        self._set(stride=checked_size("GaussianPool's stride", self.stride))

    def _lower(self, signal: Signal) -> None:
        axes = signal.per_axis(self.stride)
        signal.limit_length(stride for _, stride in axes)
        signal.resample([blurred(*axis) for axis in axes])


class Resize(Layer):
    """Interpolation along each spatial axis. Values lie at the pixels' centres, and the channels stay.

    Args:
        size: The positions that an axis gets: a number, or one for each axis.
        method: `"linear"`, whose filter widens as it shrinks the input, or `"nearest"`.

    Examples:
        >>> import widelimit as wl
        >>> kernel = wl.Kernel(wl.Serial(wl.Resize(3), wl.Dense(1)))
        >>> kernel.spatial([[[1.0], [3.0]]])[0, 0].diagonal().round(4)  # of 1, 2 and 3
        array([1., 4., 9.])
    """

    size: Size
    _: KW_ONLY
    method: str = "linear"

    def __post_init__(self) -> None:
        self._set(size=checked_size("Resize's size", self.size))
        one_of("Resize's method", self.method, ("linear", "nearest"))

    def _lower(self, signal: Signal) -> None:
        axes = signal.per_axis(self.size)
        signal.limit_length(size for _, size in axes)
        signal.resample([resized(*axis, self.method) for axis in axes])


class Select(Layer, init=False):
    """Indexes the spatial axes, as NumPy does. A number drops its axis, and a slice keeps it.

    Args:
        *index: A whole number or a slice for each of the first one to three spatial axes.

    Examples:
        >>> import widelimit as wl
        >>> kernel = wl.Kernel(wl.Serial(wl.Select(-1), wl.Dense(1)))
        >>> kernel([[[1.0], [3.0]]]).round(4)  # the last position holds 3
        array([[9.]])
    """

    index: tuple[int | Bounds, ...]

    def __init__(self, *index: int | slice) -> None:
        if not 1 <= len(index) <= 3:
            raise WidelimitError("Select takes a number or a slice for each of the first 1 to 3 spatial axes.")
        self._set(index=tuple(map(_checked_index, index)))

    def __repr__(self) -> str:
        return f"Select({', '.join(repr(slice(*one) if isinstance(one, tuple) else one) for one in self.index)})"

    @classmethod
    def _from_settings(cls, settings: dict[str, Any]) -> Self:
        if not isinstance(index := settings["index"], list):
            raise WidelimitError("Select's index must be a list of numbers and of [start, stop, step].")
        return cls(*(slice(*one) if isinstance(one, list) and len(one) == 3 else one for one in index))

    def _lower(self, signal: Signal) -> None:
        signal.need_spatial_axes()
        spatial = signal.spatial
        signal.require(
            len(self.index) <= len(spatial), f"has {len(self.index)} indices, but its input has the axes {spatial}."
        )
        index = (*self.index, *[(None,)] * len(spatial))[: len(spatial)]
        bounds = (one if isinstance(one, tuple) else (one, one + 1 or None) for one in index)
        chosen = [range(length)[slice(*one)] for length, one in zip(spatial, bounds, strict=True)]
        signal.require(all(chosen), f"selects nothing from its input, whose spatial axes are {spatial}.")
        signal.resample(list(map(picked, spatial, chosen)))
        signal.drop_axes([at for at, one in enumerate(self.index) if isinstance(one, int)])


def _checked_index(index: object) -> int | Bounds:
    def number(value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise WidelimitError(f"Select takes whole numbers and slices of them, not {index!r}.")
        return int(value)

    if not isinstance(index, slice):
        return number(index)
    if index.step == 0:
        raise WidelimitError("The step of Select's slice must not be 0.")
    return tuple(None if bound is None else number(bound) for bound in (index.start, index.stop, index.step))
