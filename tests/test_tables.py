"""Tables as people save them."""

import datetime as dt

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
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
        CLEAN.replace("1200.5", "１２００．５").replace("5,Ayr,,", "5,Ａｙｒ.,,"),
        CLEAN.replace("price\n", "price\nm²,,,$\n"),
        CLEAN.replace("price\n", "price\n,,,$\n"),
        CLEAN + "Source: the registry\n",
        CLEAN + "Source: the registry, 2nd edition\n# end\n",
        CLEAN + ",,,in pounds\n,rounded,,\n",
        CLEAN + "\nRows exported,3,,\n2025-03-01,,,\n",
        "Sales,,,\n,,,in pounds\nBy:,Ann,,\n" + CLEAN + ",,,\nChecked:,,2025-03-01,Bob\n" + ",,,see above\n" * 9,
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
    with pytest.raises(wl.FileFormatError, match='encoding="cp1252"'):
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
        ('a,b\n"big,1\nx,2\nwide",3\n', "opens in line 2 and closes in line 4"),
        (CLEAN + "2.5,Ay", "line 5 has 2 field"),
        (CLEAN + ",Total,,1200\n", "line 5 .* total"),
        ('a,b,c\n1,"big,2\n3,x,4\n5,wide",6\n7,y,8\n', "opens in line 2 and closes in line 4"),
        ('a\tb\n"big\tx\ny\tz\nwide"\tw\n"two\nlines"\tv\n', "opens in line 2 and closes in line 4"),
        (CLEAN + CLEAN, "line 5 repeats the header"),
        (CLEAN.replace("Bath", '"Bath'), "line 3 .* quotes"),
        (CLEAN.replace("town", "size"), "two columns 'size'"),
        (CLEAN.partition("\n")[2], "line 1 looks like data.*header=0"),
        (with_dates("01/02/2024", "03/04/2024"), "'01/02/2024' in line 2 .* dates=.dmy. or dates=.mdy."),
        ("a,b\n13/01/2024,1\n01/13/2024,1\n", "line 3 .* not written as 'dmy'"),
        ("a,b\n24-01-15,1\n24-02-20,1\n", 'dates="ymd"'),
        ("a,b\nm,kg\n1,2\n3,4\n", "lines 1 and 2 .* units"),
        ("a,b\n" + "1.5,2\n" * 6 + "\n9,12\n", "line 9 .* total"),
        ("a,b\n" + "x,2\n" * 6 + "Average,2\n", "line 8 .* total"),
        ("a,b\nx,2\nSubtotal,2\n" + "y,2\n" * 6, "line 3 .* total"),
        ("a;b\n1,234;1\n5,678;2\n", "could be 1234.0 or 1.234.*decimal="),
        ("a;b\n1.234;1\n5.678;2\n", "decimal="),
        ("a,b\n" + "1.5,1\n" * 9 + "<0.1,1\n", "'<0.1' in line 11 of the column 'a' is not a number.*categorical=.a."),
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


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.data", " 0.5  18.0   2.3\n 1.25  0.0  17.0\n"),
        ("t.csv", " 0.5  18.0   2.3\n 1.25  0.0  17.0\n"),
        ("t.dat", "0.5 18 2.3 \r\n\r\n1.25 0 17\r\n"),
        ("t.txt", "0,5  18,0   2,3\n1,25  0,0  17,0\n"),
        ("t.data", "0.5  18.0\t2.3\n1.25  0.0\t17.0\n"),
        ("t.txt", "0.5\t18.0\t\t2.3\n1.25\t0.0\t17.0\n"),
    ],
)
def test_columns_aligned_by_spaces(read, name, text):
    assert read(text, name, header=0)[0].to_numpy().tolist() == [[0.5, 18, 2.3], [1.25, 0, 17]]


@pytest.mark.parametrize(
    "text",
    [
        'a     town      y\n1.5   "St Ives" 1\n?     Ayr       2\n',
        '# made by hand\n# a town y\n1.5 "St Ives" 1\nnan Ayr 2\n',
        '"a" "town" "y"\n"1" 1.5 "St Ives" 1\n"2" NA "Ayr" 2\n',
        '"a" "note" "town" "y"\n1.5 "x, y" "St Ives" 1\nNA "z, w" "Ayr" 2\n',
        '"a"\t"town"\t"y"\n"1"\t1.5\t"St Ives"\t1\n"2"\tNA\t"Ayr"\t2\n',
    ],
)
def test_headers_as_people_numpy_and_r_write_them(read, text):
    x, y = read(text, "t.txt")
    np.testing.assert_array_equal(x["a"], [1.5, np.nan])
    assert (x["town"].tolist(), y.tolist()) == (["St Ives", "Ayr"], [1, 2])


def test_a_gap_among_aligned_columns_is_named(read):
    with pytest.raises(wl.FileFormatError, match="line 3 has 2 field"):
        read("a  b  c\n1  2  3\n4     6\n7  8  9\n", "t.data")


@pytest.mark.parametrize("name", ["t.csv", "t.txt"])
@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("town\nSt Ives\nNew York\n", ["town"]),
        ("sold at\n2024-01-31 10:00\n2024-02-01 11:00\n", ["sold at"]),
        ("item no\tsize\nA 1\t5\nB 2\t6\n", ["item no", "size"]),
        ("a, b\n1, 2\n3, 4\n", ["a", "b"]),
    ],
)
def test_spaces_inside_cells_part_nothing(read, name, text, columns):
    assert list(read(text, name)[0]) == columns


@pytest.mark.parametrize("cells", [['"big', "plain", 'wide"'], ['"big', "a", "b"], ['"Big" house', '5" nail', '"']])
def test_stray_quotes_in_a_tsv_are_text(read, cells):
    x, y = read("a\ty\n" + "".join(f"{cell}\t{at}\n" for at, cell in enumerate(cells)) + '"say ""a"""\t3\n', "t.tsv")
    assert (x["a"].tolist(), y.tolist()) == ([*cells, 'say "a"'], [0, 1, 2, 3])


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("order", ["tab", "atb", "abt"])
def test_a_quoted_cell_may_hold_line_breaks_and_delimiters(read, delimiter, order):
    texts = ["two\nlines", f"12 High St{delimiter} Flat 1\nAyr{delimiter} UK", "plain", "more"]
    frame = pd.DataFrame({"t": texts, "a": [1, 2, 3, 4], "b": [5, 6, 7, 9]})[list(order)]
    for rows in ([0, 2, 3], [1, 2, 3]):
        text = frame.iloc[rows].to_csv(sep=delimiter, index=False, lineterminator="\n")
        assert read(text)[0]["t"].tolist() == [texts[at] for at in rows]


@pytest.mark.parametrize(
    ("cells", "year"),
    [
        ("1851-01 1851-04", 1851),
        ("Jan-24 Apr-24", 2024),
        ("JAN'99 April'99", 1999),
        ("01/2024 4/2024", 2024),
        ("2024/01 2024M04", 2024),
        ("2024-Jan 2024-Apr", 2024),
        ("2024Q1 Q2-2024", 2024),
    ],
)
def test_months_and_quarters_are_dates_unless_they_are_the_target(read, cells, year):
    x, y = read("a,y\n" + "".join(f"{cell},{cell}\n" for cell in cells.split()))
    assert x["a"].tolist() == [pd.Timestamp(year, 1, 1), pd.Timestamp(year, 4, 1)]
    assert y.tolist() == cells.split()


def test_codes_are_no_months_and_a_doubtful_century_is_pointed_out(read, caplog):
    x = read("a,b,c\n4711-01,24-Jan,Dec-49\n4712-02,25-Jan,Jan-50\n")[0]
    assert x[["a", "b"]].to_numpy().tolist() == [["4711-01", "24-Jan"], ["4712-02", "25-Jan"]]
    assert "'Dec-49' in line 2 of the column 'c' in 2049" in caplog.text


def test_durations_are_hours(read):
    cells = ["36:15:00", "-1:30:00", "1200:00:00", "1 days 12:15:00", '"-1 day, 22:30:00"', "PT90M", "P1DT0H0M36S"]
    hours = read("a,b\n" + "".join(f"{cell},1\n" for cell in cells))[0]["a"]
    assert hours.tolist() == pytest.approx([36.25, -1.5, 1200, 36.25, -1.5, 1.5, 24.01])


@pytest.mark.parametrize("mark", ["NA", "?", "NULL"])
def test_a_mark_that_numbers_use_for_a_missing_cell_is_no_class(read, caplog, mark):
    text = f'"a","b","sex"\n1.5,1,"F"\n{mark},2,"M"\n3.5,3,{mark}\n4.5,4,"F"\n'
    for ignored in ((), "a"):
        x, y = read(text, target="sex", ignore=ignored)
        assert (x["b"].tolist(), y.tolist()) == ([1, 2, 4], ["F", "M", "F"])
    assert f"'{mark}' is missing in 'sex', as it is in 'a'" in caplog.text
    assert read(text, target="sex", categorical="sex")[1].tolist() == ["F", "M", mark, "F"]
    assert "counts as a class" not in caplog.text
    assert read(text.replace(f"{mark},2", ",2"), target="sex")[1].tolist() == ["F", "M", mark, "F"]
    assert f"'{mark}' counts as a class of 'sex'" in caplog.text


def test_one_of_two_classes_is_never_a_missing_cell(read):
    assert read("a,y\n1,+\n-,-\n3,-\n")[1].tolist() == ["+", "-", "-"]


@pytest.mark.parametrize("last", ["2.5,,,", ",Ayr,,", ",,,9", "\n,Cork,,9", "\n2.5,Cork,2024-01-01,9"])
def test_a_last_row_with_few_cells_is_no_note(read, last):
    assert len(read(f"{CLEAN}{last}\n")[0]) == 4


PEOPLE = "name,age,town,y\n" + "".join(f"Ann {at},{20 + at},{'AB'[at % 2]},{at}.5\n" for at in range(12))


@pytest.mark.parametrize("last", [",,Lyon,", "\n,,St Ives,", "P20,,,\nP21,,,", "\nBob Ray,,,4", "Bob Ray,,,"])
@pytest.mark.parametrize("note", ["", "Source: the registry,,,\n"])
def test_a_new_name_in_a_last_row_is_a_sample(read, last, note):
    assert len(read(f"{PEOPLE.replace(',y', ',z')}{last}\n{note}")[0]) == 12 + len(last.strip().splitlines())


@pytest.mark.parametrize("note", [",,,provisional", "\n,,,see above", "All of these are rounded,,,\n,,,or cut"])
def test_a_note_is_no_class(read, note):
    assert read(PEOPLE.replace(".5", "th") + note)[1].tolist() == [f"{at}th" for at in range(12)]


@pytest.mark.parametrize("cells", ["<LOD,<LOD,", "<LOD,<LOD,<LOD", "unknown,,", "<0.1,,"])
@pytest.mark.parametrize("layout", ["a,b,y\n{0}\n{1}", "a,b,y\n{1}{0}\n"])
def test_a_word_for_an_unmeasured_number_is_no_unit_and_no_note(read, cells, layout):
    with pytest.raises(wl.FileFormatError, match=f"'{cells.split(',')[0]}' in line .* is not a number"):
        read(layout.format(cells, "".join(f"{at}.5,{at % 7}.5,{at % 3}.5\n" for at in range(12))))


@pytest.mark.parametrize("header", ["colour size y\n", "# colour size y\n"])
def test_a_sample_may_begin_as_a_comment_does(read, caplog, header):
    x, y = read(f"{header}#00f 1.5 F\nred 2.5 M\n# second batch\n#ff0000 3.5 M\nblue 4.5 F\n", "t.txt")
    assert (x["colour"].tolist(), y.tolist()) == (["#00f", "red", "#ff0000", "blue"], list("FMMF"))
    assert "Skipping 1 line(s) of comments, which begin with #, from line 4" in caplog.text


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_delimiter_that_splits_each_line_alike_wins_over_spaces(read, delimiter):
    x, y = read("sample id,score,y\n2024 0,0.5,F\n2024 1,1.5,M\n".replace(",", delimiter), "t.txt")
    assert (x.to_dict("list"), y.tolist()) == ({"sample id": ["2024 0", "2024 1"], "score": [0.5, 1.5]}, ["F", "M"])


@pytest.mark.parametrize("classes", [["None", "Mild", "Severe"], ["-", "+", "0"], ["Na", "K", "Ca"]])
def test_a_plausible_class_stays_though_numbers_use_it_for_a_missing_cell(read, classes):
    assert read("a,y\n1.5,{0}\n{0},{1}\n3.5,{2}\n".format(*classes))[1].tolist() == classes


def test_stray_quotes_in_a_single_column_are_named(read, caplog):
    with pytest.raises(wl.FileFormatError, match="opens in line 3 and closes in line 5"):
        read('t\nok\n"big\nok\nwide"\nok\n', "t.tsv")
    assert read('t\nok\n"big\nand\nwide"\n', "t.tsv")[0]["t"].tolist() == ["ok", "big\nand\nwide"]
    assert "one cell of lines 3 to 5" in caplog.text


@pytest.mark.parametrize(("cells", "warned"), [("Jan-01 Jan-02 Jan-28", True), ("Dec-23 Jan-24 Feb-24", False)])
def test_months_that_look_like_days_get_a_warning(read, caplog, cells, warned):
    read("a,y\n" + "".join(f"{cell},1\n" for cell in cells.split()))
    assert any(one.levelname == "WARNING" and "If it is a day" in one.message for one in caplog.records) == warned


def test_a_cell_of_two_lines_does_not_set_the_next_row_apart(read):
    assert len(read('a,b,c,d\nSt Ives,1,2,3\n"two\nlines",4,5,6\nNew York,7,,\n')[0]) == 3


def test_a_last_row_that_is_called_a_total_and_adds_up_is_skipped_aloud(read, caplog):
    assert len(read("a,b\n" + "x,2\n" * 6 + "Total,12\n\nSource: the registry\n")[0]) == 6
    assert "Skipping line 8" in caplog.text


def test_a_row_of_dashes_stays_a_sample_and_is_pointed_out(read, caplog):
    assert len(read("a,b\n-,-\n1,2\n3,4\n")[0]) == 3
    assert "Every cell of line 2 is missing" in caplog.text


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
    with pytest.raises(wl.FileFormatError, match=r"Sales, Codes.*sheet="):
        wl.read(path)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(wl.FileFormatError, match="workbook"):
        wl.read(path)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_file_holds_the_split_that_it_is_named_after(tmp_path, suffix):
    getattr(pd.DataFrame({"a": [3, 4]}), f"to_{suffix}")(path := tmp_path / f"train.{suffix}", index=False)
    assert wl.read(path, split="training")[0]["a"].tolist() == [3, 4]
    with pytest.raises(wl.FileFormatError, match=r"no split called 'test'\. Choose one of train"):
        wl.read(path, split="test")


def test_parquet_tables_and_folders_of_splits(tmp_path):
    EXPECTED.assign(price=[1200.5, 7, 30]).set_axis([5, 3, 9]).to_parquet(tmp_path / "table.parquet")
    assert_clean(wl.read(tmp_path / "table.parquet", target="price"))
    (tmp_path / "table.parquet").unlink()
    (tmp_path / "train.csv").write_text(CLEAN, encoding="utf-8")
    (tmp_path / "test.csv").write_text("size\n4\n")
    assert_clean(wl.read(tmp_path, target="price"))
    assert wl.read(tmp_path, split="test")[0]["size"].tolist() == [4]


@pytest.mark.parametrize("index", [["__null_dask_index__"], ["when"], ["plot", "when"]])
def test_a_parquet_files_index_is_no_column(tmp_path, index):
    labels = {name: [4, 4, 8] for name in index}
    EXPECTED.assign(y=[1, np.nan, 3], **labels).set_index(index).to_parquet(tmp_path / "t.parquet")
    x, y = wl.read(tmp_path / "t.parquet")
    pd.testing.assert_frame_equal(x.reset_index(drop=True), EXPECTED.iloc[[0, 2]].reset_index(drop=True))
    assert (x.index.names, x.index.get_level_values(0).tolist(), y.tolist()) == (index, [4, 8], [1, 3])
    assert wl.read(tmp_path / "t.parquet", target=index[0])[1].tolist() == [4, 4, 8]


def test_hive_partitions_are_columns(tmp_path):
    columns = {"year": [2023, 2024, 2024, 2024], "town": ["a/b", "dev", "St Ives", None], "y": list("ppqq")}
    table = pa.table(columns | {"month": [1, 1, 2, 2], "a": [1.5, 2.5, 3.5, 4.5]})
    pq.write_to_dataset(table, tmp_path / "set.parquet", ["year", "month", "town", "y"])
    (tmp_path / "set.parquet/_SUCCESS").touch()
    x, y = wl.read(tmp_path / "set.parquet")
    assert x.assign(y=y).sort_values("a").to_dict("list") == table.to_pydict()


@pytest.mark.parametrize("folder", ["{}/year={}", "split={}/year={}", "year={1}/set={0}"])
def test_partitions_within_splits(tmp_path, folder):
    for at, (split, year) in enumerate([("train", 2023), ("train", 2024), ("test", 2024)]):
        (path := tmp_path / folder.format(split, year)).mkdir(parents=True)
        pd.DataFrame({"a": [at]}).to_parquet(path / "part-0.parquet")
    assert wl.read(tmp_path)[0][["a", "year"]].to_numpy().tolist() == [[0, 2023], [1, 2024]]
    assert wl.read(tmp_path, split="test")[0][["a", "year"]].to_numpy().tolist() == [[2, 2024]]
