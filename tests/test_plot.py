import base64
import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from browser import without
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.metrics import confusion_matrix

import widelimit as wl
from widelimit.views.theme import number_text
from widelimit.views.worst import similarity_text

X, Y = wl.datasets.noisy_sine(20)
LINE = wl.KernelRegressor(wl.Linear(), ridge=0.1).fit(X, Y)
DYNAMICS = wl.Dynamics(wl.Serial(wl.Dense(1)), [[1.0]], [2.0])


def counts(figure):
    return np.array([[int(text or 0) for text in row] for row in figure.data[0].text])


def test_curves_take_models_modules_and_functions():
    module = torch.nn.Linear(1, 1)
    *lines, data = wl.plot.curves({"model": LINE, "module": module, "function": np.cos}, X, Y).data
    grid = data.x.min() - 0.1 * np.ptp(X), data.x.max() + 0.1 * np.ptp(X)
    slope = np.cov(X[:, 0], Y)[0, 1] * 19 / (20 * X.var() + 0.1)
    assert_allclose(lines[0].x[[0, -1]], grid)
    assert_allclose(lines[0].y, Y.mean() + slope * (lines[0].x - X.mean()))
    assert_allclose(lines[1].y, module.weight.item() * lines[1].x + module.bias.item())
    assert_allclose(lines[2].y, np.cos(lines[2].x))
    assert len({(line.line.color, line.line.dash) for line in lines}) == 3


def test_the_band_of_one_linear_weight():
    band, mean, _ = wl.plot.training(DYNAMICS, [1.0], [2.0], 1.0).data
    assert_allclose(mean.y, 2 * (1 - np.exp(-1)) * mean.x)
    upper, lower = np.split(band.y, 2)
    assert_allclose((upper - lower[::-1]) / 4, np.exp(-1) * np.abs(mean.x), atol=1e-7)


def test_matrix_takes_a_gram():
    assert_allclose(wl.plot.matrix(wl.gram(wl.Linear(), X, X[:3])).data[0].z, X @ X[:3].T)


def test_the_spectrum_of_a_diagonal_matrix():
    found = wl.spectrum(np.diag([1.0, 4, 0, 2]), [1, 2, 2, 1])
    values, shares, errors = wl.plot.spectrum(found, ridge=0.5).data
    assert_allclose([values.x, values.y, shares.y], [[1, 2, 3], [4, 2, 1], [0.4, 0.5, 0.6]])
    assert_allclose(errors.y, found.learning_curve([1, 2], 0.5))
    assert [line.name for line in wl.plot.spectrum({"a": found, "b": wl.spectrum([[1]])}).data] == ["a", "b"]
    with pytest.raises(wl.WidelimitError, match=r"what wl\.spectrum returns"):
        wl.plot.spectrum(np.eye(2))


def test_propagation_is_drawn_after_the_layers_with_weights():
    variance, _, gain = wl.plot.propagation(wl.propagation(wl.mlp(2, w_std=2, b_std=0), variance=3)).data
    assert_allclose([variance.x, variance.y, gain.y], [[0, 1, 3, 5], [3, 12, 24, 48], [1, 4, 8, 16]])
    assert "smaller w_std" in wl.plot.propagation(wl.propagation(wl.mlp(20, activation=wl.Exp()))).layout.title.text


def test_a_selection_keeps_the_distances_within_a_plane():
    plane = np.random.default_rng(0).standard_normal((30, 2))
    pool = plane @ np.linalg.qr(np.vander([1.0, 2, 3, 4], 2))[0].T + 5
    others, known, chosen = wl.plot.selection(pool, [7, 3], known=pool[:1], most=10).data
    assert (len(others.x), chosen.customdata.tolist(), chosen.text) == (10, [7, 3], ("1", "2"))
    assert_allclose(np.hypot(chosen.x - known.x, chosen.y - known.y), np.linalg.norm(plane[[7, 3]] - plane[0], axis=1))


def test_convergence_takes_solutions_and_pairs():
    solution = wl.solve(np.diag([1.0, 2, 3]), [1, 1, 1], solver=wl.ConjugateGradient(rank=0))
    steps, pairs = wl.plot.convergence({"steps": solution, "pairs": [[10, 0.5], [1000, 0]]}).data
    assert steps.x.tolist() == [1, 2, 3]
    assert steps.y[0] == pytest.approx(np.sqrt(1 / 6))  # the first step is α = y / 2
    assert (pairs.x.tolist(), pairs.y.tolist()) == ([10, 1000], [0.5, 0])


def test_the_ridge_search_is_that_of_refitting_without_each_sample():
    model = wl.KernelRegressor(wl.Rbf(0.5)).fit(X, Y)
    curve, chosen = wl.plot.ridge_search(model).data
    fixed, rows = wl.KernelRegressor(wl.Rbf(0.5), ridge=model.ridge_), np.arange(20)
    errors = [fixed.fit(X[rows != at], Y[rows != at]).predict(X[[at]])[0] - Y[at] for at in rows]
    assert_allclose([*chosen.x, *chosen.y], [model.ridge_, np.sqrt(np.mean(np.square(errors)))], rtol=1e-6)
    assert chosen.y[0] == pytest.approx(curve.y.min())


def test_confusion_counts_as_scikit_learn_does():
    rng = np.random.default_rng(0)
    truth, predicted = rng.choice(["b", "B", "07", "7"], 200), rng.choice(["b", "7", "a"], 200)
    figure = wl.plot.confusion(truth, predicted)
    assert figure.layout.yaxis.ticktext == ("07", "7", "B", "a", "b")
    assert np.array_equal(counts(figure), confusion_matrix(truth, predicted))
    assert_allclose(figure.data[0].z, confusion_matrix(truth, predicted, normalize="true"))


def test_of_many_classes_the_most_confused_are_shown():
    truth = np.repeat(np.arange(300), 10)
    predicted = truth.copy()
    predicted[2000:2006], predicted[90:94], predicted[[500, 310, 700]] = 31, 100, [51, 52, 9]
    figure = wl.plot.confusion(truth, predicted, most=4)
    assert figure.layout.xaxis.ticktext == ("9", "31", "100", "200", "(296 other classes)")
    shown = [[6, 0, 4, 0, 0], [0, 9, 0, 0, 1], [0, 0, 10, 0, 0], [0, 6, 0, 4, 0], [1, 0, 0, 0, 2959]]
    assert counts(figure).tolist() == shown
    assert figure.layout.title.text == "The 4 most confused of 300 classes"


def test_a_sample_of_many_predictions_keeps_its_rows_together():
    rows = np.arange(50.0)
    figure = wl.plot.predicted_against_true(rows, 2 * rows, 3 * rows, most=10)
    shown = figure.data[0]
    assert len(set(shown.x)) == 10
    assert_allclose([shown.customdata, shown.y / 2, shown.error_y.array / 3 / 1.96], [shown.x] * 3, rtol=1e-4)
    assert figure.layout.title.text == "A random 10 of 50 samples"


def test_mistakes_are_pictures_for_images_and_a_table_for_rows():
    images = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)
    model = wl.KernelClassifier(wl.Rbf(500), ridge=1e-3).fit(images, list("aabbcc"))
    figure = wl.plot.mistakes(model, images, list("aabacc"))
    assert figure.layout.annotations[0].text == "<b>true a<br>predicted b</b>"
    influence = model.influence(images[[3]])[0]
    assert len(figure.layout.images) == 1 + np.count_nonzero(influence[:, 1] > influence[:, 0])
    for picture in figure.layout.images[:2]:  # the sample, and itself among the training samples
        pixels = Image.open(io.BytesIO(base64.b64decode(picture.source.split(",")[1])))
        assert np.array_equal(np.asarray(pixels)[::12, ::12], images[3])
    assert wl.plot.mistakes(model, images, list("aabbcc")).layout.title.text == "No mistakes"

    worst = np.argsort(-np.abs(LINE.predict(X) - Y))[:3]
    assert wl.plot.mistakes(LINE, X, Y, count=3).data[0].cells.values[0] == [f"sample {row}" for row in worst]


def test_numbers_have_the_digits_that_tell_them_apart():
    assert [number_text(one) for one in (0.123456, -1234567.8, 3e20)] == ["0.1235", "−1,234,568", "3e+20"]
    assert (number_text(2001.37491, 0.02), number_text(0, 1)) == ("2,001.3749", "0")
    assert [similarity_text(one) for one in (0.5, 0.999972, 1.0, -1.0)] == ["0.500", "0.999972", "1.000", "-1.000"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.plot.curves(LINE, np.ones((3, 2)), [1, 2, 3]), "one number for each sample"),
        (lambda: wl.plot.curves(LINE, X, Y[1:]), "y must have 20 values, not 19"),
        (lambda: wl.plot.curves({"line": 3}, X, Y), "line must be a fitted regressor"),
        (lambda: wl.plot.curves({}, X, Y), "models is empty"),
        (lambda: wl.plot.training(LINE, X, Y), "must be a Dynamics"),
        (lambda: wl.plot.training(DYNAMICS, X, Y, [1, 2]), "one number"),
        (lambda: wl.plot.training(DYNAMICS, X, Y, networks=np.sin), "must be a list"),
        (lambda: wl.plot.matrix([1, 2]), r"shape \(n, m\)"),
        (lambda: wl.plot.matrix([[np.nan]]), "NaN"),
        (lambda: wl.plot.matrix([[1, 2]], text=["a", "b"]), "shape of values"),
        (lambda: wl.plot.loss_surface(np.ones((2, 3)), [0, 1], [0, 1, 2]), r"shape \(3, 2\)"),
        (lambda: wl.plot.loss_surface(np.eye(2), [0, 1], [0, 1], hessian=np.eye(2)), "saddle="),
        (lambda: wl.plot.convergence(np.ones((4, 3))), r"shape \(n, 2\)"),
        (lambda: wl.plot.ridge_search(LINE), 'ridge="auto"'),
        (lambda: wl.plot.ridge_search(wl.AutoRegressor()), "not fitted"),
        (lambda: wl.plot.confusion([1, 2], [1]), "truth has 2 samples"),
        (lambda: wl.plot.confusion(["a", None], ["a", "a"]), "no class for sample 1"),
        (lambda: wl.plot.confusion(np.eye(2), [0, 1]), "one class for each sample"),
        (lambda: wl.plot.predicted_against_true([1], [1], [-1]), "at least 0"),
        (lambda: wl.plot.mistakes(wl.Linear(), X, Y), "regressor or classifier"),
        (lambda: wl.plot.mistakes(wl.KernelClassifier(wl.Linear()).fit(X, Y > 0), X, ["a"] * 20), "none of its labels"),
        (lambda: wl.plot.mistakes(LINE, X, Y[1:]), "x has 20 samples and y has 19"),
        (lambda: wl.plot.mistakes(LINE, [[1], [2, 3]], [1, 2]), "one shape"),
        (lambda: wl.plot.mistakes(LINE, X, np.ones((20, 2))), "the model predicts 1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(wl.WidelimitError, match=message):
        call()


def test_without_the_extra_only_a_call_fails_and_gives_the_command():
    program = """
from widelimit import *
from widelimit.plot import *
from widelimit.cli.app import app
for call in (lambda: matrix([[1]]), lambda: report(None, None, None, "r.html"), lambda: mistakes(None, None, None)):
    try: call()
    except MissingExtraError as error: print(error)
for command in ("explore --port 0", "evaluate absent.wl absent.csv --report r.html"):
    try: app(command.split())
    except SystemExit as stop: assert stop.code == 2
"""
    command = [sys.executable, "-c", without("plotly", "dash", "flask", "werkzeug", "jinja2") + program]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [text.count('pip install ".[plot]"') for text in (result.stdout, result.stderr)] == [3, 2]
