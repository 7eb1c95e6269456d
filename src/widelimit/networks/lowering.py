"""From a network and an input shape to a checked plan. Every architecture error arises here."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from widelimit._util.checks import whole_number
from widelimit._util.errors import ArchitectureError, WidelimitError
from widelimit.networks.geometry import Taps, Window, picked, sliding
from widelimit.networks.plan import (
    Affine,
    Average,
    Collapse,
    How,
    Join,
    Nonlinear,
    Normalize,
    Plan,
    Resample,
    Scale,
    Step,
    Windows,
    walk,
)

_SINGLE = Window(size=1, stride=1, before=0, inputs=1, outputs=1)
_LONGEST_AXIS = 10**6  # that a layer may make by itself


class Lowerable(Protocol):
    def _lower(self, signal: "Signal") -> None: ...


def lower(
    net: Lowerable, input_shape: int | Sequence[int], *, standard: bool = False, keep_positions: bool = False
) -> Plan:
    signal = entering(shape := sample_shape(input_shape), standard).through(net)
    if signal.spatial and not keep_positions:
        raise ArchitectureError(
            f"The network still has spatial axes {signal.spatial} after {signal.source}, but a kernel needs it to end "
            "in a vector. Add GlobalAvgPool() or Flatten(), or reshape the inputs to (n, d). Kernel.spatial keeps them."
        )
    if keep_positions and not signal.spatial:
        raise ArchitectureError(
            "Kernel.spatial needs a network that keeps its positions, but this one ends in a vector. Call the kernel."
        )
    steps, shape = tuple(signal.steps), (*shape, 1) if signal.vocabulary else shape
    end = len(steps) if keep_positions else next((at + 1 for at, step in enumerate(steps) if collapses(step)), 0)
    image, kept = (1, 1, *shape[:-1])[-max(2, len(shape) - 1) :], keep_positions * math.prod(signal.spatial)
    return Plan(image, shape[-1], steps[:end], steps[end:], signal.vocabulary, kept, tuple(signal.flattened))


def collapses(step: Step) -> bool:
    return any(isinstance(inner, Collapse) for inner in walk([step]))


def lower_head(net: Lowerable) -> tuple[Step, ...]:
    """For the outputs of a Gaussian process: a vector of any length."""
    return tuple(Signal((), 0, "the inner kernel", not_gaussian_since=None).through(net).steps)


def outline(net: Lowerable) -> tuple[Step, ...]:
    """The steps as far as they are known without an input shape: no windows, and nothing checked."""
    signal = Signal((), 0, checked=False).through(net)
    return (*signal.steps, *[Collapse(all_pairs=True)] * signal.seems_spatial)


def after(layer: Lowerable, shape: tuple[int, ...]) -> "Signal":
    """For one layer of a network that has been checked."""
    return Signal(shape[:-1], shape[-1], not_gaussian_since=None).through(layer)


def count_parameters(net: Lowerable, input_shape: int | Sequence[int]) -> int:
    return entering(sample_shape(input_shape)).through(net).parameters


def entering(shape: Sequence[int], standard: bool = False) -> "Signal":
    return Signal(tuple(shape[:-1]), shape[-1], standard=standard)


def sample_shape(input_shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(input_shape) if isinstance(input_shape, Iterable) else (input_shape,)
    if not 1 <= len(sizes) <= 4:
        raise WidelimitError(
            f"input_shape is one sample's: (d,), or up to three spatial axes and then the channels, not {sizes!r}."
        )
    return tuple(whole_number("Each size in input_shape", size) for size in sizes)


@dataclass
class Signal:
    """What is known of the values between two layers. A layer lowers itself by calling these methods."""

    spatial: tuple[int, ...]
    channels: int  # 0 if any number will do
    source: str = "the input"  # the last layer, for messages
    not_gaussian_since: str | None = "the input"
    checked: bool = True
    standard: bool = False  # the parametrization
    drawn: int = 0  # the layers with weights so far
    origin: int = 0  # the values are linear in the weights of this one or later ones, or else it is 0
    uneven: bool = True  # whether the channels may differ in their kernels
    moved_since: str | None = None  # the layer after which the positions are no longer the input's
    seems_spatial: bool = False  # for an outline, which has no shape
    vocabulary: int = 0
    parameters: int = 0
    windows: tuple[Window, ...] = ()  # of the last convolution or pool, one for each spatial axis
    steps: list[Step] = field(default_factory=list)
    flattened: list[tuple[str, tuple[int, ...]]] = field(default_factory=list)
    _dropped: tuple[int, ...] = ()  # the places of the plan's axes that a Select has left with one position
    _number: str = ""  # of the layer that is being lowered, such as 3.1
    _name: str = ""

    def __post_init__(self) -> None:
        self._dropped = (0,) if len(self.spatial) == 1 and not self._dropped else self._dropped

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

    def add(self, *steps: Step, gaussian: bool | None = None) -> None:
        """By default the values stay as Gaussian as they were."""
        self.steps += steps
        self.source = f"layer {self._name}"
        if gaussian is not None:
            self.not_gaussian_since = None if gaussian else self.source

    def chain(self, layers: Sequence[Lowerable], labels: Iterable[object] = ()) -> None:
        prefix = f"{self._number}." if self._number else ""
        for label, layer in zip(labels or range(1, len(layers) + 1), layers, strict=False):
            self.through(layer, f"{prefix}{label}")

    def join(self, how: How, paths: Sequence[Callable[["Signal"], None]]) -> None:
        """Each path lowers one branch."""
        branches = [replace(self, steps=[], parameters=0, _number=self._number or "1") for _ in paths]
        for path, branch in zip(paths, branches, strict=True):
            path(branch)
        self._check_branches(how, branches)
        last, widths = branches[-1], [one.channels for one in branches]
        alike = len({_covariance_rules(one.steps) for one in branches}) == 1 if how == "concat" else how == "sum"
        for branch in branches if how == "concat" else ():
            branch.steps.append(Scale(branch.channels / max(sum(widths), 1)))
        self.add(*_joined(how, [tuple(branch.steps) for branch in branches]), gaussian=False)
        if alike or len(branches) == 1:
            self.not_gaussian_since = next(filter(None, (one.not_gaussian_since for one in branches)), None)
        origin = min(one.origin for one in branches)
        self.origin = origin if how != "product" or origin > self.drawn else 0
        self.uneven = any(one.uneven for one in branches) or (how == "concat" and not alike)
        self.spatial, self._dropped, self.seems_spatial = last.spatial, last._dropped, last.seems_spatial
        self.channels, self.vocabulary = sum(widths) if how == "concat" else max(widths), last.vocabulary
        self.drawn = max(one.drawn for one in branches)
        self.parameters += sum(one.parameters for one in branches)
        self.moved_since = next(filter(None, (one.moved_since for one in branches)), None)

    def _check_branches(self, how: How, branches: list["Signal"]) -> None:
        first, verb = branches[0], {"sum": "adds", "product": "multiplies", "concat": "joins"}[how]
        self.require(
            how == "concat" or sum(one.origin <= self.drawn for one in branches) <= 1,
            "has a branch that does not end in fresh weights, so it is correlated with the skip connection or another "
            "branch. End the branch with a Dense or Conv.",
        )
        self.require(
            how != "product" or sum(one.uneven for one in branches) <= 1,
            "has two branches whose channels are not all alike, as after a Concat or Flatten. End one with a Dense.",
        )
        self.require(
            how != "concat" or all(one.channels for one in branches),
            "needs the width of each branch, which the inner kernel does not have. End each with a Dense.",
        )
        width = next((one.channels for one in branches if one.channels), 0)
        for other in branches[1:]:
            self.require(other.vocabulary == first.vocabulary, "needs an Embedding of one vocabulary in every branch.")
            shapes = f"{verb} a branch of shape {other.shape} to {'one' if first.steps else 'an input'} of shape"
            self.require(
                other.spatial == first.spatial and other._dropped == first._dropped,
                f"{shapes} {first.shape}. Give both the same pools and strides, as a Residual's shortcut can have.",
            )
            self.require(
                how == "concat" or other.channels in (0, width),
                f"{shapes} {first.shape}. Give the branch's last layer width {width}.",
            )

    def weigh(self, width: int, w_std: float, b_std: float, windows: Windows | None = None, copies: int = 1) -> None:
        fan_in = self.channels * math.prod(window.size for window in windows or ())
        self.parameters += (fan_in + (b_std > 0)) * width * copies
        self.channels, self.uneven = width, False
        self.origin = self.drawn = self.drawn + 1
        gradients = (float(fan_in), int(b_std > 0)) if self.standard else ()
        self.add(Affine(w_std**2, b_std**2, windows, *gradients), gaussian=True)

    def embed(self, vocabulary: int, width: int) -> None:
        self.require(self.source == "the input", f"takes tokens, so it must come first, not after {self.source}.")
        self.require(not self.spatial, f"takes tokens shaped (n, length), but a sample has the shape {self.shape}.")
        self.spatial = (self.channels,) * self.checked
        self.channels, self._dropped, self.vocabulary = 1, (0,), vocabulary
        self.weigh(width, 1.0, 0.0, copies=vocabulary)
        self.seems_spatial = True

    def bend(self, step: Nonlinear) -> None:
        since = self.not_gaussian_since
        self.require(not since, f"needs Gaussian input, but it follows {since}. Put a Dense or Conv between them.")
        self.add(step, gaussian=isinstance(step, Normalize))
        self.origin *= isinstance(step, Normalize)

    def average(self, size: object, stride: object, padding: object = "valid") -> None:
        windows = self.slide(size, stride, padding)
        self.add(*[Average(windows)] if windows else [])

    def resample(self, maps: Sequence[Taps]) -> None:
        self.spatial, self.moved_since = tuple(one.outputs for one in maps), f"layer {self._name}"
        self.add(Resample(self._in_plan(maps, picked(1, range(1)))))

    def drop_axes(self, axes: Sequence[int]) -> None:
        """They have one position."""
        places = [at for at in range(len(self.spatial) + len(self._dropped)) if at not in self._dropped]
        self._dropped = tuple(sorted([*self._dropped, *(at for axis, at in enumerate(places) if axis in axes)]))
        self.spatial = tuple(length for axis, length in enumerate(self.spatial) if axis not in axes)
        if axes and not self.spatial:
            self._collapse(all_pairs=False)

    def average_all(self) -> None:
        self.need_spatial_axes()
        self._collapse(all_pairs=True)

    def multiply(self, factor: float) -> None:
        self.add(Scale((1.0 * factor) ** 2))

    def flatten(self) -> None:
        if self.spatial or not self.checked:
            self.flattened.append((self._name, self.spatial))
            self.channels = math.prod(self.shape)
            self._collapse(all_pairs=False)
            self.uneven = True
        self.add(gaussian=False)

    def _collapse(self, all_pairs: bool) -> None:
        self.spatial, self._dropped, self.seems_spatial = (), (), False
        self.add(Collapse(all_pairs))

    def slide(self, size: object, stride: object, padding: object, dilation: object = 1) -> Windows | None:
        """Move the shape through a sliding window. None means that the window changes nothing, at any shape."""
        axes = self.per_axis(size, stride, padding, dilation)
        self.windows = tuple(sliding(*axis) for axis in axes)
        self.require(
            all(window.outputs > 0 for window in self.windows),
            f"has a window of {tuple(window.span for window in self.windows)}, which is larger than its input of "
            f"{self.spatial}. Use larger inputs, a smaller window or fewer pools.",
        )
        self.limit_length(window.inputs + window.padding for window in self.windows if window.padding > window.inputs)
        if any(window.stride > 1 or window.inputs != window.outputs for window in self.windows):
            self.moved_since = f"layer {self._name}"
        self.spatial = tuple(window.outputs for window in self.windows)
        if all(size == stride == 1 and (isinstance(zeros, str) or not zeros) for _, size, stride, zeros, _ in axes):
            return None
        return self._in_plan(self.windows, _SINGLE)

    def _in_plan(self, by_axis: Sequence[Any], single: object) -> tuple[Any, ...]:
        filled = list(by_axis)
        for at in self._dropped:
            filled.insert(at, single)
        return tuple(filled)

    def limit_length(self, lengths: Iterable[int]) -> None:
        longest = max(lengths, default=0)
        self.require(longest <= _LONGEST_AXIS, f"needs an axis of {longest:,}, and the limit is {_LONGEST_AXIS:,}.")

    def need_spatial_axes(self) -> None:
        self.seems_spatial = True
        self.require(
            self.spatial,
            f"needs spatial axes, but {self.source} is a vector. Pass sequences as (n, length, channels) or images as "
            "(n, height, width, channels), and put it before any Flatten or GlobalAvgPool.",
        )

    def per_axis(self, *settings: object) -> list[tuple[Any, ...]]:
        """For each spatial axis, its length and its value of each setting."""
        self.need_spatial_axes()
        for value in settings:
            self.require(
                not isinstance(value, tuple) or len(value) == len(self.spatial),
                f"has a size or stride of {value}, but its input has the spatial axes {self.spatial}. Give one number, "
                "or one for each axis. Grey images need a channel axis: x[..., None].",
            )
        values = (value if isinstance(value, tuple) else (value,) * len(self.spatial) for value in settings)
        return list(zip(self.spatial, *values, strict=False))


def _joined(how: How, branches: list[tuple[Step, ...]]) -> tuple[Step, ...]:
    """As a balanced tree of pairs."""
    if half := len(branches) // 2:
        return (Join(_joined(how, branches[:half]), _joined(how, branches[half:]), how),)
    return branches[0]


def _covariance_rules(steps: Iterable[Step]) -> tuple[Step, ...]:
    """Without what only Θ depends on."""

    def rule(step: Step) -> Step:
        if isinstance(step, Join):
            return Join(_covariance_rules(step.first), _covariance_rules(step.second), step.how)
        return replace(step, fan_in=None, biases=0) if isinstance(step, Affine) else step

    return tuple(map(rule, steps))
