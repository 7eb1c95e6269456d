"""Each activation's formulas against numerical integration of its value, which no engine uses."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from architectures import ACTIVATIONS
from scipy import special

import widelimit as wl
from widelimit.networks.torch_maths import TORCH

VARIANCES = [(1e-4, 1e-4), (1e-4, 2.0), (0.03, 0.05), (1.0, 1.0), (3.0, 30.0), (100.0, 100.0), (0.5, 1e4), (1e4, 1e4)]
COSINES = [-1.0, -0.6, 0.0, 0.3, 0.99, 1.0]


def bell(z):
    return np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)


def rff(gamma):
    root = math.sqrt(gamma)
    return (
        lambda z: math.sqrt(2) * np.sin(root * z + math.pi / 4),
        lambda z: math.sqrt(2) * root * np.cos(root * z + math.pi / 4),
    )


DEFINITIONS = {
    wl.Identity(): (lambda z: z, np.ones_like),
    wl.Relu(): (lambda z: np.maximum(z, 0), lambda z: 1.0 * (z > 0)),
    wl.LeakyRelu(0.2): (lambda z: np.maximum(z, 0.2 * z), lambda z: np.where(z > 0, 1, 0.2)),
    wl.Abs(): (np.abs, np.sign),
    wl.Erf(): (special.erf, lambda z: 2 / math.sqrt(math.pi) * np.exp(-(z**2))),
    wl.Gelu(): (lambda z: z * special.ndtr(z), lambda z: special.ndtr(z) + z * bell(z)),
    wl.Tanh(): (np.tanh, lambda z: 1 - np.tanh(z) ** 2),
    wl.Sin(): (np.sin, np.cos),
    wl.Cos(): (np.cos, lambda z: -np.sin(z)),
    wl.Rff(0.7): rff(0.7),
}
OSCILLATING = (wl.Sin(), wl.Cos(), wl.Rff(0.7))


@cache
def unit_rule(edges):
    points, weights = np.polynomial.legendre.leggauss(10)
    edges = np.array(edges)
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (points + 1)).ravel(), (half * weights).ravel()


def gaussian_rule(centre, oscillating):
    """Nodes and weights for a standard normal: even steps for waves, and otherwise panels that shrink to `centre`."""
    if oscillating:
        nodes = np.arange(-7.5, 7.5, 0.02)[None, :]
        return nodes, 0.02 * bell(nodes)
    offsets, weights = unit_rule((0, *2.0 ** np.arange(-11, 0), *range(1, 17)))
    nodes = np.clip(centre, -8, 8)[:, None] + np.concatenate([-offsets, offsets])
    return nodes, np.concatenate([weights, weights]) * bell(nodes)


def integral(first, second, cosine, oscillating):
    """E first(a) second(b) for standard normals with this correlation."""
    sine = math.sqrt(1 - cosine**2)
    (a,), (weights,) = gaussian_rule(np.zeros(1), oscillating)
    if sine == 0:
        return weights @ (first(a) * second(cosine * a))
    c, inner = gaussian_rule(-cosine * a / sine, oscillating)
    return weights @ (first(a) * (inner * second(cosine * a[:, None] + sine * c)).sum(axis=1))


def integrated(functions, var1, var2, cosine, oscillating=False):
    """Both expectations, and their Cauchy–Schwarz bounds."""
    values, bounds = [], []
    for function in functions:
        first, second = (lambda z, v=var, f=function: f(math.sqrt(v) * z) for var in (var1, var2))
        values.append(integral(first, second, cosine, oscillating))
        bounds.append(math.sqrt(integral(first, first, 1, oscillating) * integral(second, second, 1, oscillating)))
    return np.array(values), np.array(bounds)


def through_kernel(activation, var1, var2, cosine, engine):
    """Dense, activation has Σ = E σσ and Θ = cov · E σ'σ'."""
    x = np.array([[1, 0], [cosine, math.sqrt(1 - cosine**2)]]) * np.sqrt([[2 * var1], [2 * var2]])
    net = wl.Serial(wl.Dense(1), activation)
    nngp, ntk = (wl.Kernel(net, kind=kind, engine=engine)(x[:1], x[1:])[0, 0] for kind in ("nngp", "ntk"))
    return np.array([nngp, ntk / math.sqrt(var1 * var2)])


def assert_matches(activation, expected, bounds, var1, var2, cosine, tolerance):
    for engine in ("reference", "cpu"):
        actual = through_kernel(activation, var1, var2, cosine, engine)
        assert (np.abs(actual - expected * [1, cosine]) <= tolerance * bounds).all(), (engine, var1, var2, cosine)


@pytest.mark.parametrize("activation", DEFINITIONS, ids=repr)
def test_formulas_match_integration(activation):
    for var1, var2 in VARIANCES:
        for cosine in COSINES:
            expected, bounds = integrated(DEFINITIONS[activation], var1, var2, cosine, activation in OSCILLATING)
            assert_matches(activation, expected, bounds, var1, var2, cosine, 2e-6 if activation == wl.Tanh() else 1e-9)


def test_normalized_rff_is_rff_at_unit_variance_times_the_norms():
    for cosine in COSINES:
        unit, bounds = integrated(rff(1.3), 1, 1, cosine, oscillating=True)
        for var1, var2 in VARIANCES:
            scale = np.array([math.sqrt(var1 * var2), 1])
            assert_matches(wl.NormalizedRff(1.3), unit * scale, bounds * scale, var1, var2, cosine, 1e-9)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_stated_value(activation):
    z = np.linspace(-4, 4, 41)
    rms = np.sqrt(np.mean(z**2))
    expected = DEFINITIONS[activation][0](z) if activation in DEFINITIONS else rms * rff(1.3)[0](z / rms)
    np.testing.assert_allclose(activation._value(TORCH, torch.from_numpy(z)), expected, atol=1e-14)


ELU = (lambda z: np.where(z > 0, z, np.expm1(np.minimum(z, 0))), lambda z: np.exp(np.minimum(z, 0)))


@pytest.mark.parametrize(
    "functions", [DEFINITIONS[wl.Tanh()], DEFINITIONS[wl.Relu()], ELU], ids=["tanh", "relu", "elu"]
)
def test_elementwise_reaches_its_stated_accuracy(functions):
    for var1, var2 in VARIANCES:
        for cosine in COSINES:
            expected, bounds = integrated(functions, var1, var2, cosine)
            assert_matches(wl.Elementwise(*functions), expected, bounds, var1, var2, cosine, 1e-7)


@pytest.mark.parametrize(
    ("functions", "variance", "message"),
    [
        ((np.sin, np.cos), 1e4, "cannot integrate"),
        ((lambda z: np.clip(z, -1, 1), lambda z: np.abs(z) < 1), 2.0, "cannot integrate"),
        ((np.log, np.reciprocal), 1.0, "not finite"),
        ((math.tanh, math.tanh), 1.0, "same shape"),
    ],
)
def test_elementwise_refuses_what_it_cannot_integrate(functions, variance, message):
    with pytest.raises(wl.AccuracyError, match=message):
        through_kernel(wl.Elementwise(*functions), variance, variance, 0.9, "cpu")


def test_elementwise_functions_may_work_in_place_and_a_narrow_bump_is_not_missed():
    in_place = wl.Elementwise(lambda z: np.tanh(z, out=z), lambda z: 1 - np.tanh(z, out=z) ** 2)
    assert_matches(in_place, *integrated(DEFINITIONS[wl.Tanh()], 9, 9, 0.99), 9, 9, 0.99, 1e-7)
    with pytest.raises(wl.AccuracyError):
        through_kernel(wl.Elementwise(*[lambda z: np.exp(-8 * (z - 50) ** 2)] * 2), 900, 900, 1, "cpu")


@pytest.mark.parametrize("engine", ["reference", "cpu"])
@pytest.mark.parametrize("activation", OSCILLATING, ids=repr)
def test_a_phase_that_float64_cannot_resolve_gets_more_digits(activation, engine):
    kernel = wl.Kernel(wl.Serial(wl.Dense(1), activation, wl.Flatten()), kind="nngp", engine=engine)
    times, gamma, height = (
        1.7e9 + np.arange(4),
        getattr(activation, "gamma", 1),
        1 if activation == wl.Rff(0.7) else 0.5,
    )
    for x in (times.reshape(4, 1), times.reshape(2, 2, 1)):
        seconds = x.reshape(len(x), -1)[:, 0]
        expected = height * np.exp(-gamma * np.subtract.outer(seconds, seconds) ** 2 / 2)
        np.testing.assert_allclose(kernel(x), expected, rtol=0, atol=1e-12)
