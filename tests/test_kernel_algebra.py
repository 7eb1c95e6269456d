"""One contract for every kind of kernel, and what is special to sums, products and multiples."""

import copy
import operator
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from architectures import relative_error
from counting import CountingKernel
from scipy import sparse
from sklearn.base import clone

import widelimit as wl

RNG = np.random.default_rng(0)
X, NEW, Y = RNG.standard_normal((30, 6, 6, 1)), RNG.standard_normal((7, 6, 6, 1)), np.arange(30) % 3
A, B, C = wl.Rbf(5), wl.Linear(), wl.Rbf(9)
NEURAL = wl.Kernel(wl.Serial(wl.Conv(4), wl.Relu(), wl.Flatten(), wl.Dense(1)), engine="reference")
RANDOM = wl.RandomFeatures(wl.myrtle(5, width=2), 24, last_width=4)
SMALL = wl.SmallNetworks(wl.pyramid(5), 44)
PATCHES = wl.PatchFeatures(filters=4, size=3, n_features=12)
FITTED = PATCHES.fit(X)
MODULE = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(36, 1, bias=False)).double()
GRADIENTS = wl.GradientFeatures(MODULE, 16)


def linear(a, b):
    return np.einsum("i...,j...->ij", a.reshape(len(a), -1), b.reshape(len(b), -1), optimize=True)


def gaussian(a, b, sigma=5):
    return np.exp(-np.square(a.reshape(len(a), 1, -1) - b.reshape(len(b), -1)).sum(axis=2) / (2 * sigma**2))


def columns(kernel):
    return lambda a, b: kernel.transform(a) @ kernel.transform(b).T


def under_rff(inner):
    return lambda a, b: np.exp(inner(a, b) - inner(a, a).diagonal()[:, None] / 2 - inner(b, b).diagonal() / 2)


# Each kernel, with its formula.
KINDS = {
    "linear": (B, linear),
    "rbf": (A, gaussian),
    "neural": (NEURAL, NEURAL),
    "random": (RANDOM, columns(RANDOM)),
    "small": (SMALL, columns(SMALL)),
    "patches": (FITTED, columns(FITTED)),
    "empirical": (wl.EmpiricalKernel(MODULE), linear),
    "gradients": (GRADIENTS, columns(GRADIENTS)),
    "composed": (wl.Composed(A, wl.Rff()), under_rff(gaussian)),
    "sum": (A + NEURAL, lambda a, b: gaussian(a, b) + NEURAL(a, b)),
    "product": (A * B, lambda a, b: gaussian(a, b) * linear(a, b)),
    "multiple": (3 * A, lambda a, b: 3 * gaussian(a, b)),
    "sum of columns": (B + 0.5 * B, lambda a, b: 1.5 * linear(a, b)),
    "multiple of features": (FITTED * 3, lambda a, b: 3 * columns(FITTED)(a, b)),
    "sum with features": (RANDOM + 2 * A, lambda a, b: columns(RANDOM)(a, b) + 2 * gaussian(a, b)),
    "heads and multiples": (
        2 * wl.Composed(0.1 * FITTED, wl.Rff()),
        lambda a, b: 2 * under_rff(lambda u, v: 0.1 * columns(FITTED)(u, v))(a, b),
    ),
    "head on a sum": (wl.Composed(A + C, wl.Rff()), under_rff(lambda a, b: gaussian(a, b) + gaussian(a, b, 9))),
    "with a user's": (CountingKernel() + A, lambda a, b: gaussian(a, b, 2) + gaussian(a, b)),
    "with a module": (wl.EmpiricalKernel(MODULE) * A, lambda a, b: linear(a, b) * gaussian(a, b)),
}
WITH_CODE = ("empirical", "gradients", "with a user's", "with a module")
every_kind = pytest.mark.parametrize("name", KINDS)


def assert_close(found, expected, kernel, growth=1):
    assert relative_error(found, expected) <= growth * max(kernel.precision, 1e-13)


@every_kind
def test_the_call_the_diagonal_and_progress(name):
    kernel, formula = KINDS[name]
    assert 0 < kernel.precision < 1e-4
    assert np.array_equal(kernel(X), kernel(X).T)
    for call, inputs, expected in (
        (kernel, (X,), formula(X, X)),
        (kernel, (NEW, X), formula(NEW, X)),
        (kernel.diag, (X,), formula(X, X).diagonal()),
    ):
        seen = []
        found = call(*inputs, progress=lambda *pair, seen=seen: seen.append(pair), memory="50MB")
        assert (found.dtype, found.shape) == (np.float64, expected.shape)
        assert_close(found, expected, kernel)
        assert seen == sorted(seen)
        assert seen[-1][0] == seen[-1][1]
    with pytest.raises(wl.WidelimitError, match="NaN"):
        kernel(X * np.nan)
    with pytest.raises(wl.ResourceError):
        kernel(X, memory=1000)


@every_kind
def test_it_is_a_value(name, tmp_path):
    kernel = KINDS[name][0]
    for same in (pickle.loads(pickle.dumps(kernel)), copy.deepcopy(kernel), clone(wl.KernelRegressor(kernel)).kernel):
        assert same.fingerprint == kernel.fingerprint
        assert name in WITH_CODE or (same, hash(same), repr(same)) == (kernel, hash(kernel), repr(kernel))
    assert [other for other, _ in KINDS.values() if other.fingerprint == kernel.fingerprint] == [kernel]
    if name not in WITH_CODE:
        assert b"widelimit.kernels" not in pickle.dumps(kernel)
        wl.save(model := wl.KernelRegressor(kernel, ridge=1).fit(X, Y), tmp_path / "model.wl")
        assert wl.load(tmp_path / "model.wl").kernel_.fingerprint == kernel.fingerprint
        assert_close(wl.load(tmp_path / "model.wl").predict(NEW), model.predict(NEW), kernel, 100)


@every_kind
def test_every_solver_and_error_bars(name):
    kernel, formula = KINDS[name]
    ridge, cross = formula(X, X).diagonal().mean(), formula(NEW, X)
    inverse = np.linalg.inv(formula(X, X) + ridge * np.eye(len(X)))
    for solver in (wl.ConjugateGradient(tol=1e-8), wl.Boosting(15, tol=1e-7), wl.GradientFlow(), wl.Cholesky()):
        model = wl.KernelRegressor(kernel, ridge=ridge, solver=solver, fit_intercept=False).fit(X, Y)
        assert relative_error(model.predict(NEW), cross @ inverse @ Y) < 1e-4
    variances = formula(NEW, NEW).diagonal() - np.vecdot(cross @ inverse, cross)
    std = model.predict(NEW, return_std=True, noise=False)[1]
    assert relative_error(std, np.sqrt(variances * (Y @ inverse @ Y) / len(X))) < 1e-4


@every_kind
def test_flips_and_the_store(name, tmp_path):
    kernel, formula = KINDS[name]
    x, targets = np.concatenate([X, X[:, :, ::-1]]), np.eye(3)[np.tile(Y, 2)] - 1 / 3
    ridge = formula(X, X).diagonal().mean()
    expected = formula(NEW, x) @ np.linalg.solve(formula(x, x) + ridge * np.eye(len(x)), targets)
    model, files = wl.KernelClassifier(kernel, ridge=ridge, fit_intercept=False, flips=True, store=tmp_path), []
    for _ in range(2):
        assert relative_error(model.fit(X, Y).decision_function(NEW), expected) < 1e-4
        files.append({path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.*")})
    assert files[0] == files[1] != {}
    assert model.flips_ == ("doubled" if name in (*WITH_CODE, "random", "small", "sum with features") else "folded")


@every_kind
def test_on_a_cluster(name, client):
    kernel, formula = KINDS[name]
    assert_close(wl.gram(kernel, NEW[:3], X[:4], client=client) @ Y[:4], formula(NEW[:3], X[:4]) @ Y[:4], kernel, 10)


@pytest.mark.parametrize(
    "code",
    [
        *("A + B + C", "A + (B + C)", "A * B * C", "A * (B * C)", "(A + B) * C", "A + B * C", "A * (B + C)"),
        *("2.0 * A * B", "2.0 * (A * B)", "A * (2.0 * B)", "2.0 * (3.0 * A)", "2.0 * (A + B) + C"),
    ],
)
def test_it_prints_as_the_code_that_builds_it(code):
    kernel = eval(code)
    assert repr(kernel) == "".join(repr(eval(letter)) if letter.isalpha() else letter for letter in code)
    assert eval(repr(kernel), {"Rbf": wl.Rbf, "Linear": wl.Linear}) == kernel
    assert_close(kernel(X), eval(code, {"A": gaussian(X, X), "B": linear(X, X), "C": gaussian(X, X, 9)}), kernel)


def test_other_spellings():
    assert len({2 * A, A * 2.0, np.float32(2) * A, A * np.int64(2), np.float64(2) * A}) == 1
    assert sum([A, B, C]) == A + B + C != A * B * C
    assert A + B != A * B
    for kernel in (A + linear, linear + A):
        assert_close(kernel(NEW, X), gaussian(NEW, X) + linear(NEW, X), kernel)
        assert pickle.loads(pickle.dumps(kernel)) == kernel
    assert_close((linear * A)(X), gaussian(X, X) * linear(X, X), A)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *[(lambda factor=factor: factor * A, "factor must be greater than 0") for factor in (0, -1.0, np.float64(-2))],
        *[(lambda factor=factor: A * factor, "factor must be a finite") for factor in (np.nan, np.inf, 1j, True)],
        (lambda: A + 1, "Only a kernel can be added"),
        (lambda: 1.0 + A, "Only a kernel can be added"),
        (lambda: A * wl.Rbf, "must be a kernel"),
        (lambda: (B * B)([[1e100]]), "overflows"),
        (lambda: (1e149 * B).diag([[1e100]]), "overflows"),
        (lambda: (A + linear).diag(X), "diag"),
        (lambda: wl.Composed(A + linear, wl.Rff()), "diag"),
        (lambda: wl.gram(A * linear, X, store="unused"), "fingerprint"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(wl.WidelimitError, match=message):
        call()


def test_the_longest_sum_works_everywhere_and_a_longer_one_must_be_grouped(tmp_path):
    sigmas, x, y = np.linspace(3, 9, 300), X[:6], Y[:6]
    kernels, expected = list(map(wl.Rbf, sigmas)), np.cumsum([gaussian(x, x, sigma) for sigma in sigmas], axis=0)
    with pytest.raises(wl.WidelimitError, match="at most 100 deep"):
        sum(kernels)
    grouped, longest = sum(sum(kernels[at : at + 50]) for at in range(0, 300, 50)), sum(kernels[:101])
    assert_close(grouped(x), expected[-1], A)
    assert_close(longest.diag(x), expected[100].diagonal(), A)
    assert pickle.loads(pickle.dumps(longest)) == copy.deepcopy(longest) == eval(repr(longest), {"Rbf": wl.Rbf})
    model = clone(wl.KernelClassifier(longest, ridge=1, flips=True, store=tmp_path)).fit(x, y)
    wl.save(model, tmp_path / "model.wl")
    assert wl.load(tmp_path / "model.wl").kernel_ == longest
    assert np.array_equal(model.predict(x), y)


def test_what_is_no_kernel_and_no_number_is_left_to_python():
    for call in (lambda: A + "B", lambda: A * None, lambda: np.ones(2) * A):
        with pytest.raises(TypeError):
            call()


@pytest.mark.parametrize("factor", [1e-60, 1e60])
def test_a_factor_beyond_float32_on_features(factor):
    assert_close(np.asarray(wl.gram(factor * RANDOM, X)) / factor, columns(RANDOM)(X, X), RANDOM)


def test_multiples_keep_the_primal_form():
    assert wl.KernelRegressor(2 * RANDOM).fit(X, Y).feature_weights_.shape == (24, 1)
    x = RNG.standard_normal((200_000, 2))  # its entries would take 160 GB
    assert_close(wl.gram(B + 2 * B, x, memory="100MB") @ x, 3 * x @ (x.T @ x), B)


@pytest.mark.parametrize("shape", [(601,), (601, 590), (100, 3600), (3600, 100)])
def test_little_memory_beside_the_result_is_enough(shape):
    inputs = [RNG.standard_normal((count, 2)) for count in shape]
    kernel = (A + B) * (2 * C)
    tracemalloc.start()
    found = kernel(*inputs, memory="4MB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6
    a, b = inputs[0], inputs[-1]
    assert_close(found, (gaussian(a, b) + linear(a, b)) * 2 * gaussian(a, b, 9), kernel)


def test_sparse_samples():
    x = sparse.random_array((20, 500), density=0.01, random_state=0)
    plain = x.toarray()
    kernel, expected = 2 * A * B + linear, (2 * gaussian(plain, plain) + 1) * linear(plain, plain)
    assert_close(kernel(x), expected, kernel)
    head = wl.Composed(A + B, wl.Rff())
    assert_close(head(x), under_rff(lambda a, b: gaussian(a, b) + linear(a, b))(plain, plain), head)


def test_a_modules_several_inputs():
    module, pair = torch.nn.Bilinear(2, 3, 1, bias=False).double(), (RNG.random((9, 2)), RNG.random((9, 3)))
    one, expected = wl.EmpiricalKernel(module), linear(pair[0], pair[0]) * linear(pair[1], pair[1])
    kernel, expected = 2 * one + one * one, 2 * expected + expected**2
    assert_close(kernel(pair), expected, kernel)
    assert_close(kernel.diag(pair), expected.diagonal(), kernel)
    model = wl.KernelRegressor(kernel, ridge=1, fit_intercept=False).fit(pair, Y[:9])
    assert_close(
        model.predict(pair, return_std=True)[0], expected @ np.linalg.solve(expected + np.eye(9), Y[:9]), A, 100
    )


def test_parts_that_need_data_are_fitted(tmp_path):
    kernel, expected = A + 2 * wl.Composed(PATCHES, wl.Rff()), A + 2 * wl.Composed(FITTED, wl.Rff())
    with pytest.raises(wl.WidelimitError, match="no filters yet"):
        kernel(X)
    assert kernel.fit(X) == wl.KernelRegressor(kernel, store=tmp_path).fit(X, Y).kernel_ == expected != kernel
    assert wl.KernelRegressor(expected).fit(NEW, Y[:7]).kernel_ is expected


def test_nested_settings():
    model = wl.KernelRegressor(A + 2 * (B * C))
    assert model.get_params()["kernel__second__kernel__second__sigma"] == 9
    assert model.set_params(kernel__first__sigma=1, kernel__second__factor=3).kernel == wl.Rbf(1) + 3 * (B * C)
    with pytest.raises(wl.WidelimitError, match="greater than 0"):
        model.set_params(kernel__second__factor=0)


@pytest.mark.parametrize("order", [1, -1])
def test_a_sum_takes_a_term_from_the_store(tmp_path, order):
    wl.gram(CountingKernel(), X, store=tmp_path).compute()
    counted = CountingKernel()
    found = np.asarray(wl.gram(operator.add(*[counted, A][::order]), X, store=tmp_path))
    assert_close(found, gaussian(X, X, 2) + gaussian(X, X), A)
    assert counted.entries == 0


def test_what_a_subclass_overrides_is_used_everywhere():
    class Doubled(wl.Rbf):
        def __call__(self, x1, x2=None, **options):
            return 2 * super().__call__(x1, x2, **options)

        def diag(self, x):
            return 2 * super().diag(x)

    class Shifted(wl.Standardize):
        def transform(self, x):
            return super().transform(x) + 1

    x = (X - X.mean()) / X.std() + 1
    kernel, expected = Doubled(5) * B, 2 * gaussian(x, x) * linear(x, x)
    assert_close(np.asarray(wl.gram(kernel, X, preprocess=Shifted())), expected, kernel)
    assert_close(kernel.diag(x), expected.diagonal(), kernel)


def test_a_subclass_gets_floats_and_keeps_what_it_returns():
    kept = np.ones((30, 30), np.float32)

    class Constant(wl.Rbf):
        def __call__(self, x1, x2=None, **options):
            return kept

        def diag(self, x, scale=1, *, progress=None):
            return list((x * x).sum(axis=1))

    assert [(2 * Constant(1))(X).dtype, kept.max()] == [np.float64, 1]
    assert (2 * Constant(1)).diag(np.array([[200]], np.uint8)) == 80_000


def test_columns_that_a_subclass_adds_are_used():
    class Doubled(wl.Rbf):
        def __call__(self, x1, x2=None, **options):
            return 4 * B(x1, x2)

        def transform(self, x):
            return 2 * x

    x = X[:, 0, :2, 0]
    weights = wl.solve(wl.gram(Doubled(1), x), Y, ridge=1).weights
    np.testing.assert_allclose(weights, np.linalg.solve(4 * x.T @ x + np.eye(2), 2 * x.T @ Y))


class Proxy:
    def __init__(self, kernel):
        self.kernel = kernel

    def __call__(self, x1, x2=None):
        return self.kernel(x1, x2)

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "kernel"), name)


@pytest.mark.parametrize(
    "kernel", [NEURAL, RANDOM, PATCHES, wl.EmpiricalKernel(MODULE)], ids=lambda k: type(k).__name__
)
def test_a_proxy_has_the_capabilities_of_its_kernel(kernel, tmp_path):
    plain = wl.KernelClassifier(kernel, flips=True, store=tmp_path).fit(X, Y)
    stored = set(tmp_path.rglob("*"))
    model = wl.KernelClassifier(Proxy(kernel), flips=True, store=tmp_path).fit(X, Y)
    assert (model.flips_, set(tmp_path.rglob("*"))) == (plain.flips_, stored)
    np.testing.assert_allclose(model.decision_function(NEW), plain.decision_function(NEW), atol=1e-6)
