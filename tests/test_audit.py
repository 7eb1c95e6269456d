import csv
import io
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from browser import PHONE, browser_for_tests, is_wider_than_its_window, watched_page
from paper import printed
from PIL import Image
from python_calamine import CalamineWorkbook
from sklearn.datasets import load_digits, load_sample_image
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

from widelimit.cli.app import app
from widelimit.data import duplicates
from widelimit.data.duplicates import Duplicates

DIGITS = load_digits()
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def browser():
    yield from browser_for_tests()


def run(command, status=0):
    result = CliRunner().invoke(app, ["audit", *command.split()], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def listed(command):
    return pd.read_csv(io.StringIO(run(command).stdout), dtype=str, keep_default_na=False).astype({"score": float})


def blobs(count=90, names=("a", "b", "c")):
    """Classes that lie far apart."""
    numbers = np.arange(count) % len(names)
    x = 8 * np.eye(6)[numbers] + np.random.default_rng(0).standard_normal((count, 6))
    return pd.DataFrame(x.round(4), columns=list("pqrstu")).assign(label=np.array(names)[numbers])


def test_changed_labels_of_digits_come_first():
    rng, count = np.random.default_rng(0), len(DIGITS.target)
    changed = rng.permutation(count) < count // 10
    np.savez("digits.npz", x=DIGITS.data, y=(DIGITS.target + changed * rng.integers(1, 10, count)) % 10)
    found = listed("digits.npz --net mlp")
    rows = found["row"].astype(int).to_numpy()
    assert list(found)[:4] == ["row", "label", "suggestion", "score"]
    assert sorted(rows) == list(range(count))
    assert found["score"].is_monotonic_decreasing
    assert roc_auc_score(changed[rows], found["score"]) >= 0.97
    assert np.mean((found["suggestion"].astype(int) == DIGITS.target[rows])[changed[rows]]) > 0.9


def test_rows_are_the_files_lines_and_labels_its_spelling():
    lines, labels = ["Survey of 2024", "", "note,p,q,r,s,t,u,label"], {}
    for at, row in enumerate(blobs(names=("1.0", "2.50", "-3")).to_numpy().tolist()):
        label = {7: "", 40: "-3"}.get(at, row[-1])
        lines += [""] * (at == 20)
        labels |= {str(len(lines) + 1): label} if label else {}
        lines += (('"two\nlines"' if at == 30 else "one") + "".join(f",{cell}" for cell in [*row[:-1], label])).split(
            "\n"
        )
    Path("table.csv").write_text("\r\n".join(lines))
    found = listed("table.csv --net mlp --task regress --ignore note")
    assert len(found) == 89
    assert dict(zip(found["row"], found["label"], strict=True)) == labels
    assert found["row"][0] == "46"  # three lines above, a blank one and a broken cell, and 40 rows
    assert listed("table.csv --net mlp --task classify --ignore note").iloc[0, :3].tolist() == ["46", "-3", "2.50"]


def test_a_workbook_has_its_sheets_rows_and_text_stays_text():
    frame = blobs(names=("=1+1", "@b", "c"))
    frame.loc[12, "label"] = "@b"
    with xlsxwriter.Workbook("in.xlsx", {"strings_to_formulas": False}) as book:
        sheet = book.add_worksheet()
        for at, row in enumerate([list(frame), *frame.to_numpy().tolist()]):
            sheet.write_row(at + 3 + (at > 5), 1, row)
    assert listed("in.xlsx --net mlp").iloc[0, :3].tolist() == ["18", "'@b", "'=1+1"]
    counts = json.loads(run("in.xlsx --net mlp -o out.xlsx --json").stdout)
    assert (counts["n"], counts["disputed"], counts["duplicate_sets"]) == (90, 1, 0)
    assert CalamineWorkbook.from_path("out.xlsx").get_sheet_by_name("Audit", load_merged_cells=False).to_python()[1][
        :3
    ] == [18, "@b", "=1+1"]


def with_copies(frame):
    """Line 2 has a wrong label and three copies, line 3 a near copy, and line 4 a copy with another label."""
    frame.loc[0, "label"] = frame["label"][1]
    copies = frame.loc[[0, 0, 0, 1, 2]].reset_index(drop=True)
    copies.loc[3, "p"] += 0.01
    copies.loc[4, "label"] = frame["label"][3]
    return pd.concat([frame, copies], ignore_index=True).rename_axis("id")


@pytest.mark.parametrize("flags", ["--ridge 1e-6 --net mlp", "--net mlp --limit 60", "--net mlp --time 1000", ""])
def test_copies_are_marked_and_do_not_vouch_for_each_other(flags):
    with_copies(blobs()).to_csv("table.csv")
    found = listed(f"table.csv {flags}").set_index("row")
    assert sorted(map(int, found.index)) == list(range(2, 97))
    assert set(found.index[:5]) == {"2", "92", "93", "94", "96"}
    assert found.loc[["2", "94", "96"], "suggestion"].tolist() == ["a", "a", "c"]
    marks = found[found["duplicate"] != ""].loc[:, "duplicate":].apply(" ".join, axis=1).to_dict()
    assert marks == dict.fromkeys(("92", "93", "94"), "exact 2 2 no") | {
        "2": "exact 92 2 no",
        "3": "near 95 3 no",
        "95": "near 3 3 no",
        "4": "exact 96 1 yes",
        "96": "exact 4 1 yes",
    }


def test_where_inputs_take_few_values_each_copy_is_evidence():
    frame = pd.DataFrame({"p": list("xxyy") * 15, "q": list("uvuv") * 15, "label": list("abba") * 15})
    frame.loc[0, "label"] = "b"
    frame.to_csv("table.csv", index=False)
    found = listed("table.csv --net mlp")
    assert found["row"][found["label"] != found["suggestion"]].tolist() == ["2"]


def test_copies_do_not_vouch_for_each_other_in_a_tiny_table():
    frame = blobs(10, ("a", "b"))
    frame.loc[0, "label"] = "b"
    pd.concat([frame, frame[:1]]).to_csv("table.csv", index=False)
    found = listed("table.csv --net mlp --ridge 1e-3").set_index("row")
    assert found.loc[["2", "12"], "suggestion"].tolist() == ["a", "a"]


def test_targets_that_are_mostly_0_do_not_make_all_the_others_suspect():
    frame = blobs(90).assign(label=lambda rows: (10 * rows["p"] * (rows["p"] > 4)).round(1))
    frame["label"] += (frame["label"] > 0) * np.random.default_rng(1).normal(0, 2, 90).round(1)
    frame.loc[30, "label"] += 40
    frame.to_csv("table.csv", index=False)
    found = listed("table.csv")
    assert found["row"][0] == "32"
    assert 1 <= np.count_nonzero(found["score"] > 4) <= 3


@pytest.mark.parametrize("mark", [".", ","])
def test_a_suggestion_is_spelled_as_the_labels_are_and_a_minus_is_no_formula(mark):
    frame = blobs(90)
    truth = (frame["p"] + frame["q"] - 20).round(1)
    frame["label"] = [f"{value}%" for value in truth.mask(frame.index == 17, -2.5)]
    Path("table.csv").write_text(frame.to_csv(index=False, sep=";").replace(".", mark))
    row, label, suggestion = listed("table.csv --net mlp").iloc[0, :3]
    assert (row, label, suggestion[-1]) == ("19", f"-2{mark}5%", "%")
    assert float(suggestion[:-1].replace(mark, ".")) == pytest.approx(truth[17], abs=2)


@pytest.mark.parametrize("learned", [True, False])
def test_a_model_that_only_guesses_is_called_so(learned):
    frame = blobs(60, ("a", "b"))
    frame.loc[:1, "label"] = ["b", "a"]
    frame.assign(label=frame["label"] if learned else list("aabb") * 15).to_csv("table.csv", index=False)
    said = run(f"table.csv --net mlp --ridge {1 if learned else 1e4} --report page.html").stderr
    for text in (said, Path("page.html").read_text("utf-8")):
        assert ("its doubts say little" in text) != learned


def test_a_group_does_not_vouch_for_itself():
    rng, patients = np.random.default_rng(0), np.arange(24).repeat(12)
    x = (8 * np.eye(6)[np.arange(24) % 2] + rng.standard_normal((24, 6)))[patients] + rng.normal(0, 0.1, (288, 6))
    frame = pd.DataFrame(x, columns=list("pqrstu")).assign(label=patients % 2 + (patients == 4), patient=patients)
    frame.to_csv("table.csv", index=False)
    found, alone = (listed(f"table.csv --net mlp {flag} patient") for flag in ("--group", "--ignore"))
    assert sorted(found["row"][:12].astype(int)) == list(range(50, 62))
    assert set(found["suggestion"][:12]) == {"0"}
    assert alone["label"].equals(alone["suggestion"])


@pytest.mark.parametrize("flags", ["--net mlp", "--net mlp --order p", "large"])
def test_a_wrong_number_gets_the_right_one(flags, monkeypatch):
    if flags == "large":
        monkeypatch.setattr("widelimit.auto.table_plan._MOST_AVERAGED_ROWS", 100)
        monkeypatch.setattr("widelimit.auto.table_plan.fit.plan_kernel_search", lambda rows, memory: min(rows, 60))
    frame = blobs(120).assign(label=lambda rows: (50 + rows["p"] + rows["q"]).round(2))
    truth, frame.loc[17, "label"] = frame["label"][17], 60.5
    frame.to_csv("table.csv", index=False, sep=";", decimal=",")
    result = run(f"table.csv {flags.removeprefix('large')}")
    first, *others = list(csv.reader(io.StringIO(result.stdout)))[1:]
    assert first[:2] == ["19", "60,5"]
    assert float(first[2].replace(",", ".")) == pytest.approx(truth, abs=1.5)
    assert len({row[0] for row in others}) == 119
    assert ("folds" in result.stderr) == (flags != "--net mlp")


def test_of_several_targets_the_one_that_is_off_is_named():
    x = np.random.default_rng(0).standard_normal((80, 2))
    y = x * [1000, 1]
    y[5, 1] = 2.5
    np.savez("data.npz", x=x, y=y)
    assert listed("data.npz --net mlp").loc[0, ["row", "label", "target"]].tolist() == ["5", "2.5", "1"]


def test_near_copies_are_found_across_blocks_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(duplicates, "_BLOCK", 256)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((6000, 12))
    x[-200:] = x[:200] + 0.02 * rng.standard_normal((200, 12))
    tracemalloc.start()
    partners = Duplicates.among(np.arange(len(x)), x).partners
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert partners[:200].tolist() == list(range(5800, 6000))
    assert np.count_nonzero(partners[200:-200] >= 0) <= 6
    assert peak < 10_000_000  # all the distances would take 288 MB


@pytest.mark.parametrize("columns", [1, 2, 5])
def test_crowded_samples_are_no_copies(columns):
    x = np.random.default_rng(0).random((3000, columns))
    assert np.mean(Duplicates.among(np.arange(len(x)), x).partners >= 0) < 0.005


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o table.csv", "would overwrite an input"),
        ("--json", "would share standard output"),
        ("--report page.txt", "End the name with .html"),
        ("-o page.html --report page.html", "a file of its own"),
        ("", "needs at least 3"),
    ],
)
def test_mistakes_are_named(flags, message):
    blobs(2).to_csv("table.csv", index=False)
    result = run(f"table.csv {flags}", status=2)
    assert message in result.stderr
    assert not result.stdout


def test_the_page_shows_pictures_and_their_copies(browser):
    rng = np.random.default_rng(0)
    for name, rows in (("china", slice(250, 427)), ("flower", slice(100, 300))):
        photo = load_sample_image(f"{name}.jpg")[rows, 200:420]
        Path("photos", name).mkdir(parents=True)
        for at, (top, left) in enumerate(np.argwhere(np.ones((4, 5)))[rng.permutation(20)] * 36):
            Image.fromarray(photo[top : top + 64, left : left + 64]).save(f"photos/{name}/{at}.png")
    Image.open("photos/flower/3.png").resize((96, 96)).save("photos/china/copy.jpg", quality=80)
    found = listed("photos --net mlp --report page.html").set_index("file")
    assert len(found) == 41
    marks = found[found["duplicate"] != ""][["duplicate", "duplicate_of", "labels_differ"]].apply(" ".join, axis=1)
    assert marks.to_dict() == {"china/copy.jpg": "near flower/3.png yes", "flower/3.png": "near china/copy.jpg yes"}
    with watched_page(browser, address := Path("page.html").resolve().as_uri()) as page:
        page.goto(address)
        disputed = found.index[found["label"] != found["suggestion"]].tolist()
        assert page.locator("#suspects h3").all_inner_texts() == disputed
        assert "china/copy.jpg" in disputed
        one, other = (picture.bounding_box() for picture in page.locator("#duplicates img").all())
        assert (one["y"], one["x"] + one["width"] <= other["x"]) == (other["y"], True)
        assert page.evaluate("[...document.images].every(image => image.naturalWidth >= 64)")
        printed(page, "Letter")


def test_the_page_of_a_table_keeps_text_as_text_and_fits_phones_and_paper(browser):
    with_copies(blobs(names=(MARKUP, *(f"{'b' * 100}{middle}{'b' * 100}" for middle in "xy")))).to_csv(
        "table.csv", float_format="%.5f"
    )
    run("table.csv --net mlp --report page.html")
    with watched_page(browser, address := Path("page.html").resolve().as_uri(), PHONE) as page:
        page.goto(address)
        assert page.locator(".figures dd").all_inner_texts() == ["95", "5", "3", "1"]
        assert MARKUP in page.locator("#suspects .suggestion b").all_inner_texts()
        assert len(set(page.locator("#suspects b").all_inner_texts())) == 3
        near = page.locator("#duplicates article").last
        cells = [line.split(",")[1] for line in Path("table.csv").read_text().splitlines()]
        assert near.locator("tr").first.inner_text().split() == ["row", "3", "row", "95"]
        assert near.locator(".differs").last.inner_text().split() == ["p", cells[2], cells[94]]
        assert not is_wider_than_its_window(page)
        assert len(printed(page, "A4")) <= 3
