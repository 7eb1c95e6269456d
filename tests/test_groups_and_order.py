import json
import pickle

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import widelimit as wl
from widelimit.cli.app import app
from widelimit.estimators.dependence import Dependence


def patients(count, seed, visits=8):
    """Three columns tell the patients apart, and each has an offset that nothing predicts. The best RMSE is 1.02."""
    rng = np.random.default_rng(seed)
    who = np.arange(count).repeat(visits)
    x = np.column_stack([rng.standard_normal((count, 3))[who], rng.standard_normal(len(who))])
    return x, 2 * x[:, 3] + rng.standard_normal(count)[who] + 0.2 * rng.standard_normal(len(who)), who


def rmse(model, x, y):
    return np.sqrt(np.mean((model.predict(x) - y) ** 2))


def covered(model, x, y):
    low, high = model.predict_interval(x)
    return np.mean((low <= y) & (y <= high))


GROUPS, DAYS = np.arange(40) ** 2 % 7, np.arange(40) * 7 % 20


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("groups", "order"), [(GROUPS, None), (None, DAYS), (GROUPS % 3, DAYS)])
def test_held_out_outputs_are_those_of_models_fitted_without_them(groups, order, intercept):
    rng = np.random.default_rng(0)
    x, y, weights = rng.standard_normal((40, 2)), rng.standard_normal((40, 2)), rng.uniform(0.5, 2, 40)
    x[1] = x[0]

    def fitted(rows):
        return wl.KernelRegressor(wl.Rbf(1.0), ridge=0.3, fit_intercept=intercept).fit(x[rows], y[rows], weights[rows])

    held = fitted(slice(None))._leave_out(Dependence(groups, order))
    assert held.rows.tolist() == [row for row in range(40) if order is None or DAYS[row] >= 15]
    for row, outputs, variance in zip(held.rows, held.outputs, held.variances, strict=True):
        model = fitted((groups is None or groups != groups[row]) & (order is None or DAYS < 15))
        mean, std = model.predict(x[[row]], return_std=True, noise=False)
        np.testing.assert_allclose([*outputs, variance], [*mean[0], (std / model.scale_)[0, 0] ** 2], atol=1e-9)


@pytest.mark.parametrize("settings", [{}, {"net": "mlp"}, {"net": "mlp", "ridge": 0.1}])
def test_with_groups_the_estimate_and_the_intervals_hold_for_new_groups(settings, tmp_path):
    (x, y, who), (new, truth, _) = patients(50, 1), patients(1000, 2, visits=1)
    model, naive = (
        wl.AutoRegressor(**settings).fit(x, y, groups=who.astype(str)),
        wl.AutoRegressor(**settings).fit(x, y),
    )
    assert abs(model.held_out_["rmse"] - rmse(model, new, truth)) < 2 * model.held_out_["standard_error"]
    assert model.held_out_["standard_error"] > 0.7 / np.sqrt(2 * 50)  # there are 50 offsets, not 400
    wl.save(model, tmp_path / "m.wl")
    assert 0.8 < covered(wl.load(tmp_path / "m.wl"), new, truth) < 0.96
    assert covered(naive, new, truth) < covered(model, new, truth) - 0.1
    if "ridge" not in settings:
        assert naive.held_out_["rmse"] < 0.6 * rmse(naive, new, truth)
        assert rmse(model, new, truth) < rmse(naive, new, truth)


@pytest.mark.parametrize("settings", [{}, {"net": "mlp"}])
def test_classes_that_only_name_the_group_are_no_better_than_guessing(settings, caplog):
    accuracies = []
    for seed in range(4):  # each has a standard error of 0.1
        x, _, who = patients(40, seed, visits=5)
        caplog.clear()
        model = wl.AutoClassifier(**settings).fit(x, who % 2, groups=who)
        accuracies.append(model.held_out_["accuracy"])
    assert 0.4 < np.mean(accuracies) < 0.6
    assert "no better than guessing" in caplog.text
    assert wl.AutoClassifier(**settings).fit(x, who % 2).held_out_["accuracy"] > np.mean(accuracies) + 0.3
    assert np.mean(model.predict_proba(patients(200, 9, visits=1)[0]).max(axis=1)) < 0.7


def test_with_an_order_the_latest_rows_are_held_out_however_it_is_written():
    rng = np.random.default_rng(0)
    days = rng.permutation(120)
    x = np.column_stack([days / 10, rng.standard_normal(120)])
    y = x[:, 1] + np.sin(x[:, 0]) + 4 * (days >= 90)  # which no earlier row foretells
    dates = pd.Series(pd.Timestamp("2023-11-01") + pd.to_timedelta(days, "D"), index=days)
    model = wl.AutoRegressor().fit(x, y, order=days)
    assert model.held_out_["n"] == 30
    assert model.held_out_["rmse"] > 2 > 3 * wl.AutoRegressor().fit(x, y).held_out_["rmse"]
    for order in (
        dates,
        dates.dt.strftime("%d %b %Y").tolist(),
        dates.dt.to_period("D"),
        days.astype(str),
        days[:, None],
    ):
        np.testing.assert_array_equal(wl.AutoRegressor(net="mlp").fit(x, y, order=order).dependence_[1], days)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_interval(x), model.predict_interval(x))
    assert wl.AutoClassifier(net="mlp").fit(x, x[:, 1] > 0, order=days).held_out_["n"] == 30


def test_groups_follow_their_rows_through_a_limit_and_weights_of_zero():
    x, y, who = patients(50, 1)
    model = wl.AutoRegressor(net="mlp", limit=200).fit(x, y, who >= 10, groups=who)
    np.testing.assert_array_equal(model.dependence_[0], who[model.training_rows_] - 10)
    assert model.held_out_["rmse"] > 0.75


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"groups": "patient"}, "a value for each of the 6 samples, but it is 'patient'"),
        ({"order": range(5)}, r"shape \(5,\)"),
        ({"groups": ["a", "b", None] * 2}, "Sample 2 .* has no group"),
        ({"order": [1, np.nan, 3] * 2}, "Sample 1 .* has no place in the order"),
        ({"order": ["late", "early"] * 3}, "numbers or dates"),
        ({"groups": [1] * 6}, "at least two groups"),
        ({"order": [1] * 6}, "two different places"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(wl.WidelimitError, match=message):
        wl.AutoRegressor().fit(np.arange(6.0), np.arange(6), **given)


@pytest.mark.parametrize(
    "given", [{"groups": [0, 1] * 3}, {"order": range(6)}, {"groups": [0, 1] * 3, "order": range(6)}]
)
def test_the_fewest_rows(given):
    assert np.isfinite(wl.AutoRegressor().fit(np.arange(6.0), np.arange(6), **given).predict([2.5])).all()


def test_a_flow_holds_nothing_out_and_so_has_no_intervals_for_groups():
    x, y, who = patients(5, 0)
    with pytest.raises(wl.WidelimitError, match="need a held-out estimate"):
        wl.AutoRegressor(net="mlp", solver=wl.GradientFlow()).fit(x, y, groups=who).predict_interval(x)


def test_the_command_line(tmp_path, monkeypatch):
    def run(command):
        return CliRunner().invoke(app, command.split(), catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    x, y, who = patients(15, 0, visits=4)
    frame, days = pd.DataFrame(x, columns=list("abcd")), np.arange(60) * 7 % 60
    table = frame.assign(Patient=[f"{at}b" if at == 3 else str(at) for at in who], day=days, y=y)
    table.to_csv("t.csv", index=False)
    table.set_index(["Patient", "day"]).to_parquet("t.parquet")
    frame.to_csv("new.csv", index=False)
    for flags, given in (
        ("t.csv --group patient --ignore day", {"groups": who}),
        ("t.parquet --group Patient", {"groups": who}),
        ("t.csv --order day --ignore day --ignore patient", {"order": days}),
    ):
        found = json.loads(run(f"fit {flags} --net mlp -o m.wl --json").stdout)["held_out"]
        assert found == pytest.approx(wl.AutoRegressor(net="mlp").fit(frame, y, **given).held_out_)
        assert run("predict m.wl new.csv --interval 0.9").exit_code == 0
    assert (
        "latest samples of whole groups" in run("fit t.csv --group patient --keep patient --order day -o m.wl").stdout
    )
    assert {"Patient", "day"} < set(wl.load("m.wl").feature_names_in_)
    assert "latest samples of whole groups" in run("info m.wl").stdout
    assert "no column for --group called 'ward'" in run("fit t.parquet --group ward -o m.wl").stderr
    assert "--group names the target" in run("fit t.parquet --group y -o m.wl").stderr
