"""Many random copies of a network as features: what each copy is, and where its weights come from.

Saved models hold a seed and no weights, so everything here that decides a number is part of the model file's format.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit.networks.activations import Relu
from widelimit.networks.layers import Conv, Dense, Layer, LayerNorm, Residual, Serial
from widelimit.networks.lowering import after, lower
from widelimit.networks.plan import Window

SCHEME = 1


class Weighted(NamedTuple):
    layer: Dense | Conv
    number: int
    channels: int  # of its input
    windows: tuple[Window, ...]
    paired: bool  # the second half of its channels is the negative of the first


@dataclass(frozen=True)
class Ensemble:
    seed: int
    body: Serial  # one copy, up to its features
    weighted: tuple[Weighted, ...]
    columns_per_copy: int
    columns: int  # that come from copies. Any others are 0, but for the last, which holds the bias.
    scale: float
    bias: float
    parameters: int  # of one copy
    largest_values: int  # in any layer, for one sample


def _flat(layer: Layer) -> list[Layer]:
    return [leaf for inner in layer.layers for leaf in _flat(inner)] if isinstance(layer, Serial) else [layer]


def build_ensemble(net: Layer, input_shape: tuple[int, ...], count: int, last_width: int, seed: int) -> Ensemble:
    lower(net, input_shape)
    layers = _flat(net)
    mixing = [at for at, layer in enumerate(layers) if isinstance(layer, Dense | Conv)]
    # The last Dense is applied exactly, provided that the channels before it are random and so all alike.
    head = layers.pop() if len(mixing) > 1 and isinstance(layers[-1], Dense) else Dense(1)
    assert isinstance(head, Dense)
    mixing = [at for at in mixing if at < len(layers)]
    if not mixing:
        mixing, layers = [len(layers)], [*layers, Dense(1)]
    last_convolution = max((at for at in mixing if isinstance(layers[at], Conv)), default=mixing[-1])
    for at, end in zip(mixing, [*mixing[1:], len(layers)], strict=True):
        layer = layers[at]
        tied = any(isinstance(later, Residual) for later in layers[at:end])
        if at >= last_convolution and not tied and isinstance(layer, Dense | Conv):
            layers[at] = replace(layer, width=max(layer.width, last_width))

    weighted: list[Weighted] = []
    shapes = [input_shape]
    _follow(layers, shapes, weighted)
    per_copy, body = shapes[-1][0], Serial(*layers)
    # A copy can be cut short only between channels, which hold several columns each after a Flatten.
    per_channel = per_copy if per_copy % weighted[-1].layer.width else per_copy // weighted[-1].layer.width
    columns = (count - (head.b_std > 0)) // per_channel * per_channel
    if not columns:
        raise WidelimitError(
            f"n_features must be at least {per_channel + (head.b_std > 0):,} for this network and input."
        )
    scale, largest = head.w_std / math.sqrt(columns), max(map(math.prod, shapes))
    return Ensemble(
        seed, body, tuple(weighted), per_copy, columns, scale, head.b_std, body.parameter_count(input_shape), largest
    )


def _follow(layers: list[Layer], shapes: list[tuple[int, ...]], weighted: list[Weighted]) -> None:
    for at, layer in enumerate(layers):
        if isinstance(layer, Residual):
            _follow(_flat(Serial(*layer.layers)), shapes, weighted)
            continue
        signal = after(layer, shapes[-1])
        if isinstance(layer, Dense | Conv):
            following = next((later for later in layers[at + 1 :] if not isinstance(later, LayerNorm)), None)
            paired = isinstance(following, Relu) and layer.width % 2 == 0
            weighted.append(Weighted(layer, len(weighted), shapes[-1][-1], signal.windows, paired))
        shapes.append(signal.shape)


def normal_draws(seed: int, copy: int, layer: int, rows: int, columns: int) -> Array:
    """Sixteen bits of Philox-4×64 choose each value. The counter, and no state, says where they come from."""
    bits = np.random.Philox(key=seed, counter=copy << 192 | layer << 128).random_raw(-(-rows * columns // 4))
    return _quantiles()[bits.astype("<u8", copy=False).view("<u2")[: rows * columns]].reshape(rows, columns)


@cache
def _quantiles() -> Array:
    values = ndtri((np.arange(1 << 16) + 0.5) / (1 << 16))
    return (values / math.sqrt(np.mean(values**2))).astype(np.float32)
