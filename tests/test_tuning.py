"""The marginal likelihood, the joint posterior, and tuning by the former."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from counting import CountingKernel
from peaks import with_peak
from scipy import optimize, sparse, stats
from scipy.linalg import null_space
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, DotProduct, WhiteKernel
from sklearn.model_selection import GridSearchCV

import widelimit as wl
from widelimit.estimators.likelihood import Observed

RNG = np.random.default_rng(0)
X, Z, WEIGHTS = RNG.standard_normal((60, 3)), RNG.standard_normal((9, 3)), RNG.uniform(0.2, 3, 60)
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.2 * RNG.standard_normal(60) + 1
TWO = np.column_stack([Y, 1e3 * (X[:, 2] ** 2 + 0.3 * RNG.standard_normal(60))])
IMAGES, LABELS = load_digits().images[:50, 1:7, 1:7, None] / 16, load_digits().target[:50] % 3
RBF_KERNEL, RANDOM = wl.Rbf(1.5), wl.RandomFeatures(wl.mlp(1), 12, last_width=4)


def density(matrix, y, ridge, weights=1.0, intercept=True):
    """Of the contrasts of y, which no intercept changes. The ones' own length is the measure of its flat prior."""
    basis = null_space(np.ones((1, len(y)))) if intercept else np.eye(len(y))
    cov, total = basis.T @ (matrix + np.eye(len(y)) * ridge / weights) @ basis, 0
    for column in (basis.T @ y.reshape(len(y), -1)).T:
        scale = column @ np.linalg.solve(cov, column) / len(column)
        total += stats.multivariate_normal(cov=scale * cov).logpdf(column) - intercept * np.log(len(y)) / 2
    return total


def test_the_likelihood_and_the_covariance_are_those_of_scikit_learn():
    model = wl.KernelRegressor(RBF_KERNEL, ridge=0.1, fit_intercept=False).fit(X, Y)
    scale = model.scale_[0] ** 2
    peer = GaussianProcessRegressor(scale * RBF(1.5) + WhiteKernel(0.1 * scale), alpha=0, optimizer=None).fit(X, Y)
    assert model.log_marginal_likelihood_ == pytest.approx(peer.log_marginal_likelihood_value_, rel=1e-10)
    for found, expected in zip(model.predict(Z, return_cov=True), peer.predict(Z, return_cov=True), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-10)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("solver", [None, wl.ConjugateGradient()], ids=repr)
@pytest.mark.parametrize("kernel", [RBF_KERNEL, wl.Linear(), RANDOM], ids=["dual", "primal", "features"])
def test_the_likelihood_with_weights_copies_and_several_targets(kernel, solver, intercept, tmp_path):
    x = np.vstack([X[:55], X[:5]])
    model = wl.KernelRegressor(kernel, ridge=0.3, solver=solver, fit_intercept=intercept).fit(X, Y)
    assert model.log_marginal_likelihood_  # the next fit must forget it
    wl.save(model.fit(x, TWO, WEIGHTS), tmp_path / "model.wl")
    expected = pytest.approx(density(kernel(x), TWO, 0.3, WEIGHTS, intercept), rel=1e-7)
    assert model.log_marginal_likelihood_ == expected
    assert wl.load(tmp_path / "model.wl").log_marginal_likelihood_ == expected


@pytest.mark.parametrize("solver", [None, wl.ConjugateGradient()], ids=repr)
def test_a_classifiers_likelihood_is_that_of_the_system_that_it_solves(solver):
    one_hot, mirrors = np.eye(3)[LABELS], IMAGES[:, :, ::-1]
    folded, doubled = (
        wl.KernelClassifier(kernel, ridge=0.2, flips=True, solver=solver).fit(IMAGES, LABELS).log_marginal_likelihood_
        for kernel in (wl.Rbf(2), CountingKernel())
    )
    assert folded == pytest.approx(density(wl.Rbf(2)(IMAGES) + wl.Rbf(2)(IMAGES, mirrors), one_hot, 0.2))
    assert doubled == pytest.approx(density(wl.Rbf(2)(np.vstack([IMAGES, mirrors])), np.vstack([one_hot] * 2), 0.2))


def test_looking_at_a_model_does_not_compute_its_likelihood():
    model = wl.KernelRegressor(CountingKernel(), ridge=0.3, solver=wl.ConjugateGradient()).fit(X, Y)
    model.kernel_.entries = 0
    dir(model), model._repr_html_()
    assert not model.kernel_.entries
    assert model.log_marginal_likelihood_ == pytest.approx(density(wl.Rbf(2)(X), Y, 0.3))
    once = model.kernel_.entries
    assert model.log_marginal_likelihood_
    assert model.kernel_.entries == once > 0


def test_where_there_is_no_likelihood():
    model = wl.KernelRegressor(RBF_KERNEL, ridge=0.3)
    assert not hasattr(model, "log_marginal_likelihood_")
    assert (
        model.fit(X, np.full(60, 0.1)).log_marginal_likelihood_
        is model.fit(X[:1], [2]).log_marginal_likelihood_
        is None
    )
    huge = model.fit(X, np.column_stack([1e140 * Y, np.ones(60)])).log_marginal_likelihood_
    assert huge == pytest.approx(density(RBF_KERNEL(X), Y, 0.3) - 59 * np.log(1e140))
    with pytest.warns(wl.SingularMatrixWarning):
        assert wl.KernelRegressor(wl.Linear(), ridge=0).fit(X, Y).log_marginal_likelihood_ is None


@pytest.mark.parametrize(
    ("kernel", "memory"), [(RBF_KERNEL, None), (RBF_KERNEL, 110_000), (RANDOM, None), (CountingKernel(), None)]
)
def test_the_covariance_is_that_of_a_process_with_a_vague_intercept(kernel, memory):
    model = wl.KernelRegressor(kernel, ridge=0.3).fit(X, TWO, WEIGHTS)
    model = pickle.loads(pickle.dumps(model)).set_params(memory=memory)
    prior = kernel(*[np.vstack([Z, X])] * 2) + 1e7
    unit = prior[:9, :9] - prior[:9, 9:] @ np.linalg.solve(prior[9:, 9:] + np.diag(0.3 / WEIGHTS), prior[9:, :9])
    for noise in (False, True):
        (mean, cov), (same, std) = (model.predict(Z, not joint, joint, noise=noise) for joint in (True, False))
        np.testing.assert_allclose(cov / model.scale_**2, np.dstack([unit + noise * 0.3 * np.eye(9)] * 2), atol=2e-6)
        np.testing.assert_allclose(cov.diagonal().T, std**2, rtol=1e-9)
        np.testing.assert_allclose(mean, same)
        assert np.array_equal(cov, cov.swapaxes(0, 1))


@pytest.mark.parametrize("noise", [False, True])
def test_draws_have_the_posteriors_moments(noise):
    model, new = wl.KernelRegressor(RBF_KERNEL, ridge=0.1).fit(X, TWO), Z[[0, 1, 2, 2]]
    draws, (mean, cov) = model.sample(new, 40_000, noise=noise), model.predict(new, return_cov=True, noise=noise)
    for at in range(2):
        size = cov[..., at].max()
        np.testing.assert_allclose(draws[..., at].mean(axis=1), mean[:, at], atol=0.02 * np.sqrt(size))
        np.testing.assert_allclose(np.cov(draws[..., at]), cov[..., at], atol=0.03 * size)
    assert abs(np.corrcoef(draws[0].T)[0, 1]) < 0.02
    first, again, other = (model.fit(X, Y).sample(Z, 2, seed=seed) for seed in (1, 1, 2))
    assert first.shape == (9, 2)
    assert np.array_equal(first, again)
    assert not np.allclose(first, other)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.predict(Z, return_std=True, return_cov=True), "not both"),
        (lambda model: model.sample(Z, 0), "count must be a whole number"),
        (lambda model: model.sample(Z, 1, seed=-1), "seed must be a whole number"),
        (lambda model: model.sample(Z, 10**12), "allow more memory"),
        (lambda model: model.set_params(memory="50MB").predict(np.zeros((5000, 3)), False, True), "allow more memory"),
        (lambda model: model.set_params(kernel="precomputed").fit(X @ X.T, Y).sample(Z @ X.T, 1), "covariance needs"),
        (lambda model: model.set_params(tune="yes").fit(X, Y), "tune must be True, False or a number of samples"),
        (lambda model: model.set_params(tune=1).fit(X, Y), "at least 10"),
        (lambda model: model.set_params(kernel__net__w_std=1), "not a setting"),
        (lambda model: model.set_params(kernel=wl.Kernel(wl.mlp(1)), kernel__net__w_std=np.ones(2)), "w_std must"),
        (lambda model: model.set_params(kernel=None, kernel__net__b_std=-1), "b_std must be at least 0"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(wl.WidelimitError, match=message):
        call(wl.KernelRegressor(RBF_KERNEL).fit(X, Y))


@pytest.mark.parametrize("centred", [True, False])
def test_the_slopes_are_those_of_the_density(centred):
    def value(point):
        return density(RBF_KERNEL(X) + point[1] * X @ X.T, TWO, 0.3 * np.exp(point[0]), WEIGHTS, centred)

    observed = Observed(TWO, WEIGHTS, centred)
    at = observed.factored(RBF_KERNEL(X), 0.3)
    assert at.log_likelihood == pytest.approx(value([0, 0]))
    assert observed.by_ridge(RBF_KERNEL(X), np.array([0.3])) == pytest.approx([value([0, 0])])
    expected = [(value(step) - value(-step)) / 2e-6 for step in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(observed.slopes(at, 0.3, [X @ X.T])[0], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "peers"),
    [
        *((wl.Rbf(sigma), 1 * RBF()) for sigma in (1e-6, 1, 1e6)),
        (wl.Rbf(0.01) + 100 * wl.Linear(), 1 * RBF() + 1 * DotProduct(0, "fixed")),
        (wl.Rbf(50) * (wl.Linear() + wl.Rbf(1e-2)), RBF(3) * (DotProduct(0, "fixed") + RBF()) * ConstantKernel()),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_from_a_poor_start_it_reaches_scikit_learns_likelihood_from_a_good_one(kernel, peers):
    model = wl.KernelRegressor(kernel, tune=True, fit_intercept=False).fit(X, Y)
    peer = GaussianProcessRegressor(peers + WhiteKernel(0.1), alpha=0).fit(X, Y)
    assert model.log_marginal_likelihood_ > peer.log_marginal_likelihood_value_ - 1e-3
    assert model.log_marginal_likelihood_ == pytest.approx(density(model.kernel_(X), Y, model.ridge_, 1.0, False))


def test_the_top_with_an_intercept_weights_and_repeated_measurements():
    x = np.vstack([X[:50], X[:10]])
    y = np.sin(x[:, :2] + x[:, 2:]) * [1, 50] + np.random.default_rng(1).normal(7, [0.1, 5], (60, 2))
    model = wl.KernelRegressor(wl.Rbf(100), ridge=1e4, tune=True).fit(x, y, WEIGHTS)
    top = optimize.minimize(lambda at: -density(wl.Rbf(np.exp(at[0]))(x), y, np.exp(at[1]), WEIGHTS), [0.5, -3])
    np.testing.assert_allclose([model.kernel_.sigma, model.ridge_], np.exp(top.x), rtol=0.01)


def test_exact_copies_count_as_weights():
    copies = wl.KernelRegressor(RBF_KERNEL, tune=True).fit(np.vstack([X, X[:20]]), np.r_[Y, Y[:20]])
    weighted = clone(copies).fit(X, Y, 1 + (np.arange(60) < 20))
    assert (copies.kernel_, copies.ridge_) == (weighted.kernel_, pytest.approx(weighted.ridge_))


@pytest.mark.parametrize(("activation", "kind"), [(wl.Relu(), "ntk"), (wl.Erf(), "nngp"), (wl.LeakyRelu(0), "nngp")])
def test_a_network_with_no_biases_beats_a_grid(activation, kind):
    def kernel(w_std, b_std):
        return wl.Kernel(wl.mlp(1, activation=activation, w_std=w_std, b_std=b_std), kind=kind)

    grid = itertools.product(np.geomspace(0.3, 5, 10), np.geomspace(0.01, 5, 10))
    observed, ridges = Observed(Y[:, None], np.ones(60), True), np.geomspace(1e-6, 1e3, 200)
    best = max(observed.by_ridge(kernel(*point)(X), ridges).max() for point in grid)
    assert wl.KernelRegressor(kernel(0.1, 0), tune=True).fit(X, Y).log_marginal_likelihood_ > best


@pytest.mark.parametrize("composed", [False, True])
def test_branches_that_must_be_alike_are_tuned_as_the_one_branch_that_they_equal(composed):
    def tuned(first):
        net = wl.Serial(first, wl.Erf())
        kernel = wl.Composed(wl.Linear(), net) if composed else wl.Kernel(net, kind="nngp")
        return wl.KernelRegressor(kernel, tune=True).fit(X, Y)

    branch = wl.Serial(wl.Dense(4, w_std=0.3), wl.Gaussian(1, -2), wl.Dense(4)) if composed else wl.Dense(4, w_std=0.3)
    joined, single = tuned(wl.Concat(branch, branch)), tuned(branch)
    assert joined.log_marginal_likelihood_ == pytest.approx(single.log_marginal_likelihood_, abs=0.01)


def test_a_float32_kernel_reaches_the_top_of_its_float64_form():
    net = wl.Serial(wl.Conv(4, w_std=0.5), wl.Erf(), wl.AvgPool(2), wl.Flatten(), wl.Dense(1))
    quick, exact = (wl.Kernel(net, kind="nngp", engine=engine) for engine in ("cpu", "reference"))
    assert quick.precision > 1e-7 > exact.precision
    x, y = IMAGES[:24, 1:5, 1:5], LABELS[:24]
    found, top = (wl.KernelClassifier(one, tune=True).fit(x, y).log_marginal_likelihood_ for one in (quick, exact))
    assert found == pytest.approx(top, abs=0.02)


MODULE = torch.nn.Linear(3, 1).double()
SEQUENCES = [row[: 2 + at % 2, None] for at, row in enumerate(X)]
KINDS = {
    "network": (wl.Kernel(wl.mlp(1)), X),
    "no settings": (wl.Linear(), X),
    "precomputed": ("precomputed", RBF_KERNEL(X).astype(np.float32)),
    "sparse": (wl.Rbf(0.1), sparse.csr_array(X)),
    "composed": (wl.Composed(wl.Linear(), wl.Rff(30)), X),
    "features": (RANDOM, X),
    "overflowing": (wl.Kernel(wl.mlp(1, activation=wl.Gaussian(1, 0.01)), kind="nngp") + wl.Linear(), X),
    "a user's": (CountingKernel() + 50 * wl.Rbf(0.1), X),
    "a module's": (wl.EmpiricalKernel(MODULE) * wl.Rbf(0.1), X),
    "unequal": (wl.Kernel(wl.Serial(wl.Dense(4), wl.GlobalAvgPool(), wl.Dense(1))), SEQUENCES),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_tuned_model_is_the_plain_one_at_better_settings(name, tmp_path):
    kernel, x = KINDS[name]
    model, plain = (wl.KernelRegressor(kernel, ridge=30.0, tune=tune).fit(x, Y) for tune in (True, False))
    assert (model.kernel, model.ridge) == (kernel, 30.0)
    assert model.log_marginal_likelihood_ > plain.log_marginal_likelihood_ + 1
    others = [wl.KernelRegressor(model.kernel_, ridge=model.ridge_).fit(x, Y)]
    if not name.startswith("a "):
        wl.save(model, tmp_path / "model.wl")
        others += [loaded := wl.load(tmp_path / "model.wl"), clone(loaded).fit(x, Y)]
    for other in others:
        assert (other.kernel_, other.ridge_) == (model.kernel_, model.ridge_)
        assert other.log_marginal_likelihood_ == model.log_marginal_likelihood_
        np.testing.assert_allclose(other.predict(x[:5]), model.predict(x[:5]))


def test_a_classifier_tunes_its_folded_and_preprocessed_kernel_and_stores_only_the_result(tmp_path):
    options = {"flips": True, "preprocess": wl.Standardize()}
    model = wl.KernelClassifier(wl.Rbf(0.01), tune=True, store=tmp_path, **options).fit(IMAGES, LABELS)
    assert (model.flips_, len(list(tmp_path.glob("*/manifest.json")))) == ("folded", 1)
    for wider, larger in ((1.05, 1), (0.95, 1), (1, 1.2)):
        near = wl.KernelClassifier(wl.Rbf(model.kernel_.sigma * wider), ridge=model.ridge_ * larger, **options)
        assert near.fit(IMAGES, LABELS).log_marginal_likelihood_ < model.log_marginal_likelihood_


def test_constant_targets_and_one_sample_leave_the_kernel_as_it_is():
    for x, y in ((X, np.full(60, 0.1)), (X[:1], Y[:1])):
        model = wl.KernelRegressor(RBF_KERNEL, tune=True).fit(x, y)
        assert model.kernel_ is RBF_KERNEL
        np.testing.assert_allclose(model.predict(Z), y[0])


def test_many_samples_are_tuned_on_as_few_as_are_asked_for_or_fit_in_memory():
    x = np.random.default_rng(2).uniform(-3, 3, (700, 1))
    y = np.sin(3 * x[:, 0]) + 0.1 * np.random.default_rng(3).standard_normal(700)
    sizes = set()

    def zero(a, b):
        sizes.add(len(a))
        return np.zeros((len(a), len(b)))

    asked = wl.KernelRegressor(wl.Rbf(100) + zero, tune=450).fit(x, y)
    assert {400, 450} <= sizes
    assert max(sizes - {700}) == 450
    small, peak = with_peak(lambda: wl.KernelRegressor(wl.Rbf(100), tune=True, memory="8MB").fit(x, y))
    assert peak < 8e6
    for model in (asked, small):
        assert np.abs(model.predict(x) - np.sin(3 * x[:, 0])).max() < 0.1
        assert model.scale_[0] * np.sqrt(model.ridge_) == pytest.approx(0.1, rel=0.1)


def test_a_subsample_that_shows_no_noise_gives_no_vanishing_ridge():
    x, y = load_digits(return_X_y=True)
    whole, part = (wl.KernelClassifier(wl.Rbf(10), tune=100).fit(x[:count], y[:count]) for count in (100, 150))
    assert whole.ridge_ < 1e-5 < part.ridge_ < 0.1


def test_noise_that_only_the_last_stage_can_see():
    """A few close pairs show it. Without them the best ridge is 0, where the likelihood has no slope."""
    rng, late = np.random.default_rng(0), np.random.default_rng(0).permutation(420)[400:]
    x = rng.standard_normal((420, 30))
    x[late[:10]] = x[late[10:]] + 0.2 * rng.standard_normal((10, 30))
    y = np.linalg.cholesky(wl.Rbf(4)(x)) @ rng.standard_normal(420)
    y[late] += 0.4 * rng.standard_normal(20)
    observed, ridges = Observed(y[:, None], np.ones(420), True), np.geomspace(1e-6, 10, 100)
    best = max(observed.by_ridge(wl.Rbf(sigma)(x), ridges).max() for sigma in np.geomspace(3, 6, 8))
    assert wl.KernelRegressor(wl.Rbf(4), tune=True).fit(x, y).log_marginal_likelihood_ > best


def test_a_search_sets_every_layers_scales():
    def net(w_std, b_std):
        block = wl.Residual(wl.Relu(), wl.Dense(4, w_std=w_std, b_std=b_std))
        return wl.Serial(wl.Dense(4, w_std=w_std, b_std=b_std), block)

    mixed = wl.Serial(wl.Dense(4, w_std=3), net(1, 0).layers[1])
    model = wl.KernelRegressor(wl.Kernel(mixed), ridge=0.1)
    assert (model.get_params()["kernel__net__w_std"], model.get_params()["kernel__net__b_std"]) == (None, 0)
    assert clone(model).set_params(**model.get_params()).kernel.net == mixed
    search = GridSearchCV(model, {"kernel__net__w_std": [0.1, 1], "kernel__net__b_std": [0.5]}, cv=2).fit(X, Y)
    assert search.best_estimator_.kernel_ == wl.Kernel(net(1, 0.5))
    in_a_sum = wl.KernelRegressor(RBF_KERNEL + wl.Kernel(mixed)).set_params(kernel__net__w_std=2)
    assert in_a_sum.kernel == RBF_KERNEL + wl.Kernel(net(2, 0))
    assert wl.KernelClassifier().set_params(kernel__net__b_std=1).kernel == wl.Kernel(wl.mlp(3, b_std=1))
