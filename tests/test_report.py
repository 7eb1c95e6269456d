"""The report, as a browser shows it."""

import base64
import io
import json
import re
import shlex
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from browser import LAPTOP, PHONE, browser_for_tests, buttons, is_wider_than_its_window, plotted, watched_page
from houses import houses
from image_sets import write_pictures
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.metrics import confusion_matrix, r2_score
from sklearn.pipeline import make_pipeline
from typer.testing import CliRunner

import widelimit as wl
from widelimit.cli.app import app
from widelimit.estimators.scores import accuracy_score, accuracy_text, error_score
from widelimit.views.evaluation import Fitted

browser = pytest.fixture(browser_for_tests, scope="module")
X, Y = wl.datasets.noisy_sine(60)
MARKUP = ["</script><b>", "<a href=x>l", "&lt;%{x}$y$", "{{1}}<br>\"'"]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*words, status=0):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@contextmanager
def opened(browser, path="report.html", viewport=LAPTOP):
    address = Path(path).resolve().as_uri()
    with watched_page(browser, address, viewport) as page:
        page.goto(address)
        yield page
        assert not is_wider_than_its_window(page)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def headline(page):
    return dict(zip(texts(page, ".figures dt"), texts(page, ".figures dd"), strict=True))


def number(text):
    return float(text.replace(",", "").replace("−", "-"))


def test_a_tables_regression(browser):
    (frame, price), (new, truth) = houses(40), houses(80, seed=1)
    frame.assign(price=price).to_csv("train.csv", index=False)
    new.assign(price=truth).to_csv("test.csv", index=False)
    run("fit", "train.csv", "--target", "price", "--net", "mlp", "--engine", "reference", "-o", "model.wl")
    command = "evaluate model.wl test.csv --limit 50 --seed 3 --engine reference".split()  # noqa: SIM905
    plain, reported = (json.loads(run(*command, *more, "--json").stdout) for more in ([], ["--report", "report.html"]))
    assert reported["rmse"] == pytest.approx(plain["rmse"], rel=1e-9)

    rows = wl.subsample(truth, 50, seed=3, stratify=False)
    truth, (mean, std) = truth[rows], wl.load("model.wl").predict(new.iloc[rows], return_std=True)
    with opened(browser) as page:
        (samples, _), _ = plotted(page)
        assert_allclose([samples["x"], samples["y"], samples["bars"]], [truth, mean, 1.96 * std], rtol=1e-4)
        figures, squares = headline(page), (mean - truth) ** 2
        rmse, error = map(number, figures["RMSE ± standard error"].split(" ± "))
        assert rmse == pytest.approx(np.sqrt(squares.mean()), rel=1e-3)
        assert error == pytest.approx(squares.std(ddof=1) / np.sqrt(50) / (2 * rmse), rel=0.05)
        assert figures["R²"] == f"{r2_score(truth, mean):.4f}"
        assert figures["inside the 95% interval"] == f"{np.mean(np.abs(mean - truth) < 1.96 * std):.1%}"
        worst = np.argsort(-squares)[:12]
        assert texts(page, "article h3") == [f"line {row + 2}" for row in rows[worst]]
        assert_allclose(list(map(number, texts(page, ".predicted b"))), mean[worst], rtol=1e-3)
        assert texts(page, ".cells li")[1] == f"area {new['area'][rows[worst[0]]]}"
        row, target, _ = texts(page, "article td")[:3]
        assert number(target) == pytest.approx(price[int(row.removeprefix("line ")) - 2], rel=1e-3)
        assert shlex.split(page.inner_text("#command")) == ["widelimit", *command, "--report", "report.html"]
        assert page.inner_text("#code") == "AutoRegressor(net='mlp')"
        assert buttons(page) == {"Download plot as a PNG", "Zoom", "Pan", "Reset axes"}


def test_the_standard_error_is_the_spread_over_test_sets():
    errors = np.random.default_rng(0).laplace(size=(1000, 400, 2))
    stated = np.mean([error_score(0 * one, one)["standard_error"] for one in errors])
    assert stated == pytest.approx(np.sqrt(np.mean(errors**2, axis=(1, 2))).std(), rel=0.07)


def test_pictures_come_with_the_training_pictures_that_caused_the_mistake(browser):
    images, digits = (255 * (load_digits().images > 7)).astype(np.uint8), load_digits().target
    x, y, new, truth = images[:50, ..., None], digits[:50].astype(str), images[300:360], digits[300:360].astype(str)
    model = wl.KernelClassifier(wl.Rbf(900), solver=wl.Boosting(10)).fit(x, y)
    wl.save(model, "model.wl")
    write_pictures(Path("pictures"), new, truth)
    run("evaluate", "model.wl", "pictures", "--report", "report.html")

    shares, predicted = model.predict_proba(new[..., None]), model.predict(new[..., None])
    accuracy, leads = np.mean(predicted == truth), shares.max(axis=1) - shares[np.arange(60), digits[300:360]]
    worst = leads.argmax()
    kernel, sample = wl.Rbf(900), new[[worst], ..., None]
    leading = 1.0 * (y == predicted[worst]) - (y == truth[worst])  # the wrong class's output, less the true one's
    whole, *without = (
        wl.KernelRegressor(kernel, ridge=model.ridge_).fit(x, leading, np.arange(50) != at).predict(sample)[0]
        for at in range(-1, 50)
    )
    pushes = np.maximum(whole - np.array(without), 0)
    with opened(browser, viewport=PHONE) as page:
        error = 100 * np.sqrt(accuracy * (1 - accuracy) / 60)
        assert headline(page)["accuracy ± standard error"] == f"{accuracy:.1%} ± {error:.1f}"
        (matrix,), (search, _), (steps,) = plotted(page)
        assert_allclose(matrix["z"], confusion_matrix(truth, predicted, normalize="true"))
        assert_allclose(np.column_stack([search["x"], search["y"]]), model.ridge_search_)
        assert_allclose(steps["y"], model.history_)

        assert page.locator("article").count() == min(12, np.sum(predicted != truth))
        first = page.locator("article").first
        assert texts(first, "h3, b") == [f"{truth[worst]}/{worst:03}.png", truth[worst], predicted[worst]]
        sources = first.locator("img").evaluate_all("all => all.map(image => image.src.split(',')[1])")
        own, *others = (np.asarray(Image.open(io.BytesIO(base64.b64decode(one))))[::12, ::12] for one in sources)
        causes, captions = np.argsort(-pushes)[:5], texts(first, ".target, .score")
        assert np.array_equal([own, *others], [new[worst], *images[causes]])
        assert captions[::2] == list(y[causes])
        assert_allclose([float(text[:-1]) for text in captions[1::2]], 100 * pushes[causes] / pushes.sum(), atol=0.51)
        assert "pushed it furthest" in page.inner_text("#mistakes p")


@pytest.mark.parametrize("sign", [1, -1])
def test_a_wrong_target_is_shown_as_the_cause_although_others_are_nearer(sign):
    x, new = np.arange(30.0)[:, None], np.array([[12.4]])
    model = wl.KernelRegressor(wl.Rbf(5), ridge=0.5).fit(x, np.column_stack([x, sign * 40 * (x == 15)]))
    table = wl.plot.mistakes(model, new, [[12.4, 0]]).data[0]
    assert table.header.values[3] == "<b>training samples that caused it</b>"
    assert re.match(r"row 15: −?40(\.0+)?, share \d\d+%", table.cells.values[3][0])


@pytest.mark.parametrize(
    ("count", "settings", "reason"),
    [
        (40, {"solver": wl.GradientFlow(9.0)}, "a flow that stops early"),
        (900, {"memory": "4MB"}, "Allow more memory"),
        (10_001, {"kernel": wl.Linear()}, "more than 10,000 training samples"),
    ],
)
def test_without_influence_the_page_has_the_most_similar_samples_and_says_so(count, settings, reason):
    angles = np.linspace(0, 3, count)
    x = np.column_stack([np.cos(angles), np.sin(angles)])
    model = wl.KernelRegressor(**{"kernel": wl.Rbf(1), "ridge": 1} | settings).fit(x, angles)
    wl.plot.report(model, x[[7]], [50], "report.html")
    page = " ".join(Path("report.html").read_text("utf-8").split('<section id="mistakes">')[1][:3000].split())
    assert all(text in page for text in (reason, "finds most similar", "<th>similarity</th>"))
    assert set(re.findall(r'<tr> <td class="nowrap">row (\d+)', page)) == {"6", "7", "8"}
    assert wl.plot.mistakes(model, x[[7]], [50]).data[0].header.values[3] == "<b>most similar training samples</b>"


def test_names_stay_text(browser):
    rng, data, model = np.random.default_rng(0), "-<b>it's $(x).csv", "a&amp; <i>.wl"
    frame = pd.DataFrame({MARKUP[0]: rng.random(40), MARKUP[1]: rng.choice(MARKUP, 40), MARKUP[2]: MARKUP * 10})
    frame.to_csv(data, index=False)
    frame.assign(**{MARKUP[2]: rng.permutation(MARKUP * 10)}).to_csv("train.csv", index=False)
    options = "--engine", "reference", "--target"
    run("fit", "train.csv", "--net", "mlp", *options, MARKUP[2], "-o", model)
    run("evaluate", model, f"./{data}", *options, MARKUP[2], "--report", "report.html")
    with opened(browser) as page:
        assert page.inner_text("h1") == f"{model} on {data}"
        assert texts(page, ".ytick text")[:4] == sorted(MARKUP)
        assert set(texts(page, ".truth b")) <= set(MARKUP)
        assert texts(page, ".cells span")[:2] == MARKUP[:2]
        assert page.locator("main a, main i, main br").count() == 0
        page.locator(".nsewdrag").first.hover(position={"x": 5, "y": 5})
        page.wait_for_selector(".hovertext")
        assert texts(page, ".hovertext .line")[0] == f"true: {min(MARKUP)}"
        command = shlex.split(page.text_content("#command"))
    Path("report.html").unlink()
    run(*command[1:])
    assert Path("report.html").exists()


def test_a_figure_in_a_notebook_shows_names_as_text_and_has_no_upload_button(browser):
    figure = wl.plot.curves(dict.fromkeys(MARKUP, np.sin), X, Y)
    figure.write_html("figure.html")
    with opened(browser, "figure.html") as page:
        assert texts(page, ".legendtext") == [*MARKUP, "data"]
        ours = buttons(page)
        page.evaluate("Plotly.relayout(document.querySelector('.js-plotly-plot'), {'modebar.remove': []})")
        assert any("share" in name.lower() or "cloud" in name.lower() for name in buttons(page) - ours)


def test_several_targets_and_many_classes_stay_small(browser):
    rng = np.random.default_rng(0)
    x, labels = rng.standard_normal((10_300, 3)), np.arange(10_300) % 310
    targets = pd.DataFrame(np.sin(x @ rng.standard_normal((3, 8))) * 10.0 ** np.arange(8), columns=[*MARKUP, *"abcd"])
    targets.iloc[5000, 0] = 50
    regressor = make_pipeline(wl.Standardize(), wl.KernelRegressor(wl.Rbf(1.5))).fit(x[:300], targets[:300])
    wl.plot.report(regressor, x[300:], targets[300:], "report.html")
    with warnings.catch_warnings(action="ignore"):  # some releases of scikit-learn doubt so many classes
        classifier = wl.KernelClassifier(wl.Rbf(1), ridge=1).fit(x[:300], labels[:300])
    wl.plot.report(classifier, x[300:], labels[300:], "classes.html")
    wl.plot.matrix([[1]]).write_html("empty.html")
    for name in ("report.html", "classes.html"):
        assert Path(name).stat().st_size < Path("empty.html").stat().st_size + 400_000

    with opened(browser, viewport=PHONE) as page:
        assert texts(page, ".xtitle")[:4] == [f"true {name}" for name in MARKUP]
        cells, errors = texts(page, "#results td"), regressor.predict(x[300:]) - targets[300:].to_numpy()
        assert_allclose([number(text.split()[0]) for text in cells[1::4]], np.sqrt(np.mean(errors**2, axis=0)), 1e-3)
        assert texts(page, "article h3, article header div.quiet")[:2] == ["sample 4700", MARKUP[0]]
        assert page.inner_text("#code") == "make_pipeline(Standardize(), KernelRegressor(kernel=Rbf(sigma=1.5)))"
    with opened(browser, "classes.html", PHONE) as page:
        assert texts(page, ".gtitle") == ["The 20 most confused of 310 classes"]
        counts = page.locator(".heatmap-label text")
        assert sum(map(int, counts.all_text_contents())) == 10_000
        assert counts.first.evaluate("count => parseFloat(getComputedStyle(count).fontSize)") >= 9
        assert f"count as mistakes: {np.sum(labels[300:] >= 300)}." in page.inner_text("#results")


def test_the_test_kernel_is_computed_once(caplog):
    class Counting:
        fingerprint, precision, entries = "counting", 1e-15, 0

        def __call__(self, x1, x2=None):
            matrix = wl.Rbf(0.5)(x1, x2)
            Counting.entries += matrix.size
            return matrix

        def diag(self, x):
            return np.ones(len(x))

    new, truth = wl.datasets.noisy_sine(500, noise=1, seed=1)
    for model, y, answers in ((wl.KernelRegressor, Y, truth), (wl.KernelClassifier, Y > 0, truth > 0)):
        fitted, Counting.entries = model(Counting()).fit(X, y), 0
        with caplog.at_level("INFO", "widelimit"):
            wl.plot.report(fitted, new, answers, "report.html")
        assert ("need the training matrix" in caplog.text) == (model is wl.KernelClassifier)
        again = Counting.entries - (500 + 12) * 60  # for influence: a classifier has not kept its training matrix
        assert again == 0 if model is wl.KernelRegressor else 60 * 61 / 2 <= again <= 60 * 60


@pytest.mark.parametrize("name", ["classifier_v1", "regressor_v1", "patches_v1"])
def test_older_model_files_have_a_report(name):
    model = wl.load(Path(__file__).parent / f"fixtures/{name}.wl")
    x = np.random.default_rng(0).random((6, *(model[0] if hasattr(model, "steps") else model).input_shape_))
    y = model.predict(x)
    wrong = [next(c for c in model.classes_ if c != one) for one in y] if hasattr(model, "classes_") else y + 1
    wl.plot.report(model, x, wrong, "report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert "no record of its ridge search" in page
    assert page.count("<article") == 6


@pytest.mark.parametrize(
    ("settings", "x", "count", "words"),
    [
        ({"kernel": "precomputed"}, wl.Rbf(1)(X), 60, "no intervals"),
        ({"kernel": wl.Rbf(1), "solver": wl.GradientFlow(5.0)}, X, 60, "stops early"),
        ({"kernel": wl.Rbf(1)}, X, 1, "<dt>RMSE</dt>"),
    ],
)
def test_what_cannot_be_known_is_left_out(settings, x, count, words):
    wl.plot.report(wl.KernelRegressor(**settings).fit(x, Y), x[:count], Y[:count], "report.html")
    assert words in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("model.wl", "would overwrite an input"),
        ("link.html", "would overwrite an input"),
        ("data/train.csv", "End the name with .html"),
        ("absent/report.html", "does not exist"),
    ],
)
def test_a_bad_destination_is_refused_before_the_model_is_read(path, message):
    Path("data").mkdir()
    for name in ("model.wl", "data/train.csv"):
        Path(name).write_text("kept")
    Path("link.html").symlink_to("model.wl")
    assert message in run("evaluate", "model.wl", "data", "--report", path, status=2).output
    assert Path("model.wl").read_text() == Path("data/train.csv").read_text() == "kept"


def test_a_failed_or_dry_run_leaves_the_old_report(monkeypatch):
    wl.save(wl.KernelRegressor(wl.Rbf(1)).fit(X, Y), "model.wl")
    np.savez("data.npz", x=X, y=Y)
    Path("report.html").write_text("old")
    command = "evaluate", "model.wl", "data.npz", "--report", "report.html"
    run(*command, "--dry-run")

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    assert "No space" in run(*command, status=2).output
    assert Path("report.html").read_text() == "old"
    assert sorted(path.name for path in Path().iterdir()) == ["data.npz", "model.wl", "report.html"]


def test_rows_are_numbered_as_in_the_files_whatever_was_skipped_or_sampled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.arange(40.0) ** 1.1
    frame = pd.DataFrame({"x": x, "y": np.where(np.arange(40) < 3, np.nan, 1000 + np.arange(40))})
    frame.to_csv("train.csv", index=False)
    frame.assign(y=frame["y"] + 500 * (np.arange(40) == 8)).to_csv("test.csv", index=False)
    for command in (
        "fit train.csv --target y --task regress --limit 12 -o m.wl",
        "evaluate m.wl test.csv --report r.html",
    ):
        assert CliRunner().invoke(app, command.split(), catch_exceptions=False).exit_code == 0
    text = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert re.search(r"<h3>(line \d+)", text)[1] == "line 10"
    neighbours = re.findall(r'<td class="nowrap">line (\d+)</td>\s*<td>10(\d\d)', text)
    assert len(neighbours) >= 3
    assert all(int(row) - 2 == int(target) for row, target in neighbours)
    assert "train.csv" in text


def test_headline_numbers_at_the_edges():
    assert accuracy_text(accuracy_score(np.arange(3000) == 0, np.zeros(3000))) == "99.97% ± 0.03"
    assert error_score(np.ones(3), np.arange(3.0))["r2"] is None


def test_a_sum_of_kernels_is_described_and_reported():
    kernel = 0.5 * wl.Rbf(1.0) * wl.Linear() + wl.Kernel(wl.mlp(1))
    model = wl.KernelRegressor(kernel, ridge=0.1).fit(X[::2], Y[::2])
    wl.save(model, "model.wl")
    np.savez("data.npz", x=X[1::2], y=Y[1::2])
    assert json.loads(run("info", "model.wl", "--json").stdout)["kernel"] == repr(kernel)
    result = run("evaluate", "model.wl", "data.npz", "--report", "report.html", "--engine", "reference", "--json")
    assert json.loads(result.stdout)["rmse"] == pytest.approx(np.sqrt(np.mean((model.predict(X[1::2]) - Y[1::2]) ** 2)))
    page = Path("report.html").read_text("utf-8")
    assert all(text in page for text in ("0.5 * Rbf(sigma=1.0) * Linear() + Kernel(", "inside the 95%", ">share<"))


def test_a_sum_with_a_plain_function_has_no_intervals_and_no_similar_samples():
    model = wl.KernelRegressor(wl.Rbf(1.0) + (lambda a, b: a @ b.T), ridge=0.1).fit(X, Y)
    wl.plot.report(model, X, Y, "report.html")
    assert "The kernel has no method diag(x)." in Path("report.html").read_text("utf-8")
    assert all("share" in cell for cell in wl.plot.mistakes(model, X, Y).data[0].cells.values[3])
    model.set_params(solver=wl.GradientFlow(9.0)).fit(X, Y)
    assert set(wl.plot.mistakes(model, X, Y).data[0].cells.values[3]) == {""}


@pytest.mark.parametrize("model", [wl.AutoRegressor(), wl.KernelRegressor()])
def test_neighbours_keep_their_rows_when_some_have_no_weight(model):
    x = np.random.default_rng(0).standard_normal((40, 3))
    model.fit(x, x[:, 0], np.arange(40) >= 10)
    assert Fitted.of(model).training_rows.tolist() == list(range(10, 40))
