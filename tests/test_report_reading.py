"""The report in a colleague's hands: names, rows and commands as the user knows them, on a screen and on paper."""

import base64
import io
import json
import re
import shlex
import warnings
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from browser import PHONE, browser_for_tests, plotted
from hypothesis import given, settings
from hypothesis import strategies as st
from image_sets import write_pictures
from numpy.testing import assert_allclose
from paper import overlapping, printed, squeezed
from PIL import Image
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from test_report import headline, number, opened, run, texts

import widelimit as wl
from widelimit._util.names import shortened
from widelimit.views.coverage import coverage_warnings
from widelimit.views.evaluation import Regressed

browser = pytest.fixture(browser_for_tests, scope="module")
PLANTS = ["Tomato", "Potato", "Pepper,_bell", "Cherry_(including_sour)", "Corn_(maize)"]
SPOTS = [f"Leaf_spot_of_kind_{kind}_on_the_older_leaves" for kind in range(18)]
NAMES = [f"{plant}___{illness}" for illness in ("Early_blight", "Late_blight", *SPOTS) for plant in PLANTS]
QUICK = "--net", "mlp", "--engine", "reference"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(page, selector):
    script = "all => all.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.eval_on_selector_all(f"{selector} tr", script)


def facts(page):
    return dict(zip(texts(page, ".facts dt"), texts(page, ".facts dd"), strict=True))


def classified(names, each=8):
    """Write a report, and return the true and the predicted classes."""
    rng, count = np.random.default_rng(0), len(names)
    centres, numbers = rng.standard_normal((count, 5)), rng.integers(count, size=each * count)
    x, truth = centres[numbers] + 0.4 * rng.standard_normal((len(numbers), 5)), np.array(names)[numbers]
    with warnings.catch_warnings(action="ignore"):  # scikit-learn doubts so many classes
        model = wl.KernelClassifier(wl.Rbf(1), ridge=0.1).fit(centres, names)
    wl.plot.report(model, x, truth, "report.html")
    return truth, model.predict(x)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from(["a" * 9, "b", "_", "…", " #1"]), max_size=9).map("".join)), st.integers(4, 24)
)
def test_short_names_are_as_distinct_as_the_names(names, most):
    short = shortened([*names, *shortened(names, most).values()], most)  # some names even look shortened
    assert len(set(short.values())) == len(short)
    assert all(form == name if len(name) <= most else len(form) <= most + 4 for name, form in short.items())


def test_short_names_keep_where_they_differ():
    short = shortened(NAMES[:10], 14)
    assert [short[f"Tomato___{when}_blight"] for when in ("Early", "Late")] == ["Tom…Early…ight", "Tom…Late_…ight"]
    assert all(re.search(r"kind_(\d+)", name)[1] in form for name, form in shortened(NAMES[10::5], 24).items())


def test_short_names_keep_two_places_where_they_differ():
    middles = [f"{when}_{what}" for when in ("Early", "Late", "Septoria") for what in ("blight", "spot", "mold")]
    short = shortened([f"Tomato___{middle}_on_older_leaves" for middle in middles], 24)
    assert list(short.values()) == [f"Tomato…{middle}…" for middle in middles]


def test_figures_keep_names_apart():
    names = [f"{'same_start_' * 5}{middle}{'_same_end' * 5}" for middle in "abcd"]
    images = np.random.default_rng(0).random((4, 8, 8, 1))
    for x in (images, images.reshape(4, -1)):
        figure = wl.plot.mistakes(wl.KernelClassifier(wl.Rbf(3), ridge=0.1).fit(x, names), x, names[::-1])
        verdicts = [one.text.split("<br>")[0] for one in figure.layout.annotations if "true" in one.text]
        assert len(set(verdicts or figure.data[0].cells.values[1])) == 4
    assert len(set(wl.plot.confusion(names, names).layout.yaxis.ticktext)) == 4
    assert len({line.name for line in wl.plot.convergence({name: [1, 0.1] for name in names}).data}) == 4


@pytest.mark.parametrize(("count", "paper"), [(30, "A4"), (100, "Letter")])
def test_all_classes_are_shown_and_add_up(browser, count, paper):
    names = sorted(NAMES[:count])
    truth, predicted = classified(names)
    counts = confusion_matrix(truth, predicted, labels=names)
    with opened(browser) as page:
        (matrix,), *_ = plotted(page)
        assert np.array_equal([[int(text or 0) for text in row] for row in matrix["text"]], counts)
        labels = [label.rsplit(" #", count > 40)[0] for label in texts(page, "#results .ytick text")]
        assert len(set(labels)) == count
        assert not any(overlapping(page, f"#results .{axis}tick text") for axis in "xy")

        headings, *table = rows(page, "#classes")
        columns = dict(zip(headings, zip(*table, strict=True), strict=True))
        *shares, _, support = precision_recall_fscore_support(truth, predicted, labels=names, zero_division=np.nan)
        assert (list(columns["class"]), list(map(int, columns["samples"]))) == (names, support.tolist())
        for heading, expected in zip(("precision", "recall"), shares, strict=True):
            assert list(columns[heading]) == ["–" if np.isnan(share) else f"{share:.1%}" for share in expected]
        for at, others in enumerate(columns["taken for"]):
            found = {name: int(times) for name, times in re.findall(r"(?:^|, )(.+?)\xa0×(\d+)", others)}
            assert int(columns["right"][at]) + sum(found.values()) == support[at]
            assert all(counts[at, names.index(name)] == times for name, times in found.items() if name in names)
        sheets = printed(page, paper)
        assert all(squeezed(name) in "".join(sheets) for name in names)


def test_over_a_thousand_classes_still_add_up_on_a_small_page():
    truth, predicted = classified([f"class {number}" for number in range(1100)], each=3)
    page = Path("report.html").read_text("utf-8")
    table = np.array(re.findall(r"</td><td>([\d,]+)</td><td>([\d,]+)</td>\n", page.replace(",", "")), int)
    assert (len(table), *table.sum(axis=0)) == (1001, len(truth), np.sum(truth == predicted))
    assert page.index("</main>") < 600_000


@pytest.fixture(scope="module")
def prices(tmp_path_factory):
    """A German export with a title, blank lines and a note of two lines. Its test prices have drifted."""
    folder, rng = tmp_path_factory.mktemp("prices"), np.random.default_rng(0)
    more = [f"a measure of the house that has a long name, number {at}, in square metres" for at in range(32)]
    for name, drift in (("my train.csv", 0), ("test.csv", 3000)):
        lines = ["Houses", "", ";".join(["area", "owner's note", "street", "year", "price", *more])]
        for at, area in enumerate(rng.uniform(50, 150, 45)):
            note = '"two\nlines"' if at == 1 else "none"
            price = "" if at == 5 else f"{20 * area + 10 * rng.normal() + drift:.2f} €"
            cells = [f"{area:.3f}0", note, f"street {at % 9}", str(1980 + at), price, *(f"{area:.1f}" for _ in more)]
            lines += [";".join(cells).replace(".", ","), *[""] * (at % 7 == 0)]
        (folder / name).write_text("\n".join(lines), "utf-8")
    fit = ["fit", "my train.csv", "-o", "m.wl", "--target", "price", "--ignore", "owner's note", "--ignore", "year"]
    fit += ["--group", "street", "--order", "year", "--limit", "40", *QUICK]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run(*fit, "--memory", "1GB", "--store", "private")
        said = [run("evaluate", "m.wl", "test.csv", *more).stderr for more in ([], ["--report", "report.html"])]
    return folder, fit, said, more


def test_a_table_is_reported_in_the_terms_of_its_file(browser, prices):
    folder, fit, said, more = prices
    train, test = (["", *(folder / name).read_text("utf-8").split("\n")] for name in ("my train.csv", "test.csv"))

    def cells(lines, place):
        at = int(place.removeprefix("line "))
        return (lines[at] + lines[at + 1] * ('"' in lines[at])).split(";")

    with opened(browser, folder / "report.html") as page:
        cards = page.locator("article").all()
        assert len(cards) == 12
        for card in cards:
            place, truth, predicted = texts(card, "h3, b")
            area, *_, price = cells(test, place)[:5]
            assert (texts(card, "li")[0], truth) == (f"area {area}", price)
            assert number(predicted.replace(",", ".")) == pytest.approx(20 * float(area.replace(",", ".")), rel=0.2)
            assert len(others := texts(card, "td")) == 9
            assert [cells(train, other)[4] for other in others[::3]] == others[1::3]
        assert plotted(page)[0][0]["customdata"][:3] == ["line 4", "line 6", "line 8"]

        assert re.fullmatch(r"\d{4} ± \d+(,\d)?", headline(page)["RMSE ± standard error"])  # no comma between thousands

        found = facts(page)
        assert shlex.split(found["Fit"]) == ["widelimit", *fit]
        assert found["Dropped"] == "owner's note (--ignore), year (--order), street (--group)"
        assert all(name in found["Columns"] for name in more)
        assert found["Preprocessing"].endswith("as the model chose")

        (warning,) = texts(page, ".warning")
        assert f"too narrow: the 95% intervals hold {headline(page)['inside the 95% interval']} of the 44" in warning
        assert all(f"Warning: {warning}" in text for text in said)
        flags = "all => all.filter(word => word.textContent.startsWith('--')).map(word => word.offsetHeight)"
        assert set(page.eval_on_selector_all("#fit-command span", flags)) == {22}  # one line each
        assert squeezed(found["Fit"]) in "".join(printed(page, "A4"))
    assert "owner's note, year, street" in run("info", str(folder / "m.wl")).stdout


@pytest.mark.parametrize(
    ("spell", "pattern"), [("{:.1%}".format, r"\d\d\.\d+%"), (lambda y: f"{y > 0.3}".upper(), "TRUE|FALSE")]
)
def test_a_prediction_is_spelled_as_the_values_beside_it(spell, pattern):
    x, noise = np.random.default_rng(0).standard_normal((2, 30))
    pd.DataFrame({"x": x, "y": list(map(spell, 0.3 + 0.02 * (x + noise)))}).to_csv("data.csv", index=False)
    run("fit", "data.csv", "-o", "m.wl", *QUICK)
    run("evaluate", "m.wl", "data.csv", "--report", "report.html", "--engine", "reference")
    values = re.findall(r"(?:true|predicted) <b>(.*?)</b>", Path("report.html").read_text("utf-8"))
    assert {bool(re.fullmatch(pattern, value)) for value in values} == {True}


def test_a_model_file_without_lines_says_what_its_numbers_are(browser):
    model = Path(__file__).parent / "fixtures/releases/645e2c7/models/auto-table-regressor.wl"
    book, names = openpyxl.Workbook(), ["area", "visits", "town", "garden", "sold", "y"]
    for row in (names, [], *([90.125, 2, "Ulm", "yes", "2020-01-13", 1e3 * at] for at in range(1, 4))):
        book.active.append(row)
    book.save("test.xlsx")
    run("evaluate", str(model), "test.xlsx", "--target", "y", "--report", "report.html", "--engine", "reference")
    with opened(browser, viewport=PHONE) as page:
        assert sorted(texts(page, "article h3")) == ["row 3", "row 4", "row 5"]
        assert "rows in their sheets. The training samples count from 0" in page.inner_text("#mistakes p >> nth=0")
        assert "records no command" in facts(page)["Fit"]
        assert set(texts(page, "article li:first-child")) == {"area 90.125"}
        assert re.fullmatch(r"\d+ rows", facts(page)["Training data"])


def test_each_neighbouring_picture_has_its_path(browser):
    rng, classes = np.random.default_rng(0), np.repeat(NAMES[:6:5], 12)
    for folder in ("train", "test"):
        write_pictures(Path(folder), rng.integers(0, 256, (24, 8, 8), np.uint8), classes)
    run("fit", "train", "-o", "m.wl", "--limit", "16", *QUICK)
    run("evaluate", "m.wl", "test", "--report", "report.html", "--engine", "reference")
    with opened(browser) as page:
        paths = texts(page, ".place")
        assert len(paths) > 10
        assert [Path(path).parent.name for path in paths] == texts(page, ".target")
        shown = page.eval_on_selector_all(".causes img", "all => all.map(image => image.src.split(',')[1])")
        for path, source in zip(paths, shown, strict=True):
            pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(source))))[::12, ::12]
            assert_allclose(pixels, np.asarray(Image.open(Path("train", path))), atol=2)
        printed(page, "Letter")


def test_each_targets_numbers_stand_under_their_headings(browser):
    x = np.random.default_rng(0).standard_normal((60, 2))
    names = [f"the concentration in the river of {what}, in milligrams for each litre" for what in ("N", "P", "K")]
    y = pd.DataFrame(np.column_stack([0 * x[:, 0] + 3, x[:, 0], np.sin(x[:, 1])]), columns=names)
    wl.plot.report(wl.KernelRegressor(wl.Rbf(2)).fit(x[:30], y[:30]), x[30:], y[30:], "report.html")
    with opened(browser) as page:
        headings, *table = rows(page, "#results")
        constant, *others = (dict(zip(headings, cells, strict=True)) for cells in table)
        assert (constant["target"], constant["R²"], constant["inside the 95% interval"]) == (names[0], "–", "100.0%")
        assert all(0.9 < float(one["R²"]) <= 1 and one["inside the 95% interval"].endswith("%") for one in others)
        assert len(set(texts(page, "#results .xtitle"))) == 3
        assert "The RMSE pools all 3 targets." in page.inner_text("#results")  # the constant one leaves no mean R²
        printed(page, "Letter")


@pytest.mark.parametrize(
    ("count", "inside", "fault"),
    [
        *((100, 3, "narrow"), (100, 80, "narrow"), (3, 0, "narrow"), (500, 500, "wide")),
        *((10, 7, None), (100, 100, None), (100_000, 93_000, None), (100_000, 98_000, None)),  # chance, or not far
    ],
)
def test_error_bars_are_doubted_beyond_chance(count, inside, fault):
    truth = np.where(np.arange(count) < inside, 1.9, 2.0)[:, None] * np.where(np.arange(count) % 2, 1, -1)[:, None]
    found = coverage_warnings(Regressed(None, None, ["y"], truth, 0 * truth, 1 + 0 * truth, None))
    assert [re.search(r"too (\w+)", text)[1] for text in found] == [fault] * bool(fault)


def test_a_plain_evaluation_checks_few_error_bars_and_only_with_room(monkeypatch):
    x = np.random.default_rng(0).standard_normal((1200, 2))
    wl.save(model := wl.KernelRegressor(wl.Rbf(2), ridge=0.1).fit(x[:400], x[:400, 0]), "m.wl")
    np.savez("test.npz", x=x[400:], y=(y := x[400:, 0] + np.arange(800)))
    asked, predict = [], wl.KernelRegressor.predict

    def recording(self, x, **options):
        asked.extend([len(x)] * bool(options.get("return_std")))
        return predict(self, x, **options)

    monkeypatch.setattr(wl.KernelRegressor, "predict", recording)
    roomy, tight = (run("evaluate", "m.wl", "test.npz", "--json", "--memory", size) for size in ("1GB", "2MB"))
    assert asked == [500]
    assert "of the 500 true values checked" in roomy.stderr
    for result in (roomy, tight):
        assert json.loads(result.stdout)["rmse"] == pytest.approx(np.mean((model.predict(x[400:]) - y) ** 2) ** 0.5)


def test_a_search_is_named_once_and_by_its_method(prices):
    search = wl.plot.ridge_search(model := wl.load(prices[0] / "m.wl"))
    assert search.data[0].name == f"holding out {model._dependence}"
    x = np.random.default_rng(0).standard_normal((40, 2))
    np.savez("data.npz", x=x, y=np.sin(3 * x[:, 0]))
    said = run("fit", "data.npz", "-o", "m.wl").stderr
    assert re.findall(r"^.*mlp.*$", said, re.MULTILINE) == [f"Kernel: {wl.load('m.wl').kernel_name_}."]
    assert "first sample is row 0" in run("audit", "data.npz", *QUICK).stderr


def test_samples_of_any_size_are_described_in_words():
    x = [np.random.default_rng(side).random((side, side, 3)) for side in (2, 3, 4, 5)]
    kernel = wl.Kernel(wl.Serial(wl.GlobalAvgPool(), wl.Dense(1)), engine="reference")
    wl.save(model := wl.KernelRegressor(kernel, ridge=0.1).fit(x, [0, 1, 2, 3]), "m.wl")
    wl.plot.report(model, x, [0, 1, 2, 3], "report.html")
    for text in (run("info", "m.wl").stdout, Path("report.html").read_text("utf-8")):
        assert "samples of any size with 3 channels" in text


def test_honest_error_bars_of_many_targets_are_seldom_doubted():
    errors = np.random.default_rng(0).standard_normal((300, 60, 50))
    doubted = [coverage_warnings(Regressed(None, None, ["y"] * 50, one, 0 * one, 1 + 0 * one, None)) for one in errors]
    assert sum(map(bool, doubted)) <= 2
