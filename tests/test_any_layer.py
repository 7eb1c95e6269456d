"""The layers beyond convolutions and pools: as values, their rules, and small derivations."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from any_architecture import any_network, any_samples

import widelimit as wl
from widelimit import Concat, Conv, Dense, GlobalAvgPool, Identity, Product, Relu, Residual, Serial, Sum

X = np.random.default_rng(0).standard_normal((4, 3))
GRAPH = wl.Graph(np.ones((3, 2)), [(0, 1)])
EVERY_LAYER = Serial(
    wl.Embedding(7, 4),
    wl.Positions(0.5),
    Residual(wl.Attention(4, heads=2, qk_std=2, causal=True), wl.Dropout(0.1), shortcut=Conv(4, 2, dilation=2)),
    wl.Aggregate(normalize="mean", self_loops=False),
    Sum(wl.ConvLocal(4, padding=(1,)), Product(Dense(4), Identity()), Concat(Dense(1), Dense(3))),
    wl.ConvTranspose(4, stride=2, padding=1),
    wl.SumPool(3, padding="same"),
    wl.GaussianPool(2),
    wl.Resize(5, method="nearest"),
    wl.Select(slice(1, None, 2)),
    wl.Select(-1),
)


@pytest.mark.parametrize("net", [EVERY_LAYER, wl.wide_resnet(16), wl.transformer(2, vocabulary=5), wl.gnn(2)])
def test_each_is_a_value(net):
    names = {name: getattr(wl, name) for name in wl.__all__ if name[0].isupper()}
    for copy in (eval(repr(net), names), wl.from_json(wl.to_json(net)), pickle.loads(pickle.dumps(net))):
        assert (copy, hash(copy)) == (net, hash(net))


def test_precision_needs_no_shape():
    assert wl.Kernel(EVERY_LAYER).precision == 1e-5


def test_the_json_of_every_layer_opens():
    assert wl.from_json((Path(__file__).parent / "fixtures/every_layer_v1.json").read_text()) == EVERY_LAYER


@pytest.mark.parametrize(
    ("layers", "x", "message"),
    [
        ([Sum(Identity(), Identity())], X, r"Layer 1 \(Sum\) has a branch that does not end in fresh"),
        ([Dense(3), Product(Relu(), Serial(Dense(3), Relu()))], X, r"Layer 2 \(Product\) has a branch"),
        ([Sum(Identity(), Sum(Identity(), Dense(3)))], X, r"Layer 1 \(Sum\) has a branch"),
        ([Sum(Dense(2), Dense(3))], X, "width 2"),
        ([Product(Dense(2), Dense(2)), Relu()], X, r"Layer 2 \(Relu\) needs Gaussian input, but it follows layer 1"),
        ([Concat(Dense(2), Dense(2, w_std=2)), Relu()], X, r"follows layer 1 \(Concat\)"),
        ([Product(*[Concat(Dense(1), Dense(1, w_std=2))] * 2)], X, "channels are not all alike"),
        ([Dense(2), wl.Dropout(0.5), Relu()], X, r"follows layer 2 \(Dropout\)"),
        ([Residual(Dense(3), shortcut=Relu())], X, r"Layer 1.shortcut \(Relu\) needs Gaussian"),
        ([Residual(Conv(1, stride=2), shortcut=Conv(1)), wl.Flatten()], X[..., None], "same pools and strides"),
        ([wl.Attention(4)], X, r"Layer 1 \(Attention\) needs spatial axes"),
        ([Dense(3), wl.Embedding(4, 4)], X, r"Layer 2 \(Embedding\) takes tokens, so it must come first"),
        ([wl.Embedding(4, 4), GlobalAvgPool()], X[..., None], r"takes tokens shaped \(n, length\)"),
        ([wl.Select(3)], X[..., None], r"Layer 1 \(Select\) selects nothing"),
        ([wl.Select(0, 0)], X[..., None], "has 2 indices"),
        ([wl.Resize(10**9)], X[..., None], "limit"),
        ([wl.ConvTranspose(1, padding=3)], X[..., None], "crops all"),
        ([wl.gnn(1)], X[..., None], "Aggregate needs edges"),
        ([wl.AvgPool(2), wl.gnn(1)], [GRAPH], r"Layer 2.1 \(Aggregate\).*follows layer 1 \(AvgPool\)"),
        ([wl.Flatten()], [X, X, X[:2]], r"Sample 2 of x1.*layer 1 \(Flatten\)"),
        ([wl.AvgPool(3), GlobalAvgPool()], [X, X[:2]], r"Sample 1 of x1.*Layer 1 \(AvgPool\)"),
    ],
)
def test_an_architecture_with_no_limit_names_the_layer(layers, x, message):
    with pytest.raises(wl.ArchitectureError, match=message):
        wl.Kernel(Serial(*layers))(x)


@pytest.mark.parametrize("token", [4, -1, 0.5])
@pytest.mark.parametrize("first", [[0, 1], [0, 1, 2]])
def test_a_token_out_of_range_names_its_sample(token, first):
    with pytest.raises(wl.WidelimitError, match=rf"Sample 1 of x2 .* token {token} at position 1.* 0 to 3"):
        wl.Kernel(wl.transformer(1, vocabulary=4))([[0, 1]], [first, [3, token]])


@pytest.mark.parametrize(
    "build",
    [
        lambda: wl.Dropout(1),
        lambda: wl.Attention(4, heads=0),
        lambda: wl.Attention(4, causal="no"),
        lambda: wl.Aggregate(normalize="max"),
        lambda: wl.Select(),
        lambda: wl.Select(0.5),
        lambda: wl.Select(slice(0, 2, 0)),
        lambda: wl.Resize(4, method="cubic"),
        lambda: Conv(4, padding=-1),
        lambda: Sum(),
        lambda: Residual(Dense(1), shortcut=[Dense(1)]),
        lambda: wl.wide_resnet(18),
        lambda: wl.Kernel(Dense(1), parametrization="mup"),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(wl.WidelimitError):
        build()


@pytest.mark.parametrize("engine", ["cpu", "reference"])
def test_branches_and_dropout_of_linear_layers(engine):
    cov, same = X @ X.T / 3, np.eye(4)
    first, second = Dense(1, w_std=2), Dense(3, b_std=1)
    for net, nngp, ntk in [
        (Sum(Identity(), second, Dense(3)), 3 * cov + 1, 2 * cov + 1),
        (Concat(first, second, Identity()), (4 * cov + 3 * (cov + 1) + 3 * cov) / 7, (4 * cov + 3 * (cov + 1)) / 7),
        (Product(Dense(3, w_std=2), second), 4 * cov * (cov + 1), 8 * cov * (cov + 1)),
        (Serial(first, wl.Dropout(0.75)), 4 * cov * (1 + 3 * same), 4 * cov * (1 + 3 * same)),
    ]:
        for kind, expected in (("nngp", nngp), ("ntk", ntk)):
            np.testing.assert_allclose(wl.Kernel(net, kind=kind, engine=engine)(X, X.copy()), expected, atol=1e-13)


def test_the_standard_parametrization_counts_each_layers_inputs():
    net, cov = Serial(Dense(50, w_std=2, b_std=0.5), Dense(1, w_std=3)), X @ X.T / 3
    kernel = wl.Kernel(net, parametrization="standard")
    np.testing.assert_allclose(kernel(X), 9 * (3 * cov + 1) + 50 * (4 * cov + 0.25))
    assert kernel.fingerprint != wl.Kernel(net).fingerprint
    assert eval(repr(kernel), vars(wl) | {"Kernel": wl.Kernel}) == kernel


@pytest.mark.parametrize("seed", range(8))
def test_another_width_keeps_the_kernel(seed):
    net, shape = any_network(seed)
    x, wide = any_samples(2, shape), net.with_width(33)
    assert wide.parameter_count(shape) > net.parameter_count(shape)
    np.testing.assert_allclose(*(wl.Kernel(one, engine="reference")(x) for one in (wide, net)))


def test_flips_know_which_networks_ignore_a_mirror():
    x = np.random.default_rng(1).standard_normal((2, 2, 5, 1))
    layers = [wl.GaussianPool(2), wl.GaussianPool(3), wl.Resize(3), wl.Resize(2, method="nearest"), wl.Positions()]
    layers += [wl.Select(slice(None), slice(1, None)), wl.Attention(2), wl.Attention(2, causal=True), wl.ConvLocal(1)]
    for layer in [*layers, wl.ConvTranspose(1, 3, stride=2), wl.ConvTranspose(1, 4, stride=2)]:
        kernel = wl.Kernel(Serial(layer, Dense(1), Relu(), GlobalAvgPool()), engine="reference")
        assert kernel._ignores_mirroring(x.shape[1:]) == np.allclose(kernel(x), kernel(x[:, :, ::-1])), layer
