"""Columns of predictions, written in the format that a file's name says."""

import bz2
import csv
import gzip
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from widelimit._util.atomic import replacing
from widelimit.cli.output import as_text
from widelimit.data.limits import at_most

Cell: TypeAlias = str | float | None
Columns: TypeAlias = list[tuple[str, Sequence[Cell]]]

_NUMBER = re.compile(r"[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?%?")
_FORMATS = {".xlsx": "Excel", ".parquet": "Parquet", ".pq": "Parquet", ".tsv": "TSV", ".tab": "TSV"}
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS = 1_048_576, 16_384, 32_767
_OTHER_FORMAT = "Write .csv or .parquet."


def format_of(path: Path) -> str:
    inner = Path(path.stem) if path.suffix.lower() in _COMPRESSORS else path
    return _FORMATS.get(inner.suffix.lower(), "CSV")


def check_length(path: Path, count: int) -> None:
    if format_of(path) == "Excel":
        at_most(_SHEET_ROWS - 1, count, "rows of predictions", f"The sheet in {path}", _OTHER_FORMAT)


def save_columns(path: Path, columns: Columns, title: str = "Predictions") -> None:
    with replacing(path) as temporary:
        if (form := format_of(path)) == "Excel":
            temporary.write_bytes(_workbook(path, columns, title))
        elif form == "Parquet":
            pq.write_table(pa.table([cells for _, cells in columns], [name for name, _ in columns]), temporary)
        else:
            with temporary.open("w", encoding="utf-8", newline="") as file:
                _write_delimited(file, _rows(columns), "\t" if form == "TSV" else ",")
        if compress := _COMPRESSORS.get(path.suffix.lower()):
            temporary.write_bytes(compress(temporary.read_bytes()))


def print_columns(columns: Columns) -> None:
    """A pipe often ends in a terminal too, so it keeps only the control characters that a CSV cell ordinarily has."""
    kept = "" if sys.stdout.isatty() else "\t\r\n"
    rows = ([as_text(cell, kept) if isinstance(cell, str) else cell for cell in row] for row in _rows(columns))
    _write_delimited(sys.stdout, rows, ",")


def _rows(columns: Columns) -> Iterator[tuple[Cell, ...]]:
    return zip(*([name, *cells] for name, cells in columns), strict=True)


def _write_delimited(file: TextIO, rows: Iterable[Iterable[Cell]], delimiter: str) -> None:
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    writer.writerows([_inert(cell, ";\t\r" if delimiter == "," else ";,\r") for cell in row] for row in rows)


def _inert(cell: Cell, unquoted: str) -> Cell:
    """Keep a spreadsheet from running a name as a formula, also one that splits lines at another delimiter."""
    if not isinstance(cell, str) or _NUMBER.fullmatch(cell):
        return cell
    return re.sub(rf"(^|[{unquoted}])(?=\s*[=+@-])", r"\1'", cell).replace("\r", "\n")


def _workbook(path: Path, columns: Columns, title: str) -> bytes:
    import xlsxwriter  # only here, so that other formats start sooner

    at_most(_SHEET_COLUMNS, len(columns), "columns", f"The sheet in {path}", _OTHER_FORMAT)
    content = io.BytesIO()
    options = {"constant_memory": True, "nan_inf_to_errors": True, "use_zip64": True}
    with xlsxwriter.Workbook(content, options) as workbook:
        sheet = workbook.add_worksheet(title)
        for number, row in enumerate(_rows(columns)):
            for at, cell in enumerate(row):
                if not isinstance(cell, str) and not (isinstance(cell, int) and abs(cell) >= 1e15):  # Excel's digits
                    sheet.write(number, at, cell)
                    continue
                at_most(_CELL_CHARACTERS, len(text := str(cell)), "characters", f"A cell of {path}", _OTHER_FORMAT)
                if text.startswith("<r>"):  # XlsxWriter would take it for markup of its own
                    sheet.write_rich_string(number, at, text[0], text[1], text[2:])
                else:
                    sheet.write_string(number, at, text)
    return content.getvalue()
