"""Many random copies of a network as features: what each copy is, and where its weights come from.

Saved models hold a seed and no weights, so everything here that decides a number is part of the model file's format.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.special import ndtri

from widelimit._util.checks import Array, whole_number
from widelimit._util.errors import ArchitectureError, WidelimitError
from widelimit.networks.activations import Relu, refuse_elementwise
from widelimit.networks.containers import Container, Serial, leaves
from widelimit.networks.convolutions import Conv, ConvLocal, ConvTranspose
from widelimit.networks.layers import (
    Aggregate,
    Attention,
    Dense,
    Dropout,
    Embedding,
    Layer,
    LayerNorm,
    Positions,
    Weighted,
    check_layer,
)
from widelimit.networks.lowering import Signal, after, entering, lower
from widelimit.networks.plan import Join, Mask, Window, walk

Shape: TypeAlias = tuple[int, ...]

SCHEME = 1
_MOST_FEATURES = 10**9
_MOST_TOKENS = 1 << 24  # float32 holds them exactly
_DRAWS_PER_STEP = 16  # of Philox's counter


class WeightMatrix(NamedTuple):
    """That of a Dense or a convolution. Any other layer's are drawn as those of a Dense would be."""

    layer: Dense | Conv | ConvTranspose
    number: int
    channels: int  # of its input
    windows: tuple[Window, ...]
    paired: bool  # the second half of its channels is the negative of the first


@dataclass(frozen=True)
class Copies:
    seed: int
    body: Serial  # one copy, up to its features
    input_shape: tuple[int, ...]
    weighted: tuple[WeightMatrix, ...]
    columns_per_copy: int
    parameters: int  # of one copy
    largest_values: int  # in any layer, for one sample

    def weights(self, spec: WeightMatrix, numbers: range) -> tuple[Array, Array]:
        """Of one layer, scaled: (copies, drawn channels, fan_in), by tap and then by input channel, and the biases."""
        layer, fan_in = spec.layer, math.prod(window.size for window in spec.windows) * spec.channels
        drawn = layer.width // (1 + spec.paired)
        draws = self._draws(spec.number, numbers, drawn * (fan_in + 1)).reshape(len(numbers), drawn, -1)
        with np.errstate(over="ignore", invalid="ignore"):
            return draws[..., 1:] * (layer.w_std / math.sqrt(fan_in)), draws[..., 0] * layer.b_std

    def _draws(self, layer: int, numbers: range, count: int) -> Array:
        """A layer's copies follow each other in one stream, since starting one costs more than a small layer's bits."""
        steps = -(-count // _DRAWS_PER_STEP)
        draws = normal_draws(self.seed, layer << 128 | numbers.start * steps, len(numbers) * steps * _DRAWS_PER_STEP)
        return draws.reshape(len(numbers), -1)[:, :count]


@dataclass(frozen=True)
class Ensemble(Copies):
    """Copies that estimate the NNGP."""

    columns: int  # that come from copies. Any others are 0, but for the last, which holds the bias.
    scale: float
    bias: float

    def _draws(self, layer: int, numbers: range, count: int) -> Array:
        return np.stack([normal_draws(self.seed, copy << 192 | layer << 128, count) for copy in numbers])


def checked_draw(owner: str, net: Layer, n_features: int, seed: int) -> dict[str, int]:
    check_layer("net", net)
    refuse_elementwise(net, owner)
    for layer in leaves(net):
        if isinstance(layer, Aggregate | Dropout) or (isinstance(layer, Embedding) and layer.vocabulary > _MOST_TOKENS):
            raise ArchitectureError(f"{owner} cannot run {layer!r}. Use Kernel, which is exact.")
    n_features, seed = whole_number("n_features", n_features), whole_number("seed", seed, minimum=0)
    if n_features > _MOST_FEATURES or seed >= 1 << 128:
        raise WidelimitError(f"n_features must be at most {_MOST_FEATURES:,}, and seed below 2**128.")
    return {"n_features": n_features, "seed": seed}


def check_finite(features: Array) -> Array:
    if not np.isfinite(features).all():
        raise WidelimitError("The features overflow float32. Scale the inputs down, or lower w_std or the depth.")
    return features


def _flat(layer: Layer) -> list[Layer]:
    return [leaf for inner in layer.layers for leaf in _flat(inner)] if isinstance(layer, Serial) else [layer]


def plain_copies(net: Layer, input_shape: tuple[int, ...], seed: int) -> Copies:
    """Of `net` exactly as it is."""
    lower(net, input_shape)
    return _copies(_flat(net), input_shape, seed, pairs=False)


def _copies(layers: list[Layer], input_shape: tuple[int, ...], seed: int, *, pairs: bool) -> Copies:
    weighted: list[WeightMatrix] = []
    shapes, body = [input_shape], Serial(*layers)
    (columns,) = _follow(layers, input_shape, shapes, weighted)
    specs = tuple(spec._replace(paired=spec.paired and pairs) for spec in weighted)
    parameters, largest = body.parameter_count(input_shape), max(map(math.prod, shapes))
    return Copies(seed, body, input_shape, specs, columns, parameters, largest)


def build_ensemble(net: Layer, input_shape: tuple[int, ...], count: int, last_width: int, seed: int) -> Ensemble:
    lower(net, input_shape)
    layers = _flat(net)
    mixing = [at for at, layer in enumerate(layers) if isinstance(layer, Weighted)]
    # The last Dense is applied exactly, provided that the channels before it are random and so all alike.
    head = layers.pop() if len(mixing) > 1 and isinstance(layers[-1], Dense) else Dense(1)
    assert isinstance(head, Dense)
    mixing = [at for at in mixing if at < len(layers)]
    if not mixing:
        mixing, layers = [len(layers)], [*layers, Dense(1)]
    last_convolution = max((at for at in mixing if isinstance(layers[at], Conv)), default=mixing[-1])
    for at, end in zip(mixing, [*mixing[1:], len(layers)], strict=True):
        layer = layers[at]
        tied = any(isinstance(later, Container) for later in layers[at:end])
        if at >= last_convolution and not tied and isinstance(layer, Dense | Conv):
            layers[at] = replace(layer, width=max(layer.width, last_width))

    copies = _copies(layers, input_shape, seed, pairs=True)
    per_copy, width = copies.columns_per_copy, copies.weighted[-1].layer.width
    # A copy can be cut short only between channels, which hold several columns each after a Flatten.
    per_channel = per_copy if per_copy % width or _has_unlike_channels(copies) else per_copy // width
    columns = (count - (head.b_std > 0)) // per_channel * per_channel
    if not columns:
        raise WidelimitError(
            f"n_features must be at least {per_channel + (head.b_std > 0):,} for this network and input."
        )
    return Ensemble(**vars(copies), columns=columns, scale=head.w_std / math.sqrt(columns), bias=head.b_std)


def _has_unlike_channels(copies: Copies) -> bool:
    """Whether its first channels may have another kernel than the rest, or be hard to tell apart."""
    signal = entering(copies.input_shape).through(copies.body)
    steps = list(walk(signal.steps, joins=True))
    branched = any(isinstance(step, Join) and (step.first or step.how != "sum") for step in steps)
    return signal.uneven and (branched or Mask() in steps)


def _follow(layers: list[Layer], shape: Shape, held: list[Shape], weighted: list[WeightMatrix]) -> Shape:
    """The shape after them. `held` gets those of all the values on the way."""
    for at, layer in enumerate(layers):
        if isinstance(layer, Container):
            ends = [_follow(_flat(Serial(*path)), shape, held, weighted) for path in layer._paths]
            held.append(shape := layer._joined_shape(ends))
            continue
        signal = after(layer, shape)
        if isinstance(layer, Dense | Conv | ConvTranspose):
            following = next((later for later in layers[at + 1 :] if not isinstance(later, LayerNorm)), None)
            paired = isinstance(following, Relu) and layer.width % 2 == 0
            weighted.append(WeightMatrix(layer, len(weighted), shape[-1], signal.windows, paired))
        for matrix, inputs in _as_dense(layer, shape, signal):
            weighted.append(WeightMatrix(matrix, len(weighted), inputs, (), False))
        held += [_inner_values(layer, shape, signal), signal.shape]
        shape = signal.shape
    return shape


def _as_dense(layer: Layer, shape: Shape, signal: Signal) -> Iterable[tuple[Dense, int]]:
    """The matrices of a layer that has no `WeightMatrix` of its own, and their inputs."""
    match layer:
        case Attention():
            return zip(layer._projections, (shape[-1], shape[-1], layer._inner_width), strict=True)
        case Embedding(vocabulary, width):
            return [(Dense(width, w_std=math.sqrt(vocabulary)), vocabulary)]
        case Positions(std):
            return [(Dense(shape[-1], w_std=std * math.sqrt(count := math.prod(shape[:-1]))), count)]
        case ConvLocal(w_std=w_std, b_std=b_std):
            taps = math.prod(window.size for window in signal.windows)
            return [(Dense(math.prod(signal.shape), w_std=w_std, b_std=b_std), taps * shape[-1])]
    return []


def _inner_values(layer: Layer, shape: Shape, signal: Signal) -> Shape:
    """The most that a layer makes on the way to its output."""
    match layer:
        case Attention():
            return *signal.spatial, max(layer._inner_width, layer.heads * math.prod(signal.spatial))
        case ConvLocal():
            return *signal.spatial, shape[-1], *(window.size for window in signal.windows)
        case ConvTranspose():
            return *(window.inputs for window in signal.windows), shape[-1]
    return shape


def normal_draws(seed: int, counter: int, count: int) -> Array:
    """Sixteen bits of Philox-4×64 choose each value. The counter, and no state, says where they come from."""
    bits = np.random.Philox(key=seed, counter=counter).random_raw(-(-count // 4))
    return _quantiles()[bits.astype("<u8", copy=False).view("<u2")[:count]]


@cache
def _quantiles() -> Array:
    values = ndtri((np.arange(1 << 16) + 0.5) / (1 << 16))
    return (values / math.sqrt(np.mean(values**2))).astype(np.float32)
