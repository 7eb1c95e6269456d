"""The models of learned maps that an automatic model averages with its first one."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime, minimize

import widelimit as wl
from widelimit.auto import column_maps
from widelimit.auto.averaging import best_shares, blind_average
from widelimit.auto.table_plan import plan_table
from widelimit.auto.table_search import _left_out
from widelimit.estimators.members import ColumnMap, Member


def stepped(count, seed):
    random = np.random.default_rng(seed)
    x = random.standard_normal((count, 4))
    return x, 3 * (x[:, 0] > 0.3) + 2 * (x[:, 1] > -0.5) + 0.1 * random.standard_normal(count)


def slanted(count, seed):
    random = np.random.default_rng(seed)
    x = random.standard_normal((count, 8))
    return x, np.abs(x @ np.resize([1, -1], 8)) + 0.1 * random.standard_normal(count)


def rmse(model, x, y):
    return np.sqrt(np.mean((model.predict(x) - y) ** 2))


@pytest.fixture(scope="module")
def model():
    return wl.AutoRegressor().fit(*slanted(200, 0))


@pytest.mark.parametrize("table", [stepped, slanted])
def test_they_learn_what_a_fixed_kernel_misses_and_know_their_error(table):
    (x, y), (new, truth) = table(240, 0), table(1500, 1)
    model, fixed = wl.AutoRegressor().fit(x, y), wl.AutoRegressor(kind="nngp").fit(x, y)
    assert fixed.estimator_.members_ == ()
    assert rmse(model, new, truth) < 0.8 * rmse(fixed, new, truth)
    assert rmse(model, new, truth) < model.held_out_["rmse"] + 2 * model.held_out_["standard_error"]
    low, high = model.predict_interval(new)
    assert 0.85 < np.mean((low <= truth) & (truth <= high)) < 0.97


def test_the_prediction_is_the_average_of_models_fitted_one_by_one(model, tmp_path):
    inner, new = model.estimator_, slanted(20, 1)[0]
    members, encoded = [Member(*fields) for fields in inner.members_], model.encoding_.transform(new)
    first = wl.KernelRegressor(inner.kernel_, ridge=inner.ridge_).fit(inner.x_train_, inner.y_train_)
    expected = (1 - sum(member.share for member in members)) * first.predict(encoded)
    assert members
    for member in members:
        mapped, own = (
            ColumnMap(*member.column_map),
            wl.KernelRegressor(member.kernel or inner.kernel_, ridge=member.ridge),
        )
        expected += member.share * own.fit(mapped(inner.x_train_), inner.y_train_).predict(mapped(encoded))
    wl.save(model, tmp_path / "model.wl")
    pickled = pickle.dumps(model)
    assert b"estimators.members" not in pickled
    for copy in (model, wl.load(tmp_path / "model.wl"), pickle.loads(pickled)):
        assert_allclose([copy.predict(new), copy.predict(new, return_std=True)[0]], [expected] * 2, rtol=1e-6)


def test_a_class_without_weight_gets_no_probability():
    x, y = slanted(220, 0)
    labels = np.where(np.arange(220) < 10, "b", np.where(y > 2, "a", "c"))
    model = wl.AutoClassifier().fit(x, labels, labels != "b")
    new, truth = slanted(500, 1)
    assert model.estimator_.members_
    assert not model.predict_proba(new)[:, 1].any()
    assert model.score(new, np.where(truth > 2, "a", "c")) > 0.85


def test_maps_that_are_learned_from_noise_do_not_flatter_the_estimate():
    random = np.random.default_rng(0)
    assert wl.AutoRegressor().fit(random.standard_normal((160, 25)), random.standard_normal(160)).held_out_["r2"] < 0.03


@pytest.mark.parametrize("learn", [column_maps.curves, column_maps.steps])
def test_the_slopes_of_the_likelihood_match_differences(learn, monkeypatch):
    (x, y), errors = stepped(40, 0), []

    def checking(cost, start, **options):
        point = np.random.default_rng(0).normal(0, 0.3, len(start))
        errors.append(np.abs(cost(point)[1] - approx_fprime(point, lambda at: cost(at)[0])).max())
        return minimize(cost, start, **options)

    monkeypatch.setattr(column_maps, "minimize", checking)
    monkeypatch.setattr(column_maps, "_BLOCK_ROWS", 25)
    learn(column_maps.Rows(x, y[:, None] - y.mean(), np.linspace(0.5, 1.5, 40), np.array([0, 1, 2, 2]), np.ones(4)))
    assert errors[0] < 1e-4


def test_leaving_out_at_one_ridge_matches_refitting():
    (x, y), weights, kernel = stepped(12, 0), np.linspace(1, 2, 12), wl.Rbf(2.0)
    fits = (wl.KernelRegressor(kernel, ridge=0.3).fit(x, y, weights * (np.arange(12) != at)) for at in range(12))
    expected = [fit.predict(x)[at] for at, fit in enumerate(fits)]
    assert_allclose(_left_out(kernel(x), y[:, None], 0.3 / weights)[:, 0], expected, rtol=1e-7)


def test_shares_go_as_the_inverse_variances_of_independent_errors():
    outputs, zeros = np.random.default_rng(0).normal(0, [0.01, 0.02, 0.2], (4000, 1, 3)), np.zeros((4000, 1))
    assert_allclose(best_shares(outputs, zeros, np.ones(4000), False), [0.8, 0.2, 0], atol=0.02)
    assert blind_average(outputs, zeros, np.ones(4000), False).std() == pytest.approx(0.01 * 0.8**0.5, rel=0.03)


def test_one_mistyped_copy_does_not_let_the_copies_predict_each_other():
    random = np.random.default_rng(0)
    x = random.standard_normal((120, 6))
    x, y = np.tile(x, (2, 1)), np.tile(x[:, 0] + random.standard_normal(120), 2)
    y[-1] += 0.01
    model = wl.AutoRegressor().fit(x, y)
    assert model.held_out_["rmse"] > 0.8  # the noise is 1
    assert model.feature_importances_[0] > 0.8


@pytest.mark.parametrize("harmless", ["groups", "texts", "memory"])
def test_they_are_learned_with_groups_useless_texts_and_little_memory(harmless):
    (x, y), random = stepped(240, 0), np.random.default_rng(0)
    frame = pd.DataFrame(x, columns=list("abcd"))
    for name in ("name", "street", "employer") * (harmless == "texts"):
        frame[name] = [" ".join(map("".join, random.choice(list("abcdefghijklmnop"), (2, 6)))) for _ in y]
    model = wl.AutoRegressor(memory="5MB" if harmless == "memory" else None)
    model.fit(frame, y, groups=np.arange(240) // 2 if harmless == "groups" else None)
    new, truth = stepped(1000, 1)
    assert rmse(model, pd.DataFrame(new, columns=list("abcd")), truth) < 0.35  # a fixed kernel has 0.6


@pytest.mark.parametrize(("rows", "memory", "large"), [(15_000, 4e9, False), (15_000, 2e9, True), (25_000, 1e11, True)])
def test_no_size_of_table_loses_them(rows, memory, large):
    assert plan_table(rows, 10, int(memory), free=True, ordered=False) == (4000, True, large)
