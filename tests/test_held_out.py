"""What the estimators say of themselves must hold on new data, and one bad number must not ruin them."""

import numpy as np
import pandas as pd
import pytest
from scipy.ndimage import gaussian_filter
from sklearn.metrics import r2_score

import widelimit as wl
from widelimit.estimators.scores import accuracy_score, error_score


def smooth(count, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((count, 4))
    return x, np.sin(x[:, 0]) + x[:, 1] + 0.2 * rng.standard_normal(count)


NEW, TRUTH = smooth(2000, 99)


def spoiled(values, changes):
    values = values.copy()
    for place, value in changes.items():
        values[place] = value
    return values


@pytest.mark.parametrize("model", [wl.KernelRegressor, wl.AutoRegressor])
@pytest.mark.parametrize("seed", [0, 1])
def test_a_typing_error_in_a_cell_costs_little(model, seed):
    x, y = smooth(200, seed)
    clean = model().fit(x, y).score(NEW, TRUTH)
    assert clean > 0.9
    for changes in ({(0, 1): 100}, {(0, 1): -9999}, {(0, 1): 100, (7, 0): 300, (9, 3): -100}):
        assert model().fit(spoiled(x, changes), y).score(NEW, TRUTH) > clean - 0.05


def test_strays_are_named_and_pulled_in_at_prediction_too(caplog, tmp_path):
    x, y = smooth(200, 0)
    frame = pd.DataFrame(spoiled(x, {(0, 1): 100}), columns=list("abcd"))
    wl.save(wl.AutoRegressor().fit(frame, spoiled(y, {5: 1000})), tmp_path / "model.wl")
    assert "100.0 in 'b'" in caplog.text
    assert "usual one: 1000." in caplog.text
    model = wl.load(tmp_path / "model.wl")
    assert r2_score(TRUTH, model.predict(NEW)) > 0.9
    assert model.held_out_["rmse"] == pytest.approx(1000 / 200**0.5, rel=0.01)  # the score still counts the miss
    far, end = model.predict([[-77, 555, 0, 0], [x[:, 0].min(), 100, 0, 0]])
    assert far == pytest.approx(end)
    assert "555.0 in 'b'" in caplog.text


def test_far_numbers_that_the_target_bears_out_are_kept(caplog):
    rng = np.random.default_rng(0)
    area = np.append(rng.uniform(50, 150, 97), [900, 1000, 1100])
    model = wl.AutoRegressor().fit(area[:, None], 3 * area + rng.normal(0, 5, 100))
    assert model.predict([[950]]) == pytest.approx(2850, rel=0.05)
    assert "far from" not in caplog.text


def test_far_numbers_still_tell_the_class():
    rng = np.random.default_rng(0)
    x, large = rng.random((1200, 3)), rng.random(1200) < 0.03
    x[large, 2] = rng.uniform(50, 100, large.sum())
    model = wl.AutoClassifier().fit(x[:200], (large | (x[:, 0] > 0.9))[:200])
    assert model.predict(x[200:][large[200:]]).all()


def test_a_tail_of_targets_stays_in_the_mean():
    rng = np.random.default_rng(0)
    claims = np.append(rng.uniform(0, 10, 291), rng.uniform(500, 1000, 9))
    predicted = wl.AutoRegressor().fit(smooth(300, 0)[0], claims).predict(NEW)
    assert predicted.mean() == pytest.approx(claims.mean(), rel=0.15)


@pytest.mark.parametrize("settings", [{}, {"net": "mlp"}])
def test_noise_in_equal_classes_scores_as_guessing_does_and_says_so(settings, caplog):
    scores = [
        wl.AutoClassifier(**settings).fit(smooth(120, seed)[0], np.arange(120) % 3).held_out_ for seed in range(4)
    ]
    assert all(abs(score["accuracy"] - 1 / 3) < 2.5 * score["standard_error"] < 0.2 for score in scores)
    assert caplog.text.count("no better than guessing") == 4


def test_equal_classes_do_not_count_against_a_model_that_interpolates():
    """In so many dimensions the kernel is nearly diagonal, so a new sample gets little but the mean."""
    x = np.random.default_rng(0).standard_normal((120, 20_000))
    score = wl.AutoClassifier(net="mlp", ridge=1e-6).fit(x, np.arange(120) % 3).held_out_
    assert abs(score["accuracy"] - 1 / 3) < 2 * score["standard_error"]


def test_only_a_model_without_signal_is_called_a_guess(caplog):
    x, y = smooth(100, 0)
    for model, target in ((wl.AutoRegressor, y), (wl.AutoRegressor, np.exp(2 * y)), (wl.AutoClassifier, y > 1.3)):
        model().fit(x, target)
    assert "guessing" not in caplog.text
    wl.AutoRegressor().fit(x, y[::-1])
    assert "no better than guessing the mean" in caplog.text


def test_no_score_is_certain():
    truth = np.arange(50) % 2
    for predicted in (truth, 1 - truth):
        assert accuracy_score(truth, predicted)["standard_error"] == pytest.approx((0.02 * 0.98 / 50) ** 0.5)


def test_the_error_of_an_rmse_is_its_spread_over_draws():
    misses = 3 * np.random.default_rng(0).standard_normal((400, 100))
    scores = pd.DataFrame([error_score(np.zeros(100), row) for row in misses])
    assert scores["standard_error"].mean() == pytest.approx(scores["rmse"].std(), rel=0.1)


def photos(count, seed):
    """Like photos, they vary most at the largest scales. The class is a faint pattern at a middle one."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 4

    def blurred(rng, count, scale):
        images = gaussian_filter(rng.standard_normal((count, 10, 10, 3)), (0, scale, scale, 0), mode="wrap")
        return images / images.std()

    clutter = sum(scale * blurred(rng, count, scale) for scale in (0.3, 1, 3))
    return clutter + 0.7 * blurred(np.random.default_rng(7), 4, 1)[labels], labels


@pytest.mark.parametrize("preprocess", ["auto", "zca"])
def test_few_images_are_not_whitened_until_new_ones_look_foreign(preprocess):
    (x, y), new = photos(100, 0), photos(400, 1)
    model = wl.AutoClassifier(preprocess=preprocess).fit(x, y)
    score = model.score(*new)
    assert abs(model.held_out_["accuracy"] - score) < 2 * model.held_out_["standard_error"]
    assert score >= wl.AutoClassifier(preprocess="standard").fit(x, y).score(*new)


def test_enough_images_are_whitened_fully_and_too_few_with_a_warning(caplog):
    x, y = photos(2000, 0)
    assert wl.AutoClassifier(limit=20).fit(x, y).preprocess_.eps == wl.ZCA().eps
    assert "too few for ZCA" not in caplog.text
    wl.KernelClassifier(wl.Linear(), preprocess=wl.ZCA()).fit(x[:50], y[:50])
    assert "50 samples are too few for ZCA" in caplog.text
