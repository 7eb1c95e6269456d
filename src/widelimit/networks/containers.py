"""Layers that are made of others."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from functools import partial
from typing import ClassVar, Self

from widelimit._util.checks import whole_number
from widelimit._util.errors import ArchitectureError
from widelimit.networks.layers import NEWER, Dropout, Layer, Weighted, check_layer
from widelimit.networks.lowering import Signal, count_parameters
from widelimit.networks.plan import How

DEEPEST_NESTING = 50  # deeper ones would exhaust Python's stack when they are copied or saved


class Container(Layer, init=False):
    layers: tuple[Layer, ...]
    _how: ClassVar[How] = "sum"  # its paths are joined

    def __init__(self, *layers: Layer) -> None:
        self._set(layers=layers)
        for number, layer in enumerate(layers, 1):
            check_layer(f"Layer {number} of {type(self).__name__}", layer)
        depth = 1 + max((getattr(layer, "_depth", 0) for layer in self._parts), default=0)
        if depth > DEEPEST_NESTING:
            raise ArchitectureError(
                f"Networks nest at most {DEEPEST_NESTING} deep. Extend one with *net.layers instead."
            )
        self._set(_depth=depth)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.layers))})"

    def _lower(self, signal: Signal) -> None:
        signal.chain(self.layers)

    @property
    def _parts(self) -> tuple[Layer, ...]:
        """In the order in which they run."""
        return self.layers

    @property
    def _paths(self) -> list[tuple[Layer, ...]]:
        """Its parts again, as the chains that get its input and make its output."""
        return [self.layers]

    def _joined_shape(self, ends: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        """From the shape at the end of each path."""
        return (*ends[0][:-1], sum(end[-1] for end in ends)) if self._how == "concat" else ends[0]

    def _with_parts(self, *parts: Layer) -> Self:
        return type(self)(*parts)

    def with_width(self, width: int) -> Self:
        """This network with every width but the last set to `width`. The exact kernel stays the same.

        Widths that a join ties to the last one, or to the input's, stay too. Those of a Concat keep their ratios.

        Args:
            width: The new number of channels.

        Returns:
            A new network of the same form.
        """
        width = whole_number("width", width)
        old = [layer.width for layer in leaves(self) if isinstance(layer, Weighted)]
        streams: list[int] = [0]  # for the input and each of those layers, the values that its output is joined to
        last, tied = self._follow_streams(0, streams), dict[int, list[int]]()
        for stream, one in zip(streams[1:], old, strict=True):
            tied.setdefault(stream, []).append(one)

        def changed(stream: int, one: int) -> int:
            unit = math.gcd(*tied[stream])
            return one if stream in (0, streams[last]) else one // unit * -(-width * unit // min(tied[stream]))

        return self._with_widths(map(changed, streams[1:], old))

    def _follow_streams(self, incoming: int, streams: list[int]) -> int:
        """Given a place in `streams` for its input, one for its output."""
        ends = []
        for path in self._paths:
            current = incoming
            for layer in path:
                if isinstance(layer, Container):
                    current = layer._follow_streams(current, streams)
                elif isinstance(layer, Weighted):
                    streams.append(current := len(streams))
            ends.append(current)
        if len(joined := {streams[end] for end in ends}) > 1:
            streams[:] = [min(joined) if stream in joined else stream for stream in streams]
        return ends[0]

    def _with_widths(self, widths: Iterator[int]) -> Self:
        def rebuilt(layer: Layer) -> Layer:
            if isinstance(layer, Container):
                return layer._with_widths(widths)
            return replace(layer, width=next(widths)) if isinstance(layer, Weighted) else layer  # type: ignore[call-arg]

        return self._with_parts(*map(rebuilt, self._parts))

    def parameter_count(self, input_shape: int | Sequence[int]) -> int:
        """The number of weights and biases of the finite network.

        Args:
            input_shape: That of one sample: `d`, or up to three spatial axes and then the channels.

        Returns:
            The count, at the widths that the layers state.
        """
        return count_parameters(self, input_shape)


class Serial(Container, init=False):
    """Layers applied in order.

    A network is a frozen value: it compares, hashes, pickles and prints as the code that builds it.

    Args:
        *layers: Layers or networks, which nest at most 50 deep.

    Attributes:
        layers: The same, as a tuple.

    Examples:
        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512, b_std=0.1), wl.Relu(), wl.Dense(1)).with_width(8)
        >>> net
        Serial(Dense(8, b_std=0.1), Relu(), Dense(1))
        >>> net.parameter_count(3)  # (3 + 1) · 8 + 8
        40
    """

    def __init__(self, *layers: Layer) -> None:
        super().__init__(*layers)


class Residual(Container, init=False):
    """shortcut(x) + g(x), where g is the given layers. One of the two must end in fresh weights.

    Both must give one shape, and their kernels add.

    Args:
        *layers: Those of g, in order.
        shortcut: A layer or a network. The default passes x on as it is.

    Examples:
        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Residual(wl.Relu(), wl.Dense(512)), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)  # 1 + ½
        array([[1.5]])
    """

    shortcut: Layer | None = field(default=None, metadata=NEWER)

    def __init__(self, *layers: Layer, shortcut: Layer | None = None) -> None:
        if shortcut is not None:
            check_layer("Residual's shortcut", shortcut)
            self._set(shortcut=shortcut)
        super().__init__(*layers)

    def __repr__(self) -> str:
        shortcut = [f"shortcut={self.shortcut!r}"] * (self.shortcut is not None)
        return f"Residual({', '.join([*map(repr, self.layers), *shortcut])})"

    def _lower(self, signal: Signal) -> None:
        shortcut, _ = self._paths
        paths = partial(Signal.chain, layers=shortcut, labels=["shortcut"]), partial(Signal.chain, layers=self.layers)
        signal.join(self._how, paths)

    @property
    def _parts(self) -> tuple[Layer, ...]:
        return self._paths[0] + self.layers

    @property
    def _paths(self) -> list[tuple[Layer, ...]]:
        return [() if self.shortcut is None else (self.shortcut,), self.layers]

    def _with_parts(self, *parts: Layer) -> Self:
        return type(self)(*parts) if self.shortcut is None else type(self)(*parts[1:], shortcut=parts[0])


class _Branches(Container, init=False):
    def __init__(self, *branches: Layer) -> None:
        if not branches:
            raise ArchitectureError(f"{type(self).__name__} needs at least one branch.")
        super().__init__(*branches)

    @property
    def _paths(self) -> list[tuple[Layer, ...]]:
        return [(branch,) for branch in self.layers]

    def _lower(self, signal: Signal) -> None:
        numbered = enumerate(self._paths, 1)
        signal.join(self._how, [partial(Signal.chain, layers=path, labels=[number]) for number, path in numbered])


class Sum(_Branches, init=False):
    """The sum of its branches, whose kernels add. All but one must end in fresh weights.

    Args:
        *branches: One or more layers or networks, which all get the same input and give one shape.

    Examples:
        >>> import widelimit as wl
        >>> net = wl.Sum(wl.Dense(1, w_std=2.0), wl.Dense(1, w_std=3.0))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)  # 2² + 3²
        array([[13.]])
    """

    def __init__(self, *branches: Layer) -> None:
        super().__init__(*branches)


class Product(_Branches, init=False):
    """The product of its branches, value by value. All but one must end in fresh weights.

    The NNGP is Σ₁ Σ₂, and the NTK is Θ₁ Σ₂ + Σ₁ Θ₂.

    Args:
        *branches: One or more layers or networks, which all get the same input and give one shape.

    Examples:
        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Product(wl.Dense(512, w_std=2.0), wl.Dense(512, w_std=3.0)), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)  # 2² · 3²
        array([[36.]])
    """

    _how = "product"

    def __init__(self, *branches: Layer) -> None:
        super().__init__(*branches)


class Concat(_Branches, init=False):
    """The channels of all its branches. In the kernel, each counts in proportion to its width.

    Args:
        *branches: One or more layers or networks, which all get the same input and give the same positions.

    Examples:
        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Concat(wl.Dense(300), wl.Dense(100, w_std=3.0)), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)  # ¾ · 1² + ¼ · 3²
        array([[3.]])
    """

    _how = "concat"

    def __init__(self, *branches: Layer) -> None:
        super().__init__(*branches)


def has_dropout(net: Layer) -> bool:
    return any(isinstance(layer, Dropout) and layer.p > 0 for layer in leaves(net))


def leaves(net: Layer) -> Iterator[Layer]:
    """The layers that are not containers, in order."""
    if isinstance(net, Container):
        for layer in net._parts:
            yield from leaves(layer)
    else:
        yield net
