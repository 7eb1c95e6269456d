"""`influence` and `leave_one_out_`, against models that are really fitted without each sample."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.preprocessing import FunctionTransformer

import widelimit as wl
from widelimit.auto.averaging import add_members
from widelimit.auto.distilled import fit_distilled
from widelimit.estimators.members import Member

RNG = np.random.default_rng(0)
X, NEW = RNG.standard_normal((24, 3)), RNG.standard_normal((4, 3))
Y = np.column_stack([np.sin(X[:, 0]) + X[:, 1], 50 + 9 * X[:, 2] ** 2]) + RNG.normal(0, 0.2, (24, 2))
WEIGHTS = RNG.uniform(0.5, 3, 24) * (np.arange(24) != 5)
COPIES = X[[*range(19), 0, 0, 1, 2, 5]]  # with other targets and weights than their originals'
IMAGES, NEW_IMAGES = RNG.standard_normal((12, 4, 4, 1)), RNG.standard_normal((3, 4, 4, 1))
IMAGES[9], IMAGES[10], IMAGES[11] = IMAGES[0], IMAGES[1, :, ::-1], IMAGES[11] + IMAGES[11, :, ::-1]


def outputs(model, x):
    return getattr(model, "decision_function", model.predict)(x)


def assert_agrees_with_refits(model, x, y, new, weights=None, tolerance=1e-8):
    influence, left_out, whole = model.influence(new), model.leave_one_out_, outputs(model, new)
    assert influence.shape == (len(new), len(model.support_), *whole.shape[1:])
    assert left_out.shape == influence.shape[1:]
    other = clone(model).set_params(ridge=model.ridge_, solver=None, preprocess=model.preprocess_)
    for at, row in enumerate(model.support_):
        other.fit(np.delete(x, row, 0), np.delete(y, row, 0), None if weights is None else np.delete(weights, row))
        found = outputs(other, np.concatenate([x[[row]], new]))
        np.testing.assert_allclose(left_out[at], found[0], rtol=0, atol=tolerance)
        np.testing.assert_allclose(influence[:, at], whole - found[1:], rtol=0, atol=tolerance)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("kernel", [wl.Rbf(2), wl.Linear()], ids=["dual", "primal"])
@pytest.mark.parametrize(("x", "y", "weights"), [(X, Y[:, 0], None), (COPIES, Y, WEIGHTS)], ids=["plain", "copies"])
def test_a_regressor_agrees_with_refits(intercept, kernel, x, y, weights):
    model = wl.KernelRegressor(kernel, ridge=0.1, fit_intercept=intercept).fit(x, y, weights)
    assert_agrees_with_refits(model, x, y, NEW, weights)


def test_the_searched_ridge_and_the_fitted_preprocessing_are_held():
    assert_agrees_with_refits(wl.KernelRegressor(wl.Rbf(2), preprocess=wl.ZCA()).fit(X, Y), X, Y, NEW, tolerance=1e-6)


@pytest.mark.parametrize(("x", "ridge"), [(X, 0), (COPIES, 1e-12)])
def test_an_interpolating_model_agrees_with_refits(x, ridge):
    assert_agrees_with_refits(wl.KernelRegressor(wl.Rbf(0.7), ridge=ridge).fit(x, Y), x, Y, NEW, tolerance=1e-6)


def test_a_sample_that_alone_has_a_column_agrees_with_refits_at_a_tiny_ridge():
    x, new = np.column_stack([X, np.arange(24) == 3]), np.column_stack([NEW, np.ones(4)])
    assert_agrees_with_refits(wl.KernelRegressor(wl.Linear(), ridge=1e-9).fit(x, Y), x, Y, new, tolerance=1e-4)


def test_few_random_features_agree_with_refits():
    model = wl.KernelRegressor(wl.RandomFeatures(wl.mlp(1), 6), ridge=1e-4).fit(COPIES, Y[:, 0])
    assert_agrees_with_refits(model, COPIES, Y[:, 0], NEW, tolerance=1e-4)


@pytest.mark.parametrize(("classes", "intercept"), [(2, True), (3, False)])
def test_a_classifier_agrees_with_refits(classes, intercept):
    labels = np.array(list("cab"))[np.arange(24) % classes]
    weights = WEIGHTS * (labels != "b")  # a class that is known, and never learned
    model = wl.KernelClassifier(wl.Rbf(2), ridge=0.1, fit_intercept=intercept).fit(COPIES, labels, weights)
    assert_agrees_with_refits(model, COPIES, labels, NEW, weights)


def tilted(x):
    """It does not commute with mirroring, so the mirrors become rows."""
    return x * np.arange(1, 5)[:, None]


def one_row(x):
    return tilted(x)[:, 0, :, 0]


@pytest.mark.parametrize(
    ("kernel", "settings", "mode"),
    [
        (wl.Rbf(5), {}, "folded"),
        (wl.Rbf(9), {"preprocess": FunctionTransformer(tilted)}, "doubled"),
        (wl.Linear(), {"preprocess": FunctionTransformer(one_row)}, "doubled"),
        (wl.Rbf(5), {"augment": 1}, "folded"),
    ],
)
def test_a_sample_leaves_with_its_mirror_and_its_shifted_copies(kernel, settings, mode):
    labels, weights = np.arange(12) % 3 + (np.arange(12) == 9), np.linspace(1, 2, 12)
    model = wl.KernelClassifier(kernel, ridge=0.05, flips=True, **settings).fit(IMAGES, labels, weights)
    assert model.flips_ == mode
    assert_agrees_with_refits(model, IMAGES, labels, NEW_IMAGES, weights, 1e-6)


def test_an_iterative_solver_that_converged_agrees_with_refits():
    model = wl.KernelRegressor(wl.Rbf(2), ridge=0.1, solver=wl.ConjugateGradient(tol=1e-10)).fit(X, Y)
    assert_agrees_with_refits(model, X, Y, NEW, tolerance=1e-6)


def test_the_variances_are_those_of_the_refits():
    model = wl.KernelRegressor(wl.Rbf(2), ridge=0.1).fit(COPIES, Y[:, 0], weights := WEIGHTS + 1)
    for row in (0, 7, 21):
        other = clone(model).fit(*(np.delete(part, row, 0) for part in (COPIES, Y[:, 0], weights)))
        std = other.predict(COPIES[[row]], return_std=True, noise=False)[1]
        assert model._left_out().variances[row] == pytest.approx((std / other.scale_).item() ** 2)


def test_an_automatic_table_model_gives_its_average_in_the_users_units_and_order():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.standard_normal((260, 4)), columns=list("abcd")).assign(town=["Ayr", "Bath"] * 130)
    y = (1000 + 200 * (frame.a > 0.3) + 90 * np.abs(frame.b + frame.c) + rng.normal(0, 9, 260)).to_numpy()
    model = wl.AutoRegressor(limit=240).fit(frame, y)
    inner, new = model.estimator_, frame[:3]
    assert inner.members_
    influence, left_out = model.influence(new), model.leave_one_out_
    assert influence.shape == (3, 240)
    for at in (0, 101, 239):
        rows, other = np.delete(model.training_rows_, at), copy.copy(model)
        other.estimator_ = wl.KernelRegressor(inner.kernel_, ridge=inner.ridge_)
        other.estimator_.fit(model._inputs(frame.iloc[rows]), y[rows])
        add_members(other.estimator_, (Member(*fields) for fields in inner.members_))
        np.testing.assert_allclose(influence[:, at], model.predict(new) - other.predict(new), atol=1e-4)
        assert left_out[at] == pytest.approx(other.predict(frame.iloc[[model.training_rows_[at]]])[0], abs=1e-4)


def test_nothing_is_computed_unasked_or_saved_and_a_new_fit_forgets(tmp_path):
    calls = []

    def kernel(x1, x2):
        calls.append(len(x1))
        return wl.Rbf(2)(x1, x2)

    model = wl.KernelClassifier(kernel, ridge=0.1)
    assert not hasattr(model, "leave_one_out_")
    with pytest.raises(NotFittedError):
        model.influence(NEW)
    model.fit(X, X[:, 0] > 0)
    calls.clear()
    dir(model), repr(model), model._repr_html_(), clone(model)
    assert not calls
    first = model.leave_one_out_
    assert calls
    np.testing.assert_allclose(model.fit(X, X[:, 0] < 0).leave_one_out_, -first)

    model = wl.KernelRegressor(wl.Rbf(2)).fit(X, Y)
    wl.save(model, before := tmp_path / "before.wl")
    pickled, expected = pickle.dumps(model), model.leave_one_out_
    wl.save(model, after := tmp_path / "after.wl")
    assert (len(pickled), before.stat().st_size) == (len(pickle.dumps(model)), after.stat().st_size)
    np.testing.assert_allclose(wl.load(after).leave_one_out_, expected)
    np.testing.assert_allclose(wl.load(after).influence(NEW), model.influence(NEW))


@pytest.mark.filterwarnings("ignore::widelimit.SingularMatrixWarning", "ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("settings", "x", "cause"),
    [
        ({"kernel": "precomputed"}, X @ X.T, "precomputed"),
        ({"solver": wl.GradientFlow(2.0), "fit_intercept": False}, X, "stops early"),
        ({"solver": wl.GradientFlow()}, X, "has an intercept"),
        ({"solver": wl.ConjugateGradient(steps=1, rank=0)}, X, "stopped at a residual"),
        ({"solver": wl.ConjugateGradient(tol=0.3, rank=0)}, X, "stopped at a residual"),
        ({"ridge": 0, "kernel": wl.Linear()}, X, "singular"),
        ({"ridge": 0}, COPIES, "singular"),
    ],
)
@pytest.mark.parametrize("kind", [wl.KernelRegressor, wl.KernelClassifier])
def test_what_has_no_exact_answer_is_refused(kind, settings, x, cause):
    model = kind(**{"kernel": wl.Rbf(2), "ridge": 0.01} | settings).fit(x, np.arange(24) % 2)
    assert not hasattr(model, "leave_one_out_")
    for ask in (lambda: model.leave_one_out_, lambda: model.influence(x[:2])):
        with pytest.raises(wl.WidelimitError, match=cause):
            ask()


def test_a_flows_intercept_is_refused_after_the_setting_has_changed():
    model = wl.KernelRegressor(wl.Rbf(2), ridge=0.1, solver=wl.GradientFlow()).fit(X, Y)
    with pytest.raises(wl.WidelimitError, match="has an intercept"):
        model.set_params(fit_intercept=False).influence(NEW)


def test_distilled_samples_are_refused():
    fit_distilled(model := wl.AutoClassifier(ridge=0.01), X, np.arange(24) % 2, 1, 1)
    with pytest.raises(wl.WidelimitError, match="distilled"):
        model.estimator_.influence(model.estimator_.x_train_)
    with pytest.raises(wl.WidelimitError, match="distilled"):
        model.influence(NEW)


def test_a_factor_or_a_result_that_does_not_fit_in_memory_is_refused():
    x = np.random.default_rng(2).standard_normal((900, 2))
    model = wl.KernelRegressor(wl.Rbf(2), ridge=1, memory="4MB").fit(x, x[:, 0])
    model.predict(x[:1], return_std=True)  # by conjugate gradients
    for ask in (lambda: model.leave_one_out_, lambda: model.influence(x[:1])):
        with pytest.raises(wl.ResourceError, match="matrix of 900 rows"):
            ask()
    with pytest.raises(wl.ResourceError, match="fewer samples at a time"):
        model.influence(x)
    other = wl.KernelRegressor(wl.Rbf(2), ridge=1).fit(x[1:], x[1:, 0])
    assert model.set_params(memory="40MB").leave_one_out_[0] == pytest.approx(other.predict(x[:1])[0])


def test_narrow_features_need_no_matrix_of_the_samples():
    x = np.random.default_rng(3).standard_normal((40_000, 2))
    model = wl.KernelRegressor(wl.Linear(), ridge=1, memory="30MB").fit(x, y := x[:, 0] ** 3)
    other = clone(model).fit(x[1:], y[1:])
    assert model.influence(x[:1])[0, 0] == pytest.approx((model.predict(x[:1]) - other.predict(x[:1]))[0], rel=1e-6)
