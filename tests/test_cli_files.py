"""Each kind of file, from `fit` to `predict`."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from houses import NOISE, houses
from image_sets import write_cifar, write_idx, write_pictures
from sklearn.datasets import load_digits
from test_cli import figures, run
from typer.testing import CliRunner

import widelimit as wl
from widelimit.cli.app import app

(FRAME, PRICE), (NEW, TRUTH) = houses(80), houses(30, seed=1)
DIGITS, LABELS = (15 * load_digits().images).astype(np.uint8), load_digits().target
GERMAN = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%y", "encoding": "utf-8-sig", "lineterminator": "\r\n"}
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "de.csv": lambda frame, path: frame.to_csv(path, **GERMAN),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False, na_rep="NA"),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2),
    "parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predictions(command):
    return pd.read_csv(io.StringIO(run(f"predict {command}").stdout), dtype={"prediction": str}, keep_default_na=False)


@pytest.fixture(scope="module")
def expected():
    return wl.AutoRegressor().fit(FRAME, PRICE.round(2)).predict(NEW, return_std=True)


@pytest.mark.parametrize("form", WRITERS)
def test_a_table_in_any_form_gives_pythons_model(form, expected):
    WRITERS[form](FRAME.assign(price=PRICE.round(2)), f"old.{form}")
    WRITERS[form](NEW[NEW.columns[::-1]], f"new.{form}")
    WRITERS["csv"](NEW.assign(Price=TRUTH), "truth.csv")
    result = run(f"fit old.{form} --target price -o m.wl")
    assert "Held-out estimate. RMSE" in result.stdout
    assert all(said in result.stderr for said in ("Task: regress", "Dropping country", "id: row identifiers"))
    written = predictions(f"m.wl new.{form}")
    assert written["id"].tolist() == NEW["id"].tolist()
    np.testing.assert_allclose(written[["prediction", "std"]].astype(float).T, expected, rtol=1e-5)
    assert figures("evaluate m.wl truth.csv")["rmse"] < 2 * NOISE


@pytest.mark.parametrize(
    "classes", [["NA", "007"], ["-1", "1"], ["=1+1", "a;@b"], ["3.1", "3.10"], ["10%", "1:10"], ["NA", "1"]]
)
def test_classes_come_back_as_they_were_and_never_as_formulas(classes):
    pd.DataFrame({"a": [1.5, 2.5, 8.5, 9.5], "label": np.repeat(classes, 2)}).to_csv("t.csv", index=False)
    assert figures("fit t.csv -o m.wl --task classify")["task"] == "classify"
    written = predictions("m.wl t.csv")
    assert written["prediction"][::2].tolist() == {"=1+1": ["'=1+1", "a;'@b"]}.get(classes[0], classes)
    assert written.filter(like="probability_").sum(axis=1).tolist() == pytest.approx([1] * 4)
    assert written[f"probability_{classes[0]}"][0] > 0.5
    assert figures("evaluate m.wl t.csv")["accuracy"] == 1


@pytest.mark.parametrize(
    ("y", "task"),
    [
        ([0, 1] * 10, "classify"),
        ([10, 20, 30, 40] * 5, "classify"),
        (list(range(26)) * 4, "classify"),
        (list(range(100, 200, 10)) * 2, "regress"),
        ([0] * 99 + list(range(30)) * 2, "regress"),
        ([0.5, 1] * 10, "regress"),
    ],
)
def test_the_task_is_inferred_aloud(y, task):
    pd.DataFrame({"a": np.linspace(0, 1, len(y)), "y": y}).to_csv("t.csv", index=False)
    assert f"Task: {task}, since" in run("fit t.csv --dry-run").stderr


def test_predict_loses_no_last_row_and_compresses_as_the_name_says(tmp_path):
    columns = {"a": np.arange(12) % 7, "b": np.arange(12) % 5, "town": ["Ayr", "Bath"] * 6, "y": PRICE[:12]}
    pd.DataFrame(columns).to_csv("t.csv", index=False)
    run("fit t.csv -o m.wl --task regress")
    new, table = tmp_path / "new.csv", "a,b,town\n1,2,Ayr\n3,4,Bath\n5,1,Ayr\n,,Lyon\n"
    for doubtful in ("few,,", ",,Newcastle upon Tyne"):
        new.write_text(f"{table}{doubtful}\n")
        result = CliRunner().invoke(app, "predict m.wl new.csv")
        assert result.exit_code == 2
        assert "could be a note or a sample" in " ".join(result.stderr.split())
    new.write_text(f"{table}Source: the registry,,\n")
    expected = predictions("m.wl new.csv").astype(float)
    assert len(expected) == 4
    for name in ("o.csv.gz", "o.csv.bz2", "o.tsv.xz", "o.xls", "o.ods"):
        run(f"predict m.wl new.csv -o {name}")
        pd.testing.assert_frame_equal(pd.read_csv(name, sep="\t" if "tsv" in name else ","), expected)


def test_a_short_file_is_read_as_the_training_file_was():
    frame = FRAME.assign(price=PRICE, town=FRAME["town"].map({"Ayr": "7", "Bath": "12", "NA": "x"}))
    frame.to_csv("old.csv", **GERMAN)
    run("fit old.csv --target price -o m.wl --ignore visits --categorical garden")
    with open("new.csv", "w") as file:
        file.write("town;area;garden;sold;notes\n12;50,125;TRUE;01.02.24;1,234\n")
    row = pd.DataFrame({"town": ["12"], "area": [50.125], "garden": [True], "sold": [pd.Timestamp("2024-02-01")]})
    assert float(predictions("m.wl new.csv")["prediction"][0]) == pytest.approx(wl.load("m.wl").predict(row)[0])
    facts = figures("info m.wl")
    assert facts["columns"] == {"area": "number", "town": "category", "garden": "category", "sold": "date"}
    assert (facts["task"], facts["target"], facts["n"]) == ("regress", "price", 80)
    assert "Held out:" in run("info m.wl").stdout


def test_the_training_files_conventions_are_never_silently_dropped(tmp_path):
    rows = "".join(f"23-01-{at + 1:02};1.{100 + at * at};{at},5\n" for at in range(20))
    (tmp_path / "old.csv").write_text(f"sold;area;y\n{rows}")
    run("fit old.csv -o m.wl --dates ymd --ignore area")
    assert figures("evaluate m.wl old.csv")["r2"] > 0.9
    run("fit old.csv -o m.wl --dates ymd --ignore sold")
    (tmp_path / "new.csv").write_text("area\n1.200\n")
    assert "--decimal" in run("predict m.wl new.csv", status=2).stderr
    assert float(predictions("m.wl new.csv --decimal ,")["prediction"][0]) == pytest.approx(10.5, abs=0.3)


def test_columns_with_no_names_match_with_or_without_the_target():
    table = np.random.default_rng(0).random((20, 3))
    for name, values in (("all", table), ("inputs", table[:, 1:])):
        np.save(name, values)
        np.savetxt(f"{name}.csv", values, delimiter=",")
    for form, flags in (("npy", "--target 0"), ("csv --header 0", "--target column_1")):
        run(f"fit all.{form} {flags} -o m.wl")
        assert run(f"predict m.wl all.{form}").stdout == run(f"predict m.wl inputs.{form}").stdout


def test_output_is_utf_8_whatever_the_locale(tmp_path):
    (tmp_path / "t.csv").write_text("a,label\n1.5,Köln\n2.5,Köln\n8,Ayr\n9,Ayr\n", encoding="utf-8")
    run("fit t.csv -o m.wl")
    assert "Köln".encode() in CliRunner(charset="ascii").invoke(app, ["predict", "m.wl", "t.csv"]).stdout_bytes


def test_any_network_on_a_table(tmp_path):
    FRAME.assign(y=PRICE).to_csv("t.csv", index=False, encoding="utf-16")
    (tmp_path / "net.json").write_text(wl.to_json(wl.mlp(2, activation=wl.Gelu())))
    assert "--encoding" in run("fit t.csv -o m.wl", status=2).stderr
    assert figures("fit t.csv -o m.wl --net net.json --encoding utf-16")["held_out"]["r2"] > 0.8
    assert wl.load("m.wl").kernel_ == wl.Kernel(wl.mlp(2, activation=wl.Gelu()))


def test_pictures(tmp_path):
    scaled = [digit.repeat(6 + at % 3, axis=0).repeat(7, axis=1) for at, digit in enumerate(DIGITS[:110])]
    write_pictures(tmp_path / "digits", scaled[:90], [f"0{label}" for label in LABELS[:90]])
    write_pictures(tmp_path, scaled[90:], ["new"] * 20)
    (tmp_path / "new/000.png").rename("new/=0.png")
    assert "mixed sizes to 32×32" in run("fit digits --dry-run").stderr
    assert "Held-out estimate. Accuracy" in run("fit digits -o m.wl --size 8 --preprocess standard").stdout
    written = predictions("m.wl new")
    assert written["file"].tolist() == [f"{at:03}.png" for at in range(1, 20)] + ["'=0.png"]
    assert np.mean(written["prediction"] == [f"0{label}" for label in np.roll(LABELS[90:110], -1)]) > 0.8
    assert "one folder for each class" in run("evaluate m.wl new", status=2).stderr


@pytest.mark.parametrize("form", ["idx", "cifar", "npy"])
def test_image_sets(tmp_path, form):
    for split, rows in enumerate((slice(90), slice(90, 120))):
        x, y = DIGITS[rows], LABELS[rows]
        if form == "idx":
            write_idx(tmp_path / f"set/{('train', 't10k')[split]}-images-idx3-ubyte.gz", x)
            write_idx(tmp_path / f"set/{('train', 't10k')[split]}-labels-idx1-ubyte.gz", y)
        elif form == "cifar":
            colour = x.repeat(4, axis=1).repeat(4, axis=2)[..., None].repeat(3, axis=3)
            write_cifar(tmp_path / f"set/{('data_batch_1', 'test_batch')[split]}.bin", colour, y)
        else:
            (tmp_path / "set").mkdir(exist_ok=True)
            np.save(f"set/x_{('train', 'test')[split]}", x)
            np.save(f"set/y_{('train', 'test')[split]}", y)
    run("fit set -o m.wl --size 8 --preprocess standard")
    score = figures("evaluate m.wl set")
    assert (score["n"], score["accuracy"] > 0.8) == (30, True)
    assert json.loads(run("info m.wl --json").stdout)["classes"] == list(range(10))


def test_a_model_that_learned_months_as_names_and_na_as_a_class_still_reads_them_so():
    months = ["1851-01", "Jan-24", "2024Q3"]
    frame = pd.DataFrame({"month": months * 4, "a": ["NA", 1, 2, 3] * 3, "label": ["F", "M", "NA"] * 4})
    frame.to_csv("t.csv", index=False)
    run("fit t.csv -o m.wl --categorical month --categorical label")
    assert predictions("m.wl t.csv")["prediction"].tolist() == frame["label"].tolist()
    assert [figures("evaluate m.wl t.csv")[key] for key in ("n", "accuracy")] == [12, 1]
    x = wl.read("t.csv", categorical="label")[0]
    assert x["month"].dtype.kind == "M"
    assert wl.load("m.wl").predict(x).tolist() == frame["label"].tolist()

    run("fit t.csv -o m.wl --task classify")
    frame.assign(a=1).to_csv("complete.csv", index=False)
    assert figures("info m.wl")["classes"] == ["F", "M"]
    assert figures("evaluate m.wl complete.csv")["n"] == 8


def test_an_index_is_learned_from_only_on_request():
    frame = pd.DataFrame({"a": np.random.default_rng(0).random(60), "label": np.repeat(["p", "q"], 30)})
    frame.set_axis(pd.Index(np.arange(60) + 500, name="__null_dask_index__")).to_parquet("dask.parquet")
    result = run("fit dask.parquet -o m.wl --json")
    assert "the file's index.\n--keep COLUMN" in result.stderr
    assert json.loads(result.stdout)["held_out"]["accuracy"] < 0.75
    assert list(predictions("m.wl dask.parquet")) == ["prediction", "probability_p", "probability_q"]

    frame.set_axis(pd.Index(np.arange(60) + 500, name="plot")).to_parquet("t.parquet")
    assert predictions("m.wl t.parquet")["plot"].tolist() == list(range(500, 560))
    run("fit t.parquet -o m.wl --keep plot")
    assert list(figures("info m.wl")["columns"]) == ["a", "plot"]
    assert figures("evaluate m.wl t.parquet")["accuracy"] > 0.9
