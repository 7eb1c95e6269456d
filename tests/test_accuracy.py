"""Every entry is within its kernel's precision of 250-digit arithmetic, or is refused."""

import math
from contextlib import suppress

import numpy as np
import pytest
import torch
from architectures import ACTIVATIONS, deep_network, hard_inputs
from exact import exact_kernels, mp, worst_error
from scipy import sparse

import widelimit as wl
from widelimit.engines.accuracy import guard
from widelimit.engines.accuracy.doubled import Doubled, DoubledMaths

X = np.array([[0.3, -1.2, 0.7]])
CHAOTIC = wl.mlp(60, activation=wl.Erf(), w_std=4, b_std=0)
ONE_ERF = wl.Serial(wl.Dense(1), wl.Erf(), wl.Dense(1))
NEARLY_PARALLEL = X + np.array([0, 1e-12, 1e-9, 3e-8, 1e-6, 1e-4, 1e-2])[:, None]


@pytest.fixture(params=["cpu", "reference", "gpu"])
def engine(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    return request.param


def test_deep_networks_at_any_scale_are_right_or_refused():
    """The compiled engine takes a third of them, since compiling is what costs."""
    asked = answered = 0
    for seed in range(24):
        net, shape = deep_network(seed)
        x = hard_inputs(shape, seed)
        for kind, exact in exact_kernels(net, x).items():
            for engine in ["reference", "cpu"][: 1 + (seed % 3 == 0)]:
                kernel, asked = wl.Kernel(net, kind=kind, engine=engine), asked + 1
                assert kernel.precision < 1e-7
                with suppress(wl.AccuracyError):
                    assert worst_error(kernel(x), exact) <= kernel.precision, (seed, kind, engine)
                    answered += 1
    assert answered >= 0.95 * asked


def test_opposite_inputs_of_a_chaotic_network(engine):
    kernel = wl.Kernel(CHAOTIC, engine=engine)
    expected = exact_kernels(CHAOTIC, X)["ntk"]
    assert expected == pytest.approx(7.335e27, rel=1e-4)
    np.testing.assert_allclose(np.hstack([kernel(X, -X), kernel(X)]), expected * [-1, 1], rtol=1e-12)


def test_a_saturated_activation_at_a_huge_variance(engine):
    kernel = wl.Kernel(ONE_ERF, engine=engine)
    for found in (kernel([[1e8]])[0], kernel.diag([[1e8]])):
        assert found == pytest.approx(63_661_978.24, abs=0.005)


def test_nearly_parallel_inputs_of_a_deep_network(engine):
    kernel = wl.Kernel(wl.mlp(200), engine=engine)
    assert worst_error(kernel(NEARLY_PARALLEL), exact_kernels(kernel.net, NEARLY_PARALLEL)["ntk"]) < 1e-10


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
@pytest.mark.parametrize("scale", [1, 1e3, 1e8, 1e12])
def test_every_activation_on_nearly_parallel_inputs(activation, scale):
    net, x = wl.mlp(2, activation=activation), scale * np.vstack([NEARLY_PARALLEL[:4], -X])
    for kind, exact in exact_kernels(net, x).items():
        assert worst_error(wl.Kernel(net, kind=kind, engine="reference")(x), exact) < 2e-13


def test_the_steep_terms_of_gelu_cancel_in_compiled_code():
    net = wl.mlp(1, activation=wl.Gelu())
    x = np.vstack([scale * np.vstack([NEARLY_PARALLEL, -X]) for scale in (1e3, 5e6, 1e8)])
    exact = exact_kernels(net, x)["nngp"]
    assert worst_error(wl.Kernel(net, kind="nngp")(x), exact) < 1e-13
    assert worst_error(wl.Kernel(wl.Serial(net, wl.Flatten()), kind="nngp")(x[:, None]), exact) < 1e-6


@pytest.mark.parametrize("ending", [wl.Flatten(), wl.GlobalAvgPool()], ids=repr)
@pytest.mark.parametrize(("activation", "scale"), [(wl.Erf(), 1e8), (wl.Rff(), 1e6)], ids=repr)
def test_convolutions_that_magnify_rounding(engine, activation, scale, ending):
    net = wl.Serial(wl.Conv(4), activation, ending, wl.Dense(1))
    a = np.random.default_rng(0).standard_normal((3, 2))
    x = np.stack([scale * a, -scale * a, scale * a + 1, a, np.full((3, 2), scale)])
    assert worst_error(wl.Kernel(net, engine=engine)(x), exact_kernels(net, x)["ntk"]) < 1e-6


def test_a_chaotic_head_on_convolutions():
    net, x = wl.Serial(wl.Conv(4), wl.Erf(), wl.Flatten(), CHAOTIC), np.stack([X.T, -X.T, X.T + 1e-14, X.T + 1])
    assert worst_error(wl.Kernel(net)(x), exact_kernels(net, x)["ntk"]) < 1e-9


@pytest.mark.parametrize(("kind", "tolerance"), [("nngp", 1e-6), ("ntk", 1e-5)])
@pytest.mark.parametrize(("net", "scale"), [(wl.mlp(8), 1), (wl.mlp(1, activation=wl.Erf(), w_std=1.1), 30)])
def test_float32_where_positions_cannot_average_their_errors(net, scale, kind, tolerance):
    angles = np.concatenate([[0], np.geomspace(1e-4, 0.1, 20)])
    x = scale * np.column_stack([np.cos(angles), np.sin(angles)])
    flat = wl.Kernel(wl.Serial(net, wl.Flatten()), kind=kind)(np.repeat(x[:, None], 50, axis=1))
    assert worst_error(flat, exact_kernels(net, x)[kind]) < tolerance


@pytest.mark.parametrize(
    "shrink", [wl.Conv(4, 1, stride=400), wl.Serial(wl.Dense(4), wl.AvgPool(1, stride=400))], ids=repr
)
@pytest.mark.parametrize(
    ("body", "head", "apart"), [(wl.mlp(8, b_std=0), wl.Serial(), 0.011), (wl.Erf(), wl.mlp(2, b_std=0), 0.003)]
)
def test_float32_where_one_position_of_many_is_left(shrink, body, head, apart):
    rng = np.random.default_rng(0)
    x, angles = rng.standard_normal((200, 400, 2)), np.cumsum(rng.uniform(apart, 1.5 * apart, 200))
    x[:, 0] = np.column_stack([np.cos(angles), np.sin(angles)])
    expected = wl.Kernel(wl.Serial(wl.Dense(4), body, head), engine="reference")(x[:, 0])
    assert worst_error(wl.Kernel(wl.Serial(shrink, body, wl.Flatten(), head))(x), expected) < 1e-5


def test_ordinary_networks_state_a_fine_precision():
    def both(net):
        return [wl.Kernel(net, kind=kind).precision for kind in ("nngp", "ntk")]

    assert both(wl.mlp(3)) == pytest.approx([3e-13, 9e-13], rel=1e-9, abs=0)
    assert both(wl.mlp(200)) == pytest.approx([2e-11, 4e-9], rel=1e-9, abs=0)
    assert both(wl.myrtle(5)) == both(wl.myrtle(10)) == [1e-6, 1e-5]


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_many_doubtful_pairs_in_many_tiles(form):
    """In a plane, the NTK of one Relu is known from the angle itself, which float64 holds well."""
    angles, x = np.arange(400) * 2.0**-30, np.zeros((400, 100))
    x[:, 3], x[:, 70] = 10, 10 * angles
    apart = np.abs(np.subtract.outer(np.arctan(angles), np.arctan(angles)))
    expected = np.outer(*[np.hypot(1, angles)] * 2) * (np.sin(apart) / 2 + (np.pi - apart) * np.cos(apart)) / np.pi
    kernel = wl.Kernel(wl.mlp(1, w_std=1, b_std=0))
    np.testing.assert_allclose(kernel(form(x)), expected, rtol=1e-14)
    np.testing.assert_allclose(kernel(form(x[:150]), form(x), memory="5MB"), expected[:150], rtol=1e-14)


@pytest.mark.parametrize("activation", [one for one in ACTIVATIONS if one != wl.Tanh()], ids=repr)
def test_compiled_blocks_of_doubtful_pairs(activation, monkeypatch):
    """Tanh is Erf's formula 36 times over, and slow to compile."""
    monkeypatch.setattr(guard, "_WORTH_COMPILING", 1)
    monkeypatch.setattr(guard, "_ROWS_TOGETHER", 5)
    branch = wl.Residual(wl.LayerNorm(), wl.Dense(4, w_std=0.7))
    net = wl.Serial(wl.Dense(4, b_std=0.3), activation, wl.Dense(4, w_std=1.3), branch, wl.Relu(), wl.Dense(1))
    x = np.vstack([scale * np.vstack([NEARLY_PARALLEL[:3], -X]) for scale in (0, 1, 1e3, 1e8)])
    kernel, exact = wl.Kernel(net), exact_kernels(net, x)["ntk"]
    assert worst_error(kernel(x), exact) < 2e-13


@pytest.mark.parametrize(
    ("net", "kind"),
    [(wl.mlp(3), "ntk"), (wl.mlp(3, b_std=0), "ntk"), (ONE_ERF, "ntk"), (wl.mlp(1, activation=wl.Sin()), "nngp")],
)
def test_one_column_needs_no_slow_arithmetic(net, kind, monkeypatch):
    x, kernel = np.random.default_rng(0).uniform(50, 80, (250, 1)), wl.Kernel(net, kind=kind)
    expected = wl.Kernel(net, kind=kind, engine="reference")(x)
    monkeypatch.setattr(guard.Guard, "_entries", None)
    np.testing.assert_allclose(kernel(x), expected, rtol=0, atol=1e-14 * expected.max())
    np.testing.assert_allclose(kernel(x[130:], x), expected[130:], rtol=0, atol=1e-14 * expected.max())


def test_what_more_digits_cannot_cure_is_refused():
    line = np.arange(1.0, 200)[:, None]
    with pytest.raises(wl.AccuracyError, match="would take too long"):
        wl.Kernel(wl.Serial(wl.Dense(1), wl.LayerNorm(), CHAOTIC), engine="reference")(line)
    with pytest.raises(wl.AccuracyError, match="too small for float64"):
        wl.Kernel(wl.Serial(wl.mlp(200, w_std=0.1, b_std=0), wl.LayerNorm()), engine="reference")(X)
    own = wl.Elementwise(np.sin, np.cos)
    with pytest.raises(wl.AccuracyError, match="nearly parallel"):
        wl.Kernel(wl.mlp(40, activation=own, w_std=3, b_std=0), kind="nngp")(X, X + 1e-9)


def test_a_variance_at_an_unstable_fixed_point_is_refused():
    """Gelu halves small inputs and acts as Relu on large ones, so between the two a variance stays as it is."""
    one, low, high = wl.Kernel(wl.Serial(wl.Dense(1), wl.Gelu(), wl.Dense(1, w_std=1.6)), kind="nngp"), 0.1, 10
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if one.diag([[middle]]) > middle**2 else (middle, high)
    with pytest.raises(wl.AccuracyError, match="unstable"):
        wl.Kernel(wl.Serial(wl.Dense(1), *one.net.layers[1:] * 200), kind="nngp").diag([[low]])


def test_the_differentiable_kernel_is_right_or_refused():
    kernel = wl.Kernel(wl.mlp(200))
    assert worst_error(kernel.torch(NEARLY_PARALLEL).numpy(), exact_kernels(kernel.net, NEARLY_PARALLEL)["ntk"]) < 1e-10
    for net, x in ((CHAOTIC, np.vstack([X, X + 1e-12])), (ONE_ERF, [[1e8]])):
        with pytest.raises(wl.AccuracyError, match="gradient"):
            wl.Kernel(net).torch(x)


def test_the_differentiable_diagonal_of_a_chaotic_network():
    x = torch.tensor(np.vstack([X, X + 1]), requires_grad=True)
    matrix = wl.Kernel(CHAOTIC).torch(x)
    assert worst_error(matrix.detach().numpy(), exact_kernels(CHAOTIC, x.detach())["ntk"]) < 1e-12
    ahead, behind = (exact_kernels(CHAOTIC, X + np.array([step, 0, 0]))["ntk"].item() for step in (1e-5, -1e-5))
    assert torch.autograd.grad(matrix[0, 0], x)[0][0, 0].item() == pytest.approx((ahead - behind) / 2e-5, rel=1e-6)


def test_a_head_on_another_kernel_is_right_or_refused():
    composed, x = wl.Composed(wl.Linear(), CHAOTIC, kind="ntk"), np.vstack([X, X + 1])
    assert worst_error(composed(x), exact_kernels(CHAOTIC, x * math.sqrt(3))["ntk"]) < 1e-12
    assert wl.Composed(wl.Linear(), ONE_ERF, kind="ntk")([[1e8]]).item() == pytest.approx(63_661_978.24, abs=0.005)
    for kernel, pair in ((composed, (X, -X)), (wl.Composed(wl.Linear(), wl.Sin()), ([[1.7e9]], [[1.7e9 + 100]]))):
        with pytest.raises(wl.AccuracyError, match="inner kernel"):
            kernel(*pair)


@pytest.mark.parametrize(
    ("name", "exact", "values"),
    [
        ("sqrt", mp.sqrt, np.geomspace(1e-30, 1e30, 200)),
        ("exp", mp.exp, np.linspace(-2, 2, 200)),
        ("expm1", mp.expm1, -np.geomspace(1e-20, 900, 200)),
        ("arcsin", mp.asin, np.concatenate([np.linspace(-0.999, 0.999, 200), 1 - np.geomspace(1e-15, 0.1, 50)])),
    ],
)
def test_functions_of_doubled_numbers(name, exact, values):
    found = getattr(DoubledMaths(), name)(Doubled(values, values * 2.0**-55))
    for value, high, low in zip(values, found.high, found.low, strict=True):
        expected = exact(mp.mpf(value) * (1 + mp.mpf(2) ** -55))
        assert abs(mp.mpf(high) + low - expected) < (1e-29 if name == "expm1" else 1e-31) * abs(expected)
