"""The contract that every Gram keeps, wherever it lives."""

import tracemalloc

import numpy as np
import pytest
from counting import CountingKernel
from scipy.spatial.distance import cdist

import widelimit as wl

RNG = np.random.default_rng(0)
X, Z = RNG.standard_normal((211, 5)), RNG.standard_normal((37, 5))
ON_A_CLUSTER = ["cluster memory", "cluster on demand", "cluster store"]


def gaussian(a, b):
    return np.exp(-cdist(a, b, "sqeuclidean") / 8)


@pytest.fixture(params=["memory", "on demand", "store", "features", "own function", *ON_A_CLUSTER])
def make(request, tmp_path):
    kernel, formula = (wl.Linear(), lambda a, b: a @ b.T) if request.param == "features" else (wl.Rbf(2), gaussian)
    place = request.param.removeprefix("cluster ")
    options = {"on demand": {"memory": "200kB"}, "store": {"store": tmp_path}}.get(place, {})
    if request.param in ON_A_CLUSTER:
        options["client"] = request.getfixturevalue("client")
    kernel = formula if request.param == "own function" else kernel
    return lambda a, b=None: (wl.gram(kernel, a, b, **options), formula(a, a if b is None else b))


@pytest.mark.parametrize("inputs", [(X,), (X, X.copy()), (Z, X), (X, Z), (X[:1],), (X[:1], Z), (X[:3],)])
def test_contract(make, inputs):
    gram, expected = make(*inputs)
    assert gram.shape == expected.shape
    assert 0 < gram.precision < 1e-12
    for shape in ((), (1,), (3,), (10,), (16,), (17,)):
        v = RNG.standard_normal((gram.shape[1], *shape))
        np.testing.assert_allclose(gram @ v, expected @ v, atol=1e-12, strict=True)
    np.asarray(gram)[:] = 0  # the caller's copy
    np.testing.assert_allclose(np.asarray(gram), expected, atol=1e-13, strict=True)
    rows, columns = (RNG.integers(-size, size, 40) for size in gram.shape)
    np.testing.assert_allclose(gram.block(rows, columns), expected[np.ix_(rows, columns)], atol=1e-13)
    np.testing.assert_allclose(gram.block(slice(1, 99), slice(None, None, -2)), expected[1:99, ::-2], atol=1e-13)
    if gram.shape[0] == gram.shape[1]:
        np.testing.assert_allclose(gram.diagonal(), expected.diagonal())
    seen = []
    assert gram.compute(progress=lambda *pair: seen.append(pair)) is gram
    assert seen == sorted(seen)
    assert seen[-1][0] == seen[-1][1]


@pytest.mark.parametrize("stored", [False, True])
def test_a_matrix_large_enough_for_threads(tmp_path, stored):
    x, v = RNG.standard_normal((2300, 5)), RNG.standard_normal((2300, 5))
    gram, expected = wl.gram(wl.Rbf(2), x, store=tmp_path if stored else None), gaussian(x, x)
    first = gram @ v
    np.testing.assert_allclose(first, expected @ v, atol=1e-11)
    for tile in list(tmp_path.glob("*/*.tile"))[:2]:
        tile.write_bytes(tile.read_bytes()[:-8] + bytes(8))
    assert np.array_equal(gram @ v, first)
    rows = RNG.permutation(2300)[:700]
    np.testing.assert_allclose(gram.block(rows, rows[::-1]), expected[np.ix_(rows, rows[::-1])], atol=1e-13)


def test_misuse_is_explained(make):
    gram, _ = make(Z, X)
    for call in (lambda: gram @ np.ones(37), gram.diagonal, lambda: gram.block([37], [0]), lambda: wl.solve(gram, Z)):
        with pytest.raises(wl.WidelimitError):
            call()


@pytest.mark.parametrize("stored", [False, True])
def test_it_is_lazy_and_computes_one_triangle_once(tmp_path, stored):
    kernel = CountingKernel()
    gram = wl.gram(kernel, X, store=tmp_path if stored else None)
    assert kernel.entries == 0
    np.asarray(gram), gram @ X, gram.diagonal(), gram.block([3, 200], [7])
    assert 0.5 <= kernel.entries / len(X) ** 2 < 0.62


def test_preprocessing_is_fitted_on_the_columns_and_not_in_place():
    step, fitted = wl.ZCA(), wl.ZCA().fit(X)
    expected = gaussian(fitted.transform(Z), fitted.transform(X))
    np.testing.assert_allclose(np.asarray(wl.gram(wl.Rbf(2), Z, X, preprocess=step)), expected)
    assert not hasattr(step, "components_")
    np.testing.assert_allclose(np.asarray(wl.gram(wl.Rbf(2), Z, X[:9], preprocess=fitted)), expected[:, :9])


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("solver", [None, wl.Boosting(), wl.GradientFlow(0.1)], ids=repr)
def test_a_solve_stays_inside_a_budget_that_the_matrix_exceeds(tmp_path, stored, solver):
    x = RNG.standard_normal((1500, 5))
    expected = wl.solve(gaussian(x, x), x[:, 0], ridge=3, solver=solver).coef
    tracemalloc.start()
    gram = wl.gram(wl.Rbf(2), x, store=tmp_path if stored else None, memory="7MB")
    coef = wl.solve(gram, x[:, 0], ridge=3, solver=solver).coef
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 7e6 < 4 * len(x) ** 2
    np.testing.assert_allclose(coef, expected, atol=1e-3)


def test_a_kernel_that_misbehaves_is_named():
    for kernel, message in ((lambda a, b: a, "shape"), (lambda a, b: np.full((len(a), len(b)), np.nan), "NaN")):
        with pytest.raises(wl.WidelimitError, match=message):
            np.asarray(wl.gram(kernel, Z))
    with pytest.raises(wl.WidelimitError, match=r"Kernel\(net\)"):
        wl.gram(wl.mlp(1), X)
