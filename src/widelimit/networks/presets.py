"""Ready-made networks."""

import itertools
import math
from collections.abc import Iterator

from widelimit._util.checks import whole_number
from widelimit._util.errors import WidelimitError
from widelimit.networks.activations import Relu
from widelimit.networks.containers import Residual, Serial
from widelimit.networks.convolutions import Conv
from widelimit.networks.layers import Aggregate, Attention, Dense, Embedding, Layer, LayerNorm, Positions, check_layer
from widelimit.networks.pools import AvgPool, Flatten, GlobalAvgPool, GlobalSumPool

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


def convnet(depth: int, *, activation: Layer = _RELU, width: int = 128, outputs: int = 10) -> Serial:
    """`depth` times a 3×3 convolution and a 2×2 pool, and then Myrtle's head on all the positions that are left.

    Only nearby pixels of two images meet in its kernel, which is therefore several times as fast as Myrtle5's.
    """
    check_layer("activation", activation)
    stages = [Conv(width, 3, w_std=_HE_STD), activation, AvgPool(2)] * whole_number("depth", depth)
    return Serial(*stages, Flatten(), Dense(width, w_std=_HE_STD), LayerNorm(), activation, Dense(outputs))


def pyramid(depth: int, *, activation: Layer = _RELU) -> Serial:
    """Myrtle5, 7 or 10 as a small network (Vinnichenko 2020): it starts one channel wide, and ends in its last pool.

    >>> [layer.width for layer in pyramid(7).layers if isinstance(layer, Conv)]
    [1, 2, 4, 8, 16, 32]
    """
    return Serial(*_stages("pyramid", depth, activation, (min(2**at, _WIDEST_PYRAMID) for at in itertools.count())))


def wide_resnet(depth: int, *, widen: int = 1, outputs: int = 10, activation: Layer = _RELU) -> Serial:
    """A Wide ResNet (Zagoruyko and Komodakis 2016) with no normalization. Its depth is 10, 16, 22, ...

    Each of its three groups begins with a block whose shortcut is a convolution, and the last two halve the image.
    """
    check_layer("activation", activation)
    blocks, rest = divmod(whole_number("depth", depth) - 4, 6)
    if rest or blocks < 1:
        raise WidelimitError(f"A Wide ResNet has depth 6n + 4, such as 10, 16, 22 or 28, not {depth}.")
    layers: list[Layer] = [Conv(16)]
    for channels, stride in ((16, 1), (32, 2), (64, 2)):
        width = channels * whole_number("widen", widen)
        first, plain = Conv(width, stride=stride), Conv(width)
        layers.append(Residual(activation, first, activation, plain, shortcut=first))
        layers += [Residual(activation, plain, activation, plain)] * (blocks - 1)
    return Serial(*layers, GlobalAvgPool(), Dense(outputs))


def transformer(
    depth: int,
    *,
    vocabulary: int | None = None,
    activation: Layer = _RELU,
    width: int = 128,
    heads: int = 8,
    outputs: int = 1,
    qk_std: float = 1.0,
    causal: bool = False,
) -> Serial:
    """`depth` blocks of attention and a hidden layer, each after a LayerNorm, and then the mean over the positions.

    With a `vocabulary` it takes tokens, and otherwise sequences or images of vectors.
    """
    check_layer("activation", activation)
    attention = Residual(LayerNorm(), Attention(width, heads=heads, qk_std=qk_std, causal=causal))
    hidden = Residual(LayerNorm(), Dense(4 * width, w_std=_HE_STD), activation, Dense(width))
    first = Dense(width) if vocabulary is None else Embedding(vocabulary, width)
    blocks = [attention, hidden] * whole_number("depth", depth)
    return Serial(first, Positions(), *blocks, LayerNorm(), GlobalAvgPool(), Dense(outputs))


def gnn(
    depth: int,
    *,
    activation: Layer = _RELU,
    width: int = 128,
    outputs: int = 1,
    normalize: str | None = "symmetric",
    w_std: float = _HE_STD,
    b_std: float = 0.1,
) -> Serial:
    """`depth` graph convolutions (Kipf and Welling 2017), and then the sum over the nodes.

    >>> gnn(1, w_std=1, b_std=0)
    Serial(Aggregate(normalize='symmetric'), Dense(128), Relu(), GlobalSumPool(), Dense(1))
    """
    check_layer("activation", activation)
    layer = [Aggregate(normalize=normalize), Dense(width, w_std=w_std, b_std=b_std), activation]
    return Serial(*layer * whole_number("depth", depth), GlobalSumPool(), Dense(outputs, w_std=w_std, b_std=b_std))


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
