import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import releases
from houses import houses
from scipy import sparse
from typer.testing import CliRunner

import widelimit as wl
from widelimit.cli.app import app

OLD = Path(__file__).parent / "fixtures/releases/645e2c7/models"


def uneven(count, seed):
    """The noise's deviation runs from 0.05 to 0.85 with the second column."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (count, 2))
    return x, np.sin(2 * x[:, 0]) + (0.45 + 0.2 * x[:, 1]) * rng.standard_normal(count)


def inside(model, x, y, coverage=0.9):
    low, high = model.predict_interval(x, coverage)
    return (low <= y) & (y <= high)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_width_is_the_conformal_rank_of_the_misses_of_refitted_models(weighted):
    (x, y), new = uneven(29, 0), uneven(5, 1)[0]
    y, weights = np.column_stack([y, 10 * y**2]), 1.0 + weighted * (np.arange(29) % 3)

    def fitted(rows):
        return wl.KernelRegressor(wl.Rbf(1.0), ridge=0.2).fit(x[rows], y[rows], weights[rows])

    def in_units(model, rows):
        mean, std = model.predict(rows, return_std=True)
        return mean, std / model.scale_

    held = [in_units(fitted(np.arange(29) != at), x[[at]]) for at in range(29)]
    scores = np.concatenate([np.abs(truth - mean) / std for truth, (mean, std) in zip(y, held, strict=True)])
    rank = np.quantile(scores, 23.99 / 29, axis=0, weights=weights, method="inverted_cdf")  # 0.8 × (29 + 1) is 24
    mean, std = in_units(model := fitted(slice(None)), new)
    np.testing.assert_allclose(model.predict_interval(new, 0.8), [mean - rank * std, mean + rank * std])


def test_they_cover_where_the_noise_is_large_and_where_it_is_small(tmp_path):
    model, (x, y) = wl.AutoRegressor().fit(*uneven(500, 0)), uneven(3000, 1)
    hits, (low, high) = inside(model, x, y), model.predict_interval(x)
    quiet, noisy = x[:, 1] < -1, x[:, 1] > 1
    assert 0.87 < hits.mean() < 0.93
    assert 0.45 < inside(model, x, y, 0.5).mean() < 0.55
    assert hits[noisy].mean() > 0.82  # one width for all would cover 73%
    assert np.mean((high - low)[noisy]) > 2.5 * np.mean((high - low)[quiet])
    assert np.diff(np.diff(model.predict_interval([[0, 1], [20, 1]]), axis=0)) > 1  # far from the data
    wl.save(model, tmp_path / "m.wl")
    np.testing.assert_allclose(wl.load(tmp_path / "m.wl").predict_interval(x[:9]), [low[:9], high[:9]], atol=1e-6)


def test_they_cover_with_long_tails_where_the_gaussian_ones_are_too_wide():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (4000, 1))
    y = x[:, 0] + rng.standard_t(2, 4000)
    model = wl.KernelRegressor(wl.Rbf(2.0)).fit(x[:600], y[:600])
    mean, std = model.predict(x[600:], return_std=True)
    assert 0.45 < inside(model, x[600:], y[600:], 0.5).mean() < 0.55
    assert np.mean(np.abs(mean - y[600:]) < 0.6745 * std) > 0.65


@pytest.mark.filterwarnings("ignore::widelimit.SingularMatrixWarning")
@pytest.mark.parametrize(
    ("model", "form"),
    [
        (wl.KernelRegressor(wl.Rbf(1.0), preprocess=wl.Standardize()), lambda x: 100 * x),
        (wl.KernelRegressor(wl.Rbf(1.0), ridge=0.1, fit_intercept=False), sparse.csr_array),
        (wl.KernelRegressor(wl.Linear(), ridge=0), np.asarray),
        (wl.AutoRegressor(net="mlp", ridge=0.1), np.asarray),
        (wl.AutoRegressor(limit=250), np.asarray),
    ],
)
def test_any_regression_has_them(model, form):
    (x, y), (new, truth) = uneven(300, 2), uneven(1000, 3)
    assert 0.85 < inside(model.fit(form(x), y, np.arange(300) % 10 > 0), form(new), truth).mean() < 0.95


def test_a_constant_target_has_no_width():
    x = uneven(120, 0)[0]
    np.testing.assert_allclose(wl.KernelRegressor(wl.Rbf(1.0)).fit(x, np.full(120, 3.0)).predict_interval(x), 3)


def test_refusals():
    x, y = uneven(20, 0)
    model = wl.KernelRegressor(wl.Rbf(1.0)).fit(x, y)
    for coverage, message in ((90, "between 0 and 1"), (0, "between"), ("a", "number"), (0.99, "needs 99 held-out")):
        with pytest.raises(wl.WidelimitError, match=message):
            model.predict_interval(x, coverage)
    with pytest.raises(wl.WidelimitError, match="An interval needs each k"):
        wl.KernelRegressor("precomputed").fit(x @ x.T, y).predict_interval(x @ x.T)


def test_an_earlier_releases_model_gives_them_or_asks_for_a_fit():
    with pytest.raises(wl.WidelimitError, match="Fit it again"):
        wl.load(OLD / "auto-table-regressor.wl").predict_interval(releases.MODELS["auto-table-regressor"][1])
    x = releases.MODELS["cholesky"][1]
    expected = releases.fitted("cholesky").predict_interval(x, 0.7)
    np.testing.assert_allclose(wl.load(OLD / "cholesky.wl").predict_interval(x, 0.7), expected, atol=1e-6)


def test_the_command_line(tmp_path, monkeypatch):
    def run(command):
        return CliRunner().invoke(app, command.split(), catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    frame, price = houses(60)
    frame.assign(price=price).to_csv("houses.csv", index=False)
    run("fit houses.csv --target price -o m.wl")
    table = pd.read_csv(io.StringIO(run("predict m.wl houses.csv --interval 0.8").stdout))
    assert list(table) == ["prediction", "std", "low", "high", "id"]
    np.testing.assert_allclose(table[["low", "high"]].T, wl.load("m.wl").predict_interval(frame, 0.8))
    assert run("predict m.wl houses.csv --interval 0.8 --plain").stdout.startswith("prediction,low,high\n")
    assert "--interval must lie between 0 and 1" in run("predict m.wl houses.csv --interval 90").stderr
    for name, message in (("regressor", "Fit it again"), ("classifier", "predicts classes")):
        Path("old.wl").write_bytes((OLD / f"auto-table-{name}.wl").read_bytes())
        assert message in run("predict old.wl houses.csv --interval 0.9").stderr
