"""Estimators on features, against ridge regression written out on the kernel's matrix."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from architectures import relative_error
from sklearn.datasets import load_digits

import widelimit as wl

FIXTURES = Path(__file__).parent / "fixtures"
DIGITS = load_digits().images[..., None] / 16
X, Y, NEW = DIGITS[:150], load_digits().target[:150] % 3, DIGITS[150:170]
NET, HEAD = wl.myrtle(5, width=4), wl.Serial(wl.LayerNorm(), wl.NormalizedRff())
PATCHES = wl.PatchFeatures(filters=(8, 8), size=3, n_features=40)
KERNELS = {
    "primal": wl.RandomFeatures(NET, 40, last_width=8),
    "primal products": wl.RandomFeatures(NET, 100, last_width=8),
    "dual": wl.RandomFeatures(NET, 600, last_width=16),
    "patches": PATCHES,
    "patches and a head": wl.Composed(PATCHES, HEAD),
    "random and a head": wl.Composed(wl.RandomFeatures(NET, 100, last_width=8), HEAD),
}
SOLVERS = [None, wl.ConjugateGradient(tol=1e-8), wl.Boosting(50, tol=1e-7), wl.GradientFlow()]


def written_out(kernel, x, targets, ridge):
    return kernel(NEW, x) @ np.linalg.solve(kernel(x) + ridge * np.eye(len(x)), targets)


def outputs(model):
    return model.fit(X, Y).decision_function(NEW)


@pytest.mark.parametrize("flips", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_every_form_and_solver_gives_the_dual_solution(name, flips):
    models = [
        wl.KernelClassifier(KERNELS[name], ridge=0.05, solver=solver, fit_intercept=False, flips=flips).fit(X, Y)
        for solver in SOLVERS
    ]
    x, y = (np.concatenate([X, X[:, :, ::-1]]), np.tile(Y, 2)) if flips else (X, Y)
    expected = written_out(models[0].kernel_, x, np.eye(3)[y] - 1 / 3, 0.05)
    for model in models:
        assert relative_error(model.decision_function(NEW), expected) < 2e-3
        assert model.flips_ == ("none" if not flips else "folded" if "patches" in name else "doubled")


@pytest.mark.parametrize("ridge", [0.01, "auto"])
def test_primal_and_dual_agree_with_weights_an_intercept_and_error_bars(ridge):
    kernel, weights = KERNELS["primal"], 1 + np.arange(150) % 2

    class Opaque:
        precision, diag, __call__ = kernel.precision, kernel.diag, kernel.__call__

    primal, dual = (wl.KernelRegressor(k, ridge=ridge).fit(X, Y + 100.0, weights) for k in (kernel, Opaque()))
    if ridge == "auto":  # two neighbours on the grid tie within rounding, so either may win
        errors = dict(map(tuple, dual.ridge_search_))
        assert errors[min(errors, key=lambda other: abs(other - primal.ridge_))] < 1.0001 * min(errors.values())
        np.testing.assert_allclose(primal.ridge_search_[:48], dual.ridge_search_[:48], rtol=1e-4)
        dual.set_params(ridge=primal.ridge_).fit(X, Y + 100.0, weights)
    np.testing.assert_allclose(primal.predict(NEW), dual.predict(NEW), atol=2e-3)
    np.testing.assert_allclose(primal.predict(NEW, return_std=True), dual.predict(NEW, return_std=True), atol=2e-3)
    solution = wl.solve(wl.gram(kernel, X), Y, ridge=0.01)
    columns = kernel.transform(X)
    assert (
        relative_error(solution.weights, np.linalg.solve(columns.T @ columns + 0.01 * np.eye(40), columns.T @ Y)) < 1e-4
    )


def test_error_bars_at_a_tiny_ridge_are_those_of_bayesian_linear_regression(monkeypatch):
    def unrepeatable(self, *arguments):  # as MKL's products are, whose last bit depends on where an array lies
        values = exact(self, *arguments)
        return np.where(rng.random(values.shape) < 0.5, values, np.nextafter(values, np.float32(np.inf)))

    exact, rng = wl.RandomFeatures._columns, np.random.default_rng(1)
    monkeypatch.setattr(wl.RandomFeatures, "_columns", unrepeatable)
    x, new = np.split(np.random.default_rng(0).standard_normal((1050, 5)), [1000])
    kernel, y = wl.RandomFeatures(wl.mlp(2), 60), np.cos(99 * x[:, 0])
    model = wl.KernelRegressor(kernel, ridge=1e-4, fit_intercept=False).fit(x, y)
    columns, others = kernel.transform(x), kernel.transform(new)
    gains = np.linalg.solve(columns.T @ columns + 1e-4 * np.eye(60), others.T).T
    mean, std = model.predict(new, return_std=True, noise=False)
    np.testing.assert_allclose([mean, model.predict(new)], [gains @ columns.T @ y] * 2, atol=1e-3)
    np.testing.assert_allclose(std, model.scale_ * np.sqrt(1e-4 * np.sum(gains * others, axis=1)), rtol=1e-2)


def test_the_primal_needs_no_matrix_of_the_samples():
    x = np.random.default_rng(0).standard_normal((30_000, 2))  # that matrix would take 3.6 GB
    model = wl.KernelRegressor(wl.RandomFeatures(wl.mlp(1), 64), ridge=0.01, memory="50MB").fit(x, np.abs(x[:, 0]))
    assert model.solver_ == wl.Cholesky()
    assert model.score(x[:500], np.abs(x[:500, 0])) > 0.99


@pytest.mark.parametrize("name", KERNELS)
def test_a_store_and_a_model_file_change_nothing_and_spare_the_features(tmp_path, monkeypatch, name):
    def model(**options):
        return wl.KernelClassifier(KERNELS[name], ridge=0.05, flips=True, preprocess=wl.Standardize(), **options)

    fitted = model().fit(X, Y)
    expected = fitted.decision_function(NEW)
    wl.save(fitted, tmp_path / "model.wl")
    np.testing.assert_allclose(wl.load(tmp_path / "model.wl").decision_function(NEW), expected, atol=1e-9)
    assert relative_error(outputs(model(store=tmp_path)), expected) < 2e-3
    next(tmp_path.glob("features/*/*.safetensors")).write_bytes(b"damaged")
    assert relative_error(outputs(model(store=tmp_path)), expected) < 2e-3
    for kind in (wl.RandomFeatures, wl.PatchFeatures):
        monkeypatch.delattr(kind, "_columns")
    assert relative_error(outputs(model(store=tmp_path, solver=wl.ConjugateGradient())), expected) < 2e-3


@pytest.mark.parametrize("head", [False, True])
def test_features_that_do_not_fit_in_memory_give_the_same_model(head):
    kernel = wl.RandomFeatures(wl.Serial(wl.Flatten(), wl.mlp(1, width=256)), 20_000)
    kernel = wl.Composed(kernel, HEAD) if head else kernel
    small, large = (outputs(wl.KernelClassifier(kernel, ridge=0.05, memory=size)) for size in ("8MB", "1GB"))
    assert relative_error(small, large) < 1e-3


def test_a_matrix_that_fits_only_in_float32_is_computed_once(caplog):
    x = np.random.default_rng(0).standard_normal((2500, 3))
    kernel = wl.Composed(wl.RandomFeatures(wl.mlp(1), 32), HEAD)
    with caplog.at_level("INFO", "widelimit"):
        gram = wl.gram(kernel, x, memory="25MB").compute()
    assert "computed again" not in caplog.text
    assert relative_error(np.asarray(gram), kernel(x)) < kernel.precision
    np.testing.assert_allclose(gram @ x, np.asarray(gram) @ x, atol=1e-10)


def test_feature_models_and_stores_of_version_1_still_serve(tmp_path, monkeypatch):
    recorded = json.loads((FIXTURES / "features_v1.json").read_text())
    for name in ("random", "patches"):
        model = wl.load(FIXTURES / f"{name}_v1.wl")
        np.testing.assert_allclose(model.decision_function(NEW[:3]), recorded[name], atol=1e-4)
    monkeypatch.delattr(wl.PatchFeatures, "_columns")
    store = shutil.copytree(FIXTURES / "feature_store_v1", tmp_path / "store")
    kept = wl.gram(wl.PatchFeatures(filters=2, size=3, n_features=1), X[:2], store=store)
    np.testing.assert_allclose(np.asarray(kept), recorded["stored"], rtol=1e-6)
