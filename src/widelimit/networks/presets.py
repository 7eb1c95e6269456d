"""Ready-made networks."""

import itertools
import math
from collections.abc import Iterator

from widelimit._util.checks import whole_number
from widelimit._util.errors import WidelimitError
from widelimit.networks.activations import Relu
from widelimit.networks.layers import AvgPool, Conv, Dense, GlobalAvgPool, Layer, LayerNorm, Serial, check_layer

_RELU = Relu()
_HE_STD = math.sqrt(2)
_CONVS_PER_STAGE = {5: (2, 1, 1), 7: (2, 2, 2), 10: (3, 3, 3)}
_WIDEST_PYRAMID = 32


def mlp(
    depth: int,
    *,
    activation: Layer = _RELU,
    width: int = 512,
    outputs: int = 1,
    w_std: float = _HE_STD,
    b_std: float = 0.1,
) -> Serial:
    """A fully connected network with `depth` hidden layers.

    >>> mlp(1, w_std=1.5)
    Serial(Dense(512, w_std=1.5, b_std=0.1), Relu(), Dense(1, w_std=1.5, b_std=0.1))
    """
    check_layer("activation", activation)
    hidden = [Dense(width, w_std=w_std, b_std=b_std), activation] * whole_number("depth", depth, minimum=0)
    return Serial(*hidden, Dense(outputs, w_std=w_std, b_std=b_std))


def myrtle(depth: int, *, activation: Layer = _RELU, width: int = 64, outputs: int = 10) -> Serial:
    """Myrtle5, 7 or 10 (Shankar et al. 2020): three stages of 3×3 convolutions, each pooled, then a normalized head."""
    layers = _stages("Myrtle", depth, activation, itertools.repeat(width))
    return Serial(*layers, Dense(width, w_std=_HE_STD), LayerNorm(), activation, Dense(outputs))


def pyramid(depth: int, *, activation: Layer = _RELU) -> Serial:
    """Myrtle5, 7 or 10 as a small network (Vinnichenko 2020): it starts one channel wide, and ends in its last pool.

    >>> [layer.width for layer in pyramid(7).layers if isinstance(layer, Conv)]
    [1, 2, 4, 8, 16, 32]
    """
    return Serial(*_stages("pyramid", depth, activation, (min(2**at, _WIDEST_PYRAMID) for at in itertools.count())))


def _stages(family: str, depth: int, activation: Layer, widths: Iterator[int]) -> list[Layer]:
    check_layer("activation", activation)
    if whole_number("depth", depth) not in _CONVS_PER_STAGE:
        raise WidelimitError(f"A {family} network has depth 5, 7 or 10, not {depth}. Build other depths with Serial.")
    layers: list[Layer] = []
    for convs, pool in zip(_CONVS_PER_STAGE[depth], (AvgPool(2), AvgPool(2), GlobalAvgPool()), strict=True):
        for width in itertools.islice(widths, convs):
            layers += [Conv(width, 3, w_std=_HE_STD), activation]
        layers.append(pool)
    return layers
