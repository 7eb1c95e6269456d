import math
import re
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import expit

import widelimit as wl

RANDOM = np.random.default_rng(0)
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(201)
X, Y = RANDOM.standard_normal((30, 4)), RANDOM.standard_normal(30)
COLLAPSED = wl.mlp(30, activation=wl.Erf(), w_std=0.8, b_std=0.5)


def mean_square(function, variance):
    return WEIGHTS @ function(math.sqrt(variance) * NODES) ** 2 / WEIGHTS.sum()


def test_the_published_edges_of_chaos():
    assert wl.critical_w_std(wl.Tanh(), math.sqrt(0.05)) ** 2 == pytest.approx(1.76, abs=0.005)
    assert wl.critical_w_std(wl.Tanh(), 0) == pytest.approx(1)
    for b_std in (0, 0.1, 3):
        assert wl.critical_w_std(wl.Relu(), b_std) == pytest.approx(math.sqrt(2))
        assert wl.critical_w_std(wl.LeakyRelu(0.2), b_std) == pytest.approx(math.sqrt(2 / 1.04))
    assert wl.critical_w_std(wl.Monomial(2), 0.5) == pytest.approx(0.5)  # q = 4 b², and 4 q w² = 1


@pytest.mark.parametrize(
    ("activation", "function", "slope"),
    [
        (wl.Sin(), np.sin, np.cos),
        (wl.Silu(), lambda z: z * expit(z), lambda z: expit(z) * (1 + z * expit(-z))),
        (wl.Elementwise(np.arctan, lambda z: 1 / (1 + z * z)), np.arctan, lambda z: 1 / (1 + z * z)),
    ],
)
def test_the_edge_of_any_activation_meets_its_definition(activation, function, slope):
    w_var = wl.critical_w_std(activation, 0.3) ** 2
    variance = brentq(lambda q: w_var * mean_square(slope, q) - 1, 0.09, 10)
    assert w_var * mean_square(function, variance) + 0.09 == pytest.approx(variance, rel=1e-5)


def test_relu_by_hand():
    found = wl.propagation(wl.mlp(1, w_std=2, b_std=0), variance=3, correlation=0)
    assert found.layers == ("input", "1 Dense", "2 Relu", "3 Dense")
    assert_allclose(found.variance, [3, 12, 6, 24])
    assert_allclose(found.correlation, [0, 0, 1 / math.pi, 1 / math.pi])
    assert_allclose(found.gradient_gain, [1, 4, 2, 8])


def image_net(*pool, width=8, padding="same"):
    conv = wl.Conv(width, w_std=1.5, b_std=0.3, padding=padding)
    block = wl.Residual(wl.LayerNorm(), wl.Erf(), conv)
    return wl.Serial(conv, wl.Serial(wl.Positions(0.5), block), wl.Gelu(), *pool, wl.Dense(width, b_std=0.2))


@pytest.mark.parametrize(
    ("net", "x"),
    [
        (image_net(wl.Flatten()), RANDOM.standard_normal((2, 4, 3, 2))),
        (image_net(wl.AvgPool(2), wl.Select(0), wl.GlobalSumPool()), RANDOM.standard_normal((2, 4, 4, 2))),
        (image_net(wl.GlobalAvgPool()), RANDOM.standard_normal((2, 2, 3, 2, 1))),
        (wl.transformer(2, vocabulary=5), RANDOM.integers(5, size=(2, 6))),
        (wl.gnn(2), [wl.Graph(X[:3], [[0, 1]]), wl.Graph(X[3:6], [[0, 2], [1, 2]]), wl.Graph(X[:2], [[0, 1]])]),
        (wl.Serial(wl.Concat(wl.Identity(), wl.mlp(1, outputs=3)), wl.Dropout(0.3), wl.mlp(1)), X[:2]),
    ],
)
def test_on_samples_it_ends_at_the_kernel(net, x):
    found, matrix = wl.propagation(net, x), wl.Kernel(net, kind="nngp", engine="reference")(x[:2])
    assert_allclose(found.variance[-1], matrix.trace() / 2)
    assert_allclose(found.correlation[-1], matrix[0, 1] / math.sqrt(matrix[0, 0] * matrix[1, 1]))
    assert found.verdict == "healthy"


@pytest.mark.parametrize("pool", [wl.Flatten(), wl.GlobalAvgPool()])
def test_the_gain_is_that_of_wide_networks(pool):
    net, x, gains = image_net(pool, width=256), np.random.default_rng(1).standard_normal((2, 3, 3, 2)), []
    for seed in range(8):
        inputs = torch.tensor(x, dtype=torch.float32, requires_grad=True)
        signs = torch.tensor(np.random.default_rng(seed).choice([-1.0, 1.0], (20, 2, 256)), dtype=torch.float32)
        outputs = wl.to_torch(net, (3, 3, 2), seed=seed)(inputs)
        gains += [torch.autograd.grad(outputs, inputs, one, retain_graph=True)[0].square().sum() / 512 for one in signs]
    assert np.mean(gains) == pytest.approx(wl.propagation(net, x).gradient_gain[-1], rel=0.1)


def test_without_samples_images_are_flat_and_have_no_edges():
    conv = wl.Conv(4, w_std=1.2, b_std=0.2, padding="circular")
    net = wl.Serial(conv, wl.Relu(), wl.AvgPool(2), conv, wl.Tanh(), wl.Flatten(), wl.Residual(wl.Dense(16)))
    x = np.broadcast_to(np.array([[2.0, 0], [1, math.sqrt(3)]])[:, None, None], (2, 4, 4, 2))
    flat, real = wl.propagation(net, variance=2), wl.propagation(net, x)
    assert_allclose([flat.variance, flat.correlation], [real.variance, real.correlation])


@pytest.mark.parametrize(
    ("activation", "w_std", "b_std", "verdict"),
    [
        (wl.Relu(), 1.0, 0.0, "dies"),
        (wl.Relu(), 2.0, 0.1, "explodes"),
        (wl.Relu(), 1.0, 0.1, "collapses"),
        (wl.Erf(), 3.0, 0.1, "chaotic"),
        (wl.Sigmoid(), 1.0, 0.0, "collapses"),
    ],
)
def test_the_named_remedy_cures(activation, w_std, b_std, verdict):
    found = wl.propagation(wl.mlp(25, activation=activation, w_std=w_std, b_std=b_std))
    assert found.verdict == verdict
    assert found.advice in str(found)
    remedy = float(re.search(r"w_std=([\d.]+)", found.advice)[1])
    assert wl.propagation(wl.mlp(25, activation=activation, w_std=remedy, b_std=b_std)).verdict == "healthy"


@pytest.mark.parametrize("net", [wl.mlp(2, b_std=0), wl.mlp(12, activation=wl.Erf(), w_std=0.8, b_std=0.5)])
def test_equal_samples_show_neither_a_collapse_nor_its_absence(net):
    for row in X:  # their correlation rounds to 1, or to just below it
        found = wl.propagation(net, [row, row])
        assert found.verdict == "healthy"
        assert "cannot show whether it tells inputs apart" in found.advice


def test_parallel_samples_are_told_apart_by_a_bias():
    assert wl.propagation(wl.mlp(2, b_std=1.0), [[1.0], [3.0]]).advice.endswith("and tells inputs apart.")


def test_faults_that_no_edge_cures():
    exploded = wl.propagation(wl.mlp(20, activation=wl.Exp()))
    assert (exploded.verdict, np.isnan(exploded.variance[-1])) == ("explodes", True)
    assert "LayerNorm" in exploded.advice
    assert wl.propagation(wl.mlp(2, activation=wl.Sign())).verdict == "forgets"
    assert wl.propagation(wl.mlp(2, w_std=0, b_std=0)).verdict == "dies"


@pytest.mark.parametrize(
    "net", [wl.mlp(100), wl.myrtle(10), wl.pyramid(7), wl.wide_resnet(28), wl.transformer(12, vocabulary=9), wl.gnn(3)]
)
def test_the_presets_are_healthy(net):
    assert wl.propagation(net).verdict == "healthy"


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("kind", ["ntk", "nngp"])
def test_a_fit_says_that_its_kernel_has_collapsed(fit_intercept, kind):
    kernel = 2.0 * wl.Kernel(COLLAPSED, kind=kind, engine="reference")
    with pytest.warns(wl.SingularMatrixWarning, match=r"collapsed to a constant.*w_std=1\.3") as caught:
        wl.KernelRegressor(kernel, fit_intercept=fit_intercept).fit(X, Y)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        wl.KernelRegressor(kernel + wl.Rbf(1.0), fit_intercept=fit_intercept).fit(X, Y)


def test_a_fit_says_so_of_relus_ntk_which_collapses_more_slowly():
    with pytest.warns(wl.SingularMatrixWarning, match=r"w_std=1\.414"):
        wl.KernelClassifier(wl.Kernel(wl.mlp(22, w_std=1.0), engine="reference")).fit(X, Y > 0)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_a_fit_blames_the_inputs_where_the_network_is_sound(fit_intercept):
    with pytest.warns(wl.SingularMatrixWarning, match="collapsed to a constant.*Standardize.*smaller sigma"):
        wl.KernelRegressor(wl.Rbf(1e9), ridge=1, fit_intercept=fit_intercept).fit(X, Y)
    with warnings.catch_warnings(action="error"):
        wl.KernelRegressor(wl.Rbf(1e3), ridge=1, fit_intercept=fit_intercept).fit(X, Y)
        wl.KernelRegressor(wl.Kernel(wl.mlp(2), kind="nngp", engine="reference")).fit(X + 1000, Y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.critical_w_std(wl.Softplus(), 0.1), "no edge of chaos"),
        (lambda: wl.critical_w_std(wl.mlp(1), 0.1), "use propagation"),
        (lambda: wl.critical_w_std(wl.Tanh, 0.1), "Call it"),
        (lambda: wl.propagation(wl.Serial(wl.Conv(2), wl.Relu(), wl.Relu())), r"3 \(Relu\) needs Gaussian input"),
        (lambda: wl.propagation(wl.Serial(wl.Dense(2), wl.Residual(wl.Relu()))), "fresh weights"),
        (lambda: wl.propagation(wl.Concat(wl.Identity(), wl.Dense(2))), "Pass x"),
        (lambda: wl.propagation(COLLAPSED, correlation=1), "below 1"),
        (lambda: wl.propagation(COLLAPSED, X, variance=2), "not both"),
        (lambda: wl.propagation(COLLAPSED, X[:1]), "two samples"),
        (lambda: wl.propagation(COLLAPSED, 0 * X), "mean square is 0"),
        (lambda: wl.propagation(wl.myrtle(5), np.ones((2, 512, 512, 1))), "leave x out"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(wl.WidelimitError, match=message):
        call()
