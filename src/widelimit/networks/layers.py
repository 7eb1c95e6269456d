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
    """A fully connected layer: `h = w_std · W a / √fan_in + b_std · b`, where W and b start standard normal.

    It acts on the last axis, from (..., channels) to (..., width). It takes the NNGP Σ to `Σ' = w_std² Σ + b_std²`,
    and the NTK Θ to `w_std² Θ + Σ'`.

    Args:
        width: The number of output channels.
        w_std: The scale of the weights.
        b_std: The scale of the biases. With 0 there are none.

    Examples:
        >>> import widelimit as wl
        >>> wl.Kernel(wl.Dense(1, w_std=2.0, b_std=1.0))([[1, 2]], [[3, 4]]).round(4)  # 2² · 11 / 2 + 1²
        array([[23.]])
    """

    width: int
    _: KW_ONLY
    w_std: float = 1.0
    b_std: float = 0.0

    def _lower(self, signal: Signal) -> None:
        signal.weigh(self.width, self.w_std, self.b_std)


class Embedding(Weighted):
    """A standard normal vector for each token. It comes first, and takes whole numbers shaped (n, length).

    It gives (n, length, width). Its kernel is 1 where two tokens are equal, and 0 elsewhere.

    Args:
        vocabulary: The number of tokens, which run from 0. It is at most 2⁵³.
        width: The number of output channels.

    Examples:
        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Embedding(10, 64), wl.GlobalSumPool(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[7, 7, 2]], [[2, 7, 5]]).round(4)  # the pairs of equal tokens
        array([[3.]])
    """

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

    It maps (n, positions..., channels) to (n, positions..., width). The NNGP Σ becomes `w_std² G Σ G'ᵀ + b_std²`, where
    a sample's G is the softmax, row by row, of `qk_std` times its own Σ (Hron et al. 2020).

    Args:
        width: The number of output channels.
        heads: The number of heads. Each is ⌈width / heads⌉ wide.
        qk_std: The factor of the logits. With 0, attention is the mean over the positions.
        w_std: The scale of the output's weights.
        b_std: The scale of the output's biases. With 0 there are none.
        causal: Whether a position sees only itself and those before it, in row order.

    Examples:
        >>> import widelimit as wl
        >>> kernel = wl.Kernel(wl.Attention(64, qk_std=0.0, causal=True), kind="nngp")
        >>> kernel.spatial([[[1.0], [3.0]]])[0, 0].round(4)  # the running means are 1 and 2
        array([[1., 2.],
               [2., 4.]])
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
    """Adds a learned vector to each position, and keeps the shape. Both kernels gain std² at equal positions.

    Args:
        std: The standard deviation with which the vectors' entries start.

    Examples:
        >>> import widelimit as wl
        >>> kernel = wl.Kernel(wl.Serial(wl.Dense(64), wl.Positions(2.0)), kind="nngp")
        >>> kernel.spatial([[[1.0], [1.0]]])[0, 0].round(4)
        array([[5., 1.],
               [1., 5.]])
    """

    std: float = 1.0

    def __post_init__(self) -> None:
        self._set(std=real_number("Positions' std", self.std, minimum=0))

    def _lower(self, signal: Signal) -> None:
        signal.need_spatial_axes()
        signal.parameters += math.prod(signal.shape)
        signal.add(Shift(self.std**2, unit_gradient=signal.standard))


class Aggregate(Layer):
    """Each node of a graph takes the sum over its neighbours. It keeps the shape, and the samples must be `Graph`s.

    Args:
        normalize: `"mean"` divides by the node's degree, and `"symmetric"` by the square roots of both nodes' degrees.
        self_loops: Whether the sum includes the node itself.

    Examples:
        >>> import widelimit as wl
        >>> path = wl.Graph([[1.0], [0.0], [2.0]], [(0, 1), (1, 2)])
        >>> kernel = wl.Kernel(wl.Serial(wl.Aggregate(), wl.Dense(1)))
        >>> kernel.spatial([path])[0, 0].diagonal().round(4)  # the sums are 1, 3 and 2
        array([1., 9., 4.])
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
    """Drops the share `p` of the values, and divides the rest by 1 − p. Equal samples share a mask.

    It keeps the shape. Both kernels are divided by 1 − p where the samples and the positions are equal.

    Args:
        p: The share that is dropped, at least 0 and below 1.

    Examples:
        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Dropout(0.5), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0], [2.0]]).round(4)  # x x', with the diagonal doubled
        array([[2., 2.],
               [2., 8.]])
    """

    p: float

    def __post_init__(self) -> None:
        self._set(p=real_number("Dropout's p", self.p, minimum=0))
        if self.p >= 1:
            raise WidelimitError(f"Dropout's p is the share that is dropped, so it must be below 1, not {self.p:g}.")

    def _lower(self, signal: Signal) -> None:
        if self.p:
            signal.add(Drop(self.p / (1 - self.p)), gaussian=False)


class LayerNorm(Layer):
    """Normalization over the channels, with no gain, bias or epsilon. It gives 0 at variance 0.

    It keeps the shape, and needs Gaussian input. Both kernels are divided by the two standard deviations.

    Examples:
        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.LayerNorm(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[3, 4]], [[10, 0]]).round(4)  # the cosine
        array([[0.6]])
    """

    def _lower(self, signal: Signal) -> None:
        signal.bend(Normalize())

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        centred = z - z.mean(-1, keepdim=True)
        return centred * xp.reciprocal(xp.sqrt(centred.square().mean(-1, keepdim=True)))
