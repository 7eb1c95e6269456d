import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from architectures import ACTIVATIONS, random_network, relative_error

import widelimit as wl
from widelimit import AvgPool, Conv, Dense, Flatten, GlobalAvgPool, LayerNorm, Relu, Residual, Serial

EVERY_LAYER = Serial(
    Conv(4, (3, 2), stride=(1, 2), padding="circular", w_std=1.5, b_std=0.1),
    Residual(LayerNorm(), Relu(), Conv(4)),
    AvgPool(3, stride=2),
    Serial(*(layer for activation in ACTIVATIONS for layer in (Dense(4), activation))),
    GlobalAvgPool(),
    Flatten(),
    Dense(2, b_std=0.5),
)


SUMS = Serial(wl.SumPool((2, 3), stride=1), wl.SumPool(), wl.GlobalSumPool())


@pytest.mark.parametrize(
    "net", [EVERY_LAYER, SUMS, wl.mlp(2), wl.myrtle(7), *(random_network(seed)[0] for seed in range(5))]
)
def test_a_network_is_a_value(net):
    namespace = {name: getattr(wl, name) for name in wl.__all__}
    for copy in (eval(repr(net), namespace), pickle.loads(pickle.dumps(net)), wl.from_json(wl.to_json(net))):
        assert copy == net
        assert hash(copy) == hash(net)
    assert net != Residual(*net.layers)
    with pytest.raises(AttributeError):
        net.layers = ()


@pytest.mark.parametrize("engine", ["cpu", "reference"])
def test_sum_pools_add_up_their_windows(engine):
    x = np.random.default_rng(0).standard_normal((3, 3, 4, 2))
    sums = (x[:, :2, :3] + x[:, :2, 1:] + x[:, 1:, :3] + x[:, 1:, 1:]).sum(axis=(1, 2))
    for first in (Serial(), Dense(2)):  # on the inputs, and on their pairs
        net = Serial(first, wl.SumPool(2, stride=1), wl.GlobalSumPool())
        assert relative_error(wl.Kernel(net, kind="nngp", engine=engine)(x), sums @ sums.T / 2) < 1e-6


def test_any_number_of_leading_pools_act_on_the_inputs():
    assert "matrix product" in wl.Kernel(Serial(*[wl.SumPool(2, stride=1)] * 30, Flatten())).path((40, 1))


def test_network_json_of_version_1_still_opens():
    text = (Path(__file__).parent / "fixtures/network_v1.json").read_text()
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n"), text.encode("utf-16")):
        assert wl.from_json(saved) == EVERY_LAYER


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"type": "Dense"}, 'needs "width"'),
        ({"type": "Dense", "width": 4, "wstd": 2}, 'no setting "wstd"'),
        ({"type": "Serial", "layers": [{"type": "Relu"}, {"type": "Dense", "width": 0}]}, r"layers\[1\].*at least 1"),
        ({"type": "Serial", "layers": "Relu"}, "must be a list"),
        ({"type": "Swish"}, "Swish"),
        ([1], "a layer is an object"),
    ],
)
def test_bad_network_json_names_the_place(network, message):
    with pytest.raises(wl.FileFormatError, match=message):
        wl.from_json(json.dumps({"format": "widelimit-network", "version": 1, "network": network}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ('{"version": 1, "version": 1}', "given twice"),
        ("[]", "not in the widelimit-network format"),
        ('{"format": "widelimit-network", "version": 2}', "Upgrade"),
    ],
)
def test_other_text_is_refused(text, message):
    with pytest.raises(wl.FileFormatError, match=message):
        wl.from_json(text)


@pytest.mark.parametrize(
    ("layers", "shape", "message"),
    [
        ([Dense(4), Relu(), Relu()], (3,), r"Layer 3 \(Relu\) needs Gaussian input, but it follows layer 2 \(Relu\)"),
        ([Relu()], (3,), r"Layer 1 \(Relu\).*follows the input"),
        ([Conv(4), Flatten(), LayerNorm()], (4, 2), r"Layer 3 \(LayerNorm\).*Flatten"),
        ([Conv(4), Relu(), AvgPool(), Relu()], (4, 2), r"Layer 4 \(Relu\).*layer 2"),
        ([Residual(Dense(3)), Relu()], (3,), r"Layer 2 \(Relu\).*the input"),
        ([Dense(4), Residual(Dense(4), Relu())], (3,), r"Layer 2 \(Residual\).*fresh weights"),
        ([Dense(4), Residual(Residual(Dense(4)))], (3,), r"Layer 2 \(Residual\).*fresh weights"),
        ([Dense(4), Residual()], (3,), "fresh weights"),
        ([Dense(4), Residual(Relu(), Relu(), Dense(4))], (3,), r"Layer 2\.2 \(Relu\)"),
        ([Dense(4), Residual(Dense(5))], (3,), "width 4"),
        ([Conv(4), Residual(Conv(4, padding="valid")), Flatten()], (5, 2), r"Layer 2 \(Residual\).*shape"),
        ([Conv(4), Relu(), Dense(1)], (4, 4, 1), r"spatial axes.*layer 3 \(Dense\)"),
        ([Conv(4), AvgPool(5), Flatten()], (4, 4, 1), r"Layer 2 \(AvgPool\).*larger than its input"),
        ([Conv(4, 5, padding="valid"), Flatten()], (4, 1), r"Layer 1 \(Conv\).*larger than its input"),
        ([Conv(4)], (3,), r"Layer 1 \(Conv\) needs spatial axes"),
        ([Flatten(), GlobalAvgPool()], (3, 3), r"Layer 2 \(GlobalAvgPool\) needs spatial axes"),
        ([Conv(4, (3, 3)), Flatten()], (8, 1), r"Layer 1 \(Conv\).*one for each axis"),
    ],
)
def test_an_architecture_error_names_the_layer(layers, shape, message):
    with pytest.raises(wl.ArchitectureError, match=message):
        wl.Kernel(Serial(*layers))(np.ones((2, *shape)))


@pytest.mark.parametrize(
    "build",
    [
        lambda: Dense(0),
        lambda: Dense(2.5),
        lambda: Dense(4, w_std=-1),
        lambda: Dense(4, b_std=float("nan")),
        lambda: Conv(4, (3, 3, 3, 3)),
        lambda: Conv(4, padding="reflect"),
        lambda: AvgPool(2, stride=0),
        lambda: wl.Rff(0),
        lambda: wl.LeakyRelu("0.1"),
        lambda: wl.Elementwise(np.tanh, None),
        lambda: Serial(Relu),
        lambda: Serial([Dense(1)]),
        lambda: wl.myrtle(6),
        lambda: wl.mlp(-1),
        lambda: wl.Kernel(wl.mlp(1), kind="NTK"),
        lambda: wl.Kernel(wl.mlp(1), engine="fast"),
        lambda: wl.Rbf(0),
        lambda: wl.to_json(wl.mlp(1, activation=wl.Elementwise(np.sin, np.cos))),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(wl.WidelimitError):
        build()


def test_parameter_count_and_width():
    assert wl.mlp(2, width=7, outputs=3).parameter_count((5,)) == 6 * 7 + 8 * 7 + 8 * 3
    assert wl.myrtle(5, width=8).parameter_count((32, 32, 3)) == 9 * 3 * 8 + 3 * 9 * 8 * 8 + 8 * 8 + 8 * 10
    assert Serial(Conv(2, stride=2), Flatten(), Dense(1)).parameter_count((5, 1)) == 3 * 2 + 3 * 2
    assert wl.myrtle(10).with_width(8) == wl.myrtle(10, width=8)


@pytest.mark.parametrize(("depth", "convs"), [(5, (2, 1, 1)), (7, (2, 2, 2)), (10, (3, 3, 3))])
def test_myrtle_is_the_published_network(depth, convs):
    stages = [[Conv(64, 3, w_std=2**0.5), Relu()] * count for count in convs]
    head = [Dense(64, w_std=2**0.5), LayerNorm(), Relu(), Dense(10)]
    assert wl.myrtle(depth) == Serial(*stages[0], AvgPool(), *stages[1], AvgPool(), *stages[2], GlobalAvgPool(), *head)


def test_with_width_keeps_residual_blocks_valid():
    def net(a, b, c):
        return Serial(Residual(Dense(a), Relu(), Dense(3)), Dense(b), Relu(), Dense(c), Residual(Relu(), Dense(c)))

    assert net(9, 7, 5).with_width(4) == net(4, 4, 5)


def test_the_deepest_network_that_can_be_built_can_be_saved():
    net = Dense(1)
    for _ in range(50):
        net = Serial(net)
    assert wl.from_json(wl.to_json(net)) == net
    with pytest.raises(wl.ArchitectureError, match="50 deep"):
        Serial(net)
