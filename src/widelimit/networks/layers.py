"""Layers: frozen values that compare, hash, pickle and print as the code that builds them.

A layer is one class. `_lower` says what it is in the plan's primitives, and `_value` what it does at finite width.
"""

import math
from dataclasses import KW_ONLY, Field, dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

from widelimit._util.checks import check_flag, one_of, real_number, whole_number
from widelimit._util.errors import ArchitectureError, WidelimitError
from widelimit.networks.lowering import Signal
from widelimit.networks.maths import FiniteMaths, Term
from widelimit.networks.plan import Attend, Drop, Gather, Normalize, Shift

# Of a setting that JSON leaves out at its default, so that a network which the first release knows keeps its text.
NEWER = {"newer": True}


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Layer:
    __dataclass_fields__: ClassVar[dict[str, Field[object]]]

    def __init_subclass__(cls, *, init: bool = True) -> None:
        dataclass(frozen=True, repr=False, init=init)(cls)

    def __repr__(self) -> str:
        arguments = []
        for setting in fields(self):
            value = getattr(self, setting.name)
            if not setting.kw_only:
                arguments.append(repr(value))
            elif value != setting.default:
                arguments.append(f"{setting.name}={value!r}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    @classmethod
    def _from_settings(cls, settings: dict[str, Any]) -> Self:
        """From its fields, as JSON holds them."""
        return cls(**settings)

    def _set(self, **checked: object) -> None:
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def _lower(self, signal: Signal) -> None:
        signal.require(False, "is not one of widelimit's layers.")

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        """Of a batch, channels last. The others, and padded pools, are in empirical/twin_layers.py."""
        raise ArchitectureError(f"{type(self).__name__} has no form at finite width.")


def check_layer(name: str, layer: object) -> None:
    if isinstance(layer, Layer):
        return
    if isinstance(layer, type) and issubclass(layer, Layer):
        raise ArchitectureError(f"{name} is the class {layer.__name__}. Call it: {layer.__name__}().")
    hint = " Unpack it: Serial(*layers)." if isinstance(layer, list | tuple) else ""
    raise ArchitectureError(f"{name} must be a widelimit layer or network, not a {type(layer).__name__}.{hint}")


class Weighted(Layer):
    """It draws fresh weights, and gives `width` channels."""

    if TYPE_CHECKING:  # as a field, it would come before those of every subclass

        @property
        def width(self) -> int: ...

    def __post_init__(self) -> None:
        name = type(self).__name__
        self._set(width=whole_number(f"{name}'s width", self.width))
        for setting in (one.name for one in fields(self) if one.name.endswith("_std")):
            self._set(**{setting: real_number(f"{name}'s {setting}", getattr(self, setting), minimum=0)})


class Dense(Weighted):
    """h = w_std · W a / √fan_in + b_std · b, over the channels. With b_std = 0 there is no bias parameter."""

    width: int
    _: KW_ONLY
    w_std: float = 1.0
    b_std: float = 0.0

    def _lower(self, signal: Signal) -> None:
        signal.weigh(self.width, self.w_std, self.b_std)


class Embedding(Weighted):
    """A standard normal vector for each token. It comes first, and takes whole numbers shaped (n, length)."""

    vocabulary: int
    width: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(vocabulary=whole_number("Embedding's vocabulary", self.vocabulary))
        if self.vocabulary > 2**53:
            raise WidelimitError("Embedding's vocabulary must be at most 2**53, where float64 tells tokens apart.")

    def _lower(self, signal: Signal) -> None:
        signal.embed(self.vocabulary, self.width)


class Attention(Weighted):
    """Self-attention over all positions, with tied queries and keys, and logits divided by the key's width.

    Each head is ⌈width / heads⌉ wide. With `causal`, a position sees only itself and those before it.
    """

    width: int
    _: KW_ONLY
    heads: int = 8
    qk_std: float = 1.0
    w_std: float = 1.0
    b_std: float = 0.0
    causal: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(heads=whole_number("Attention's heads", self.heads))
        check_flag("Attention's causal", self.causal)

    @property
    def _inner_width(self) -> int:
        return -(-self.width // self.heads) * self.heads

    @property
    def _projections(self) -> tuple[Dense, Dense, Dense]:
        """To the keys, to the values, and from the heads to the output."""
        inner = Dense(self._inner_width)
        return inner, inner, Dense(self.width, w_std=self.w_std, b_std=self.b_std)

    def _lower(self, signal: Signal) -> None:
        signal.need_spatial_axes()
        signal.parameters += signal.channels * self._inner_width  # of the keys, which add nothing to Θ
        signal.add(Attend(self.qk_std, self.causal))
        signal.weigh(self._inner_width, 1.0, 0.0)
        signal.weigh(self.width, self.w_std, self.b_std)


class Positions(Layer):
    """Adds a learned vector to each position, whose entries start with the standard deviation `std`."""

    std: float = 1.0

    def __post_init__(self) -> None:
        self._set(std=real_number("Positions' std", self.std, minimum=0))

    def _lower(self, signal: Signal) -> None:
        signal.need_spatial_axes()
        signal.parameters += math.prod(signal.shape)
        signal.add(Shift(self.std**2, unit_gradient=signal.standard))


class Aggregate(Layer):
    """Each node of a graph takes the sum over its neighbours, and with `self_loops` over itself too.

    `normalize="mean"` divides by the node's degree, and "symmetric" by the square roots of both nodes' degrees.
    """

    _: KW_ONLY
    normalize: str | None = None
    self_loops: bool = True

    def __post_init__(self) -> None:
        if self.normalize is not None:
            one_of("Aggregate's normalize", self.normalize, ("mean", "symmetric"))
        check_flag("Aggregate's self_loops", self.self_loops)

    def _lower(self, signal: Signal) -> None:
        signal.need_spatial_axes()
        signal.require(
            len(signal.spatial) == 1 and not signal.moved_since,
            f"needs one position for each node of a graph, but it follows {signal.moved_since or 'an image'}.",
        )
        signal.add(Gather(self.normalize, self.self_loops))


class Dropout(Layer):
    """Drops the share `p` of the values, and divides the rest by 1 − p. Equal samples share a mask."""

    p: float

    def __post_init__(self) -> None:
        self._set(p=real_number("Dropout's p", self.p, minimum=0))
        if self.p >= 1:
            raise WidelimitError(f"Dropout's p is the share that is dropped, so it must be below 1, not {self.p:g}.")

    def _lower(self, signal: Signal) -> None:
        if self.p:
            signal.add(Drop(self.p / (1 - self.p)), gaussian=False)


class LayerNorm(Layer):
    """Normalization over the channels, with no gain, bias or epsilon. It gives 0 at variance 0."""

    def _lower(self, signal: Signal) -> None:
        signal.bend(Normalize())

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        centred = z - z.mean(-1, keepdim=True)
        return centred * xp.reciprocal(xp.sqrt(centred.square().mean(-1, keepdim=True)))
