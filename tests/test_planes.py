"""Branches, tokens and maps over positions in the compiled engines, against the reference."""

import numpy as np
import pytest
from architectures import awkward_inputs
from branching import VOCABULARY, branching_network
from test_engines import Engine, engine  # noqa: F401

import widelimit as wl
from widelimit.engines import routing
from widelimit.engines.compiled.limits import check_size
from widelimit.engines.compiled.planes import Planes
from widelimit.engines.compiled.rewriting import rewritten
from widelimit.engines.compiled.stages import split_stages
from widelimit.engines.propagation import own_entries
from widelimit.networks.lowering import lower
from widelimit.networks.maths import NUMPY

CONV, RELU, NORM, POOL = wl.Conv(4), wl.Relu(), wl.LayerNorm(), wl.GlobalAvgPool()


def samples(engine, shape):  # noqa: F811
    if len(shape) == 1:
        return np.random.default_rng(0).integers(VOCABULARY, size=(6, *shape))
    return awkward_inputs(shape, 0)[engine.size(slice(None), [0, 1, 4])]


def assert_precise(engine, net, x, **settings):  # noqa: F811
    kernel, others = wl.Kernel(net, engine=engine.name, **settings), engine.size(None, 1)
    assert kernel.path(x.shape[1:]).startswith("compiled")
    expected = wl.Kernel(net, engine="reference", **settings)(x)
    bound = kernel.precision * np.maximum.outer(np.diag(expected), np.diag(expected))
    assert (np.abs(kernel(x, x[:others]) - expected[:, :others]) <= bound[:, :others]).all()


def resnet18():
    layers = [wl.Conv(64, 7, stride=2, padding=3), NORM, RELU, wl.AvgPool(3, stride=2, padding=1)]
    for stride in (1, 1, 2, 1, 2, 1, 2, 1):
        branch = wl.Conv(64, stride=stride, padding=1), NORM, RELU, wl.Conv(64, padding=1), NORM
        layers += [wl.Residual(*branch, shortcut=wl.Serial(wl.Conv(64, 1, stride=stride), NORM)), RELU]
    return wl.Serial(*layers, POOL, wl.Dense(10))


STRIDED = wl.Conv(4, 2, stride=2, b_std=0.3)
OPEN = wl.Residual(wl.Erf(), STRIDED, RELU, wl.AvgPool((1, 2)), CONV, shortcut=wl.Serial(STRIDED, wl.AvgPool((1, 2))))
CASES = {
    "branches inside both branches": (
        [CONV, wl.Product(wl.Serial(OPEN, wl.Erf()), wl.Serial(wl.Dense(4, w_std=3), OPEN)), POOL],
        (2, 7, 1),
        {"parametrization": "standard"},
    ),
    "tokens": (
        [
            wl.Embedding(VOCABULARY, 4),
            wl.Positions(0.5),
            wl.Concat(*(wl.Serial(wl.Conv(4, 2, dilation=gap), RELU, wl.Dropout(0.3), POOL) for gap in (1, 3))),
        ],
        (6,),
        {},
    ),
    "padding": (
        [wl.Conv(4, 4, padding=(2, 1)), wl.Erf(), wl.AvgPool(3, stride=2, padding=1), wl.ConvLocal(4, 2), RELU, POOL],
        (2, 5, 2),
        {"kind": "nngp"},
    ),
    "weighted maps": (
        [CONV, wl.GaussianPool(2), RELU, wl.ConvTranspose(4, 2, stride=(1, 2)), wl.Resize((2, 3)), wl.Erf(), POOL],
        (3, 4, 1),
        {},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_step(engine, case):  # noqa: F811
    layers, shape, settings = CASES[case]
    assert_precise(engine, wl.Serial(*layers, wl.Dense(1)), samples(engine, shape), **settings)


@pytest.mark.parametrize("seed", [18, 28, 29])
def test_random_branches(engine, seed):  # noqa: F811
    net, shape = branching_network(seed, engine.size(9, 4))
    assert_precise(engine, net, samples(engine, shape), kind=("ntk", "nngp")[seed % 2])


def test_variances_are_recorded_in_the_order_of_the_plan():
    """The check of the precision follows that order, and branches that pool run in another."""
    layers, shape, _ = CASES["branches inside both branches"]
    plan, x = lower(wl.Serial(*layers, wl.Dense(1)), shape, standard=True), awkward_inputs(shape, 0)[:2]
    compiled = routing.evaluator(plan, True, "cpu")
    variances = own_entries(NUMPY, rewritten(plan)[1], True, x).variances
    peaks = compiled.recorder.record(x)[0][:, compiled.body.peaks]
    np.testing.assert_allclose(peaks.T, [var.max(axis=(1, 2)) for var in variances], rtol=1e-6)


@pytest.mark.parametrize(
    "layers",
    [
        [wl.Dense(4), wl.GaussianPool(2), NORM],  # it cancels, except at the border
        [wl.Conv(4, w_std=1.4), *[wl.Product(wl.Identity(), wl.Conv(4, w_std=1.4)), wl.Conv(4, w_std=1.4)] * 4],
        [wl.Concat(wl.Identity(), wl.Identity())],
    ],
)
def test_what_float32_cannot_do_keeps_its_precision(layers):
    checkerboard = (-1.0) ** np.add.outer(np.arange(5), np.arange(5))[..., None]
    x = awkward_inputs((5, 5, 3), 1)
    x = np.concatenate([x, checkerboard + 1e-3 * x[:3]])
    assert_precise(Engine("cpu"), wl.Serial(*layers, POOL), x, kind="nngp")


def planes(net, shape):
    """Along the rows, by stage."""
    assert wl.Kernel(net).path(shape).startswith("compiled")
    check_size(rest := rewritten(lower(net, shape))[1])
    return [sorted(rows) for rows, _ in Planes(split_stages(rest)).displacements]


def test_only_the_planes_that_reach_the_result_are_computed():
    assert planes(wl.wide_resnet(16), (32, 32, 3)) == [list(range(-7 * s, 7 * s + 1, s)) for s in (4, 2, 1)]
    # Seven positions are left, and the pool's windows of three relate five displacements to each of theirs.
    assert list(map(len, planes(resnet18(), (224, 224, 3)))) == [65, 65, 13, 13, 13, 13]
    assert list(map(len, planes(resnet18(), (32, 32, 3)))) == [5, 5, 1, 1, 1, 1]
    assert planes(wl.Serial(CONV, RELU, wl.ConvLocal(4), RELU, POOL), (3, 3, 1)) == [[0], [-2, -1, 0, 1, 2]]


def test_an_image_that_a_layer_makes_huge_is_refused():
    with pytest.raises(wl.ResourceError, match="512 × 512"):
        wl.Kernel(wl.Serial(CONV, wl.Resize(600), RELU, POOL))(np.ones((1, 2, 2, 1)))


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (wl.Serial(wl.Residual(RELU, STRIDED, shortcut=wl.AvgPool(2)), POOL), "pools or strides differ"),
        (wl.Concat(POOL, wl.Flatten()), "end in vectors"),
        (wl.Product(POOL, wl.Serial(CONV, POOL)), "end in vectors"),
    ],
)
def test_other_branches_take_the_dense_engine(layer, cause):
    assert cause in wl.Kernel(wl.Serial(CONV, layer)).path((4, 4, 1))
