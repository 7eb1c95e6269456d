"""The contract that every kernel keeps, on every engine."""

import math
import pickle
import tracemalloc

import numpy as np
import pytest
from architectures import awkward_inputs, relative_error
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import rbf_kernel

import widelimit as wl

ENGINES = ["reference", "cpu"]
NET_A = wl.Serial(wl.Dense(8), wl.Relu(), wl.Dense(1))
UNPOOLED = wl.Serial(wl.Conv(4), wl.Relu(), wl.Flatten(), wl.Dense(1))
STRIDED = wl.Serial(wl.Conv(4, stride=2), wl.Relu(), wl.GlobalAvgPool(), wl.Dense(1))
KERNELS = {
    "linear": (wl.Linear(), (2, 3)),
    "rbf": (wl.Rbf(2.0), (6,)),
    **{
        f"{name}-{kind}-{engine}": (wl.Kernel(net, kind=kind, engine=engine), shape)
        for name, net, shape in [
            ("mlp", wl.mlp(3), (6,)),
            ("myrtle", wl.myrtle(5), (4, 5, 2)),
            ("unpooled", UNPOOLED, (4, 5, 2)),
            ("strided", STRIDED, (5, 2)),
        ]
        for kind in ("nngp", "ntk")
        for engine in ENGINES
    },
}
every_kernel = pytest.mark.parametrize(("kernel", "shape"), KERNELS.values(), ids=KERNELS)


@every_kernel
@given(seed=st.integers(0, 999), count=st.sampled_from([1, 2, 7, 9, 17, 33]), cut=st.integers(1, 32))
def test_symmetric_positive_semidefinite_and_independent_of_tiling(kernel, shape, seed, count, cut):
    x = np.random.default_rng(seed).standard_normal((count, *shape))
    matrix = kernel(x)
    assert matrix.dtype == np.float64
    assert np.array_equal(matrix, matrix.T)
    assert np.linalg.eigvalsh(matrix)[0] > -count * kernel.precision * matrix.max()
    parts = [part for part in np.split(x, [cut]) if len(part)]
    assert relative_error(np.block([[kernel(a, b) for b in parts] for a in parts]), matrix) <= kernel.precision


@every_kernel
def test_the_diagonal_does_not_depend_on_how_it_is_asked_for(kernel, shape):
    x = awkward_inputs(shape, 0)
    diagonal, matrix = kernel.diag(x), kernel(x)
    assert np.array_equal(matrix, kernel(x, x.copy()))
    assert np.array_equal(matrix.diagonal(), diagonal)
    assert np.array_equal(kernel(x, x[::-1])[:, ::-1].diagonal(), diagonal)
    assert np.array_equal(matrix[0], matrix[3])  # duplicates


@every_kernel
def test_progress_counts_every_entry_once(kernel, shape):
    x = awkward_inputs(shape, 0)
    for other, total in ((None, 14 * 15 // 2), (x[:3], 14 * 3)):
        seen = []
        kernel(x, other, progress=lambda *pair, seen=seen: seen.append(pair))
        assert seen == sorted(seen)
        assert seen[-1] == (total, total)


@every_kernel
def test_any_dtype_and_memory_order(kernel, shape):
    x = np.random.default_rng(0).integers(0, 256, (5, *shape))
    expected = kernel(x.astype(float))
    for same in (x.astype(np.uint8), x.astype(np.float16), x.astype(">f4"), np.asfortranarray(x), x.tolist()):
        assert np.array_equal(kernel(same), expected)
    assert np.array_equal(pickle.loads(pickle.dumps(kernel))(x), expected)


@pytest.mark.parametrize("name", ["linear", "rbf", "mlp-ntk-cpu", "mlp-ntk-reference", "unpooled-ntk-cpu"])
def test_a_memory_budget_is_kept_and_changes_nothing(name):
    kernel, shape = KERNELS[name]
    x = np.random.default_rng(0).standard_normal((601, *shape))
    expected = kernel(x)
    tracemalloc.start()
    matrix = kernel(x, memory="4MB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6
    assert relative_error(matrix, expected) <= kernel.precision


@pytest.mark.parametrize("engine", ENGINES)
class TestKnownValues:
    def test_zero_variance(self, engine):
        x = np.array([[1, 0], [1, 1], [0, 0]]).reshape(3, 1, 2, 1)
        net = wl.Serial(wl.Conv(8, 1), wl.Relu(), wl.Flatten(), wl.Dense(1))
        nngp = np.array([[0.25, 0.25, 0], [0.25, 0.5, 0], [0, 0, 0]])
        np.testing.assert_allclose(wl.Kernel(net, kind="nngp", engine=engine)(x), nngp, atol=1e-12)
        np.testing.assert_allclose(wl.Kernel(net, kind="ntk", engine=engine)(x), 2 * nngp, atol=1e-12)

    @pytest.mark.parametrize(("kind", "d"), [("nngp", 0.25), ("ntk", 0.5)])
    def test_orthogonal_and_opposite_integer_rows(self, engine, kind, d):
        o = 1 / (4 * math.pi)
        matrix = wl.Kernel(NET_A, kind=kind, engine=engine)([[1, 0], [0, 1], [-1, 0]])
        np.testing.assert_allclose(matrix, [[d, o, 0], [o, d, o], [0, o, d]], atol=1e-15)

    def test_parallel_rows_have_no_kink_error(self, engine):
        x = np.random.default_rng(0).standard_normal((20, 50))
        matrix = wl.Kernel(NET_A, engine=engine)(x, 3.7 * x)
        np.testing.assert_allclose(matrix.diagonal(), 3.7 * (x**2).mean(axis=1), rtol=1e-13)

    def test_an_ill_conditioned_kernel_stays_positive_definite(self, engine):
        x = np.linspace(-10 * math.pi, 10 * math.pi, 100)[:, None]
        assert np.linalg.eigvalsh(wl.Kernel(wl.mlp(2, w_std=1.5, b_std=0.05), engine=engine)(x))[0] > 0

    @pytest.mark.parametrize("scale", [1e-100, 1e-22, 1e-8, 1e8, 1e22, 1e100])
    def test_homogeneous_at_any_scale(self, engine, scale):
        x = awkward_inputs((4, 5, 2), 1)
        for net, power in ((UNPOOLED, 2), (wl.myrtle(5), 0)):
            for kind in ("nngp", "ntk"):
                kernel = wl.Kernel(net, kind=kind, engine=engine)
                assert relative_error(kernel(scale * x) / scale**power, kernel(x)) < max(kernel.precision, 1e-9)


def test_classic_kernels_follow_their_formulas():
    x, z = np.random.default_rng(0).standard_normal((2, 9, 4))
    np.testing.assert_allclose(wl.Linear()(x, z), x @ z.T)
    np.testing.assert_allclose(wl.Rbf(1.5)(x, z), rbf_kernel(x, z, gamma=1 / 4.5))
    times = np.array([[0.0], [1.7e9], [1.7e9 + 1]])
    np.testing.assert_allclose(wl.Rbf(1.0)(times)[2], [0, math.exp(-0.5), 1])


@pytest.mark.parametrize("kernel", [wl.Linear(), wl.Kernel(NET_A), wl.Kernel(NET_A, engine="reference")], ids=repr)
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (([[1.0, 2], [np.nan, 1]],), "NaN, first in sample 1"),
        (([[1.0, 2]], [[np.inf, 1]]), "x2 contains infinity"),
        ((np.zeros((0, 2)),), "empty"),
        ((np.zeros((2, 0)),), "empty"),
        ((np.ones((2, 2)), np.ones((2, 3))), r"\(2,\) and those of x2 \(3,\)"),
        (([1, 2, 3],), "reshape"),
        (([[1, 2], [3]],), "one shape"),
        (([["a", "b"]],), "real numbers"),
        (([[1j]],), "real numbers"),
        ((np.ma.masked_equal([[1, 2]], 2),), "masked"),
        (([[1e200, 1], [1, 1e200]],), "overflows"),
        ((np.broadcast_to(np.uint8(1), (3_000_000, 2)),), "needs 72.0 TB of memory"),
    ],
)
def test_bad_input_names_its_cause(kernel, inputs, message):
    with pytest.raises(wl.WidelimitError, match=message):
        kernel(*inputs)


def test_an_image_too_large_for_the_reference_engine_is_refused():
    with pytest.raises(wl.ResourceError, match="smaller samples"):
        wl.Kernel(wl.myrtle(5), engine="reference")(np.ones((1, 512, 512, 1)))


def test_fingerprints_tell_functions_apart_but_not_engines():
    kernels = [wl.Kernel(NET_A), wl.Kernel(NET_A, kind="nngp"), wl.Kernel(UNPOOLED), wl.Linear(), wl.Rbf(1), wl.Rbf(2)]
    kernels += [wl.Kernel(wl.mlp(1, activation=wl.Elementwise(f, np.cos))) for f in (np.sin, np.tanh)]
    assert len({kernel.fingerprint for kernel in kernels}) == len(kernels)
    assert wl.Kernel(NET_A, engine="reference").fingerprint == kernels[0].fingerprint
