"""`Dynamics` against real training, and the function-space tools against their formulas."""

import math

import numpy as np
import pytest
import torch
from architectures import relative_error
from scipy.linalg import expm
from torch import nn
from torch.nn import functional

import widelimit as wl
from widelimit import function_space

RNG = np.random.default_rng(0)
X, NEW, Y = RNG.standard_normal((6, 3)), RNG.standard_normal((4, 3)), RNG.standard_normal((6, 2))
LINEAR = wl.Serial(wl.Dense(1))


def descend(module, cost, rate, steps, momentum=0):
    optimizer = torch.optim.SGD(module.parameters(), rate, momentum)
    for _ in range(steps):
        optimizer.zero_grad()
        cost(module(torch.tensor(X))).backward()
        optimizer.step()


def test_the_time_convention():
    x = math.sqrt(2) * np.linalg.cholesky([[2.0, 1.0], [1.0, 2.0]])  # so that K = [[2, 1], [1, 2]]
    for rate, time in ((1, 1), (0.25, 4)):
        dynamics = wl.Dynamics(LINEAR, x, [1, 0], rate=rate)
        np.testing.assert_allclose(dynamics.predict(x, time).mean, [0.79116675, 0.15904619], atol=1e-8)
        assert dynamics.max_rate == pytest.approx(2 / 3)


@pytest.mark.parametrize("kind", ["ntk", "nngp"])
def test_mean_covariance_and_loss_follow_their_formulas(kind):
    net, both = wl.mlp(2), np.vstack([X, NEW])
    theta, sigma = wl.Kernel(net, kind=kind)(both), wl.Kernel(net, kind="nngp")(both)
    dynamics, times = wl.Dynamics(net, X, Y, rate=0.5, kind=kind), [0, 0.7, 9, math.inf]
    prediction = dynamics.predict(NEW, times)
    for at, time in enumerate(times):
        decay = expm(-0.5 * min(time, 1e6) * theta[:6, :6])
        b = theta[6:, :6] @ np.linalg.solve(theta[:6, :6], np.eye(6) - decay)
        mixing = np.hstack([-b, np.eye(4)])
        np.testing.assert_allclose(prediction.mean[at], b @ Y, atol=1e-10)
        np.testing.assert_allclose(prediction.cov[at], mixing @ sigma @ mixing.T, atol=1e-10)
        np.testing.assert_allclose(prediction.std[at, :, 1] ** 2, np.diag(mixing @ sigma @ mixing.T), atol=1e-10)
        assert dynamics.loss(time, of_mean=True) == pytest.approx(np.sum((decay @ Y) ** 2) / 2, abs=1e-12)
        assert dynamics.loss(times)[at] == pytest.approx(
            np.sum((decay @ Y) ** 2) / 2 + np.sum(decay @ sigma[:6, :6] * decay)
        )


@pytest.mark.parametrize("y", [Y[:, 0], Y[:, :1], Y])
def test_results_are_shaped_like_y(y):
    dynamics = wl.Dynamics(wl.mlp(1), X, y)
    one, many = dynamics.predict(NEW, 2), dynamics.predict(NEW, [3, 2, 1])
    assert (one.mean.shape, one.std.shape, one.cov.shape) == ((4, *y.shape[1:]), (4, *y.shape[1:]), (4, 4))
    for member in ("mean", "std", "cov"):
        np.testing.assert_allclose(getattr(many, member)[1], getattr(one, member))
    assert isinstance(dynamics.loss(2), float)


def test_a_singular_kernel_ends_at_the_pseudo_inverse():
    x = [[1, 0], [1, 0], [0, 1]]
    dynamics = wl.Dynamics(LINEAR, x, [0, 2, 5])
    prediction = dynamics.predict(x, [1e3, 1e12, 1e30, math.inf])
    np.testing.assert_allclose(prediction.mean, [[1, 1, 5]] * 4, atol=1e-6)
    np.testing.assert_allclose(prediction.std, 0, atol=1e-6)
    np.testing.assert_allclose(dynamics.loss([1e3, math.inf]), 1)


def test_an_ensemble_of_trained_networks_has_the_predicted_mean_variance_and_loss():
    """Outputs of a wide network are independent, so 12 networks of 16 give 192 draws. Bounds are 4 standard errors."""
    net, y, outputs, losses = wl.mlp(1, width=4096, outputs=16), torch.tensor(Y[:, :1]), [], []
    for seed in range(12):
        module = wl.to_torch(net, 3, seed=seed, dtype=torch.float64)
        descend(module, lambda f: (f - y).square().sum() / 2, 0.02, 50)
        outputs.append(module(NEW).detach().numpy())
        losses += ((module(X) - y).square().sum(0) / 2).tolist()
    dynamics, draws = wl.Dynamics(net, X, Y[:, 0], rate=0.02), np.hstack(outputs)
    prediction = dynamics.predict(NEW, 50)
    assert (np.abs(draws.mean(axis=1) - prediction.mean) < 4 * prediction.std / math.sqrt(192)).all()
    np.testing.assert_allclose(draws.std(axis=1), prediction.std, rtol=4 / math.sqrt(2 * 192))
    assert np.mean(losses) == pytest.approx(dynamics.loss(50), abs=4 * np.std(losses) / math.sqrt(192))


@pytest.mark.parametrize(
    ("loss", "y", "cost"),
    [
        ("squared", Y, lambda f, y: (f - y).square().sum() / 2),
        ("cross_entropy", np.arange(6) % 2, lambda f, y: functional.cross_entropy(f, y, reduction="sum")),
        ("logistic", (Y > 0) * 1.0, lambda f, y: functional.binary_cross_entropy_with_logits(f, y, reduction="sum")),
        (lambda f, y: (np.log(np.cosh(f - y)).sum(), np.tanh(f - y)), Y, lambda f, y: (f - y).cosh().log().sum()),
    ],
)
def test_one_modules_dynamics_is_the_training_of_its_linearization(loss, y, cost):
    module = wl.to_torch(wl.mlp(1, width=8, outputs=2), 3, dtype=torch.float64)
    dynamics, linear = wl.Dynamics.of_module(module, X, y, rate=0.002, loss=loss), wl.linearize(module)
    descend(linear, lambda f: cost(f, torch.tensor(y)), 0.002, 400)
    prediction = dynamics.predict(NEW, [400, 0])
    assert relative_error(prediction.mean[0], linear(NEW).detach().numpy()) < 3e-3
    assert relative_error(prediction.mean[1], module(NEW).detach().numpy()) < 1e-12
    assert dynamics.loss(400) == pytest.approx(cost(linear(X), torch.tensor(y)).item(), rel=3e-3)
    assert not prediction.std.any()


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_steps_diverge_just_above_the_largest_rate(momentum):
    module, y = wl.to_torch(wl.mlp(1, width=8), 3, dtype=torch.float64), torch.tensor(Y[:, :1])
    dynamics = wl.Dynamics.of_module(module, X, y, reduce="mean", momentum=momentum)
    for factor in (0.97, 1.03):
        linear = wl.linearize(module)
        descend(linear, lambda f: (f - y).square().sum() / 2, factor * dynamics.max_rate, 150, momentum)
        assert ((linear(X) - y).square().sum() / 2 > dynamics.loss(0)) == (factor > 1)


@pytest.mark.parametrize("count", [6, 1100])
def test_both_ode_solvers_agree_with_the_closed_form(count):
    x, y = np.random.default_rng(0).standard_normal((2, count, 2))
    own = wl.Dynamics(wl.mlp(1), x, y, loss=lambda f, y: (np.sum((f - y) ** 2) / 2, f - y))
    closed, times = wl.Dynamics(wl.mlp(1), x, y), np.array([0.3, 0, 30]) / count
    assert relative_error(own.predict(x[:5] + 1, times).mean, closed.predict(x[:5] + 1, times).mean) < 1e-6
    np.testing.assert_allclose(own.loss(times), closed.loss(times, of_mean=True), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.Dynamics(LINEAR, X, Y[:5]), "6 samples and y has 5"),
        (lambda: wl.Dynamics(LINEAR, X, Y, rate=0), "rate must be"),
        (lambda: wl.Dynamics(LINEAR, X, Y, momentum=1), "momentum must be below 1"),
        (lambda: wl.Dynamics(LINEAR, X, Y, kind="nngp", parametrization="standard"), "last layer only"),
        (lambda: wl.Dynamics(LINEAR, X, Y, memory=100), "memory"),
        (lambda: wl.Dynamics(LINEAR, X, Y).predict(NEW, [1, -1]), "time must be"),
        (lambda: wl.Dynamics(LINEAR, X, Y).loss(math.nan), "time must be"),
        (lambda: wl.Dynamics(LINEAR, X, Y, loss="cross_entropy"), "probabilities"),
        (lambda: wl.Dynamics(LINEAR, X, Y[:, 0], loss="cross_entropy"), "class numbers"),
        (lambda: wl.Dynamics(LINEAR, X, Y > 0, loss="logistic").predict(NEW), "finite time"),
        (lambda: wl.Dynamics(LINEAR, X, Y > 0, loss="logistic").predict(NEW, 1).std, "no std"),
        (lambda: wl.Dynamics(LINEAR, X, Y, loss=nn.MSELoss()).loss(1), "value, gradient"),
        (lambda: wl.Dynamics.of_module(nn.Linear(3, 3), X, Y), "3 outputs"),
        (lambda: function_space.loss_surface(nn.Linear(3, 2), X, Y, [0], [0]), "directions"),
        (lambda: function_space.inner_product(X, Y), "samples and outputs"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(wl.WidelimitError, match=message):
        call()


def neuron(theta, x):
    return theta[1] * torch.tanh(theta[0] * x)


@pytest.mark.parametrize(
    "model", [neuron, nn.Sequential(nn.Linear(1, 1, bias=False), nn.Tanh(), nn.Linear(1, 1, bias=False))]
)
def test_the_tanh_neurons_saddle_and_surface(model):
    x, y = wl.datasets.tanh_neuron()
    cross = -2 * np.mean(x[:, 0] * y)
    np.testing.assert_allclose(function_space.hessian(model, x, y, [0, 0]), [[0, cross], [cross, 0]], atol=1e-14)
    np.testing.assert_allclose(function_space.realization(model, [0.8, 0.9])(x)[:, 0], y)
    expected = [[np.mean((b * np.tanh(a * x[:, 0]) - y) ** 2) for a in (0.8, 0, -1)] for b in (0.9, 2)]
    np.testing.assert_allclose(function_space.loss_surface(model, x, y, [0.8, 0, -1], [0.9, 2]), expected, atol=1e-14)
    sliced = function_space.loss_surface(
        model, x, y, [0, 0.9], [0, 0.55], theta=[0.8, 0.9], directions=[[-2, 0], [0, 2]]
    )
    np.testing.assert_allclose(sliced, np.array(expected)[:, ::2], atol=1e-14)


def test_a_function_that_vanishes_on_the_data_has_seminorm_zero():
    def bumps(z):
        return z * (z**2 - 1) * (z**2 - 4)

    x, _ = wl.datasets.tanh_neuron()
    assert function_space.seminorm(bumps, x) == 0
    assert function_space.seminorm(bumps, x + 0.5) > 1
    assert function_space.seminorm(nn.Identity(), x) == pytest.approx(math.sqrt(2))
    assert function_space.inner_product([[1, 2], [3, 4]], lambda z: z, [[1, 0], [1, 1]]) == 4


def test_a_gradient_step_moves_the_function_against_its_kernel_gradient():
    module, y = wl.to_torch(wl.mlp(2, width=16), 3, dtype=torch.float64), torch.tensor(Y[:, :1])
    gradient = function_space.kernel_gradient(wl.EmpiricalKernel(module), X, (module(X) - y).detach())
    before = module(NEW).detach()
    descend(module, lambda f: (f - y).square().sum() / 2, 1e-8, 1)
    assert relative_error((before - module(NEW).detach()).numpy() / 1e-8, gradient(NEW)) < 1e-5


def test_the_kernel_gradient_of_a_sum_and_a_product():
    gradient = function_space.kernel_gradient(2.0 * wl.Linear() + wl.Linear() * wl.Linear(), X, Y)
    assert relative_error(gradient(NEW), (2 * NEW @ X.T + (NEW @ X.T) ** 2) @ Y) < 1e-12


def test_the_example_data_sets():
    x, y = wl.datasets.modular_addition()
    assert x.shape == np.unique(x, axis=0).shape == (49, 14)
    assert np.array_equal(x @ np.tile(np.arange(7), 2) % 7, y)
    x, y = wl.datasets.noisy_sine(2000, noise=0.3)
    assert np.std(y - np.sin(2 * x[:, 0])) == pytest.approx(0.3, rel=0.05)


def test_the_hessian_in_inference_mode_and_with_a_pytorch_loss():
    module, rows = nn.Linear(3, 1, bias=False), X.astype(np.float32)
    with torch.inference_mode():
        hessian = function_space.hessian(module, rows, np.arange(6) % 2, [0, 0, 0], loss=nn.BCEWithLogitsLoss())
    np.testing.assert_allclose(hessian, X.T @ X / 6 / 4, atol=1e-6)


def test_the_cross_entropy_has_a_class_for_each_output_of_the_network():
    dynamics = wl.Dynamics(wl.mlp(1, outputs=10), X, np.arange(6) % 3, loss="cross_entropy")
    assert dynamics.loss(0) == pytest.approx(6 * math.log(10))


def test_directions_that_float32_cannot_resolve_give_a_warning():
    dynamics = wl.Dynamics.of_module(wl.to_torch(wl.mlp(2, width=64), 1), *wl.datasets.noisy_sine())
    with pytest.warns(wl.SingularMatrixWarning, match="double"):
        dynamics.loss(math.inf)


@pytest.mark.parametrize(("rate", "momentum"), [(0.01, 0.9), (0.001, 0.5), (0.25 / 12, 0.5)])
def test_momentum_follows_its_equation_also_at_critical_damping_and_with_a_singular_kernel(rate, momentum):
    x, y, new = np.array([[2.0, 0], [1, 0], [1, 0], [0, 1]]), Y[:4], NEW[:, :2]  # Θ's eigenvalues are 3, ½, 0 and 0
    both, times = np.vstack([x, new]), [0, 1e-3, 7, 150]
    sigma, dynamics = both @ both.T / 2, wl.Dynamics(LINEAR, x, y, rate=rate, momentum=momentum)
    pull = np.hstack([rate * sigma[:, :4], np.zeros((8, 4))])
    system = np.block([[np.zeros((8, 8)), np.eye(8)], [-pull, (momentum - 1) * np.eye(8)]])
    prediction = dynamics.predict(new, times)
    for at, time in enumerate(times):
        flow = expm(time * system)[:8, :8]  # of f, less y on the training samples
        np.testing.assert_allclose(prediction.mean[at], -flow[4:, :4] @ y, atol=1e-11)
        np.testing.assert_allclose(prediction.cov[at], flow[4:] @ sigma @ flow[4:].T, atol=1e-11)
        expected = np.sum((flow[:4, :4] @ y) ** 2) / 2 + np.trace(flow[:4] @ sigma @ flow[:4].T)
        assert dynamics.loss(time) == pytest.approx(expected, rel=1e-10)
    end = wl.Dynamics(LINEAR, x, y).predict(new).mean
    np.testing.assert_allclose(dynamics.predict(new, [1e30, math.inf]).mean, [end, end], atol=1e-12)


@pytest.mark.parametrize(
    ("loss", "y", "cost"),
    [
        ("squared", Y, lambda f, y: (f - y).square().sum() / 2),
        ("cross_entropy", np.arange(6) % 2, lambda f, y: functional.cross_entropy(f, y, reduction="sum")),
    ],
)
def test_momentum_is_the_limit_of_sgd_as_its_steps_shrink(loss, y, cost):
    """The error is of the first order in the step, so a quarter of the step must leave a quarter of it."""
    module, errors = wl.to_torch(wl.mlp(1, width=8, outputs=2), 3, dtype=torch.float64), []
    for steps in (40, 160):
        rate, momentum, linear = 2 / steps**2, 1 - 1.5 / steps, wl.linearize(module)
        descend(linear, lambda f: cost(f, torch.tensor(y)), rate, steps, momentum)
        predicted = wl.Dynamics.of_module(module, X, y, rate=rate, momentum=momentum, loss=loss).predict(NEW, steps)
        errors.append(relative_error(predicted.mean, linear(NEW).detach().numpy()))
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.1)


def test_the_standard_parametrization_is_the_training_of_an_ordinary_module():
    module = nn.Linear(3, 2).double()
    nn.init.zeros_(module.weight), nn.init.zeros_(module.bias)
    descend(module, lambda f: (f - torch.tensor(Y)).square().sum() / 2, 1e-3, 200)
    dynamics = wl.Dynamics(wl.Serial(wl.Dense(2, b_std=0.1)), X, Y, rate=1e-3, parametrization="standard")
    assert relative_error(dynamics.predict(NEW, 200).mean, module(torch.tensor(NEW)).detach().numpy()) < 5e-3


@pytest.mark.parametrize(
    ("first", "x"),
    [
        (wl.Embedding(4, 8), [[0, 1], [2, 3, 3], [1], [3, 0], [2, 2]]),
        (wl.Conv(8), [X[:2], X[2:5], X[5:], NEW[:2], NEW[2:]]),
        (wl.Aggregate(), [wl.Graph(nodes, [(0, 1)]) for nodes in (X[:2], X[2:], X[1:4], NEW[:2], NEW[2:])]),
    ],
)
def test_tokens_graphs_and_samples_of_unequal_size(first, x):
    net = wl.Serial(first, wl.Dense(8), wl.Relu(), wl.GlobalAvgPool(), wl.Dense(1))
    theta, sigma = wl.Kernel(net)(x), wl.Kernel(net, kind="nngp")(x)
    mixing = np.hstack([-theta[3:, :3] @ np.linalg.inv(theta[:3, :3]), np.eye(2)])
    prediction = wl.Dynamics(net, x[:3], Y[:3, 0]).predict(x[3:])
    assert relative_error(prediction.mean, -mixing[:, :3] @ Y[:3, 0]) < 1e-4
    assert relative_error(prediction.cov, mixing @ sigma @ mixing.T) < 1e-4
    assert relative_error(prediction.std**2, np.diag(mixing @ sigma @ mixing.T)) < 1e-4
