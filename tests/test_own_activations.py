"""A user's own activation, through the public base class alone."""

import math

import numpy as np
import pytest
import torch
from architectures import awkward_inputs, relative_error
from exact import exact_kernels, worst_error
from scipy import special
from test_activations import assert_matches, integrated
from test_small_networks import assert_as_alone

import widelimit as wl
from widelimit.networks import interface

X = np.random.default_rng(0).standard_normal((6, 3))


class Mish(wl.Activation):
    def value(self, xp, z):
        return z * xp.tanh(xp.softplus(z))


def mish_slope(z):
    gate = np.tanh(np.logaddexp(0, z))
    return gate + z * (1 - gate**2) * special.expit(z)


MISH = (lambda z: z * np.tanh(np.logaddexp(0, z)), mish_slope)


class Ramp(wl.Activation):
    """Its formulas branch on its setting, and pass it to functions."""

    gain: float = 1.0

    def value(self, xp, z):
        return math.sqrt(self.gain) * xp.maximum(0, z) if self.gain > 0 else 0

    def expectations(self, xp, cov, var1, var2):
        size = xp.sqrt(var1 * var2)
        both_pass = 0.25 + xp.arcsin(cosine := cov * xp.reciprocal(size)) / (2 * math.pi)
        value = cov * both_pass + size * xp.sqrt((1 - cosine) * (1 + cosine)) / (2 * math.pi)
        return xp.abs(self.gain) * value, self.gain * both_pass


def own(value, expectations=None):
    methods = {"value": value} | ({"expectations": expectations} if expectations else {})
    return type("Mine", (wl.Activation,), {name: staticmethod(method) for name, method in methods.items()})()


def test_a_value_alone_matches_integration_within_the_reach_and_beyond():
    for pair in [(1e-8, 2.0, -1.0), (3.9, 3.9, 1.0), (3.9, 3.0, 0.99), (3.0, 30.0, -0.6), (1e4, 1e4, 1.0)]:
        assert_matches(Mish(), *integrated(MISH, *pair), *pair, 1e-7)


@pytest.mark.parametrize("convolutional", [False, True])
def test_the_series_is_compiled_and_samples_beyond_it_are_integrated(convolutional, monkeypatch):
    first = [wl.Conv(4, b_std=0.1), Mish(), wl.GlobalAvgPool()] if convolutional else [wl.Flatten()]
    net, x = wl.Serial(*first, wl.mlp(1, activation=Mish())), awkward_inputs((3, 2), 0) / 2
    kernel, mixed = wl.Kernel(net), np.vstack([x[:2], 10 * x[2:3], x[7:9]])
    assert kernel.path(x.shape[1:]).startswith("compiled")
    expected, expected_mixed = (wl.Kernel(net, engine="reference")(one) for one in (x, mixed))
    assert worst_error(kernel(mixed), expected_mixed) < 1e-7
    monkeypatch.setattr(interface, "gaussian_expectation", None)
    assert worst_error(kernel(x), expected) <= kernel.precision <= 1e-5


def test_the_series_of_a_function_that_is_flat_at_zero_keeps_its_relative_accuracy():
    x = X[:1] * np.array([[1], [0.01], [1e-5], [1e-20]])
    for kind, exact in exact_kernels(wl.mlp(1, activation=wl.Monomial(3), b_std=0), x).items():
        kernel = wl.Kernel(wl.mlp(1, activation=own(lambda xp, z: z**3), b_std=0), kind=kind)
        np.testing.assert_allclose(kernel(x), exact, rtol=1e-7)


def test_a_kink_with_no_formula_takes_the_general_path():
    kernel = wl.Kernel(wl.mlp(2, activation=own(lambda xp, z: xp.abs(z))))
    assert kernel.path(3).startswith("general")
    assert relative_error(kernel(X), wl.Kernel(wl.mlp(2, activation=wl.Abs()))(X)) < kernel.precision
    with pytest.raises(wl.AccuracyError, match="derivative jumps at 0"):
        kernel.torch(torch.tensor(X, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("engine", ["cpu", "reference", "gpu"])
def test_stated_expectations_keep_the_precision_at_a_kink(engine, request):
    if engine == "gpu":
        request.getfixturevalue("gpu")
    x = np.vstack([X[:1] + np.array([[0], [1e-12], [1e-7], [1e-3]]), -X[:1], 0 * X[:1]])
    kernel = wl.Kernel(wl.mlp(2, activation=Ramp(4.0), b_std=0), engine=engine)
    exact = exact_kernels(wl.mlp(2, activation=wl.ABRelu(0, 2), b_std=0), x)["ntk"]
    assert worst_error(kernel(x), exact) <= kernel.precision <= 4e-13


def test_every_function_of_the_namespace_in_twins_small_networks_and_gradients():
    def formula(xp, z):
        smooth = xp.log(2 + xp.sin(z)) - xp.log1p(z**2) / 3 + xp.erf(z) * xp.cos(z) + xp.expm1(-xp.sigmoid(z))
        return smooth + 1 / xp.sqrt(9 + z * z) + xp.reciprocal(3 - xp.exp(-z * z)) + xp.minimum(z, 0) ** 3 / 50

    numpy = type("xp", (), vars(np) | {"erf": special.erf, "sigmoid": special.expit})
    net = wl.Serial(wl.Dense(32), own(formula))
    linear = wl.to_torch(wl.Dense(32), 3, dtype=torch.float64)(X).detach().numpy()
    np.testing.assert_allclose(wl.to_torch(net, 3, dtype=torch.float64)(X).detach(), formula(numpy, linear), atol=1e-14)
    assert_as_alone(net, X, copies=1)

    def difference(z):
        return (formula(numpy, z + 1e-5) - formula(numpy, z - 1e-5)) / 2e-5

    kernel = wl.Kernel(net, engine="reference")
    expected, bounds = integrated((lambda z: formula(numpy, z), difference), 0.5, 1, 0.8)
    found = kernel([[1.0, 0]], [[0.8 * math.sqrt(2), 0.6 * math.sqrt(2)]]).item()
    assert found / (0.8 * math.sqrt(0.5)) == pytest.approx(expected[1], abs=1e-7 * bounds[1])
    assert torch.autograd.gradcheck(kernel.torch, torch.tensor(X[:2], requires_grad=True), eps=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        wl.Kernel,
        lambda net: wl.RandomFeatures(net, 8),
        lambda net: wl.SmallNetworks(net, 8),
        lambda net: wl.Composed(wl.Linear(), net),
    ],
)
def test_the_fingerprint_follows_the_formula(build):
    def scaled(gain):
        line = own(lambda xp, z: gain * z, lambda xp, cov, var1, var2: (gain**2 * cov, gain**2))
        return build(wl.mlp(1, activation=line))

    assert repr(scaled(2)) == repr(scaled(3))
    assert scaled(2).fingerprint == scaled(2).fingerprint != scaled(3).fingerprint


def test_compiled_code_does_not_outlive_what_a_formula_reads():
    gain = [1.0]
    kernel = wl.Kernel(wl.Serial(wl.Dense(1), own(lambda xp, z: gain[0] * z)), kind="nngp")
    for gain[0] in (1.0, 3.0):
        assert kernel([[1.0]], [[2.0]]).item() == pytest.approx(2 * gain[0] ** 2)


def test_on_a_cluster(client):
    class Local(wl.Activation):
        rate: float

        def value(self, xp, z):
            return xp.erf(self.rate * z)

    found = wl.gram(wl.Kernel(wl.Serial(wl.Dense(1), Local(0.5), wl.Dense(1))), X, client=client) @ np.eye(len(X))
    assert relative_error(found, wl.Kernel(wl.Serial(wl.Dense(1, w_std=0.5), wl.Erf(), wl.Dense(1)))(X)) < 1e-6


class Derived(wl.Relu):
    def value(self, xp, z):
        return z


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        (wl.Activation(), r"must define value\(self, xp, z\)"),
        (Derived(), "derive from Activation itself"),
        (Ramp([1.0]), "settings must be"),
        (own(lambda xp, z: np.tanh(z)), "Mine.value cannot run"),
        (own(lambda xp, z: xp.where(z, z, z)), "no function where.*softplus"),
        (own(lambda xp, z: 1 if z == 0 else z), "may not compare"),
        (own(lambda xp, z: z**0.5), "whole number"),
        (own(lambda xp, z: None), "must return"),
        (own(lambda xp, z: xp.log(z)), "not finite"),
        (own(lambda xp, z: z, lambda xp, cov, var1, var2: cov), "must return the pair"),
        (own(lambda xp, z: z * z, lambda xp, cov, a, b: (a * b + 2 * cov**2, 2 * cov)), "E σ'.* but its value"),
    ],
)
def test_a_wrong_subclass_is_refused(activation, message):
    with pytest.raises(wl.ArchitectureError, match=message):
        wl.Kernel(wl.mlp(1, activation=activation))(X)


def test_it_cannot_be_saved():
    with pytest.raises(wl.WidelimitError, match="Mish cannot be saved, because it holds Python code"):
        wl.to_json(wl.mlp(1, activation=Mish()))
