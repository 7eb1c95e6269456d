"""Powers, exponentials and the logistic family, against integration of their definitions and 250-digit arithmetic."""

import math

import numpy as np
import pytest
import torch
from architectures import awkward_inputs, relative_error
from exact import exact_kernels, worst_error
from scipy import special
from test_activations import ELU, assert_matches, integrated
from test_small_networks import assert_as_alone

import widelimit as wl
from widelimit.cli.fitting import _activation
from widelimit.engines.accuracy import guard
from widelimit.networks.torch_maths import TORCH

CLOSED = {
    wl.Sign(): (np.sign, np.zeros_like),
    wl.ABRelu(-0.4, 1.3): (lambda z: np.maximum(-0.4 * z, 1.3 * z), lambda z: np.where(z > 0, 1.3, -0.4)),
    wl.Exp(0.7, -0.2): (lambda z: 0.7 * np.exp(-0.2 * z), lambda z: -0.14 * np.exp(-0.2 * z)),
    wl.Gaussian(1.2, -0.5): (lambda z: 1.2 * np.exp(-z * z / 2), lambda z: -1.2 * z * np.exp(-z * z / 2)),
    wl.Gabor(): (lambda z: np.exp(-z * z) * np.sin(z), lambda z: np.exp(-z * z) * (np.cos(z) - 2 * z * np.sin(z))),
    wl.Polynomial([0.3, -1, 0, 0.5, 0]): (lambda z: 0.3 - z + z**3 / 2, lambda z: 1.5 * z**2 - 1),
    wl.Monomial(0): (np.ones_like, np.zeros_like),
    wl.Monomial(2): (np.square, lambda z: 2 * z),
    wl.Hermite(3): (lambda z: (z**3 - 3 * z) / math.sqrt(6), lambda z: (3 * z**2 - 3) / math.sqrt(6)),
    wl.RectifiedMonomial(0): (lambda z: np.heaviside(z, 0.5), np.zeros_like),
    wl.RectifiedMonomial(1): (lambda z: np.maximum(z, 0), lambda z: 1.0 * (z > 0)),
    wl.RectifiedMonomial(3): (lambda z: np.maximum(z, 0) ** 3, lambda z: 3 * np.maximum(z, 0) ** 2),
}
LOGISTIC = {
    wl.Sigmoid(): (special.expit, lambda z: special.expit(z) * special.expit(-z)),
    wl.Silu(): (lambda z: z * special.expit(z), lambda z: special.expit(z) * (1 + z * special.expit(-z))),
    wl.Softplus(): (lambda z: np.logaddexp(0, z), special.expit),
}
ALL = CLOSED | LOGISTIC | {wl.Elu(): ELU}
X = np.array([[0.3, -1.2, 0.7]])
HARD = np.vstack([X + np.array([[0], [1e-12], [3e-8], [1e-4], [0.2]]), -X, 3 * X, 0 * X])


@pytest.mark.parametrize("activation", ALL, ids=repr)
def test_formulas_match_integration(activation):
    tolerance = 1e-9 if activation in CLOSED else 1e-7 if activation == wl.Elu() else 1e-6
    large = [(0.5, 1e4, 0.99), (1e4, 1e4, 1.0)] * (activation not in CLOSED)
    for pair in [(1e-4, 2.0, -1.0), (1.0, 1.0, 1.0), (3.0, 30.0, -0.6), *large]:
        assert_matches(activation, *integrated(ALL[activation], *pair), *pair, tolerance)


@pytest.mark.parametrize("activation", ALL, ids=repr)
def test_finite_forms_and_json(activation):
    z = np.linspace(-4, 4, 41)
    np.testing.assert_allclose(activation._value(TORCH, torch.from_numpy(z)), ALL[activation][0](z), atol=1e-14)
    x = np.outer(10.0 ** np.arange(-4, 0.6, 0.25), [1, -0.7])
    assert_as_alone(wl.Serial(wl.Dense(32), activation), x, copies=1, tolerance=5e-6)
    assert wl.from_json(wl.to_json(activation)) == activation


@pytest.mark.parametrize("activation", CLOSED | LOGISTIC, ids=repr)
def test_the_precision_holds_on_parallel_opposite_and_zero_inputs(activation):
    scales = (1e-6, 1) if isinstance(activation, wl.Exp) else (1e-6, 1, 1e8)
    depth, rows, scales = (2, HARD, scales) if activation in CLOSED else (1, HARD[[0, 1, 5, 7]], (1, 1e8))
    for scale in scales:
        net = wl.mlp(depth, activation=activation, b_std=0.1 * (scale == 1))
        for kind, exact in exact_kernels(net, scale * rows).items():
            kernel = wl.Kernel(net, kind=kind, engine="cpu" if activation in CLOSED else "reference")
            assert worst_error(kernel(scale * rows), exact) <= kernel.precision <= 4e-13


@pytest.mark.parametrize("after", [wl.Sign(), wl.Relu()], ids=repr)
@pytest.mark.parametrize("ending", [[], [wl.GlobalAvgPool()]], ids=["vectors", "sequences"])
def test_what_follows_a_jump_magnifies_the_square_root_of_rounding(after, ending):
    net = wl.Serial(wl.Dense(4), wl.Sign(), *[wl.Dense(4), after] * 2, *ending, wl.Dense(1))
    x = np.stack([HARD, HARD[::-1]], axis=1) if ending else HARD
    for kind, exact in exact_kernels(net, x).items():
        kernel = wl.Kernel(net, kind=kind)
        assert worst_error(kernel(x), exact) <= kernel.precision


@pytest.mark.parametrize("activation", [wl.Sign(), wl.Gaussian(1.2, -0.7), wl.Gabor()], ids=repr)
def test_compiled_blocks_of_doubtful_pairs(activation, monkeypatch):
    monkeypatch.setattr(guard, "_WORTH_COMPILING", 1)
    kernel = wl.Kernel(wl.mlp(1, activation=activation))
    assert worst_error(kernel(1e5 * HARD), exact_kernels(kernel.net, 1e5 * HARD)["ntk"]) < 1e-13


@pytest.mark.parametrize(
    "activations",
    [
        (wl.Sign(), wl.Exp(0.7, -0.2)),
        (wl.Gabor(), wl.ABRelu(-0.4, 1.3)),
        (wl.RectifiedMonomial(3), wl.Hermite(3)),
        (wl.Monomial(2), wl.Gaussian()),
    ],
    ids=repr,
)
def test_compiled_convolutions_also_where_float32_overflows(activations):
    first, second = activations
    net = wl.Serial(wl.Conv(4), first, wl.Conv(4), second, wl.GlobalAvgPool(), wl.Dense(1))
    kernel, reference = wl.Kernel(net), wl.Kernel(net, engine="reference")
    assert kernel.path((5, 2)).startswith("compiled")
    for scale in (0.5, 300):
        x = scale * awkward_inputs((5, 2), 0)
        assert worst_error(kernel(x), reference(x)) <= kernel.precision


@pytest.mark.parametrize("activation", [one for one in ALL if one != wl.Monomial(0)], ids=repr)
def test_the_differentiable_kernel(activation):
    kernel = wl.Kernel(wl.mlp(1, activation=activation), engine="reference")
    x = torch.tensor([[1.0, 0.1], [-0.3, 0.7]], dtype=torch.float64, requires_grad=True)
    assert relative_error(kernel.torch(x).detach().numpy(), kernel(x.detach())) < 1e-12
    assert torch.autograd.gradcheck(kernel.torch, x, eps=1e-4, fast_mode=True)


def test_hermite_at_unit_variance_gives_a_power_of_the_cosine():
    angles = np.linspace(0, 3, 5)
    block = [wl.Dense(4), wl.LayerNorm(), wl.Hermite(20)]
    kernel = wl.Kernel(wl.Serial(*block * 3), kind="nngp")
    found = kernel(np.column_stack([np.cos(angles / 100), np.sin(angles / 100)]), [[1.0, 0]])
    np.testing.assert_allclose(found[:, 0], np.exp(4000 * np.log1p(-(np.sin(angles / 100) ** 2))), rtol=1e-11)


@pytest.mark.parametrize("engine", ["cpu", "reference"])
def test_a_growing_gaussian_has_a_limit_only_below_some_variance(engine):
    kernel = wl.Kernel(wl.Serial(wl.Conv(4, 1), wl.Gaussian(1, 0.25), wl.Flatten()), kind="nngp", engine=engine)
    assert kernel([[[0.6]]]).item() == pytest.approx(1 / 0.8)  # E e^(z²/2) = 1 / √(1 − var)
    with pytest.raises(wl.ArchitectureError, match="no limit at a variance of 1 or more, and its input has 4"):
        kernel([[[0.6]], [[2.0]]])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: wl.Monomial(-1), "degree must be a whole number"),
        (lambda: wl.Hermite(21), "at most 20"),
        (lambda: wl.Polynomial([]), "lowest power first"),
        (lambda: wl.Polynomial([1, np.nan]), "finite number"),
        (lambda: wl.ABRelu(1, "2"), "ABRelu's b"),
        (lambda: wl.Kernel(wl.mlp(1, activation=wl.Exp()))([[1e3]]), "overflows"),
        (lambda: wl.Composed(wl.Linear(), wl.mlp(1, activation=wl.Elu())), "Elu has no closed form"),
        (lambda: wl.Composed(wl.Linear(), wl.Elementwise(np.sin, np.cos)), "Elementwise has no closed form.* Use "),
    ],
)
def test_refusals(build, message):
    with pytest.raises(wl.WidelimitError, match=message):
        build()


def test_names_on_the_command_line():
    assert [_activation(name) for name in ("silu", "Exp", "gabor")] == [wl.Silu(), wl.Exp(), wl.Gabor()]
