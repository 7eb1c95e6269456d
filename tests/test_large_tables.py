"""Tables with too many rows for exact models. The limits are lowered, so that a few thousand rows are that many."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from peaks import with_peak
from typer.testing import CliRunner

import widelimit as wl
from widelimit.auto import column_maps, refining, table_plan, two_stages
from widelimit.cli.app import app
from widelimit.estimators.cells import Cuts
from widelimit.estimators.factor_cache import FactorCache
from widelimit.estimators.members import ColumnMap, Local, Member


@pytest.fixture(scope="module", autouse=True)
def _low_limits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("widelimit.planning.fit.LARGEST_RIDGE_SEARCH", 150)
        patch.setattr(table_plan, "_MOST_AVERAGED_ROWS", 1000)
        patch.setattr(table_plan, "MOST_EXACT_SAMPLES", 1000)
        patch.setattr(two_stages, "_MOST_CENTRES", 200)
        patch.setattr(column_maps, "LIKELIHOOD_ROWS", 300)
        yield


def detailed(count, seed):
    """A step, and ripples that are too fine for the centres. The noise is 0.1."""
    random = np.random.default_rng(seed)
    x = random.uniform(-1, 1, (count, 3))
    return x, 50 + 2 * (x[:, 2] > 0.3) + np.sin(12 * x[:, 0] * x[:, 1]) + random.normal(0, 0.1, count)


def rmse(model, x, y):
    return np.sqrt(np.mean((model.predict(x) - y) ** 2))


@pytest.fixture(scope="module")
def model():
    return wl.AutoRegressor().fit(*detailed(6000, 0))


def test_more_rows_help_and_the_model_knows_its_error(model):
    new, truth = detailed(3000, 1)
    error = rmse(model, new, truth)
    assert "by centres and local models" in model.kernel_name_
    assert error < 0.16 < 0.8 * rmse(wl.AutoRegressor(limit=600).fit(*detailed(6000, 0)), new, truth)
    assert abs(error - model.held_out_["rmse"]) < 3 * model.held_out_["standard_error"]
    low, high = model.predict_interval(new)
    assert 0.86 < np.mean((low <= truth) & (truth <= high)) < 0.94
    mean, std = model.predict(new, return_std=True)
    assert np.sqrt(np.mean(std**2)) == pytest.approx(error, rel=0.25)
    assert_allclose(mean, model.predict(new))


def test_it_keeps_all_rows_and_is_saved_whole(model, tmp_path):
    x, _ = detailed(6000, 0)
    assert model.most_similar(x[::500], 1)[0].ravel().tolist() == list(range(0, 6000, 500))
    assert model.feature_importances_.min() > 0.1
    assert not hasattr(model, "leave_one_out_")
    with pytest.raises(wl.WidelimitError, match="a large table's centres"):
        model.influence(x[:1])
    wl.save(model, tmp_path / "model.wl")
    assert b"estimators.members" not in pickle.dumps(model)
    expected = model.predict(x[:50], return_std=True)
    for copy in (wl.load(tmp_path / "model.wl"), pickle.loads(pickle.dumps(model))):
        assert_allclose(copy.predict(x[:50], return_std=True), expected, rtol=1e-6)
    assert_allclose([model.predict(row[None])[0] for row in x[:5]], expected[0][:5], rtol=1e-9)


def test_each_stage_solves_its_own_equations():
    (x, y), weights, kernel = detailed(1500, 0), np.linspace(0.5, 2, 1500), wl.Rbf(0.15)
    x, y, rows = x[:, :2], np.column_stack([(y - 49 - 2 * (x[:, 2] > 0.3)) / 3, x[:, 0] / 3]), np.arange(1500)
    training = wl.KernelRegressor(kernel, ridge=1).fit(x, y)._training_set()
    stages = two_stages.TwoStages(
        training, y, weights, rows[:1200], rows[1200:], rows[1200:], two_stages.Sizes(40, 100), 0
    )
    member = Member("", 1, tuple(column_maps.lines(2)), None, 0.1)
    member, _ = stages.fitted(member, member, lambda count: None)

    def ridge_of(gradient, penalty):
        """At the minimum, the misses' pull on the coefficients is one multiple of the penalty's."""
        ridge = np.sum(gradient * penalty) / np.sum(penalty**2)
        assert_allclose(gradient, ridge * penalty, atol=1e-4 * np.abs(gradient).max())
        return ridge

    centres, local = x[member.centres], Local(*member.local)
    misses = y - kernel(x, centres) @ member.coef - member.intercept
    assert_allclose(weights @ misses, 0, atol=1e-8)
    assert ridge_of(kernel(centres, x) @ (weights[:, None] * misses), kernel(centres) @ member.coef) > 0
    left = y - member.outputs(training, x)
    assert sorted(local.rows) == list(rows)
    assert ridge_of((weights[:, None] * left)[local.rows], local.coef) > 0
    assert np.std(left) < 0.5 * np.std(misses)


@pytest.mark.parametrize("values", [1000, 3, 1])
def test_cells_are_even_and_never_part_equal_rows(values):
    z = np.random.default_rng(0).integers(0, values, (800, 2)) / 7
    cuts = Cuts.halving(z, 50)
    cells = cuts(z)
    assert np.array_equal(cells, cuts(z * (1 + 1e-13)))
    assert np.bincount(cells).tolist() == [50] * 16 if values == 1000 else len(set(cells)) == cuts.cells == values**2


def test_classes_that_the_search_never_met_and_classes_without_weight():
    x, y = detailed(3000, 0)
    labels = np.where(y > 51, "high", "low").astype("U9")
    labels[:20], x[20:26], labels[20:26] = "idle", 0.999 + x[20:26] / 1000, "rare"
    model = wl.AutoClassifier().fit(x, labels, labels != "idle")
    new, truth = detailed(1000, 1)
    assert model.classes_.tolist() == ["high", "idle", "low", "rare"]
    assert not model.predict_proba(new)[:, 1].any()
    assert model.decision_function(x[20:26])[:, 3].min() > np.median(model.decision_function(new)[:, 3]) + 0.1
    assert model.score(new, np.where(truth > 51, "high", "low")) == pytest.approx(model.held_out_["accuracy"], abs=0.04)
    assert model.held_out_["accuracy"] > 0.9


def test_groups_are_held_out_whole():
    random = np.random.default_rng(0)
    groups = np.repeat(np.arange(150), 12)
    x = random.standard_normal((150, 4))[groups] + random.normal(0, 0.01, (1800, 4))
    y = random.standard_normal(150)[groups]
    assert wl.AutoRegressor().fit(x, y, groups=groups).held_out_["r2"] < 0.1
    assert wl.AutoRegressor().fit(x, y).held_out_["r2"] > 0.8


@pytest.mark.parametrize("spread", [0, 1e-100, 1e100])
def test_few_different_rows_and_any_scale_of_targets(spread):
    random = np.random.default_rng(0)
    x = random.integers(0, 2, (2000, 2))
    y = spread * ((x[:, 0] ^ x[:, 1]) + random.normal(0, 0.1, 2000))
    found = wl.AutoRegressor().fit(x, y).predict([[0, 0], [0, 1], [1, 0], [1, 1]])
    assert_allclose(found, spread * np.array([0, 1, 1, 0]), atol=0.02 * spread)


def test_the_command_keeps_to_its_forecast(tmp_path, monkeypatch):
    def figures(flags):
        command = f"fit rows.npz --memory 20MB --json {flags}"
        return json.loads(CliRunner().invoke(app, command.split(), catch_exceptions=False).stdout)

    monkeypatch.chdir(tmp_path)
    np.savez("rows.npz", **dict(zip("xy", detailed(5000, 0), strict=True)))
    announced, (done, peak) = figures("--dry-run"), with_peak(lambda: figures("-o model.wl"))
    assert announced["n"] == done["n"] == 5000
    assert peak <= announced["memory_bytes"]
    assert 0.5 * announced["disk_bytes"] < Path("model.wl").stat().st_size < 1.1 * announced["disk_bytes"]


def test_the_command_keeps_the_factor_of_the_searched_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(FactorCache, "takes", lambda cache, rows: True)
    x, y = detailed(1200, 0)
    np.savez("rows.npz", x=x, y=y)
    for command in ("fit rows.npz -o m.wl", "predict m.wl rows.npz --interval 0.9 -o out.csv"):
        assert CliRunner().invoke(app, command.split(), catch_exceptions=False).exit_code == 0
    written = np.loadtxt("out.csv", delimiter=",", skiprows=1)
    assert_allclose(written[:, -2:].T, wl.load("m.wl").predict_interval(x), rtol=1e-5)


def test_slopes_turn_the_map_across_a_slanted_fold():
    x, across, rows = (
        np.random.default_rng(0).standard_normal((2000, 8)),
        np.resize([1, -1], 8) / 8**0.5,
        np.arange(2000),
    )
    y = np.abs(x @ across)[:, None] / 4
    training = wl.KernelRegressor(wl.Rbf(3.0), ridge=1).fit(x, y)._training_set()
    sizes, hidden = two_stages.Sizes(60, 100), rows[1500:]
    stages = two_stages.TwoStages(training, y, np.ones(2000), rows[:1500], hidden, hidden, sizes, 0)
    plain = Member("", 1, tuple(column_maps.lines(8)), wl.Rbf(3.0), 0.1)
    turned = refining.refined(stages, plain)
    assert abs(np.linalg.svd(ColumnMap(*turned.column_map).matrix)[0][:, 0] @ across) > 0.99
    assert stages.trial(turned).error < 0.1 * stages.trial(plain).error


def test_a_very_rare_class_is_searched_and_found():
    x, new = np.random.default_rng(0).uniform(-1, 1, (2, 6000, 4))
    model = wl.AutoClassifier().fit(x, x[:, :2].min(axis=1) > 0.88)
    assert model.predict(new)[new[:, :2].min(axis=1) > 0.88].mean() > 0.5


@pytest.mark.parametrize("rows", [400, 1500])
def test_a_small_target_is_learned_beside_a_large_one(rows, monkeypatch):
    monkeypatch.setattr("widelimit.planning.fit.LARGEST_RIDGE_SEARCH", 400)
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (rows + 1000, 4))
    y = np.c_[1000 * x[:, 0], np.sin(3 * x[:, 1] * x[:, 2])] + random.normal(0, [500, 0.05], (len(x), 2))
    model = wl.AutoRegressor().fit(x[1000:], y[1000:])
    mean, std = model.predict(x[:1000], return_std=True)
    errors = np.sqrt(np.mean((mean - y[:1000]) ** 2, axis=0))
    assert np.all(errors < [650, 0.3])  # guessing gives 760 and 0.6
    ratios = np.sqrt(np.mean(std**2, axis=0)) / errors
    assert np.all((ratios > 0.8) & (ratios < 1.5))  # an estimate from maps of fewer rows is cautious
    assert model.feature_importances_[1:3].sum() > 0.5


def test_importances_where_nearly_all_rows_are_one_group(monkeypatch):
    monkeypatch.setattr("widelimit.auto.importance._MOST_ROWS", 100)
    x, y = detailed(1500, 0)
    assert wl.AutoRegressor().fit(x, y, groups=np.arange(1500) > 1).feature_importances_.argmax() == 2
