import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from houses import houses
from scipy import sparse
from typer.testing import CliRunner

import widelimit as wl
from widelimit.cli.app import app
from widelimit.data.tables.encoding import TableEncoding

X = np.random.default_rng(0).standard_normal((300, 23))
NOISE = np.random.default_rng(1).standard_normal(300)


def test_shares_are_those_of_the_variance_and_noise_gets_little():
    shares = wl.AutoRegressor().fit(X, X[:, :3] @ [3, 2, 1] + NOISE).feature_importances_
    np.testing.assert_allclose(shares[:3], np.array([9, 4, 1]) / 14, atol=0.06)
    assert shares[3:].sum() < 0.03
    assert shares.min() >= 0
    assert shares.sum() == pytest.approx(1)


@pytest.mark.parametrize("settings", [{}, {"net": "mlp"}])
def test_columns_that_matter_only_together_are_found_and_a_new_fit_forgets_them(settings):
    model = wl.AutoClassifier(**settings).fit(X[:, :5], np.where(X[:, 1] * X[:, 3] > 0, "same", "other"))
    assert model.feature_importances_[[1, 3]].min() > 0.35
    assert model.fit(X[:, :2], X[:, 0] > 0).feature_importances_[0] > 0.95


def test_every_encoded_number_counts_for_its_own_column():
    frame, price = houses(200)
    frame.loc[0, "area"] = 99999
    encoding = TableEncoding.learn(frame, (), np.ones(200), price[:, None])
    assert encoding.ranges is not None
    for at, name in enumerate(frame):
        shifted = encoding.transform(frame.assign(**{name: np.roll(frame[name], 1)}), warn=False)
        np.testing.assert_array_equal(
            np.any(shifted != encoding.transform(frame, warn=False), 0), encoding.sources == at
        )


def test_a_column_that_only_tells_groups_apart_counts_for_nothing_with_groups():
    who = np.arange(300) // 10
    x, y = np.column_stack([X[who, 0], X[who, 1], X[:, 2]]), X[:, 2] + NOISE[who]
    assert wl.AutoRegressor().fit(x, y).feature_importances_[2] < 0.5
    assert wl.AutoRegressor().fit(x, y, groups=who).feature_importances_[2] > 0.85


def test_a_wide_table_and_a_constant_target():
    x = np.random.default_rng(2).standard_normal((150, 130))
    shares = wl.AutoRegressor(net="mlp").fit(x, x[:, 120]).feature_importances_
    assert shares[120] > 0.7
    assert shares.sum() == pytest.approx(1)
    np.testing.assert_allclose(wl.AutoRegressor().fit(X[:9, :2], np.ones(9)).feature_importances_, 0.5)


def test_only_a_fitted_table_has_them():
    images, words = X[:20, :16].reshape(20, 4, 4, 1), sparse.random(20, 2000, 0.01, random_state=0)
    for model in (wl.AutoRegressor(), *(wl.AutoRegressor(net="mlp").fit(x, NOISE[:20]) for x in (images, words))):
        assert not hasattr(model, "feature_importances_")
    old = wl.load(Path(__file__).parent / "fixtures/releases/645e2c7/models/auto-table-classifier.wl")
    assert old.feature_importances_.shape == (old.n_features_in_,)


def test_the_summary_the_file_and_the_report_have_them(tmp_path, monkeypatch):
    def run(command):
        return CliRunner().invoke(app, command.split(), catch_exceptions=False).stdout

    monkeypatch.chdir(tmp_path)
    frame, price = houses(100)
    frame.rename(columns={"area": "<area>"}).assign(price=price).to_csv("t.csv", index=False)
    assert re.search(r"Importance: <area> \d\d%, town \d\d%", run("fit t.csv --target price -o m.wl"))
    shares = pd.Series(json.loads(run("fit t.csv --target price -o m.wl --json"))["importances"])
    model = wl.load("m.wl")
    np.testing.assert_array_equal(vars(model)["feature_importances_"], shares[model.feature_names_in_])
    assert shares["id"] == shares["country"] == 0
    assert shares["visits"] < 0.01 < shares[["garden", "sold"]].min()
    run("evaluate m.wl t.csv --report r.html")
    assert re.search(rf"<dt>&lt;area&gt;</dt>\s*<dd>.*{shares['<area>']:.1%}", Path("r.html").read_text("utf-8"))
