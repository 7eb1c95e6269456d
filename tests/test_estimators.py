import math
import pickle

import numpy as np
import pytest
from architectures import relative_error
from counting import CountingKernel
from sklearn.base import BaseEstimator, clone
from sklearn.datasets import load_digits
from sklearn.frozen import FrozenEstimator
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import widelimit as wl

RNG = np.random.default_rng(0)
X, Z = RNG.standard_normal((60, 3)), RNG.standard_normal((9, 3))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.2 * RNG.standard_normal(60) + 5
WEIGHTS = RNG.uniform(0.2, 3, 60)
RBF_KERNEL = wl.Rbf(1.5)
DIGITS, LABELS = load_digits().images[..., None] / 16, load_digits().target
SOLVERS = [None, wl.ConjugateGradient(tol=1e-11, rank=10), wl.Boosting(25, tol=1e-11)]


@parametrize_with_checks([wl.KernelRegressor(), wl.KernelClassifier(), wl.ZCA(), wl.Standardize()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("solver", [*SOLVERS, wl.GradientFlow()], ids=repr)
def test_matches_kernel_ridge(solver, weights):
    model = wl.KernelRegressor(RBF_KERNEL, ridge=0.3, solver=solver, fit_intercept=False).fit(X, Y, weights)
    peer = KernelRidge(alpha=0.3, kernel="rbf", gamma=1 / 4.5).fit(X, Y, weights)
    np.testing.assert_allclose(model.predict(Z), peer.predict(Z), rtol=1e-8)


@pytest.mark.parametrize("weights", [None, WEIGHTS, WEIGHTS * (WEIGHTS > 1)])
@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
def test_the_intercept_is_not_penalized(solver, weights):
    model = wl.KernelRegressor(wl.Linear(), ridge=7, solver=solver).fit(X + 10, Y, weights)
    np.testing.assert_allclose(model.predict(Z), Ridge(7).fit(X + 10, Y, weights).predict(Z), rtol=1e-8)


def test_singular_matrix_at_ridge_zero():
    x = [[1, 0], [1, 0], [0, 1]]
    for intercept in (False, True):
        with pytest.warns(wl.SingularMatrixWarning):
            model = wl.KernelRegressor(wl.Linear(), ridge=0, fit_intercept=intercept).fit(x, [0, 2, 5])
        np.testing.assert_allclose(model.predict(x), [1, 1, 5])


def test_a_flow_has_no_ridge_and_starts_from_the_mean():
    model = wl.KernelRegressor(RBF_KERNEL, solver=wl.GradientFlow(2.0)).fit(X, Y)
    values, vectors = np.linalg.eigh(RBF_KERNEL(X))
    expected = Y.mean() + vectors @ (-np.expm1(-2 * values) * (vectors.T @ (Y - Y.mean())))
    assert model.ridge_ == 0
    np.testing.assert_allclose(model.predict(X), expected)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weights", [np.ones(60), WEIGHTS])
def test_the_automatic_ridge_has_the_least_leave_one_out_error(intercept, weights):
    matrix = RBF_KERNEL(X)

    def refitted_error(ridge):
        total = 0
        for left_out in range(60):
            rest = np.arange(60) != left_out
            system = np.block(
                [[matrix[rest][:, rest] + np.diag(ridge / weights[rest]), np.ones((59, 1))], [np.ones(59), 0]]
            )
            size = 59 + intercept
            coef = np.linalg.solve(system[:size, :size], np.append(Y[rest], 0)[:size])
            total += weights[left_out] * (np.append(matrix[left_out, rest], 1)[:size] @ coef - Y[left_out]) ** 2
        return total

    ridge = wl.KernelRegressor(RBF_KERNEL, fit_intercept=intercept).fit(X, Y, weights).ridge_
    assert refitted_error(ridge) < 1.01 * min(map(refitted_error, np.geomspace(1e-6, 100, 40)))


def test_duplicates_do_not_drive_the_automatic_ridge_to_zero():
    once, twice = (wl.KernelRegressor(RBF_KERNEL).fit(np.tile(X, (n, 1)), np.tile(Y, n)) for n in (1, 2))
    np.testing.assert_allclose(twice.predict(Z), once.predict(Z))


def test_beyond_one_eigendecomposition_the_ridge_comes_from_a_subsample(monkeypatch):
    x = RNG.uniform(-3, 3, (1200, 1))
    y = np.sin(2 * x[:, 0]) + 0.3 * RNG.standard_normal(1200)
    monkeypatch.setattr("widelimit.planning.fit.LARGEST_RIDGE_SEARCH", 200)
    for model in (wl.KernelRegressor(wl.Rbf(0.5)), wl.KernelRegressor(wl.Rbf(0.5), memory="3MB")):
        assert np.std(model.fit(x, y).predict(x) - np.sin(2 * x[:, 0])) < 0.05


@pytest.mark.parametrize("memory", [None, "45kB"])
@pytest.mark.parametrize("intercept", [False, True])
def test_error_bars_match_a_gaussian_process(intercept, memory):
    """A constant kernel of huge variance is an unpenalized intercept."""
    x = np.concatenate([X[:55], X[:5]])  # five samples were measured twice
    covariance = RBF(1.5) + ConstantKernel(1e7 if intercept else 1e-20)
    peer = GaussianProcessRegressor(covariance, alpha=0.3 / WEIGHTS, optimizer=None).fit(x, Y)
    scale = math.sqrt(Y @ peer.alpha_ / (60 - intercept))
    mean, std = peer.predict(Z, return_std=True)
    model = wl.KernelRegressor(RBF_KERNEL, ridge=0.3, fit_intercept=intercept).fit(x, Y, WEIGHTS)
    model = pickle.loads(pickle.dumps(model)).set_params(memory=memory)
    np.testing.assert_allclose(model.predict(Z, return_std=True, noise=False), [mean, scale * std], rtol=1e-5)
    np.testing.assert_allclose(model.predict(Z, return_std=True)[1], scale * np.sqrt(std**2 + 0.3), rtol=1e-5)


def test_error_bars_follow_the_units_and_shape_of_y_but_not_its_offset():
    def fitted(y):
        model = wl.KernelRegressor(RBF_KERNEL).fit(X, y)
        return (*model.predict(Z, return_std=True), model.ridge_)

    mean, std, ridge = fitted(Y)
    for y, expected in (
        (Y + 1000, (mean + 1000, std, ridge)),
        (1000 * Y, (1000 * mean, 1000 * std, ridge)),
        (Y[:, None], (mean[:, None], std[:, None], ridge)),
        (np.outer(Y, [1, -2]), (np.outer(mean, [1, -2]), np.outer(std, [1, 2]), ridge)),
    ):
        for actual, wanted in zip(fitted(y), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-9, strict=True)


def test_error_bars_do_not_compute_the_training_matrix_again():
    kernel = CountingKernel()
    model = wl.KernelRegressor(kernel).fit(X, Y)
    kernel.entries = 0
    model.predict(Z, return_std=True)
    assert kernel.entries == 9 * 60


def test_precomputed_equals_the_kernel_also_in_cross_validation():
    direct, precomputed = wl.KernelRegressor(RBF_KERNEL), wl.KernelRegressor("precomputed")
    np.testing.assert_allclose(cross_val_score(precomputed, RBF_KERNEL(X), Y), cross_val_score(direct, X, Y))
    weights = WEIGHTS * (WEIGHTS > 1)
    expected = direct.fit(X, Y, weights).predict(Z)
    np.testing.assert_allclose(precomputed.fit(RBF_KERNEL(X), Y, weights).predict(RBF_KERNEL(Z, X)), expected)


def test_searching_a_kernels_settings_in_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), wl.KernelRegressor(wl.Rbf(9)))
    search = GridSearchCV(pipeline, {"kernelregressor__kernel__sigma": [0.01, 1.5]}, cv=3).fit(X, Y)
    assert search.best_estimator_[-1].kernel_ == wl.Rbf(1.5)
    with pytest.raises(wl.WidelimitError, match="kernel__gamma"):
        wl.KernelRegressor(RBF_KERNEL).set_params(kernel__gamma=1)


def test_a_setting_reaches_the_one_part_of_a_kernel_that_has_it():
    def with_settings(kernel, /, **settings):
        return wl.KernelRegressor(kernel).set_params(**settings).kernel

    kernel = 2 * wl.Rbf(9) + wl.Linear()
    assert with_settings(kernel, kernel__sigma=1, kernel__factor=3) == 3 * wl.Rbf(1) + wl.Linear()
    assert with_settings(kernel, kernel__second=wl.Rbf(5), kernel__second__sigma=4) == 2 * wl.Rbf(9) + wl.Rbf(4)
    assert with_settings(wl.Composed(kernel, wl.Relu()), kernel__kernel__sigma=1).kernel == 2 * wl.Rbf(1) + wl.Linear()
    assert with_settings(kernel, **wl.KernelRegressor(kernel).get_params()) is kernel
    search = GridSearchCV(wl.KernelRegressor(wl.Rbf(9) * wl.Kernel(wl.mlp(1))), {"kernel__sigma": [0.01, 3]}, cv=3)
    assert search.fit(X, Y).best_estimator_.kernel_.first == wl.Rbf(3)
    with pytest.raises(wl.WidelimitError, match="kernel__first__first__sigma or kernel__second__sigma"):
        with_settings(wl.Rbf(1) * wl.Linear() + wl.Rbf(2), kernel__sigma=3)
    with pytest.raises(wl.WidelimitError, match="kernel__second__sigma is not a setting"):
        with_settings(kernel, kernel__second__sigma=3)


@pytest.mark.parametrize("kind", [wl.KernelRegressor, wl.KernelClassifier, wl.AutoClassifier])
def test_a_subclass_may_have_settings_of_its_own(kind):
    class Labelled(kind):
        def __init__(self, label="mine"):
            super().__init__(ridge=2)
            self.label = label

    assert clone(Labelled("yours")).fit(X[:9], Y[:9] > 5).ridge_ == 2


@pytest.mark.parametrize("ridge", ["auto", 1.0])
def test_probabilities_are_calibrated(ridge):
    x = RNG.standard_normal((6000, 2))
    truth = 1 / (1 + np.exp(-2 * x[:, 0]))
    model = wl.KernelClassifier(wl.Rbf(3), ridge=ridge).fit(x[:1000], (RNG.random(6000) < truth)[:1000])
    assert np.abs(model.predict_proba(x[1000:])[:, 1] - truth[1000:]).mean() < 0.04


@pytest.mark.filterwarnings("ignore::widelimit.SingularMatrixWarning")
@pytest.mark.parametrize("ridge", [0, "auto"])
@pytest.mark.parametrize("kind", ["nngp", "ntk"])
def test_the_two_engines_predict_alike_even_with_duplicates(kind, ridge):
    x, y = np.concatenate([DIGITS[:50], DIGITS[:10]]), np.concatenate([LABELS[:55], LABELS[5:10]])
    cpu, reference = (
        wl.KernelClassifier(wl.Kernel(wl.myrtle(5), kind=kind, engine=engine), ridge=ridge)
        .fit(x, y)
        .decision_function(DIGITS[100:120])
        for engine in ("cpu", "reference")
    )
    assert relative_error(cpu, reference) < 1e-3


@pytest.mark.parametrize(
    ("kernel", "width", "step", "route"),
    [
        (wl.Kernel(wl.myrtle(5), kind="nngp"), 8, wl.ZCA(eps=1e-2), "folded"),
        (wl.Kernel(wl.myrtle(5), kind="nngp"), 7, None, "doubled"),  # its pool drops the last column
        (wl.Kernel(wl.Serial(wl.Conv(4, 2), wl.Relu(), wl.Flatten())), 8, None, "doubled"),  # padded on one side
        (wl.Kernel(wl.Serial(wl.Conv(4, stride=2), wl.Relu(), wl.Flatten())), 7, wl.Standardize(), "folded"),
        (wl.Kernel(wl.Serial(wl.Conv(4, stride=2), wl.Relu(), wl.Flatten())), 8, None, "doubled"),
        (wl.Rbf(30), 8, wl.ZCA(eps=1e-2).fit(DIGITS[:200]), "doubled"),
        (CountingKernel(), 8, None, "doubled"),
    ],
)
def test_flips_equal_training_on_the_mirror_images(kernel, width, step, route):
    x, y, new = DIGITS[:40, :, :width], LABELS[:40], DIGITS[40:50, :, :width]
    model = wl.KernelClassifier(kernel, ridge=0.01, preprocess=step, flips=True).fit(x, y, WEIGHTS[:40])
    explicit = wl.KernelClassifier(kernel, ridge=0.01, preprocess=step)
    explicit.fit(np.concatenate([x, x[:, :, ::-1]]), np.tile(y, 2), np.tile(WEIGHTS[:40], 2))
    assert model.flips_ == route
    assert len(model.dual_coef_) == {"folded": 40, "doubled": 80}[route]
    assert relative_error(model.decision_function(new), explicit.decision_function(new)) < 1e-3


@pytest.mark.parametrize(
    ("model", "x", "y", "message"),
    [
        (wl.KernelRegressor(), X, Y[:5], "60 samples and y has 5"),
        (wl.KernelRegressor(), X, np.where(Y > 6, np.nan, Y), "y contains NaN"),
        (wl.KernelRegressor(), np.where(X > 2, np.inf, X), Y, "X contains infinity"),
        (wl.KernelRegressor(ridge=-1), X, Y, "at least 0"),
        (wl.KernelRegressor(ridge="best"), X, Y, "auto"),
        (wl.KernelRegressor(solver="cg"), X, Y, "ConjugateGradient"),
        (wl.KernelRegressor(wl.mlp(2)), X, Y, r"Kernel\(net\)"),
        (wl.KernelRegressor(preprocess="zca"), X, Y, r"ZCA\(\)"),
        (wl.KernelRegressor(memory="lots"), X, Y, "2GB"),
        (wl.KernelRegressor(memory="1kB"), X, Y, "needs"),
        (wl.KernelRegressor("precomputed"), X, Y, "square"),
        (wl.KernelClassifier(), X, np.ones(60), "one class"),
        (wl.KernelClassifier(), X, Y, "continuous"),
        (wl.KernelClassifier(flips=True), X, Y > 5, "needs images"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_the_model_unfitted(model, x, y, message):
    with pytest.raises(wl.WidelimitError, match=message):
        model.fit(x, y)
    assert not [name for name in vars(model) if name.endswith("_")]


@pytest.mark.filterwarnings("ignore::widelimit.SingularMatrixWarning")
@pytest.mark.parametrize("solver", [None, wl.GradientFlow()], ids=repr)
def test_error_bars_at_ridge_zero_are_those_of_least_squares(solver):
    weights, (squares,), *_ = np.linalg.lstsq(X, Y)
    leverage = np.vecdot(Z @ np.linalg.inv(X.T @ X), Z)
    model = wl.KernelRegressor(wl.Linear(), ridge=0, solver=solver, fit_intercept=False).fit(X, Y)
    expected = [Z @ weights, np.sqrt(squares / 60 * (1 + leverage))]
    np.testing.assert_allclose(model.predict(Z, return_std=True), expected, rtol=1e-2)


@pytest.mark.parametrize("method", ["eigh", "expm", "lanczos"])
def test_a_very_long_flow_predicts_like_least_squares(method):
    model = wl.KernelRegressor(wl.Linear(), solver=wl.GradientFlow(1e14, method=method), fit_intercept=False)
    np.testing.assert_allclose(model.fit(X, Y).predict(Z), Z @ np.linalg.lstsq(X, Y)[0], rtol=1e-8)


def test_an_offset_that_drowns_the_inputs_is_pointed_out():
    with pytest.warns(wl.SingularMatrixWarning, match="Standardize"):
        wl.KernelRegressor(wl.Linear()).fit(X + np.array([1.7e9, 0, 0]), Y)


def test_changing_x_after_the_fit_never_changes_predictions():
    x = RNG.standard_normal((60, 3000))
    new = x[:3].copy()
    copied, borrowed = (wl.KernelRegressor(wl.Rbf(50), memory=memory).fit(x, Y) for memory in (None, "5MB"))
    expected = copied.predict(new)
    x[:] = 0
    assert np.array_equal(copied.predict(new), expected)
    with pytest.raises(wl.WidelimitError, match="has changed"):
        borrowed.predict(new)


def test_the_ridge_search_is_kept_and_matches_refitting_without_each_sample(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12, 2))
    y = np.sin(x) + 0.3 * rng.normal(size=x.shape)
    wl.save(wl.KernelRegressor(wl.Rbf(1.0)).fit(x, y), tmp_path / "m.wl")
    model = wl.load(tmp_path / "m.wl")
    ridges, errors = model.ridge_search_.T
    assert model.ridge_ == ridges[errors.argmin()]
    for at in (0, 20, errors.argmin()):
        held_out = cross_val_predict(wl.KernelRegressor(wl.Rbf(1.0), ridge=ridges[at]), x, y, cv=len(x))
        assert errors[at] == pytest.approx(np.sqrt(np.mean((held_out - y) ** 2)))
    np.testing.assert_array_equal(model.y_train_, y)
    assert wl.KernelRegressor(wl.Rbf(1.0), ridge=1).fit(x, y).ridge_search_ is None


@pytest.mark.parametrize("flips", [False, True])
@pytest.mark.parametrize("kernel", [wl.Linear(), wl.Composed(wl.PatchFeatures(filters=4, size=3), wl.mlp(1))])
def test_the_most_similar_samples_are_those_of_the_normalized_kernel(kernel, flips):
    x = np.random.default_rng(0).normal(size=(24, 8, 8, 1))
    labels = np.array(list("ab") * 10)
    model = wl.KernelClassifier(kernel, flips=flips).fit(x[:20], labels)
    whole = model.kernel_(x)
    cosines = (whole / np.sqrt(np.outer(whole.diagonal(), whole.diagonal())))[19:, :20]
    rows, similarity = model.most_similar(x[19:], 3)
    np.testing.assert_array_equal(rows, np.argsort(-cosines)[:, :3])
    np.testing.assert_allclose(similarity, -np.sort(-cosines)[:, :3], atol=1e-5)
    np.testing.assert_array_equal(model.y_train_, labels)


@pytest.mark.parametrize("kind", [wl.ZCA, StandardScaler])
def test_a_fitted_step_stays_fitted_in_searches_and_pipelines(kind):
    step = kind().fit(Z * [1, 5, 0.2])
    model, plain = (wl.KernelRegressor(RBF_KERNEL, ridge=0.1, preprocess=given) for given in (step, None))
    expected = cross_val_predict(plain, step.transform(X), Y)
    np.testing.assert_allclose(cross_val_predict(model, X, Y), expected)
    np.testing.assert_allclose(cross_val_predict(make_pipeline(model), X, Y), expected)
    np.testing.assert_allclose(cross_val_predict(clone(model).set_params(**model.get_params()), X, Y), expected)
    search = GridSearchCV(model, {"ridge": [0.1]}).fit(X, Y)
    assert search.best_score_ == pytest.approx(cross_val_score(plain, step.transform(X), Y).mean())
    assert not hasattr(clone(model.fit(X, Y)), "preprocess_")


def test_a_frozen_step_stays_fitted_as_a_value_in_a_grid(tmp_path):
    step = wl.Standardize().fit(Z)
    search = GridSearchCV(wl.KernelRegressor(store=tmp_path), {"preprocess": [FrozenEstimator(step)]}, cv=2).fit(X, Y)
    wl.save(search.best_estimator_, tmp_path / "model.wl")
    np.testing.assert_allclose(wl.load(tmp_path / "model.wl").preprocess_.mean_, Z.mean(axis=0))


def test_a_step_is_fitted_again_when_its_settings_change():
    step = wl.ZCA(normalize=False).fit(Z)
    model = wl.KernelRegressor(RBF_KERNEL, preprocess=step).set_params(preprocess__eps=3.0).fit(X, Y)
    np.testing.assert_allclose(model.preprocess_.gains_, (np.linalg.eigvalsh(X.T @ X / 60) + 3) ** -0.5)
    assert step.eps == 1e-5


def test_a_fitted_kernel_stays_fitted_until_its_own_settings_change():
    patches = wl.PatchFeatures(filters=4, size=3, n_features=9).fit(DIGITS[:9])
    model = wl.KernelClassifier(wl.Composed(patches, wl.mlp(1)))
    assert clone(model).set_params(**model.get_params()).kernel.kernel == patches
    assert clone(model).set_params(kernel__kind="ntk", kernel__kernel__seed=0).kernel.kernel == patches
    unfitted = wl.PatchFeatures(filters=4, size=3, n_features=9, seed=1)
    assert clone(model).set_params(kernel__kernel__seed=1).kernel.kernel == unfitted

    class Scaled(BaseEstimator):
        def __call__(self, x1, x2):
            return self.scale_ * x1 @ x2.T

    own = Scaled()
    own.scale_ = 2
    np.testing.assert_allclose(
        cross_val_predict(wl.KernelRegressor(own, ridge=6), X, Y), cross_val_predict(Ridge(3), X, Y)
    )


@pytest.mark.parametrize("kernel", [wl.Linear(), wl.RandomFeatures(wl.mlp(1), 9)], ids=["dual", "primal"])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("names", "weightless"), [("abc", 0), ("abcd", 2)])
def test_a_class_of_weight_zero_keeps_its_column_and_is_never_predicted(tmp_path, kernel, intercept, names, weightless):
    y = np.resize(list(names), 60)
    kept, others = y != names[weightless], np.arange(len(names)) != weightless
    wl.save(wl.KernelClassifier(kernel, fit_intercept=intercept).fit(X, y, WEIGHTS * kept), tmp_path / "model.wl")
    model, new = wl.load(tmp_path / "model.wl"), np.concatenate([Z, -100 * Z, 0 * Z])
    without = wl.KernelClassifier(kernel, fit_intercept=intercept).fit(X[kept], y[kept], WEIGHTS[kept])
    np.testing.assert_array_equal(model.classes_, RidgeClassifier().fit(X, y, WEIGHTS * kept).classes_)
    np.testing.assert_array_equal(model.y_train_, y[kept])
    np.testing.assert_array_equal(model.predict(new), without.predict(new))
    np.testing.assert_array_equal(model.classes_[model.decision_function(new).argmax(axis=1)], without.predict(new))
    np.testing.assert_allclose(model.predict_proba(new)[:, others], without.predict_proba(new), atol=1e-12)
    assert not model.predict_proba(new)[:, weightless].any()


@pytest.mark.parametrize("winner", [0, 1])
def test_the_only_class_with_weight_always_wins(winner):
    y = np.arange(60) % 2
    model = wl.KernelClassifier().fit(X, y, y == winner)
    np.testing.assert_array_equal(model.predict_proba(Z), np.eye(2)[[winner] * 9])
    np.testing.assert_array_equal(model.decision_function(Z) > 0, [winner] * 9)
    np.testing.assert_array_equal(model.predict(Z), [winner] * 9)
