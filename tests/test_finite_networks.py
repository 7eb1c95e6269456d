"""`to_torch` and `Kernel.torch`. Sampled networks check the exact formulas, and share none of them."""

import copy
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from architectures import ACTIVATIONS, awkward_inputs, random_network, relative_error

import widelimit as wl

WIDE, DRAWS, OUTPUTS = 384, 120, 2
NET_A = wl.Serial(wl.Dense(8), wl.Relu(), wl.Dense(1))


def dense(width=WIDE):
    return wl.Dense(width, w_std=1.3, b_std=0.3)


def conv(size=3, **options):
    return wl.Conv(WIDE // 2, size, w_std=1.3, b_std=0.2, **options)


SAMPLED = {
    **{repr(a): ([dense(), a, dense(), a], (3,)) for a in ACTIVATIONS},
    "LayerNorm": ([dense(), wl.LayerNorm(), wl.Relu()], (3,)),
    "Residual": ([dense(), wl.Residual(wl.Relu(), dense(), wl.Residual(wl.Erf(), dense())), wl.Relu()], (3,)),
    "same, Flatten": ([conv((2, 3)), wl.Relu(), wl.Flatten()], (3, 4, 2)),
    "valid, GlobalAvgPool": ([conv(2, padding="valid"), wl.Relu(), wl.GlobalAvgPool()], (3, 4, 2)),
    "circular": ([conv(6, padding="circular"), wl.Relu(), wl.Flatten()], (2, 3, 1)),
    "stride": ([conv(stride=(2, 3)), wl.Abs(), wl.Flatten()], (4, 5, 1)),
    "AvgPool": ([conv(), wl.Relu(), wl.AvgPool((2, 3), stride=(1, 2)), dense(), wl.Relu(), wl.Flatten()], (3, 6, 1)),
    "SumPool": ([conv(2), wl.SumPool(2, stride=1), wl.Erf(), wl.SumPool((1, 2)), wl.Flatten()], (3, 4, 1)),
    "GlobalSumPool": ([conv(2), wl.Relu(), wl.GlobalSumPool()], (4, 2)),
    "1-D": ([conv(2), wl.LayerNorm(), wl.Relu(), wl.AvgPool(2), conv(stride=2), wl.Erf(), wl.Flatten()], (7, 2)),
}


def by_definition(module, x, kind):
    """The mean over outputs of the products of values, or of gradients. It spares each draw the library's checks."""
    if kind == "nngp":
        with torch.no_grad():
            values = module(x)
        return (values @ values.T).double().numpy() / values.shape[1]
    weights = list(module.parameters())
    gradients = [torch.autograd.grad(value, weights, retain_graph=True) for one in x for value in module(one[None])[0]]
    rows = (torch.stack(parts).reshape(len(x), -1) for parts in zip(*gradients, strict=True))
    return sum(part @ part.T for part in rows).double().numpy() / OUTPUTS


@pytest.mark.parametrize("case", SAMPLED)
def test_sampled_networks_approach_both_exact_kernels(case):
    """Within 4.5 standard errors of the mean, plus a bias of 2 / width. That is under a tenth of the kernel."""
    layers, shape = SAMPLED[case]
    x = np.random.default_rng(1).standard_normal((3, *shape))
    for kind, outputs in (("nngp", 256), ("ntk", OUTPUTS)):
        net = wl.Serial(*layers, dense(outputs))
        measure = wl.empirical_nngp if kind == "nngp" else wl.empirical_ntk
        draws = np.array([by_definition(wl.to_torch(net, shape, seed=seed), x, kind) for seed in range(DRAWS)])
        assert relative_error(measure(wl.to_torch(net, shape, seed=0), x), draws[0]) < 1e-4
        exact = wl.Kernel(net, kind=kind, engine="reference")(x)
        allowed = 4.5 * draws.std(axis=0, ddof=1) / math.sqrt(DRAWS) + 2 / WIDE * exact.max()
        assert (np.abs(draws.mean(axis=0) - exact) <= allowed).all()
        assert allowed.max() < 0.1 * exact.max()


def test_ntk_and_standard_are_one_function_with_two_kernels():
    net, x = wl.mlp(2, width=32, outputs=2), np.random.default_rng(0).standard_normal((4, 5))
    ntk, standard = (wl.to_torch(net, 5, parametrization=p, dtype=torch.float64) for p in ("ntk", "standard"))
    torch.testing.assert_close(ntk(x), standard(x), rtol=1e-12, atol=1e-12)
    assert (np.diag(wl.empirical_ntk(standard, x)) > 3 * np.diag(wl.empirical_ntk(ntk, x))).all()


@pytest.mark.parametrize(
    ("parametrization", "weights", "biases"),
    [
        ("ntk", 1, 1),
        ("standard", 1.5 / 6, 0.2),
        ("lecun", 1 / 6, 0),
        ("he", 2**0.5 / 6, 0),
        ("torch", *[108**-0.5] * 2),
    ],
)
def test_initial_scales(parametrization, weights, biases):
    net = wl.Conv(4000, 3, w_std=1.5, b_std=0.2)  # fan_in is 36
    weight, bias = (p.detach() for p in wl.to_torch(net, (5, 5, 4), parametrization=parametrization).parameters())
    assert weight.std() == pytest.approx(weights, rel=0.01)
    assert bias.std() == pytest.approx(biases, rel=0.05)
    assert (weight.abs().max() <= 1 / 6) == (parametrization == "torch")


@pytest.mark.parametrize("seed", range(12))
def test_random_networks_have_their_parameter_count_and_either_channel_order(seed):
    net, shape = random_network(seed)
    x = awkward_inputs(shape, seed)[:3]
    module = wl.to_torch(net, shape, dtype=torch.float64)
    assert sum(p.numel() for p in module.parameters()) == net.parameter_count(shape)
    first = wl.to_torch(net, (shape[-1], *shape[:-1]), dtype=torch.float64, channels_first=True)
    torch.testing.assert_close(first(np.moveaxis(x, -1, 1)), module(x))


def test_a_twin_is_a_plain_seeded_module():
    state, x = torch.get_rng_state(), [[1, 2, 3]]
    module = wl.to_torch(wl.mlp(1), 3, seed=4)
    assert torch.equal(state, torch.get_rng_state())
    for other in (
        pickle.loads(pickle.dumps(module)),
        copy.deepcopy(module).double(),
        wl.to_torch(wl.mlp(1), 3, seed=4),
    ):
        torch.testing.assert_close(other(x).float(), module(x))
    assert module(x) != wl.to_torch(wl.mlp(1), 3, seed=5)(x)


@pytest.mark.parametrize("layer", [wl.LayerNorm(), wl.NormalizedRff()])
def test_a_blank_input_gives_zero_and_finite_gradients(layer):
    module = wl.to_torch(wl.Serial(wl.Dense(8), layer, wl.Dense(1)), 2)
    assert module([[0, 0]]) == 0
    assert wl.empirical_ntk(module, [[0, 0]]) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.to_torch(wl.mlp(1), 3, parametrization="mup"), "parametrization must be one of"),
        (lambda: wl.to_torch(wl.mlp(1), 3, dtype=np.float64), "dtype must be"),
        (lambda: wl.to_torch(wl.mlp(1), 3)(np.ones((2, 4))), r"built for samples of shape \(3,\)"),
        (lambda: wl.to_torch(wl.myrtle(5), 3), "needs spatial axes"),
        (lambda: wl.to_torch(wl.mlp(2, width=10**7), 3), "memory"),
        (lambda: wl.to_torch(wl.mlp(1, activation=wl.Elementwise(np.sin, np.cos)), 3), "Elementwise"),
        (lambda: wl.Kernel(wl.mlp(1, activation=wl.Elementwise(np.sin, np.cos))).torch([[1]]), "Elementwise"),
        (lambda: wl.Kernel(NET_A).torch(torch.ones(2, 3), torch.ones(2, 4)), "Reshape"),
        (lambda: wl.Kernel(NET_A).torch(torch.tensor([[math.nan]])), "NaN"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(wl.WidelimitError, match=message):
        call()


def test_without_pytorch_only_a_call_fails_and_gives_the_command():
    program = """
import importlib.util, sys
importlib.util.find_spec = lambda name, find=importlib.util.find_spec: None if name == "torch" else find(name)
from widelimit import *
for call in (to_torch, EmpiricalKernel, Kernel(mlp(1)).torch):
    try: call([[1.0]])
    except MissingExtraError as error: print(error)
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.count('pip install ".[torch]"') == 3


@pytest.mark.parametrize(("kind", "expected"), [("nngp", [0.5, 1]), ("ntk", [1, 2])])
def test_the_gradient_at_equal_inputs(kind, expected):
    x = torch.tensor([[1.0, 2.0]], requires_grad=True)
    for other, share in ((None, 1), (x, 1), (x.detach(), 0.5)):
        (gradient,) = torch.autograd.grad(wl.Kernel(NET_A, kind=kind).torch(x, other).sum(), x)
        np.testing.assert_allclose(gradient[0], share * np.array(expected), rtol=1e-6)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
@pytest.mark.parametrize("kind", ["nngp", "ntk"])
def test_gradients_match_differences_also_at_orthogonal_inputs(activation, kind):
    kernel = wl.Kernel(wl.mlp(2, activation=activation, b_std=0), kind=kind)
    x = torch.tensor([[1.0, 0, 0], [0, 0.7, 0], [0.3, -0.8, 0.5]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(kernel.torch, x)


@pytest.mark.parametrize("seed", range(12))
def test_the_tensor_equals_the_array_and_has_finite_gradients_on_awkward_images(seed):
    net, shape = random_network(seed)
    kernel, x = wl.Kernel(net, engine="reference"), torch.tensor(awkward_inputs(shape, seed), requires_grad=True)
    matrix = kernel.torch(x)
    assert relative_error(matrix.detach().numpy(), kernel(x.detach())) < 1e-6
    assert torch.autograd.grad(matrix.sum(), x)[0].isfinite().all()


def test_a_job_of_several_batches_has_the_gradient_of_its_parts():
    kernel, rng = wl.Kernel(wl.myrtle(5)), np.random.default_rng(0)
    x, others = (
        torch.tensor(rng.standard_normal((9, 12, 12, 2)), requires_grad=True),
        rng.standard_normal((8, 12, 12, 2)),
    )
    step = 1e-5 * rng.standard_normal(x.shape)
    (gradient,) = torch.autograd.grad(kernel.torch(x, others).sum(), x)
    plain = wl.Kernel(kernel.net, engine="reference")
    ahead, behind = (plain(x.detach().numpy() + sign * step, others).sum() for sign in (1, -1))
    assert (gradient.numpy() * step).sum() == pytest.approx((ahead - behind) / 2, rel=1e-5)
