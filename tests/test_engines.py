"""The contract of the compiled engines: each against the reference."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from architectures import ACTIVATIONS, awkward_inputs, random_network
from sklearn.datasets import load_digits

import widelimit as wl
from widelimit._util.gpu import has_card

both_kinds = pytest.mark.parametrize("kind", ["nngp", "ntk"])

TOLERANCES = {"nngp": 1e-6, "ntk": 1e-5}  # of float32, as a share of the largest entry


@dataclass
class Engine:
    name: str

    def size(self, usual, simulated):
        """The GPU's simulator is a hundred thousand times slower than an engine, so it gets smaller inputs."""
        return simulated if self.name == "gpu" and not has_card() else usual

    def assert_agrees(self, net, kind, x):
        kernel = wl.Kernel(net, kind=kind, engine=self.name)
        assert kernel.path(x.shape[1:]).startswith("compiled")
        others = self.size(None, x[:1])  # there, one column of the matrix
        expected = wl.Kernel(net, kind=kind, engine="reference")(x)
        error = np.abs(kernel(x, others) - expected[:, : self.size(None, 1)]).max() / np.abs(expected).max()
        assert error < TOLERANCES[kind]


@pytest.fixture(params=["cpu", "gpu"])
def engine(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    return Engine(request.param)


@both_kinds
@pytest.mark.parametrize("seed", range(24))
def test_random_architectures(engine, seed, kind):
    net, shape = random_network(seed, engine.size(11, 4))
    for scale in engine.size((1, 30), [(1, 30)[seed % 2]]):
        engine.assert_agrees(net, kind, scale * awkward_inputs(shape, seed))


@pytest.mark.parametrize("ending", [wl.Flatten(), wl.GlobalAvgPool()], ids=repr)
@pytest.mark.parametrize(
    ("size", "stride", "padding"),
    [(3, 2, "same"), ((2, 4), (3, 2), "same"), (2, 2, "valid"), ((3, 2), (1, 3), "circular"), (1, 2, "same")],
)
def test_strides(engine, size, stride, padding, ending):
    strided = partial(wl.Conv, 4, size, stride=stride, padding=padding)
    net = wl.Serial(strided(w_std=1.3), wl.Relu(), strided(b_std=0.2), wl.Erf(), ending, wl.Dense(1))
    x = awkward_inputs(engine.size((9, 12, 2), (4, 5, 1)), 0)
    engine.assert_agrees(net, "ntk", engine.size(x, x[:3]))


@both_kinds
def test_sum_pools(engine, kind):
    conv, biased = wl.Conv(4, 2, w_std=0.6), wl.Conv(4, 2, b_std=0.5)
    x = awkward_inputs(engine.size((9, 8, 2), (3, 5, 1)), 0)[: engine.size(None, 3)]
    for layers in (
        [wl.SumPool(2, stride=1), conv, wl.Relu(), wl.SumPool((1, 2)), biased, wl.GlobalSumPool(), wl.Erf()],
        [conv, wl.SumPool((2, 3), stride=1), wl.Gelu(), wl.GlobalSumPool()],
    ):
        engine.assert_agrees(wl.Serial(*layers), kind, x)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_every_activation_at_small_and_large_variance(engine, activation):
    conv = wl.Conv(4, w_std=1.3)
    net = wl.Serial(conv, activation, conv, activation, wl.GlobalAvgPool(), wl.Dense(1))
    for scale in engine.size((0.01, 1, 5, 100), (1, 100)):
        engine.assert_agrees(net, "ntk", scale * awkward_inputs(engine.size((5, 4, 2), (2, 2, 2)), 0))


@both_kinds
def test_digits_on_a_blank_background(engine, kind):
    net = wl.myrtle(7)
    biased = wl.Serial(*[wl.Conv(4, w_std=1.4, b_std=0.1), wl.Relu()] * 6, wl.GlobalAvgPool(), wl.Dense(1))
    x = np.pad(load_digits().images[:9], ((0, 0), (2, 2), (2, 2)))[..., None]
    x = x[engine.size(slice(None), np.s_[:3, 1:6, 1:5])]
    engine.assert_agrees(net, kind, x)
    engine.assert_agrees(biased, kind, x)


@both_kinds
def test_a_pool_whose_terms_nearly_cancel(engine, kind):
    noise = np.random.default_rng(0).standard_normal((4, 6, 6, 1))
    checkerboard = (-1.0) ** np.add.outer(np.arange(6), np.arange(6))[..., None]
    net = wl.Serial(wl.Dense(4), wl.AvgPool(2), wl.LayerNorm(), wl.Erf(), wl.Flatten(), wl.Dense(1))
    engine.assert_agrees(net, kind, checkerboard + 1e-2 * noise)


@both_kinds
def test_large_pools_and_many_channels_on_flat_images(engine, kind):
    net = wl.Serial(
        wl.Conv(4), wl.Erf(), wl.AvgPool(side := engine.size(10, 4)), wl.Conv(4), wl.GlobalAvgPool(), wl.Dense(1)
    )
    engine.assert_agrees(
        net, kind, np.array([0.1, 0.3, 0.7])[:, None, None, None] * np.ones((2 * side, side, engine.size(300, 20)))
    )


@pytest.mark.parametrize(("size", "shape"), [(501, (700, 1)), (26, (9, 2)), ((25, 2), (5, 4, 1))])
def test_wide_filters(engine, size, shape):
    same, circular = wl.Conv(4, size), wl.Conv(4, size, padding="circular")
    ending = wl.Flatten() if size == 501 else wl.GlobalAvgPool()
    x = np.random.default_rng(0).standard_normal((engine.size(3, 2), *engine.size(shape, np.minimum(shape, 9))))
    for second in (same, circular):
        engine.assert_agrees(wl.Serial(same, wl.Relu(), second, wl.Erf(), same, ending), "ntk", x)
