import numpy as np
import pytest
from architectures import ACTIVATIONS, relative_error
from counting import CountingKernel

import widelimit as wl

RNG = np.random.default_rng(0)
X, Z = RNG.standard_normal((9, 4)), RNG.standard_normal((5, 4))
BODY = wl.mlp(1, b_std=0.3)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_a_head_on_a_networks_kernel_is_the_whole_networks_kernel(activation):
    head = wl.Serial(activation, wl.Dense(8, w_std=1.3, b_std=0.2), wl.LayerNorm(), wl.Relu(), wl.Dense(1))
    composed = wl.Composed(wl.Kernel(BODY, kind="nngp"), head)
    whole = wl.Kernel(wl.Serial(BODY, head), kind="nngp", engine="reference")
    for actual, expected in ((composed(X), whole(X)), (composed(X, Z), whole(X, Z)), (composed.diag(X), whole.diag(X))):
        assert relative_error(actual, expected) < 1e-9


def test_the_ntk_counts_only_the_heads_parameters():
    net = wl.mlp(2)
    expected = wl.Kernel(net, engine="reference")(2 * X)  # a network divides the inner product by the 4 columns
    assert relative_error(wl.Composed(wl.Linear(), net, kind="ntk")(X), expected) < 1e-7


@pytest.mark.parametrize("inner", [CountingKernel(), wl.RandomFeatures(BODY, 300)], ids=["own", "features"])
def test_any_kernel_gets_the_heads_formula_and_heads_nest(inner):
    def gaussian_of(kernel):
        return np.exp(kernel(X, Z) - kernel.diag(X)[:, None] / 2 - kernel.diag(Z) / 2)

    once = wl.Composed(inner, wl.Rff())
    twice = wl.Composed(once, wl.Rff())
    assert relative_error(once(X, Z), gaussian_of(inner)) < 1e-5
    assert relative_error(twice(X, Z), gaussian_of(once)) < 1e-5
    assert relative_error(twice(X).diagonal(), twice.diag(X)) < 1e-12
    assert len({kernel.fingerprint for kernel in (inner, once, twice)}) == 3


def test_an_ntk_needs_parameters_and_inner_settings_can_be_searched():
    with pytest.raises(wl.WidelimitError, match="no Dense"):
        wl.Composed(wl.Linear(), wl.Relu(), kind="ntk")
    model = wl.KernelRegressor(wl.Composed(wl.Rbf(1), BODY)).set_params(kernel__kernel__sigma=2, kernel__kind="ntk")
    assert model.kernel == wl.Composed(wl.Rbf(2), BODY, kind="ntk")


@pytest.mark.parametrize(
    ("kernel", "net", "message"),
    [
        (wl.Linear(), wl.myrtle(5), "Conv"),
        (wl.Linear(), wl.Serial(wl.Relu(), wl.Relu()), "Relu"),
        (lambda a, b: a @ b.T, wl.Relu(), "diag"),
    ],
)
def test_mistakes(kernel, net, message):
    with pytest.raises(wl.WidelimitError, match=message):
        wl.Composed(kernel, net)
