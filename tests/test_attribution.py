"""`attribute`, against its formula on autograd's gradients, and against retraining."""

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression
from test_empirical import Custom
from torch import nn
from torch.utils import data

import widelimit as wl
from widelimit.analysis import attribution
from widelimit.features.base import feature_table

RANDOM = np.random.default_rng(0)
X = torch.tensor(RANDOM.standard_normal((70, 4)), dtype=torch.float32)
Y = (X[:, :3] + torch.tensor(RANDOM.standard_normal((70, 3)))).argmax(1)
TRAIN, TEST = (X[:60], Y[:60]), (X[60:], Y[60:])


def classifier(seed=0, classes=3):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, classes))


def formula(known, new, doubts, ridge):
    ridge *= np.square(known).sum() / min(known.shape)
    return new @ np.linalg.solve(known.T @ known + ridge * np.eye(known.shape[1]), known.T) * doubts


def by_autograd(module, ridge):
    chances = module(X).softmax(1)[range(len(X)), Y]
    parts = (torch.autograd.grad(odds, [*module.parameters()], retain_graph=True) for odds in chances.logit())
    slopes = np.array([torch.cat([part.flatten() for part in one]).double().numpy() for one in parts])
    return formula(slopes[:60], slopes[60:], 1 - chances[:60].detach().numpy(), ridge)


def assert_same(found, expected, share=1e-4):
    np.testing.assert_allclose(found, expected, atol=share * np.abs(expected).max())


def test_the_scores_are_the_mean_of_the_formula_over_the_modules():
    modules, reports = [classifier(0), classifier(1)], []
    scores = wl.attribute(modules, TRAIN, TEST, n_features=20_000, ridge=0.5, progress=lambda *at: reports.append(at))
    assert_same(scores, sum(by_autograd(module, 0.5) for module in modules) / 2, 0.02)
    assert reports[-1] == (140, 140)
    assert all(module.training for module in modules)


@pytest.mark.parametrize("held", [True, False])
def test_with_fewer_columns_than_samples(held, monkeypatch):
    monkeypatch.setattr(attribution, "_ROWS_PER_STRIP", 25)
    monkeypatch.setattr(attribution, "feature_table", lambda *given, holds: feature_table(*given, holds=holds and held))
    module, ones = classifier(classes=1), torch.ones(70)
    columns = wl.GradientFeatures(module, 16, seed=5).transform(X)
    expected = formula(columns[:60], columns[60:], torch.sigmoid(-module(X[:60]))[:, 0].detach().numpy(), 10)
    options = {"n_features": 16, "seed": 5}
    assert_same(wl.attribute(module, (X[:60], ones[:60]), (X[60:], ones[60:]), **options), expected)
    assert_same(wl.attribute(module, (X[:60], ones[:60]), (X[60:], 0 * ones[60:]), **options), -expected)


def test_the_scores_foretell_retraining_on_random_halves():
    x, y = X.numpy(), (Y == 0).long().numpy()
    whole, module = LogisticRegression().fit(x[:60], y[:60]), nn.Linear(4, 1)
    module.load_state_dict({"weight": torch.tensor(whole.coef_), "bias": torch.tensor(whole.intercept_)})
    scores = wl.attribute(module, (x[:60], y[:60]), (x[60:], y[60:]))
    halves = np.random.default_rng(1).random((40, 60)) < 0.5
    odds = [LogisticRegression().fit(x[:60][half], y[:60][half]).decision_function(x[60:]) for half in halves]
    pairs = zip(scores @ halves.T, (np.array(odds) * (2 * y[60:] - 1)).T, strict=True)
    assert np.mean([spearmanr(*pair).statistic for pair in pairs]) > 0.7  # scores by chance give 0 ± 0.05


def test_labels_as_floats_keep_the_digits_that_the_module_lacks():
    module, labels = classifier(classes=1000).bfloat16(), 997 + Y
    whole, floats = (wl.attribute(module, (X, y), (X[:2], y[:2]), n_features=64) for y in (labels, labels.float()))
    assert np.array_equal(whole, floats)


def test_every_form_of_the_data_and_of_the_result_gives_the_same(tmp_path, client):
    module, options = classifier(), {"n_features": 32}
    expected = wl.attribute(module, TRAIN, TEST, **options)
    loader, test = data.DataLoader(data.TensorDataset(*TRAIN), 16, shuffle=True), data.TensorDataset(*TEST)
    keyed = data.DataLoader([{"input": x, "labels": int(y)} for x, y in zip(*TRAIN, strict=True)], 8)
    for model, train, more in [
        (module, loader, {"store": tmp_path}),
        (module, loader, {"store": tmp_path}),
        (module, loader, {"client": client}),
        (module, keyed, {}),
        (module, data.TensorDataset(*TRAIN, torch.arange(60)), {}),
        (module, (TRAIN[0], tuple(TRAIN[1].tolist())), {}),
        (module, [part.numpy().astype(float) for part in TRAIN], {}),
        (Custom(lambda m, x: {"logits": m.inner(x), "other": x}, inner=module), TRAIN, {}),
        (nn.Sequential(module, nn.Softmax(1)), TRAIN, {"output": torch.log}),
    ]:
        assert_same(wl.attribute(model, train, test, **options, **more), expected)
    last = wl.attribute(module, TRAIN, TEST, parameters="2", **options)
    module[0].requires_grad_(False)
    assert_same(wl.attribute(module, TRAIN, TEST, **options), last)
    assert np.abs(last - expected).max() > 0.1 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("modules", "train", "options", "message"),
    [
        ([], TRAIN, {}, "modules is empty"),
        ("net", TRAIN, {}, "must be a torch.nn.Module"),
        (classifier(), X, {}, r"train must be a pair \(x, y\)"),
        (classifier(), data.TensorDataset(X), {}, "The labels of train are missing"),
        (classifier(), (X, Y[:5]), {}, "the same number of samples"),
        (classifier(), (X, Y + 1), {}, "the label 3, but the module's are 0 to 2"),
        (classifier(), (X, torch.eye(3)[Y]), {}, "one class number each"),
        (nn.Sequential(classifier(), nn.Softmax(1)), TRAIN, {}, "output=torch.log"),
        (nn.Sequential(classifier(classes=1), nn.Sigmoid(), nn.Flatten(0)), (X, 0 * Y), {}, "output=torch.logit"),
        (classifier(), data.StackDataset(X, ["cat"] * 70), {}, "one class number each"),
        (classifier(), (X, Y / 2), {}, "one class number each"),
        (classifier(), TRAIN, {"ridge": 0}, "ridge must be greater than 0"),
        (classifier(), TRAIN, {"memory": "1MB"}, "Tracing 10 samples to 60"),
        (nn.Linear(4, 3, bias=False), (0 * X, Y), {}, "are all 0"),
    ],
)
def test_mistakes_are_named(modules, train, options, message):
    with pytest.raises(wl.WidelimitError, match=message):
        wl.attribute(modules, train, (TEST[0], TEST[1] % 2), **options)
