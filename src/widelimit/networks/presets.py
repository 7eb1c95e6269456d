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
    """A fully connected network.

    Args:
        depth: The number of hidden layers, which may be 0.
        activation: That of every hidden layer.
        width: The channels of the hidden layers.
        outputs: The number of output units.
        w_std: The scale of every layer's weights. The default is √2.
        b_std: The scale of every layer's biases.

    Returns:
        A network for samples of shape (n, d).

    Examples:
        >>> import widelimit as wl
        >>> wl.mlp(1, w_std=1.5)
        Serial(Dense(512, w_std=1.5, b_std=0.1), Relu(), Dense(1, w_std=1.5, b_std=0.1))
    """
    check_layer("activation", activation)
    hidden = [Dense(width, w_std=w_std, b_std=b_std), activation] * whole_number("depth", depth, minimum=0)
    return Serial(*hidden, Dense(outputs, w_std=w_std, b_std=b_std))


def myrtle(depth: int, *, activation: Layer = _RELU, width: int = 64, outputs: int = 10) -> Serial:
    """Myrtle5, 7 or 10 (Shankar et al. 2020): three stages of 3×3 convolutions, each pooled, then a normalized head.

    Args:
        depth: 5, 7 or 10. The stages then have (2, 1, 1), (2, 2, 2) or (3, 3, 3) convolutions.
        activation: That of every hidden layer.
        width: The channels of the hidden layers.
        outputs: The number of output units.

    Returns:
        A network for images of shape (n, height, width, channels).

    Examples:
        >>> import widelimit as wl
        >>> wl.myrtle(5).parameter_count((32, 32, 3))  # 9 · 3 · 64 + 3 · 9 · 64² + 64² + 64 · 10
        117056
    """
    layers = _stages("Myrtle", depth, activation, itertools.repeat(width))
    return Serial(*layers, Dense(width, w_std=_HE_STD), LayerNorm(), activation, Dense(outputs))


def convnet(depth: int, *, activation: Layer = _RELU, width: int = 128, outputs: int = 10) -> Serial:
    """`depth` times a 3×3 convolution and a 2×2 pool, and then Myrtle's head on all the positions that are left.

    Only nearby pixels of two images meet in its kernel, which is therefore several times as fast as Myrtle5's.

    Args:
        depth: The number of convolutions. The images' sides must be at least 2^depth.
        activation: That of every hidden layer.
        width: The channels of the hidden layers.
        outputs: The number of output units.

    Returns:
        A network for images of shape (n, height, width, channels).

    Examples:
        >>> import widelimit as wl
        >>> [type(layer).__name__ for layer in wl.convnet(1).layers]
        ['Conv', 'Relu', 'AvgPool', 'Flatten', 'Dense', 'LayerNorm', 'Relu', 'Dense']
    """
    check_layer("activation", activation)
    stages = [Conv(width, 3, w_std=_HE_STD), activation, AvgPool(2)] * whole_number("depth", depth)
    return Serial(*stages, Flatten(), Dense(width, w_std=_HE_STD), LayerNorm(), activation, Dense(outputs))


def pyramid(depth: int, *, activation: Layer = _RELU) -> Serial:
    """Myrtle5, 7 or 10 as a small network (Vinnichenko 2020): it starts one channel wide, and ends in its last pool.

    Args:
        depth: 5, 7 or 10. Each convolution doubles the channels, up to 32.
        activation: That of every convolution.

    Returns:
        A network for images of shape (n, height, width, channels), as `SmallNetworks` takes it.

    Examples:
        >>> import widelimit as wl
        >>> [layer.width for layer in wl.pyramid(7).layers if isinstance(layer, wl.Conv)]
        [1, 2, 4, 8, 16, 32]
    """
    return Serial(*_stages("pyramid", depth, activation, (min(2**at, _WIDEST_PYRAMID) for at in itertools.count())))


def wide_resnet(depth: int, *, widen: int = 1, outputs: int = 10, activation: Layer = _RELU) -> Serial:
    """A Wide ResNet (Zagoruyko and Komodakis 2016) with no normalization. Its depth is 10, 16, 22, ...

    Each of its three groups begins with a block whose shortcut is a convolution, and the last two halve the image.

    Args:
        depth: 6b + 4, for b blocks in each group.
        widen: The factor of the groups' 16, 32 and 64 channels.
        outputs: The number of output units.
        activation: It comes before each of a block's two convolutions.

    Returns:
        A network for images of shape (n, height, width, channels).

    Examples:
        >>> import widelimit as wl
        >>> wl.wide_resnet(10, widen=2).layers[2]
        Residual(Relu(), Conv(64, 3, stride=2), Relu(), Conv(64, 3), shortcut=Conv(64, 3, stride=2))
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

    Args:
        depth: The number of blocks.
        vocabulary: The number of tokens, if the samples are tokens.
        activation: That of every hidden layer.
        width: The channels between the blocks. A hidden layer has four times as many.
        heads: Those of each `Attention`.
        outputs: The number of output units.
        qk_std: The factor of the attention's logits.
        causal: Whether a position sees only itself and those before it.

    Returns:
        A network for tokens of shape (n, length) with a `vocabulary`, and otherwise for sequences or images of vectors.

    Examples:
        >>> import widelimit as wl
        >>> kernel = wl.Kernel(wl.transformer(1, vocabulary=10), engine="reference")
        >>> kernel([[1, 2, 3], [4, 5]]).shape  # the lengths may differ
        (2, 2)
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

    Args:
        depth: The number of graph convolutions.
        activation: That of every hidden layer.
        width: The channels of the hidden layers.
        outputs: The number of output units.
        normalize: That of each `Aggregate`: `"symmetric"`, `"mean"` or None.
        w_std: The scale of every layer's weights. The default is √2.
        b_std: The scale of every layer's biases.

    Returns:
        A network for a list of `Graph`s.

    Examples:
        >>> import widelimit as wl
        >>> wl.gnn(1, w_std=1, b_std=0)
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
