"""What is data and what is code, and what a new layer or primitive needs."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from architectures import relative_error
from test_engines import both_kinds, engine  # noqa: F401

import widelimit as wl
from widelimit._llvm import machine
from widelimit.engines import routing
from widelimit.engines.accuracy.sensitivity import sensitivity
from widelimit.engines.gpu import card
from widelimit.networks.activations import Activation
from widelimit.networks.layers import Layer
from widelimit.networks.lowering import lower

X = np.random.default_rng(0).standard_normal((3, 1, 5, 2))


@pytest.fixture
def texts(monkeypatch):
    """Of the code that either engine is asked to compile."""
    seen, build, load = set(), machine.Program.__init__, card.loaded
    machine.compiled.cache_clear()
    routing.compiled_evaluator.cache_clear()
    monkeypatch.setattr(machine.Program, "__init__", lambda self, text: seen.add(text) or build(self, text))
    monkeypatch.setattr(card, "loaded", lambda text: seen.add(text) or load(text))
    return seen


def convolutional(w_std, b_std, setting):
    conv, biased = wl.Conv(4, 2, w_std=w_std), wl.Conv(4, 2, w_std=w_std, b_std=b_std)
    block = wl.Residual(wl.LeakyRelu(setting - 0.3), conv)
    layers = conv, wl.Relu(), conv, block, wl.LayerNorm(), wl.Rff(setting), biased, wl.NormalizedRff(setting)
    return wl.Serial(*layers, wl.GlobalAvgPool(), wl.Dense(1, w_std=w_std))


def dense(w_std, b_std, setting):
    nets = (wl.mlp(1, activation=kind(setting), w_std=w_std, b_std=b_std - 0.1) for kind in (wl.LeakyRelu, wl.Rff))
    return wl.Serial(wl.Flatten(), *nets)


@pytest.mark.parametrize("build", [convolutional, dense])
def test_other_settings_compile_nothing(engine, texts, build):  # noqa: F811
    wl.Kernel(build(1.0, 0.1, 0.3), kind="nngp", engine=engine.name)(X)
    assert (first := set(texts))
    for settings in ((1.5, 1.0, 0.5), (0.2, 0.3, 0.1), (0.0, 2.0, 0.4)):
        net = build(*settings)
        found, expected = (wl.Kernel(net, kind="nngp", engine=name)(X) for name in (engine.name, "reference"))
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6 * expected.max())
    assert texts == first


@both_kinds
def test_a_deep_network_of_any_order_has_the_code_of_a_shallow_one(engine, texts, kind):  # noqa: F811
    rng, activations = np.random.default_rng(0), [wl.Relu(), wl.Erf(), wl.Gelu()]

    def layer(at):
        block = wl.Serial(wl.LayerNorm(), activations[at], wl.Dense(4, w_std=rng.uniform(0.5, 1), b_std=rng.random()))
        return wl.Residual(block) if rng.random() < 0.5 else block

    net = wl.Serial(wl.Flatten(), wl.Dense(4), *map(layer, rng.integers(3, size=200)))
    found, expected = (wl.Kernel(net, kind=kind, engine=name)(X) for name in (engine.name, "reference"))
    assert relative_error(found, expected) < 1e-11
    deep = max(map(len, texts))
    texts.clear()
    machine.compiled.cache_clear()
    wl.Kernel(wl.Serial(*net.layers[:60]), kind=kind, engine=engine.name)(X)
    assert deep < 1.2 * max(map(len, texts))


@pytest.mark.parametrize("residual", [False, True])
def test_repeated_convolutions_share_their_code(engine, texts, residual):  # noqa: F811
    def longest_code(depth):
        def block(at):
            layers = wl.Relu(), wl.Conv(4, w_std=1.4 - residual + at / 100, b_std=0.1 * residual)
            return wl.Residual(*layers) if residual else wl.Serial(*layers)

        texts.clear()
        machine.compiled.cache_clear()
        engine.assert_agrees(wl.Serial(wl.Conv(4), *map(block, range(depth)), wl.Flatten()), "nngp", X)
        return sum(map(len, texts))

    assert longest_code(90) < 1.5 * longest_code(30)


class Halve(Layer):
    def _lower(self, signal):
        signal.multiply(0.5)

    def _value(self, xp, z):
        return z / 2


class Cube(Activation):
    gain: float

    def _value(self, xp, z):
        return self.gain * z**3

    def _expectations(self, xp, cov, first, second):
        both, square = first[0] * second[0], self.gain**2
        return square * cov * (9 * both + 6 * cov * cov), square * (9 * both + 18 * cov * cov)


def test_one_class_is_a_layer_or_an_activation_everywhere(engine):  # noqa: F811
    net, plain = (
        wl.Serial(*first, wl.GlobalAvgPool(), wl.Dense(1))
        for first in ([wl.Conv(64, 2), Halve(), Cube(-0.5)], [wl.Conv(64, 2, w_std=0.5), Cube(-0.5)])
    )
    engine.assert_agrees(net, "ntk", X)
    integrated = wl.Elementwise(lambda z: -0.5 * z**3, lambda z: -1.5 * z**2)
    expected = wl.Kernel(wl.Serial(plain.layers[0], integrated, *plain.layers[2:]))(X)
    assert relative_error(wl.Kernel(net).torch(X).numpy(), expected) < 1e-6
    torch.testing.assert_close(*(wl.to_torch(one, X.shape[1:])(X) for one in (net, plain)))
    assert relative_error(*(wl.RandomFeatures(one, 1000).transform(X) for one in (net, plain))) < 1e-5


def test_a_whole_number_is_code_and_a_float_is_data():
    net = wl.Serial(
        wl.Flatten(), wl.Dense(1), Cube(0), wl.Dense(1, b_std=1), Cube(0), wl.Dense(1, b_std=1), Cube(0.5), wl.Dense(1)
    )
    assert relative_error(wl.Kernel(net)(X), wl.Kernel(net, engine="reference")(X)) < 1e-13


def test_a_kink_that_is_not_stated_is_refused():
    class Ramp(wl.Relu):
        _kinked, _slopes = False, Activation._slopes

    with pytest.raises(wl.ArchitectureError, match="_kinked"):
        wl.Kernel(wl.mlp(1, activation=Ramp()))(X[:, 0, 0])


@dataclass(frozen=True)
class UnknownStep:
    pass


class UnknownLayer(Layer):
    pass


class OfUnknownSteps(Layer):
    def _lower(self, signal):
        signal.add(UnknownStep())


@pytest.mark.parametrize("place", [1, 2])
def test_nothing_unknown_is_skipped(engine, place):  # noqa: F811
    def net(layer):
        layers = [wl.Conv(4), wl.Flatten(), wl.Dense(1)]
        return wl.Serial(*layers[:place], layer, *layers[place:])

    for name in (engine.name, "reference"):
        with pytest.raises(wl.ArchitectureError, match=r"\(UnknownLayer\) is not one of"):
            wl.Kernel(net(UnknownLayer()), engine=name)(X)
        with pytest.raises(AssertionError, match="UnknownStep"):
            wl.Kernel(net(OfUnknownSteps()), engine=name)(X)
    with pytest.raises(AssertionError, match="UnknownStep"):
        sensitivity(lower(net(OfUnknownSteps()), X.shape[1:]), True, np.ones(1), [], np.ones(1))
    for layer in (UnknownLayer(), OfUnknownSteps()):
        with pytest.raises(wl.ArchitectureError, match=type(layer).__name__):
            wl.to_torch(net(layer), X.shape[1:])(X)
