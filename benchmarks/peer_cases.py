"""The networks and samples on which Neural Tangents is recorded."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import widelimit as wl

DENSE, CONV = wl.Dense(4, w_std=1.3, b_std=0.2), wl.Conv(4, w_std=1.2, b_std=0.1)
POOLED, FLAT = (wl.GlobalAvgPool(), wl.Dense(1)), (wl.Flatten(), wl.Dense(1, b_std=0.3))
ATTENTION = wl.Attention(4, heads=2, qk_std=1.7, w_std=1.2, b_std=0.3)
# After an odd number of convolutions the peer holds its axes reversed. Its ConvLocal and ImageResize forget that.
UNREVERSED = wl.Serial(CONV, wl.Relu(), CONV, wl.Relu())
PADDINGS = ("same", "valid", "circular")


class Case(NamedTuple):
    """The first two samples meet the other three or, with `square`, themselves."""

    name: str
    net: wl.Serial
    inputs: str
    parametrization: str = "ntk"
    spatial: bool = False
    square: bool = False


def inputs() -> dict[str, list[Any]]:
    """Five samples of each form, as JSON holds them."""
    rng = np.random.default_rng(0)

    def arrays(*shapes: tuple[int, ...]) -> list[Any]:
        return [rng.standard_normal(shape).round(2).tolist() for shape in shapes]

    def graph(count: int, channels: int) -> dict[str, Any]:
        """Its last node has no edge."""
        pairs = np.argwhere(np.triu(rng.random((count - 1, count - 1)) < 0.6, 1))
        return {"nodes": arrays((count, channels))[0], "edges": pairs.tolist()}

    def directed_graph(count: int) -> dict[str, Any]:
        weights = rng.random((count, count)).round(1) * (rng.random((count, count)) < 0.6)
        return {"nodes": arrays((count, 2))[0], "weights": weights.tolist()}

    lengths = 5, 3, 6, 1, 4
    return {
        "vectors": arrays(*[(5,)] * 5),
        "images": arrays(*[(6, 7, 2)] * 5),
        "sequences": arrays(*[(9, 2)] * 5),
        "colour images": arrays(*[(8, 8, 3)] * 5),
        "small images": arrays(*[(3, 4, 2)] * 5),
        "volumes": arrays(*[(3, 4, 5, 1)] * 5),
        "two sizes": arrays(*[(4, 5, 1)] * 2, *[(6, 3, 1)] * 3),
        "unequal sequences": arrays(*[(length, 2) for length in lengths]),
        "unequal images": arrays((2, 3, 2), (3, 1, 2), (3, 3, 2), (1, 2, 2), (2, 4, 2)),
        "tokens": rng.integers(5, size=(5, 6)).tolist(),
        "unequal tokens": [rng.integers(5, size=length).tolist() for length in lengths],
        "graphs": [graph(6, 2) for _ in range(5)],
        "unequal graphs": [
            graph(count, 1) for count in (5, 7, 4, 6, 5)
        ],  # the peer aggregates no mask of more channels
        "directed graphs": [directed_graph(4) for _ in range(5)],
    }


def cases() -> Iterator[Case]:
    for group in (chains, activations, branches, convolutions, pools, sequences, graphs, settings):
        yield from group()
    yield from map(random_case, range(24))


def chains() -> Iterator[Case]:
    closed = [wl.Identity(), wl.Relu(), wl.LeakyRelu(0.2), wl.Abs(), wl.Erf(), wl.Gelu(), wl.Sin(), wl.Cos()]
    for activation in [*closed, wl.Tanh(), wl.Rff(0.7), wl.NormalizedRff(1.3)]:
        name = type(activation).__name__
        yield Case(f"{name} dense", wl.mlp(2, activation=activation, w_std=1.1), "vectors")
        yield Case(f"{name} pooled", wl.Serial(CONV, activation, wl.AvgPool(2), CONV, activation, *POOLED), "images")
    for padding in ("same", "valid", "circular"):
        for size, stride in ((3, 1), ((2, 4), 1), (3, 2), ((4, 2), (3, 2))):
            conv = wl.Conv(4, size, stride=stride, padding=padding, b_std=0.1)
            for ending, end in (("pooled", POOLED), ("flat", FLAT)):
                yield Case(
                    f"{padding} {size} by {stride} {ending}", wl.Serial(conv, wl.Relu(), CONV, wl.Erf(), *end), "images"
                )
        conv = wl.Conv(4, 4, padding=padding)
        yield Case(f"{padding} 1-D", wl.Serial(conv, wl.Relu(), wl.AvgPool(2), CONV, wl.Relu(), *POOLED), "sequences")
    for pool in (wl.AvgPool(3), wl.AvgPool(3, stride=2), wl.AvgPool((2, 3), stride=1), wl.AvgPool(2, stride=3)):
        yield Case(repr(pool), wl.Serial(CONV, pool, wl.Relu(), CONV, wl.Relu(), *FLAT), "images")
    yield Case("pool first", wl.Serial(wl.AvgPool(2), CONV, wl.Relu(), *POOLED), "images")
    yield Case("flatten first", wl.Serial(wl.Flatten(), wl.mlp(2)), "images")
    yield Case("dense on channels", wl.Serial(DENSE, wl.Relu(), CONV, wl.Gelu(), DENSE, *POOLED), "images")
    yield Case("LayerNorm dense", wl.Serial(DENSE, wl.LayerNorm(), wl.Erf(), DENSE, wl.LayerNorm()), "vectors")
    yield Case("LayerNorm pooled", wl.Serial(CONV, wl.LayerNorm(), wl.Erf(), CONV, wl.LayerNorm(), *POOLED), "images")
    yield Case("Residual dense", wl.Serial(DENSE, wl.Residual(wl.Relu(), DENSE), wl.Relu(), wl.Dense(1)), "vectors")
    nested = wl.Residual(wl.Erf(), CONV, wl.Residual(wl.Relu(), CONV), wl.Relu(), CONV)
    yield Case("Residual nested", wl.Serial(CONV, nested, wl.AvgPool(2), wl.Relu(), *POOLED), "images")
    for depth in (5, 7, 10):
        yield Case(f"myrtle{depth}", wl.myrtle(depth), "colour images")


def activations() -> Iterator[Case]:
    layers = [wl.Sign(), wl.Exp(0.7, 0.4), wl.Gaussian(1.2, -0.6), wl.Gabor(), wl.ABRelu(-0.3, 1.4), wl.Monomial(3)]
    layers += [wl.Polynomial([0.5, -1.0, 0.0, 0.2]), *map(wl.RectifiedMonomial, (0, 2, 3)), wl.Hermite(3)]
    for layer in (*layers, wl.Sigmoid(), wl.Silu(), wl.Softplus()):
        # The peer's Hermite takes the variance to be 1.
        activation = wl.Serial(wl.LayerNorm(), layer) if isinstance(layer, wl.Hermite) else layer
        depth = 1 if isinstance(layer, wl.RectifiedMonomial) else 2  # the peer's variance after one is NaN
        yield Case(f"{layer} dense", wl.mlp(depth, activation=activation, w_std=1.1), "vectors")
        yield Case(f"{layer} pooled", wl.Serial(CONV, activation, *POOLED), "small images")


def branches() -> Iterator[Case]:
    strided, hidden = wl.Conv(4, stride=2, b_std=0.2), wl.Serial(wl.Relu(), wl.Dense(4, w_std=0.7))
    shortcut = wl.Residual(wl.Relu(), strided, wl.Erf(), CONV, shortcut=wl.Conv(4, 1, stride=2))
    yield Case("shortcut", wl.Serial(CONV, shortcut, wl.Relu(), *POOLED), "images")
    joins = {
        "Sum": wl.Serial(wl.Sum(wl.Identity(), hidden, DENSE), wl.Erf()),
        "Concat": wl.Concat(wl.Relu(), wl.Dense(12, b_std=0.5), wl.Serial(wl.Dense(2), wl.Erf())),
        "Product": wl.Product(wl.Gelu(), hidden, DENSE),
    }
    for name, join in joins.items():
        yield Case(f"{name} dense", wl.Serial(DENSE, join, DENSE, wl.Relu(), wl.Dense(1)), "vectors")
        yield Case(f"{name} pooled", wl.Serial(CONV, join, CONV, wl.Relu(), *POOLED), "small images")
    for square in (False, True):
        layers, name = (wl.Relu(), wl.Dropout(0.3), DENSE, wl.Erf()), "Dropout" + " square" * square
        yield Case(f"{name} dense", wl.Serial(DENSE, *layers, wl.Dense(1)), "vectors", square=square)
        yield Case(f"{name} pooled", wl.Serial(CONV, *layers, *POOLED), "small images", square=square)
    yield Case("wide_resnet", wl.wide_resnet(16), "colour images")


def convolutions() -> Iterator[Case]:
    """A pool alone would not notice positions that are shifted or mirrored, so an uneven window comes first."""
    end = wl.Serial(wl.Conv(4, 2, stride=2), wl.Erf(), *POOLED)
    for padding in PADDINGS:
        for size, stride in ((3, 2), ((2, 4), (3, 1)), ((4, 2), 2), ((5, 1), (3, 2))):
            layer = wl.ConvTranspose(4, size, stride=stride, padding=padding, b_std=0.1)
            yield Case(f"ConvTranspose {padding} {size} by {stride}", wl.Serial(layer, wl.Relu(), end), "small images")
        layer = wl.ConvLocal(4, (2, 3), stride=(1, 2), padding=padding, w_std=1.2, b_std=0.3)
        yield Case(f"ConvLocal {padding}", wl.Serial(UNREVERSED, layer, wl.Relu(), end), "images")
        layer = wl.Conv(4, (2, 3, 2), stride=(1, 1, 2), padding=padding, b_std=0.1)
        yield Case(f"{padding} 3-D", wl.Serial(layer, wl.Relu(), wl.AvgPool(2), CONV, wl.Erf(), end), "volumes")
    yield Case("ConvLocal flat", wl.Serial(wl.ConvLocal(4, b_std=0.3), wl.Relu(), *FLAT), "images")
    for layer in (wl.ConvTranspose(4, 2, stride=(2, 1, 1)), wl.ConvLocal(4, 2, b_std=0.2)):
        yield Case(f"{type(layer).__name__} 3-D", wl.Serial(layer, wl.Relu(), end), "volumes")
    for inputs in ("unequal sequences", "unequal images"):  # a mask gives own borders only with "same" at stride 1
        layers = CONV, wl.Relu(), wl.AvgPool(2, stride=1, padding="same"), wl.Conv(4, 2), wl.Relu()
        yield Case(f"Conv on {inputs}", wl.Serial(*layers, *POOLED), inputs)
    layers = wl.Conv(4, stride=2), wl.Relu(), wl.AvgPool(2, padding="same"), wl.ConvTranspose(4, stride=2), wl.Relu()
    yield Case("two sizes", wl.Serial(CONV, wl.Relu(), *layers, *POOLED), "two sizes")


def pools() -> Iterator[Case]:
    layers = [wl.AvgPool((3, 2), stride=2, padding=padding) for padding in ("same", "circular")]
    layers += [wl.SumPool((2, 3), stride=(1, 2), padding=padding) for padding in PADDINGS]
    layers += [wl.Resize(5), wl.Resize(5, method="nearest")]
    layers += [wl.Select(0), wl.Select(slice(1, None, 2), -2), wl.Select(slice(None, None, -1), slice(2, 5))]
    for layer in layers:
        yield Case(repr(layer), wl.Serial(CONV, layer, wl.Relu(), CONV, wl.Erf(), *POOLED), "images")
    for layer in (wl.Resize(size, method=method) for size in ((4, 3), (9, 8)) for method in ("linear", "nearest")):
        yield Case(repr(layer), wl.Serial(UNREVERSED, DENSE, layer, wl.Relu(), CONV, wl.Erf(), *POOLED), "images")
    yield Case("Select one position", wl.Serial(CONV, wl.Relu(), CONV, wl.Select(1, -1), wl.Erf(), DENSE), "images")
    yield Case("GlobalSumPool", wl.Serial(CONV, wl.Relu(), CONV, wl.GlobalSumPool(), wl.Relu(), DENSE), "images")


def sequences() -> Iterator[Case]:
    for inputs in ("sequences", "small images", "unequal sequences", "unequal images"):
        yield Case(f"Attention on {inputs}", wl.Serial(DENSE, wl.Relu(), ATTENTION, wl.Erf(), *POOLED), inputs)
    for inputs in ("sequences", "unequal sequences"):
        layers = DENSE, wl.Positions(0.8), ATTENTION, wl.Relu()
        yield Case(f"Attention with positions on {inputs}", wl.Serial(*layers, *POOLED), inputs)
    yield Case("Attention first", wl.Serial(ATTENTION, wl.Relu(), *FLAT), "sequences")
    yield Case("Embedding", wl.Serial(wl.Embedding(5, 4), wl.Relu(), CONV, wl.Relu(), *POOLED), "tokens")
    yield Case("transformer", wl.transformer(2, qk_std=2.0), "sequences")
    for inputs in ("tokens", "unequal tokens"):
        yield Case(f"transformer on {inputs}", wl.transformer(2, vocabulary=5), inputs)


def graphs() -> Iterator[Case]:
    for normalize in (None, "mean", "symmetric"):
        for inputs, loops in (("graphs", False), ("unequal graphs", True), ("directed graphs", True)):
            layer = wl.Aggregate(normalize=normalize, self_loops=loops)
            yield Case(f"{layer} on {inputs}", wl.Serial(DENSE, wl.Relu(), layer, DENSE, wl.Erf(), *POOLED), inputs)
    for inputs in ("graphs", "unequal graphs"):
        yield Case(f"gnn on {inputs}", wl.gnn(3), inputs)


def settings() -> Iterator[Case]:
    local, transposed = wl.ConvLocal(3, 2, b_std=0.2), wl.ConvTranspose(5, stride=2, b_std=0.1)
    for name, net, inputs in (
        ("mlp", wl.mlp(2, width=7), "vectors"),
        ("Flatten", wl.Serial(CONV, wl.Relu(), wl.Conv(3, (2, 3)), wl.Relu(), *FLAT), "images"),
        ("convolutions", wl.Serial(transposed, wl.Relu(), local, wl.Relu(), *POOLED), "small images"),
        ("Concat", wl.Serial(wl.Concat(DENSE, wl.Dense(3)), DENSE, wl.Relu(), wl.Dense(1)), "vectors"),
        ("tokens", wl.Serial(wl.Embedding(5, 4), wl.Positions(0.5), wl.Relu(), *POOLED), "tokens"),
        ("wide_resnet", wl.wide_resnet(10), "images"),
        ("gnn", wl.gnn(2), "unequal graphs"),
    ):
        yield Case(f"standard {name}", net, inputs, "standard")
    for name, net, inputs in (
        ("Conv", wl.Serial(CONV, wl.Relu(), wl.AvgPool(2), wl.Conv(4, 2, padding="valid")), "images"),
        ("ConvTranspose", wl.Serial(wl.ConvTranspose(4, 2, stride=(1, 2)), wl.Select(slice(2), slice(2))), "images"),
        ("Attention", wl.Serial(DENSE, ATTENTION, wl.Select(slice(3))), "sequences"),
        ("Aggregate", wl.Serial(DENSE, wl.Relu(), wl.Aggregate()), "directed graphs"),
        ("two sizes", wl.Serial(CONV, wl.Relu(), wl.Conv(4, stride=3)), "two sizes"),
    ):
        yield Case(f"spatial {name}", net, inputs, spatial=True)


def random_case(seed: int) -> Case:
    """Three blocks, each of which starts and ends Gaussian and four channels wide."""
    rng = np.random.default_rng(seed)
    inputs = ("sequences", "small images", "tokens", "graphs")[seed % 4]
    parametrization = "standard" if seed % 5 == 4 else "ntk"

    def pick(*options: Any) -> Any:
        return options[rng.integers(len(options))]

    def weights(stride: int = 1) -> Any:
        """Their output has the size of their input, if the stride is 1."""
        scales = {"w_std": pick(0.8, 1.0, 1.4), "b_std": pick(0.1, 0.4)}
        window = {"size": pick(1, 2, 3), "stride": stride, "padding": pick("same", "circular")}
        layers = [kind(4, **window, **scales) for kind in (wl.Conv, wl.ConvLocal, wl.ConvTranspose)]
        if inputs == "graphs":
            layers = [wl.Serial(wl.Aggregate(normalize=how), wl.Dense(4, **scales)) for how in ("mean", "symmetric")]
        attention = [wl.Attention(4, qk_std=pick(0.5, 2.0), **scales)] * (parametrization == "ntk")
        return pick(wl.Dense(4, **scales), *layers, *attention)

    def bent(stride: int = 1) -> wl.Serial:
        activation = pick(wl.Relu(), wl.Erf(), wl.Gelu(), wl.Sin(), wl.LeakyRelu(0.3), wl.Abs())
        before, after = pick(wl.Identity(), wl.LayerNorm(), wl.Positions(0.6)), pick(wl.Identity(), wl.Dropout(0.2))
        return wl.Serial(before, activation, after, weights(stride))

    def moved() -> Any:
        if inputs == "graphs":
            return wl.Aggregate()
        pool = pick(wl.AvgPool, wl.SumPool)(pick(2, 3), stride=pick(1, 2), padding=pick("same", "circular"))
        return pick(pool, wl.Resize(pick(4, 5), method=pick("linear", "nearest")), wl.Select(slice(1, None)))

    blocks = (
        lambda: wl.Serial(moved(), bent(pick(1, 2))),
        lambda: wl.Residual(bent(), shortcut=pick(None, weights())),
        lambda: wl.Sum(bent(), wl.Identity(), weights()),
        lambda: wl.Serial(wl.Concat(bent(), wl.Dense(pick(2, 8))), weights()),
        lambda: wl.Serial(wl.Product(bent(), pick(wl.Identity(), weights())), weights()),
    )
    first = wl.Embedding(5, 4) if inputs == "tokens" else DENSE
    last = pick(wl.GlobalAvgPool(), wl.GlobalSumPool(), wl.Flatten(), wl.Select(*[-1] * (1 + ("images" in inputs))))
    net = wl.Serial(first, blocks[0](), pick(*blocks)(), pick(*blocks)(), wl.Relu(), last, DENSE)
    return Case(f"random {seed}", net, inputs, parametrization)
