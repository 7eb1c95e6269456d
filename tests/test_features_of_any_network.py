"""`SmallNetworks` and `RandomFeatures` with branches, attention, tokens and the maps over positions."""

import math

import numpy as np
import pytest
import torch
from any_architecture import any_network, any_samples
from test_small_networks import drawn

import widelimit as wl
from widelimit.empirical.twin_layers import Local, Lookup, Offsets, Weights
from widelimit.features import small_networks
from widelimit.features.narrow.forward import compiles

RELU, MEAN = wl.Relu(), wl.GlobalAvgPool()


def without(net, *kinds):
    """With a Dense in place of each such layer that has weights."""
    if hasattr(net, "layers"):
        return net._with_parts(*(without(part, *kinds) for part in net._parts))
    return net if not isinstance(net, kinds) else wl.Dense(net.width) if hasattr(net, "width") else wl.Identity()


def twin_of_copy(net, shape, copy):
    """It has the weights that docs/formats.md describes."""
    twin = wl.to_torch(net, shape, dtype=torch.float64).requires_grad_(False)
    for number, module in enumerate(one for one in twin.modules() if isinstance(one, Weights | Lookup | Offsets)):
        weight = module.weight
        if isinstance(module, Weights):  # with the input channels last
            weight = weight.movedim(axes := 1 + len(module.windows) * isinstance(module, Local), -1)
        else:
            weight, axes = weight.movedim(-1, 0), 1
        rows = math.prod(weight.shape[:axes])
        values = torch.from_numpy(drawn(0, number, copy, rows, weight.numel() // rows + 1))
        weight.copy_(values[:, 1:].reshape(weight.shape))
        if getattr(module, "bias", None) is not None:
            module.bias.copy_(values[:, 0].reshape(module.bias.shape))
    return twin


def assert_as_twins(net, x, *, compiled, copies=2):
    expected = torch.hstack(
        [torch.nn.functional.normalize(twin_of_copy(net, x.shape[1:], c)(x)) for c in range(copies)]
    )
    kernel = wl.SmallNetworks(net, expected.shape[1])
    assert compiles(kernel._copies(x.shape[1:])) == compiled
    np.testing.assert_allclose(kernel.transform(x) * math.sqrt(copies), expected, rtol=0, atol=5e-5)


@pytest.mark.parametrize("inputs", ["arrays", "tokens"])
@pytest.mark.parametrize("seed", range(4))
def test_copies_in_pytorch_are_twins(seed, inputs):
    net, shape = any_network(seed, inputs, unequal=True)
    net = wl.Serial(net.layers[0], wl.Positions(0.6), *without(net, wl.Dropout).layers[1:], wl.Dense(3))
    assert_as_twins(net, any_samples(3, shape, inputs), compiled=False)


COMPILED = {
    "ResNet": wl.wide_resnet(10).with_width(8),
    "dilation": wl.Serial(
        wl.Conv(9, (2, 3), stride=(1, 2), dilation=(3, 2), padding=(1, 4), b_std=0.5),
        RELU,
        wl.Conv(9, dilation=2),
        RELU,
        wl.Conv(3, (1, 11), dilation=2, padding="circular"),
        MEAN,
    ),
    "maps": wl.Serial(
        wl.ConvTranspose(3, stride=(2, 1), b_std=0.3),
        wl.AvgPool(3, stride=2, padding=1),
        wl.Erf(),
        wl.SumPool(2, stride=1, padding="circular"),
        wl.GaussianPool(2),
        wl.Resize((7, 2)),
        wl.Select(slice(None, None, -2), 1),
        wl.Conv(4),
        wl.Select(-1),
    ),
    "branches": wl.Serial(
        wl.Concat(wl.Identity(), wl.Serial(wl.Conv(3), RELU), wl.Concat(wl.SumPool(3, stride=1, padding="same"))),
        wl.Dense(4),
        wl.Product(RELU, wl.Conv(4, b_std=1), wl.Sum(wl.Dense(4), wl.Serial(wl.Sin(), wl.Conv(4)))),
        wl.Concat(wl.GlobalSumPool(), wl.Select(2, 3)),
    ),
}


@pytest.mark.parametrize("case", COMPILED)
def test_compiled_copies_are_twins(case):
    assert_as_twins(COMPILED[case], any_samples(5, (8, 9, 2)), compiled=True)


def test_both_ways_flatten_a_branch_alike(monkeypatch):
    net = wl.Serial(wl.Conv(3), wl.Concat(wl.Flatten(), wl.Serial(RELU, wl.Resize(2), wl.Flatten())), wl.Dense(5))
    compiled = wl.SmallNetworks(net, 12).transform(x := any_samples(3, (4, 3, 2)))
    monkeypatch.setattr(small_networks, "compiles", lambda _: False)
    np.testing.assert_allclose(wl.SmallNetworks(net, 12).transform(x), compiled, atol=2e-6)


def test_a_jump_never_scales_up_the_rounding_in_blank_regions():
    x = np.zeros((2, 8, 8, 1))
    x[:, 7, 7, 0] = 1, -1
    assert_as_twins(wl.Serial(wl.Conv(16, 1), RELU, wl.Conv(16), wl.Sign(), MEAN), x, compiled=True)


ESTIMATED = {
    "ResNet": (wl.wide_resnet(10).with_width(16), (3, 2), "arrays"),
    "transformer": (wl.transformer(1, vocabulary=5, width=64, heads=2), (4,), "tokens"),
    "tied": (
        wl.Serial(
            wl.Conv(32), wl.Concat(RELU, wl.ConvLocal(64, 1, w_std=2), wl.ConvTranspose(32, 2)), MEAN, wl.Dense(1)
        ),
        (1, 2, 2, 1),
        "arrays",
    ),
    "only branches": (wl.Product(wl.Dense(64, b_std=1), wl.Serial(wl.Dense(64), wl.Erf())), (3,), "arrays"),
}


@pytest.mark.parametrize("case", ESTIMATED)
def test_random_features_estimate_the_nngp(case):
    net, shape, inputs = ESTIMATED[case]
    x, kernel = any_samples(3, shape, inputs), wl.RandomFeatures(net, 20_000, last_width=64)
    exact = wl.Kernel(net, kind="nngp", engine="reference")(x)
    allowed = 4 * kernel.standard_error(x) + 0.02 * exact.max()
    assert (np.abs(kernel(x) - exact) < allowed).all()
    assert allowed.max() < 0.15 * exact.max()


def test_a_copy_of_unlike_channels_is_never_cut_short():
    net = wl.Concat(wl.Dense(3000), wl.Dense(1000, w_std=3))
    assert wl.RandomFeatures(wl.Serial(wl.Dense(500), net, wl.Dense(1)), 7000)([[1.0]]) == pytest.approx(3, rel=0.15)
    with pytest.raises(wl.WidelimitError, match="at least 4,000"):
        wl.RandomFeatures(wl.Serial(wl.Dense(500), net, wl.Dense(1)), 3000)([[1.0]])


@pytest.mark.parametrize("kind", [wl.RandomFeatures, wl.SmallNetworks])
@pytest.mark.parametrize(
    ("net", "x", "message"),
    [
        (wl.gnn(1), None, "cannot run Aggregate"),
        (wl.Serial(wl.Dense(2), wl.Dropout(0.1)), None, "cannot run Dropout"),
        (wl.transformer(1, vocabulary=2**24 + 1), None, "cannot run Embedding"),
        (wl.transformer(1, vocabulary=3), [[0, 1], [-1, 2]], "Sample 1 .* token -1"),
        (wl.transformer(1, vocabulary=3), [[0, 1], [2]], "unequal size"),
    ],
)
def test_mistakes_are_named(kind, net, x, message):
    for method in ("__call__", "transform"):
        with pytest.raises(wl.WidelimitError, match=message):
            getattr(kind(net, 500), method)(x)


@pytest.mark.parametrize("seed", range(12))
def test_another_width_keeps_the_kernel(seed):
    net, shape = any_network(seed, inputs := ("arrays", "tokens", "graphs")[seed % 3])
    x, wider = any_samples(2, shape, inputs), net.with_width(7)
    assert wider.parameter_count(shape) > net.parameter_count(shape)
    np.testing.assert_allclose(*(wl.Kernel(one, engine="reference")(x) for one in (wider, net)), rtol=1e-12)


def test_dynamics_has_a_class_for_each_output_of_a_concat():
    net, x = wl.Serial(wl.Dense(9), wl.Concat(wl.Dense(2), wl.Dense(3))), np.eye(2)
    assert wl.Dynamics(net, x, [0, 1], loss="cross_entropy").predict(x, time=1).mean.shape == (2, 5)
