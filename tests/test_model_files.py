import json
import pickle
import resource
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from counting import CountingKernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import widelimit as wl
from widelimit._util.array_files import read_arrays, write_arrays

FIXTURES = Path(__file__).parent / "fixtures"
RNG = np.random.default_rng(0)
IMAGES, TABLE = RNG.integers(0, 256, (12, 4, 4, 1), dtype=np.uint8), RNG.standard_normal((12, 3))
NAMES = np.array(["007", "NA", "größe"] * 4)


@pytest.mark.parametrize(
    ("model", "x", "y"),
    [
        (wl.KernelClassifier(wl.Kernel(wl.myrtle(5)), preprocess=wl.ZCA(), flips=True), IMAGES, NAMES),
        (wl.KernelClassifier(wl.Linear(), preprocess=wl.ZCA().fit(IMAGES[:9])), IMAGES, NAMES.astype(object)),
        (wl.KernelClassifier(solver=wl.GradientFlow()), TABLE.astype(np.float32), NAMES == "NA"),
        (wl.KernelClassifier("precomputed", solver=wl.Boosting(6)), wl.Rbf(1)(TABLE), np.arange(12) % 3 - 1),
        (wl.KernelRegressor(wl.Rbf(2), solver=wl.ConjugateGradient()), np.asfortranarray(TABLE), TABLE[:, :2]),
        (wl.KernelRegressor(preprocess=wl.Standardize()), pd.DataFrame(TABLE, columns=["a", "b", "c"]), TABLE[:, 0]),
        (make_pipeline(wl.Standardize(), wl.ZCA(), wl.KernelRegressor()), TABLE, TABLE[:, 0]),
    ],
)
def test_a_loaded_model_predicts_the_same(tmp_path, model, x, y):
    wl.save(model.fit(x, y), tmp_path / "model.wl")
    loaded = wl.load(tmp_path / "model.wl")
    assert repr(loaded) == repr(model)
    np.testing.assert_array_equal(loaded.predict(x[:5]), model.predict(x[:5]), strict=True)
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(loaded.predict_proba(x[:5]), model.predict_proba(x[:5]), rtol=1e-12)
    else:
        np.testing.assert_allclose(loaded.predict(x[:5], return_std=True), model.predict(x[:5], return_std=True))
    wl.save(loaded, tmp_path / "model.wl")
    np.testing.assert_array_equal(wl.load(tmp_path / "model.wl").predict(x[:5]), model.predict(x[:5]))


def test_models_of_version_1_still_predict_the_same():
    recorded = json.loads((FIXTURES / "models_v1.json").read_text())
    classifier, regressor = wl.load(FIXTURES / "classifier_v1.wl"), wl.load(FIXTURES / "regressor_v1.wl")
    assert classifier.predict(recorded["images"]).tolist() == recorded["classes"]
    np.testing.assert_allclose(classifier.predict_proba(recorded["images"]), recorded["probabilities"], atol=1e-3)
    np.testing.assert_allclose(
        regressor.predict(recorded["rows"], return_std=True), recorded["mean_and_std"], rtol=1e-7
    )


@pytest.mark.parametrize("name", ["strays", "sparse", "members", "large"])
def test_models_of_version_2_still_predict_the_same(name):
    recorded = json.loads((FIXTURES / "models_v2.json").read_text())
    found = wl.load(FIXTURES / f"{name}_v2.wl").predict(recorded["rows"], return_std=True)
    np.testing.assert_allclose(found, recorded[name], rtol=1e-6)


def test_a_model_of_sums_products_and_factors_still_predicts_by_its_formula():
    def kernel(a, b):
        return 0.5 * a @ b.T + np.exp(-np.square(a[:, None] - b).sum(axis=2) * (1 / 8 + 1 / 18))

    model, x = wl.load(FIXTURES / "algebra_v2.wl"), np.arange(12).reshape(6, 2) % 5 / 2
    assert model.kernel == model.kernel_ == 0.5 * wl.Linear() + wl.Rbf(2) * wl.Rbf(3)
    expected = kernel(TABLE[:, :2], x) @ np.linalg.solve(kernel(x, x) + 0.1 * np.eye(6), np.arange(6))
    np.testing.assert_allclose(model.predict(TABLE[:, :2]), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fitted: fitted.pop("intercept_"), "KernelClassifier that lacks intercept_"),
        (lambda fitted: fitted.update(prior=1), "KernelClassifier with prior"),
        (lambda fitted: fitted["kernel_"]["settings"].pop("kind"), "Kernel that lacks kind"),
        (lambda fitted: fitted["kernel_"]["settings"].update(order=2), "Kernel with order, which .* not know"),
        (lambda fitted: fitted["kernel_"].update(fitted={"gain_": 2}), "Kernel with gain_"),
        (lambda fitted: fitted["kernel_"].update(type="Spline"), "does not know .*Spline.* Upgrade"),
        (lambda fitted: fitted["preprocess_"]["fitted"].pop("gains_"), "ZCA that lacks gains_"),
        (lambda fitted: fitted["preprocess_"]["fitted"].update(transform=1), "ZCA with transform"),
    ],
)
def test_a_field_that_is_missing_or_unknown_is_refused(tmp_path, change, message):
    description, arrays = read_arrays(FIXTURES / "classifier_v1.wl", "widelimit-model", 1)
    change(description["fitted"])
    (path := tmp_path / "model.wl").touch()
    write_arrays(path, "widelimit-model", 1, description, arrays)
    with pytest.raises(wl.FileFormatError, match=message):
        wl.load(path)


def test_a_programs_own_field_is_kept_and_a_file_lacks_none(tmp_path):
    step = wl.Standardize().fit(TABLE)
    step.note_ = "mine"
    assert pickle.loads(pickle.dumps(step)).note_ == "mine"
    wl.save(step, tmp_path / "step.wl")
    assert wl.load(tmp_path / "step.wl").note_ == "mine"
    del step.scale_
    assert not hasattr(pickle.loads(pickle.dumps(step)), "scale_")
    with pytest.raises(wl.FileFormatError, match="Standardize that lacks scale_"):
        wl.save(step, tmp_path / "step.wl")


def test_where_work_runs_is_not_saved(tmp_path):
    model = wl.KernelRegressor(wl.Kernel(wl.mlp(1), engine="reference"), memory="1GB", store=tmp_path / "store")
    wl.save(model.fit(TABLE, TABLE[:, 0]), tmp_path / "model.wl")
    loaded = wl.load(tmp_path / "model.wl")
    assert (loaded.kernel_.engine, loaded.memory, loaded.store) == ("auto", None, None)


def test_a_failed_save_keeps_the_old_file(tmp_path):
    path, y = tmp_path / "model.wl", TABLE[:, 0]
    path.write_text("old")
    own_activation = wl.Kernel(wl.mlp(1, activation=wl.Elementwise(np.sin, np.cos)))
    for model, message in (
        (wl.KernelRegressor(), "not fitted"),
        (wl.KernelRegressor(own_activation).fit(TABLE, y), "Elementwise"),
        (wl.KernelRegressor(CountingKernel()).fit(TABLE, y), "CountingKernel"),
        (make_pipeline(StandardScaler(), wl.KernelRegressor()).fit(TABLE, y), "StandardScaler"),
    ):
        with pytest.raises(wl.WidelimitError, match=message):
            wl.save(model, path)
    model, limits = wl.KernelRegressor().fit(TABLE, y), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(wl.ResourceError, match="disk space"):
            wl.save(model, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda good: good[:-5], "cut short"),
        (lambda good: b"", "cut short"),
        (lambda good: b"a,b\n1,2\n" * 9, "not a widelimit-model file"),
        (lambda good: good[:-1] + bytes([good[-1] ^ 1]), "checksum"),
        (lambda good: good.replace(rb"\"version\": 1", rb"\"version\": 9", 1), "Upgrade"),
    ],
)
def test_a_bad_model_file_is_explained(tmp_path, change, message):
    (tmp_path / "model.wl").write_bytes(change((FIXTURES / "regressor_v1.wl").read_bytes()))
    with pytest.raises(wl.FileFormatError, match=message):
        wl.load(tmp_path / "model.wl")
