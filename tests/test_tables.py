"""Tables as people save them."""

import datetime as dt

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import widelimit as wl

CLEAN = "size,town,sold,price\n1.5,Ayr,2024-12-31,1200.5\n,Bath €,2025-02-01,7\n-2.25,Ayr,,30\n"
EXPECTED = pd.DataFrame(
    {
        "size": [1.5, np.nan, -2.25],
        "town": pd.Series(["Ayr", "Bath €", "Ayr"], dtype=object),
        "sold": np.array(["2024-12-31", "2025-02-01", "NaT"], "datetime64[us]"),
    }
)


@pytest.fixture
def read(tmp_path):
    def read(text, name="table.csv", saved_as="utf-8", **options):
        (tmp_path / name).write_bytes(text.encode(saved_as))
        return wl.read(tmp_path / name, **options)

    return read


def assert_clean(result):
    pd.testing.assert_frame_equal(result[0], EXPECTED)
    assert result[1].tolist() == [1200.5, 7, 30]


def with_dates(first, second):
    return CLEAN.replace("2024-12-31", first).replace("2025-02-01", second)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.strip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n"),
        "".join(f",{line}\n" for line in CLEAN.splitlines()),
        "Sales,,,\n,,,\n" + CLEAN.replace("7\n", "7\n,,,\n\n"),
        "# Sales of 2024\nExported:,2025-03-01\n\n" + CLEAN,
        "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
        CLEAN.replace("price", " PRICE").replace("-2.25,Ayr", "−2.25,AYR"),
        CLEAN.replace("\n,", "\nNA,").replace(",,", ",n/a,"),
        CLEAN.replace("1200.5", '"$1,200.50"').replace("-2.25", "(2.25)").replace("1.5", "150%"),
        CLEAN.replace(",", ";").replace("1200.5", "1.200,5 €").replace("1.5", "15E-1").replace("2.25", "2,25"),
        "Exported by,Ann,on,Monday\n" + CLEAN,
        CLEAN.replace("-2.25", "$(2.25)"),
        with_dates("2024-12-31 02:00 GMT+0200", "2025-02-01"),
        with_dates("31.12.24", "01.02.25"),
        with_dates("12/31/2024", "2/1/2025"),
        with_dates("31-Dec-24", '"February 1st, 2025"'),
        with_dates("2024/12/31 00:00", "2025-02-01T01:00:00+01:00"),
    ],
)
def test_every_spelling_gives_the_clean_files_result(read, text):
    assert_clean(read(text, target="price"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_must_be_named(read, encoding):
    with pytest.raises(wl.FileFormatError, match="--encoding"):
        read(CLEAN, saved_as=encoding)
    assert_clean(read(CLEAN, saved_as=encoding, encoding=encoding, target="price"))


@pytest.mark.parametrize(
    ("text", "options", "columns"),
    [
        ("a;b\n1,5;2,25\n4,5;5,75\n", {}, [[1.5, 4.5], [2.25, 5.75]]),
        ("a,b\n1.234,1\n5.678,2\n", {}, [[1.234, 5.678], [1, 2]]),
        ("a;b\n1.234;0,5\n5.678;2\n", {}, [[1234, 5678], [0.5, 2]]),
        ("a;b\n1,234;1\n5,678;2\n", {"decimal": ","}, [[1.234, 5.678], [1, 2]]),
        ('a,b\n"1,234",1\n"5,678",2\n', {"decimal": "."}, [[1234, 5678], [1, 2]]),
        ("1,2\n3,4\n", {"header": 0}, [[1, 3], [2, 4]]),
        ("2019,2020\n3,4\n5,6\n", {"header": 1}, [[3, 5], [4, 6]]),
        ("a b\n1 2\n3  4\n", {"delimiter": " "}, [[1, 3], [2, 4]]),
        (",a\n0,5\n1,6\n", {}, [[0, 1], [5, 6]]),
        ("a\n1.5\n2\n", {}, [[1.5, 2]]),
        ("a,b\n1:30 PM,x\n00:15:00,y\n", {"ignore": "b"}, [[13.5, 0.25]]),
        ("a,b\n" + "1,2\n" * 30_000 + "1.6,2\n", {}, [[1] * 30_000 + [1.6], [2] * 30_001]),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_numbers(read, text, options, columns):
    assert read(text, **options)[0].to_numpy().T.tolist() == columns


@given(st.lists(st.floats(-1e9, 1e9), min_size=2, max_size=5), st.sampled_from([",.", ".,", " ,", "'."]))
def test_grouped_numbers_come_back(tmp_path_factory, values, marks):
    path = tmp_path_factory.mktemp("grouped") / "table.csv"
    cells = [f"{value:,.2f}".translate(str.maketrans(",.", marks)) for value in values]
    path.write_text("a;b\n" + "".join(f"{cell};1\n" for cell in cells))
    assert wl.read(path)[0]["a"].tolist() == [round(value, 2) for value in values]


@pytest.mark.parametrize("classes", [["NA", "EU", "NA"], ["007", "010", "007"], ["aa", "Aa", "AA"], ["None", "1", "x"]])
def test_classes_survive(read, classes):
    assert read("a,label\n" + "".join(f"1,{name}\n" for name in classes))[1].tolist() == classes


def test_rows_with_no_target_are_skipped_aloud(read, caplog):
    x, y = read("a,y\n1,5\n2,NA\n3,\n4,-1\n")
    assert (x["a"].tolist(), y.tolist()) == ([1, 4], [5, -1])
    assert "2 row(s) with no 'y', first in line 3" in caplog.text


@pytest.mark.parametrize(("order", "day"), [("dmy", "2003-02-01"), ("mdy", "2003-01-02"), ("ymd", "2001-02-03")])
def test_an_ambiguous_date_follows_the_flag(read, order, day):
    assert read("a,b\n01/02/03,1\n", dates=order)[0]["a"][0] == pd.Timestamp(day)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("Bath €", "Bath, UK"), "line 3 has 5 field"),
        (CLEAN + "Source: the registry\n", "line 5 has 1 field"),
        (CLEAN + "Source: the registry,,,\n", "line 5 .* footer"),
        (CLEAN + ",Total,,1237.5\n", "line 5 .* footer"),
        (CLEAN + CLEAN, "line 5 repeats the header"),
        (CLEAN.replace("Bath", '"Bath'), "line 3 .* quotes"),
        (CLEAN.replace("town", "size"), "two columns 'size'"),
        (CLEAN.partition("\n")[2], "line 1 looks like data.*--header 0"),
        (with_dates("01/02/2024", "03/04/2024"), "'01/02/2024' in line 2 .* --dates"),
        ("a,b\n13/01/2024,1\n01/13/2024,1\n", "line 3 .* not written as 'dmy'"),
        ("a,b\n24-01-15,1\n24-02-20,1\n", "--dates ymd"),
        ("a,b\nm,kg\n1,2\n3,4\n", "lines 1 and 2 .* units"),
        ("a,b\n" + "1.5,2\n" * 6 + "\n9,12\n", "line 9 .* total"),
        ("a,b\n" + "x,2\n" * 6 + "Average,2\n", "line 8 .* total"),
        ("a,b\nx,2\nSubtotal,2\n" + "y,2\n" * 6, "line 3 .* total"),
        ("a;b\n1,234;1\n5,678;2\n", "could be 1234.0 or 1.234.*--decimal"),
        ("a;b\n1.234;1\n5.678;2\n", "--decimal"),
        ("a,b\n" + "1.5,1\n" * 9 + "<0.1,1\n", "'<0.1' in line 11 of the column 'a' is not a number.*--categorical"),
        ("a,b\n" + "2024-01-31,1\n" * 9 + "2024-02-31,1\n", "line 11 .* not a date"),
        ("a,b\n1e999,1\n2,1\n", "infinity in line 2"),
        ("a,b\n", "no rows"),
        ("\n\n", "empty"),
    ],
)
def test_a_fault_is_named_with_its_line(read, text, message):
    with pytest.raises(wl.FileFormatError, match=message):
        read(text)


def test_numbers_with_units_are_pointed_out_and_a_category_may_be_called_average(read, caplog):
    x = read("grade,weight\n" + "".join(f"good,{at} kg\n" for at in range(12)) + "average,1 kg\n")[0]
    assert len(x) == 13
    assert "'0 kg' in line 2 of the column 'weight' is no number" in caplog.text


def test_merged_cells_hold_for_each_row(tmp_path):
    book = openpyxl.Workbook()
    for row in (["town", "a"], ["Ayr", 1], [None, 2], ["Bath", 3]):
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.save(tmp_path / "book.xlsx")
    assert wl.read(tmp_path / "book.xlsx")[0]["town"].tolist() == ["Ayr", "Ayr", "Bath"]


def test_too_many_columns(read):
    with pytest.raises(wl.ResourceError, match="50,001 columns"):
        read(("a," * 50_000 + "a\n") * 2)


def test_workbooks(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    book.active["A1"] = "See the next sheet."
    sheet = book.create_sheet("Sales")
    for row in (
        [],
        [None, "Sales"],
        [None, "size", "town", "sold", "price"],
        [None, 1.5, "Ayr", dt.date(2024, 12, 31), 1200.5],
        [],
        [None, "#N/A", "Bath €", "1 Feb 2025", 7],
        [None, "-2,25", "Ayr", None, 30.0],
    ):
        sheet.append(row)
    book.save(path)
    assert_clean(wl.read(path, target="price"))
    sheet = book.create_sheet("Codes")
    for row in (["a", "b", "label"], [1.234, True, "007"], ["0,5", False, "NA"]):
        sheet.append(row)
    book.save(path)
    x, y = wl.read(path, sheet="codes")
    assert (x.to_numpy().tolist(), y.tolist()) == ([[1.234, "True"], [0.5, "False"]], ["007", "NA"])
    with pytest.raises(wl.FileFormatError, match=r"Sales, Codes.*--sheet"):
        wl.read(path)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(wl.FileFormatError, match="workbook"):
        wl.read(path)


def test_parquet_tables_and_folders_of_splits(tmp_path):
    EXPECTED.assign(price=[1200.5, 7, 30]).set_axis([5, 3, 9]).to_parquet(tmp_path / "table.parquet")
    assert_clean(wl.read(tmp_path / "table.parquet", target="price"))
    (tmp_path / "table.parquet").unlink()
    (tmp_path / "train.csv").write_text(CLEAN, encoding="utf-8")
    (tmp_path / "test.csv").write_text("size\n4\n")
    assert_clean(wl.read(tmp_path, target="price"))
    assert wl.read(tmp_path, split="test")[0]["size"].tolist() == [4]
