import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from houses import NOISE, houses
from peaks import with_peak
from PIL import Image
from scipy import sparse
from scipy.optimize import approx_fprime
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import widelimit as wl
from widelimit.auto.relevance import evidence

FIXTURES = Path(__file__).parent / "fixtures"
(FRAME, PRICE), (NEW, TRUTH) = houses(200), houses(1000, seed=1)
DIGITS, LABELS = (15 * load_digits().images).astype(np.uint8), load_digits().target


@pytest.fixture(scope="module")
def model():
    return wl.AutoRegressor().fit(FRAME, PRICE)


@parametrize_with_checks(
    [wl.AutoRegressor(), wl.AutoClassifier()],
    expected_failed_checks=lambda _: {"check_fit1d": "A one-dimensional X is a table of one column."},
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_it_uses_every_kind_of_column_and_knows_its_error(model):
    mean, std = model.predict(NEW, return_std=True)
    rmse = np.sqrt(np.mean((mean - TRUTH) ** 2))
    assert rmse < 1.3 * NOISE  # without any one of four columns, it would be above 3 times the noise
    assert model.held_out_["rmse"] == pytest.approx(rmse, rel=0.2)
    assert 0.9 < np.mean(np.abs(mean - TRUTH) < 1.96 * std) < 0.98


def test_columns_match_by_name_however_they_are_typed(model):
    rows, expected = NEW[:20], model.predict(NEW[:20])
    for same in (
        rows[rows.columns[::-1]].drop(columns=["id", "country"]).assign(price=[[1]] * 20),
        rows.rename(columns=str.upper).convert_dtypes(),
        rows.astype(str),
        rows.assign(garden=rows["garden"].map({True: "yes", False: "No"}), town=rows["town"].str.lower()),
        rows.assign(garden=rows["garden"] * 1, town=rows["town"].astype("category")),
        rows.assign(sold=rows["sold"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
        rows.to_numpy(),
    ):
        np.testing.assert_allclose(model.predict(same), expected, rtol=1e-9)
    np.testing.assert_allclose(model.predict(rows[3:4]), expected[3:4], rtol=1e-9)
    with pytest.raises(wl.WidelimitError, match=r"needs the column.s. area"):
        model.predict(rows.drop(columns="area"))
    with pytest.raises(wl.WidelimitError, match="'big' in row 0 of the column 'area' is not a number"):
        model.predict(rows.assign(area="big"))


def test_an_unseen_category_or_a_missing_number_is_an_average_one(model, caplog):
    row = NEW[:1].assign(area=100)
    ayr, unseen, bath = (model.predict(row.assign(town=town))[0] for town in ("Ayr", "York", "Bath"))
    assert ayr + 15 < unseen < bath - 15
    assert "York" in caplog.text
    assert model.predict(row.assign(area=None)) == pytest.approx(model.predict(row.assign(area=FRAME["area"].median())))


def test_columns_that_carry_nothing_are_dropped_aloud(caplog):
    count = np.arange(30)
    frame = pd.DataFrame({"a": count, "year": count + 1990, "day": count, "Order ID": count * 7 % 30, "blank": np.nan})
    fitted = wl.AutoRegressor().fit(frame.assign(name=[f"p{at}" for at in count], rate=0.1), count)
    assert "Dropping blank, rate: constant" in caplog.text
    assert "Dropping a, Order ID, name: row identifiers" in caplog.text
    assert fitted.predict(frame[["year", "day"]]) == pytest.approx(count, abs=0.1)


def test_the_held_out_estimate_sees_through_the_search_and_through_copies():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((60, 100)), rng.standard_normal(60)
    once, twice = (wl.AutoRegressor().fit(np.tile(x, (copies, 1)), np.tile(y, copies)) for copies in (1, 2))
    assert max(once.held_out_["r2"], twice.held_out_["r2"]) < 0.15


def test_a_table_of_few_different_rows():
    rng = np.random.default_rng(0)
    smokes = rng.random(400) < 0.5
    ill = rng.random(400) < np.where(smokes, 0.8, 0.2)
    fitted = wl.AutoClassifier().fit(pd.DataFrame({"smokes": smokes}), ill)
    assert fitted.predict_proba(pd.DataFrame({"smokes": [True, False]}))[:, 1] == pytest.approx([0.8, 0.2], abs=0.06)
    assert fitted.held_out_["accuracy"] == np.mean(smokes == ill)


def test_repeated_categories_and_a_column_that_counts_but_is_kept():
    frame = pd.DataFrame({"dose": np.arange(60), "product": np.repeat(list("abcdefghijklmnopqrst"), 3)})
    prices = np.repeat(np.random.default_rng(1).normal(100, 30, 20), 3)
    assert wl.AutoRegressor().fit(frame, prices).score(frame, prices) > 0.99
    assert wl.AutoRegressor(keep=["Dose"]).fit(frame, frame["dose"] % 60).encoding_.names == ("dose", "product")


def test_pandas_targets():
    rows = FRAME[["area"]][:9]
    for y in (pd.cut(rows["area"], 2), (rows["area"] > 60).astype("boolean")):
        assert list(map(str, wl.AutoClassifier().fit(rows, y).classes_)) == sorted(map(str, set(y)))
    with pytest.raises(wl.WidelimitError, match="no class for sample 8"):
        wl.AutoClassifier().fit(rows, ["a", "b"] * 4 + [np.nan])


def test_the_evidence_and_its_slopes():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((15, 3)), rng.standard_normal((15, 2))

    def written_out(logs):
        distances = cdist(x * np.exp(logs[1:]), x * np.exp(logs[1:]))
        matrix = (1 + distances) * np.exp(-distances) + np.exp(logs[0]) * np.eye(15)
        return 15 * np.log(np.sum(y * np.linalg.solve(matrix, y))) + np.linalg.slogdet(matrix)[1]

    value, by_noise, by_x = evidence(x, y, 1.0, 2)
    by_column = np.sum(x * by_x, axis=0)
    assert value == pytest.approx(written_out(np.zeros(4)))
    np.testing.assert_allclose([by_noise, *by_column], approx_fprime(np.zeros(4), written_out), atol=1e-4)


def test_they_work_in_scikit_learn_and_survive_saving(model, tmp_path):
    assert cross_val_score(wl.AutoClassifier(kind="ntk"), FRAME[:90], PRICE[:90] > 220, cv=2).min() > 0.8
    assert clone(wl.AutoClassifier(flips=True, size=9)).get_params()["size"] == 9
    wl.save(model, tmp_path / "model.wl")
    for copy in (wl.load(tmp_path / "model.wl"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(copy.predict(NEW, return_std=True), model.predict(NEW, return_std=True))
        assert (copy.held_out_, copy.ridge_) == (model.held_out_, model.ridge_)


def test_a_model_of_version_1_still_predicts_the_same():
    recorded = json.loads((FIXTURES / "auto_v1.json").read_text())
    rows = pd.DataFrame(recorded["rows"])
    np.testing.assert_allclose(
        wl.load(FIXTURES / "auto_v1.wl").predict(rows, return_std=True), recorded["mean_and_std"], rtol=1e-6
    )


def test_images_of_any_size_and_mode(caplog):
    large = DIGITS[:90].repeat(6, axis=1).repeat(6, axis=2)
    assert wl.AutoClassifier().fit(large[:4], [0, 1, 0, 1]).input_shape_ == (32, 32, 1)
    assert "48×48 pixels to 32×32" in caplog.text
    fitted = wl.AutoClassifier(size=8, preprocess="standard").fit(large, LABELS[:90])
    pictures = [Image.fromarray(digit).resize((16 + at, 24)).convert("RGB") for at, digit in enumerate(DIGITS[90:120])]
    assert min(fitted.score(x, LABELS[90:120]) for x in (pictures, DIGITS[90:120])) > 0.8
    with pytest.raises(wl.WidelimitError, match="shape"):
        fitted.predict(np.ones((2, 8, 8, 2)))


@pytest.mark.parametrize(
    ("settings", "x", "message"),
    [
        ({}, FRAME[["id", "country"]].astype(str).add("x"), "nothing to learn"),
        ({}, FRAME.assign(area=[1, np.inf] * 100), "infinity in row 1"),
        ({}, FRAME.assign(tags=[[1]] * 200), "lists"),
        ({}, FRAME[["area", "area"]], "Two columns"),
        ({}, FRAME[:5], "5 samples"),
        ({"net": "resnet"}, FRAME, "myrtle5"),
        ({"size": 8}, FRAME, "needs images"),
        ({"ridge": "best"}, FRAME, "ridge"),
    ],
)
def test_mistakes(settings, x, message):
    with pytest.raises(wl.WidelimitError, match=message):
        wl.AutoRegressor(**settings).fit(x, PRICE)


def test_too_many_categories():
    with pytest.raises(wl.ResourceError, match="10,001 categories"):
        wl.AutoRegressor().fit(pd.DataFrame({"a": np.arange(20_002) // 2}, dtype="category"), np.arange(20_002))


def test_weights_count_as_copies_and_a_weight_of_0_as_absence():
    rng = np.random.default_rng(0)
    x, weights = rng.random((60, 3)), rng.integers(0, 4, 60)
    y = np.where(weights, x[:, 0] + x[:, 1] ** 2, 1e6) + 0.05 * rng.standard_normal(60)
    for settings in ({}, {"net": "mlp", "preprocess": "none"}):
        weighted = wl.AutoRegressor(**settings).fit(x, y, sample_weight=weights)
        copied = wl.AutoRegressor(**settings).fit(x.repeat(weights, axis=0), y.repeat(weights))
        np.testing.assert_allclose(weighted.predict(x), copied.predict(x), rtol=1e-4)
        assert weighted.held_out_ == pytest.approx(copied.held_out_, rel=1e-4)
        np.testing.assert_array_equal(weighted.training_rows_, np.flatnonzero(weights))


@pytest.mark.parametrize("x", [DIGITS[:150], DIGITS[:150].reshape(150, -1)])
def test_a_class_of_weight_0_is_known_and_never_predicted(x):
    y = LABELS[:150]
    fitted = wl.AutoClassifier(limit=90).fit(x, y, y != 0)
    assert fitted.classes_.tolist() == list(range(10))
    assert (len(fitted.training_rows_), y[fitted.training_rows_].min()) == (90, 1)
    assert fitted.held_out_["accuracy"] > 0.8
    assert not fitted.predict_proba(x)[:, 0].any()


@pytest.mark.parametrize("settings", [{"features": 64}, {"patches": True, "width": 4, "features": 32}])
def test_the_seed_draws_the_features(settings):
    first, again, other = (
        wl.AutoClassifier(seed=seed, **settings).fit(DIGITS[:40], LABELS[:40]).decision_function(DIGITS[40:50])
        for seed in (1, 1, 2)
    )
    np.testing.assert_allclose(first, again, atol=1e-5)
    assert np.abs(first - other).max() > 0.01


def test_a_narrow_sparse_matrix_is_a_table_and_a_wide_one_stays_sparse(tmp_path):
    x, y = DIGITS.reshape(-1, 64)[:90], LABELS[:90]
    expected = wl.AutoClassifier().fit(x[:60], y[:60]).predict_proba(x[60:])
    found = wl.AutoClassifier().fit(sparse.coo_matrix(x[:60]), y[:60]).predict_proba(sparse.csc_array(x[60:]))
    np.testing.assert_allclose(found, expected)

    wide = sparse.hstack([sparse.csr_array(x), sparse.csr_array((90, 2_000_000))], format="csr")
    fitted, peak = with_peak(lambda: wl.AutoClassifier().fit(wide[:60], y[:60]))
    assert peak < 8 * 60 * 2_000_000 / 10
    wl.save(fitted, tmp_path / "model.wl")
    assert wl.load(tmp_path / "model.wl").score(wide[60:], y[60:]) > 0.7
    wl.plot.report(fitted, wide[60:], y[:30], tmp_path / "report.html")
    assert "x[2]" in (tmp_path / "report.html").read_text()


def test_a_column_may_come_as_the_index(model):
    np.testing.assert_allclose(model.predict(NEW[:5].set_index("area")), model.predict(NEW[:5]))
