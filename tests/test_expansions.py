"""`taylor` against polynomials fitted to the module's values, and `ntk_product` against the whole matrix."""

import copy

import numpy as np
import pytest
import torch
from architectures import relative_error
from old_style import Cube
from torch import nn

import widelimit as wl

RNG = np.random.default_rng(0)
X, OTHER = RNG.standard_normal((5, 4, 3)), RNG.standard_normal((3, 4, 3))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(make):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 4), make(), nn.Flatten(), nn.Linear(16, 2)).double().eval()


@pytest.mark.parametrize(
    "make",
    [
        nn.Tanh,
        nn.Identity,
        lambda: nn.LayerNorm(4),
        lambda: nn.InstanceNorm1d(4, affine=True),
        lambda: nn.BatchNorm1d(4),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        lambda: Calls(Cube.apply),
    ],
)
def test_each_order_adds_the_next_term_of_the_series(make):
    module, x, rng = around(make), torch.tensor(X), np.random.default_rng(1)
    step = [torch.tensor(0.1 * rng.standard_normal(weight.shape)) for weight in module.parameters()]

    def moved(model, distance):
        with torch.no_grad():
            for weight, change in zip(model.parameters(), step, strict=True):
                weight += distance * change
        with torch.inference_mode():
            return model(x.clone()).numpy().ravel()

    distances = 0.05 * np.cos(np.linspace(0, np.pi, 12))
    terms = np.polynomial.polynomial.polyfit(distances, [moved(copy.deepcopy(module), t) for t in distances], 9)
    for order in range(4):
        np.testing.assert_allclose(moved(wl.taylor(module, order), 1), terms[: order + 1].sum(0), atol=1e-7)


def test_an_expansion_that_is_exact_trains_like_its_module():
    module, x = around(nn.Identity), torch.tensor(X)
    quadratic = wl.taylor(module, 2)
    for model in (module, quadratic):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            optimizer.zero_grad()
            (model(x) - 1).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(quadratic(x), module(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.LayerNorm(4), nn.ReLU(inplace=True), nn.Dropout(), nn.Conv1d(4, 4, 3, padding=1)),
        lambda: Calls(lambda x: x.tanh() if x.sum() > 0 else x.sin()),  # vmap cannot run it
    ],
)
def test_the_product_is_that_of_the_matrix(make):
    module, v = around(make).train(), np.random.default_rng(1).standard_normal((3, 2))
    full = wl.empirical_ntk(module, X, OTHER, reduce="full")
    assert relative_error(wl.ntk_product(module, X, OTHER, v), np.einsum("mnab,nb->ma", full, v)) < 1e-12
    mean = wl.empirical_ntk(module, OTHER, parameters="0")
    with torch.no_grad():
        product = wl.ntk_product(module, (OTHER,), None, torch.tensor(v[:, 0]), parameters="0", memory=20_000)
    assert relative_error(product, mean @ v[:, 0]) < 1e-12
    assert all(weight.grad is None for weight in module.parameters())


def test_the_product_takes_tokens_and_picks_an_output():
    module, tokens = nn.Embedding(3, 2), {"input": np.array([[0, 1], [2, 1], [0, 0]])}
    product = wl.ntk_product(module, tokens, None, [1, 10, 100], output=lambda vectors: vectors[:, 0, 0])
    np.testing.assert_allclose(product, [101, 10, 101], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda module: wl.taylor(module, 1.5), "order must be"),
        (lambda module: wl.ntk_product(module, X, OTHER, np.ones(5)), r"shape \(3,\) or \(3, 2\)"),
        (lambda module: wl.ntk_product(module, X, OTHER, np.ones((3, 3))), r"not \(3, 3\)"),
        (lambda module: wl.ntk_product(module, X, None, np.ones(5), memory=100), "memory"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(wl.WidelimitError, match=message):
        call(around(nn.Tanh))
